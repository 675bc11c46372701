"""Unreduced losses: one value per item, so that the caller can weight and count the items."""
