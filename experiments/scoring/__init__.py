"""The `score` and `compare` commands, which evaluate existing predictions and runs."""
