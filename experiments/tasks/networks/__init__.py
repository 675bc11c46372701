"""The stage builders that the tasks of built-in networks share."""
