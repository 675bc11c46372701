"""Validation and decoding of video files and live sources."""
