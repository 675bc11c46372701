"""Readers of segmentation data sets and of bounding box exports."""
