"""Segmentation networks that predict one mask per class."""
