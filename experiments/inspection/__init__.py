"""The `inspect` command, which summarizes a dataset directory before training."""
