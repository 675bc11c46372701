"""The tasks: the built-in ones, and the bases of custom ones."""
