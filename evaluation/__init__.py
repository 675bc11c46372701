"""The single NumPy implementation of each metric."""
