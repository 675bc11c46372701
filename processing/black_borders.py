"""Causal detection of the black borders that a recorder adds around the image content."""

from collections import deque
from typing import NamedTuple

import numpy as np

BLACK_LEVEL_THRESHOLD = 25
"""A pixel is black if all channels are below this. A misread video range gives 16, plus noise."""
MIN_NON_BLACK_FRACTION = 0.2
"""A content line's minimum non-black pixel count, as a fraction of the maximum over lines.

A line with fewer, such as one through a logo, belongs to the border.
"""
MIN_CONTENT_SIDE_FRACTION = 0.25
"""The content's minimum size relative to the frame. Less is a highlight in a dark frame."""
SAMPLES_PER_LINE = 128
"""The approximate number of pixels that are sampled from each row or column."""
HISTORY_WINDOW_S = 60


class CropBox(NamedTuple):
    """A region of a frame, in fractions of its height and width, so that it fits any resolution."""

    top: float = 0.0
    left: float = 0.0
    bottom: float = 1.0
    right: float = 1.0

    def to_slices(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the row and column slices for a frame of shape [height, width, ...]."""
        rows = _to_pixel_slice(self.top, self.bottom, shape[0])
        columns = _to_pixel_slice(self.left, self.right, shape[1])
        return rows, columns

    def crop_frame(self, frame: np.ndarray) -> np.ndarray:
        return frame[self.to_slices(frame.shape)]


FULL_FRAME = CropBox()


def _to_pixel_slice(start: float, stop: float, length: int) -> slice:
    start_index = min(round(start * length), length - 1)
    return slice(start_index, max(round(stop * length), start_index + 1))


def _find_content_rows(frame: np.ndarray) -> tuple[float, float] | None:
    """Find the start and stop of the content as fractions of the height, or None if too dark."""
    sampled = frame[:, :: max(1, frame.shape[1] // SAMPLES_PER_LINE)]
    max_channel = np.maximum(np.maximum(sampled[..., 0], sampled[..., 1]), sampled[..., 2])
    non_black_counts = np.count_nonzero(max_channel >= BLACK_LEVEL_THRESHOLD, axis=1)
    content_rows = np.flatnonzero(
        non_black_counts > MIN_NON_BLACK_FRACTION * non_black_counts.max()
    )
    if len(content_rows) < MIN_CONTENT_SIDE_FRACTION * len(frame):
        return None
    return int(content_rows[0]) / len(frame), int(content_rows[-1] + 1) / len(frame)


def _find_content_box(frame: np.ndarray) -> CropBox | None:
    rows = _find_content_rows(frame)
    columns = _find_content_rows(frame.swapaxes(0, 1))
    return CropBox(rows[0], columns[0], rows[1], columns[1]) if rows and columns else None


def detect_crop_box(image: np.ndarray) -> CropBox:
    """Detect the content region of one RGB image. A dark image gives `FULL_FRAME`."""
    return _find_content_box(image) or FULL_FRAME


class BlackBorderDetector:
    """A border detector for one video. A border is what was black for `HISTORY_WINDOW_S` seconds.

    A brief dark scene therefore does not move the crop box, and a title card's effect expires.

    Args:
        crop: Whether to detect borders. If False, the crop box is always `FULL_FRAME`.
    """

    def __init__(self, crop: bool = True) -> None:
        self.crop = crop
        self.crop_box = FULL_FRAME
        self._recent_boxes: deque[tuple[float, CropBox]] = deque()

    def update_crop_box(self, frame: np.ndarray, time_s: float) -> CropBox:
        """Add the RGB `frame` at `time_s` to the history, and return the updated crop box."""
        content_box = _find_content_box(frame) if self.crop else None
        if content_box is not None:
            self._recent_boxes.append((time_s, content_box))
            while self._recent_boxes[0][0] <= time_s - HISTORY_WINDOW_S:
                self._recent_boxes.popleft()
            boxes = [box for _, box in self._recent_boxes]
            tops, lefts, bottoms, rights = zip(*boxes, strict=True)
            self.crop_box = CropBox(min(tops), min(lefts), max(bottoms), max(rights))
        return self.crop_box

    def remove_borders(self, frame: np.ndarray, time_s: float) -> np.ndarray:
        """Update the crop box with `frame`, and return the cropped frame."""
        return self.update_crop_box(frame, time_s).crop_frame(frame)
