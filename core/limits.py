"""Input size limits, well above real use. Larger input is rejected before any allocation."""

MAX_SURGERY_DURATION_S = 24 * 3600
MAX_PIXEL_COUNT = 8192 * 8192
MAX_CLASS_COUNT = 250
MAX_FEATURE_WIDTH = 16_384
MAX_TEXT_BYTES = 256 * 2**20

LENGTH_TOLERANCE_S = 2
"""The maximum difference in length between a video, its labels and a prediction."""
