"""Readers of data sets of whole surgeries."""
