"""Figures, overlays and HTML pages, built from result tables."""
