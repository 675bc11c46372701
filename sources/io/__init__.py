"""Readers for tables, images, masks and file names, independent of the data set format."""
