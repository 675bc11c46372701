"""The anatomy segmentation task."""
