"""72-byte thumbnails, which identify a frame after re-encoding or resizing.

The distance between two thumbnails is their RMS difference in gray levels. Thresholds are fractions
of the frame's contrast, which is the standard deviation of its luma cells.
"""

import base64
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

LUMA_CELL_COUNT = 64
THUMBNAIL_BYTES = LUMA_CELL_COUNT + 8
CHROMA_WEIGHT = 4
"""A chroma cell covers sixteen luma cells."""
SAME_SCENE_DISTANCE = 0.3
SUBSECOND_DISTANCE = 0.08
"""Every frame of a video is within this distance of one of its sub-second thumbnails."""
MIN_SAMPLED_ROWS = 200
"""A larger frame is subsampled first, which is faster and gives the same cells."""

_WEIGHTS = (np.repeat([1, CHROMA_WEIGHT], [LUMA_CELL_COUNT, 8]) / THUMBNAIL_BYTES**0.5).astype("f4")


def compute_thumbnail(frame: np.ndarray) -> bytes:
    """Reduce an RGB uint8 frame to 8 x 8 luma cells and 2 x 2 cells of each chroma channel."""
    step = max(1, len(frame) // MIN_SAMPLED_ROWS)
    downscaled = Image.fromarray(frame[::step, ::step]).resize((8, 8), Image.Resampling.BOX)
    luma, *chroma = downscaled.convert("YCbCr").split()
    return b"".join([luma.tobytes(), *(plane.reduce(4).tobytes() for plane in chroma)])


def encode_thumbnails(thumbnails: Iterable[bytes]) -> str:
    """Concatenate thumbnails as base64 text."""
    return base64.b64encode(b"".join(thumbnails)).decode()


def decode_thumbnails(text: str) -> np.ndarray:
    """Decode the output of `encode_thumbnails` to uint8 [frames, THUMBNAIL_BYTES]."""
    return np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, THUMBNAIL_BYTES)


def to_vectors(thumbnails: np.ndarray) -> np.ndarray:
    """Scale thumbnails [..., THUMBNAIL_BYTES] so that Euclidean distances are RMS differences."""
    return (thumbnails - np.float32(128)) * _WEIGHTS


def compute_contrast(thumbnails: np.ndarray) -> np.ndarray:
    """Compute the standard deviation of each thumbnail's luma cells, in gray levels."""
    return thumbnails[..., :LUMA_CELL_COUNT].std(-1, dtype=np.float32)


def is_same_scene(thumbnail: np.ndarray, others: np.ndarray) -> bool:
    """Return whether any of `others` [..., THUMBNAIL_BYTES] shows the same view as `thumbnail`.

    That is a luma distance of at most `SAME_SCENE_DISTANCE` times the contrast, which approximates
    what a viewer perceives as the same view.
    """
    differences = others[..., :LUMA_CELL_COUNT].astype(float) - thumbnail[:LUMA_CELL_COUNT]
    distances = np.sqrt(np.mean(differences**2, -1))
    return bool((distances <= SAME_SCENE_DISTANCE * compute_contrast(thumbnail)).any())


def drop_near_repeats(thumbnails: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each thumbnail that is over `SUBSECOND_DISTANCE` from the last one yielded."""
    reference = None
    for thumbnail in thumbnails:
        cells = np.frombuffer(thumbnail, np.uint8)
        vector = to_vectors(cells)
        max_distance = SUBSECOND_DISTANCE * compute_contrast(cells)
        if reference is None or np.linalg.norm(vector - reference) > max_distance:
            reference = vector
            yield thumbnail
