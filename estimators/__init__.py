"""The estimators of remaining duration and phase, with one class for each `methods` entry."""
