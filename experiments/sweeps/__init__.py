"""Hyperparameter sweeps: search spaces, trial execution and pruning."""
