"""Run-length encoding of masks. A mask has few runs, so operations on them are fast."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def encode_run_lengths(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run of equal pixels, in row-major order."""
    flat = pixels.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)[: flat.size]
    return flat[starts], np.diff(starts, append=flat.size)


def count_label_pixels(labels: np.ndarray) -> np.ndarray:
    """Count the pixels of each of the 256 labels."""
    return RunLengthLabels.from_pixels(labels).totals


def find_mask_edges(mask: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """Return the flat indices at which the runs of a boolean `mask` start and stop, in turn.

    Args:
        mask: The value of each pixel, or of each run of `lengths`.
        lengths: The pixel count of each run. None is 1.
    """
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False))
    return edges if lengths is None else np.append(0, lengths.cumsum())[edges]


def _select_covered_pixels(masks: Iterable[np.ndarray], min_count: int) -> np.ndarray:
    """Return the edges of the pixels that are in `min_count` or more of `masks`."""
    edges = np.concatenate(list(masks))
    order = np.argsort(edges, kind="stable")
    is_covered = np.cumsum(1 - 2 * (order % 2)) >= min_count
    return edges[order][np.diff(is_covered, prepend=False)]


def unite_masks(masks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the edges of the union of one or more masks, which are given by their edges."""
    return _select_covered_pixels(masks, 1)


def intersect_masks(masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the edges of the intersection of `masks`, which may include runs of length 0."""
    return _select_covered_pixels(masks, len(masks))


def list_mask_pixels(mask_edges: np.ndarray) -> np.ndarray:
    """List the flat index of each pixel of a mask that is given by its edges."""
    starts, stops = mask_edges.reshape(-1, 2).T
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)


@dataclass(frozen=True)
class RunLengthLabels:
    """A label map whose pixels are counted by runs, in a time that is independent of its size."""

    values: np.ndarray
    boundaries: np.ndarray
    """The flat index at which each run starts, followed by the pixel count."""
    shape: tuple[int, ...]

    @staticmethod
    def from_pixels(labels: np.ndarray) -> RunLengthLabels:
        values, lengths = encode_run_lengths(labels)
        return RunLengthLabels(values, np.append(0, lengths.cumsum()), labels.shape)

    @cached_property
    def totals(self) -> np.ndarray:
        """The pixel count of each of the 256 labels."""
        return np.bincount(self.values, np.diff(self.boundaries), 256).astype(int)

    def select_mask(self, is_selected: np.ndarray) -> np.ndarray:
        """Return the edges of the pixels whose label is true in `is_selected` [256]."""
        return self.boundaries[find_mask_edges(is_selected[self.values])]

    def count_inside(self, mask_edges: np.ndarray) -> np.ndarray:
        """Count the pixels of each of the 256 labels in a mask, given as `find_mask_edges` does."""
        if not len(mask_edges):
            return np.zeros(256, int)
        is_end = np.arange(len(mask_edges)) % 2
        lengths = np.diff(mask_edges, prepend=mask_edges[0]) * is_end
        # The number of mask pixels before an index is piecewise linear in that index.
        preceding_counts = np.interp(self.boundaries, mask_edges, lengths.cumsum())
        return np.bincount(self.values, np.diff(preceding_counts), 256).round().astype(int)
