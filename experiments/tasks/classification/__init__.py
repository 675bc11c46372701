"""Multi-label classification of frames."""
