"""Anticipation of tools and phases."""
