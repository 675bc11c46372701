"""Postprocessing of segmentation logits: thresholds, class overlaps, small components and holes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LOGIT_THRESHOLDS = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0)
"""The logits at which operating points are measured. The default, 0, is a probability of 0.5."""
MAX_FILLED_HOLE_LOGIT = 1.0
"""The largest logit of a filled hole, about which the network had no positive evidence."""
ALARM_AREA_QUANTILE = 0.1
_FOUR_CONNECTIVITY = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
"""A resize may separate diagonal neighbors."""


def compute_alarm_area(areas: Sequence[float]) -> float:
    """Compute the false alarm threshold: the `ALARM_AREA_QUANTILE` of nonzero target areas."""
    nonzero_areas = [area for area in areas if area > 0]
    return float(np.quantile(nonzero_areas, ALARM_AREA_QUANTILE)) if nonzero_areas else 0.0


@dataclass(frozen=True)
class MaskPostprocessor:
    """The postprocessing of an anatomy model's logits. Each list has one entry per class."""

    thresholds: list[float] | None = None
    """The logit above which a pixel is positive; 0 if None."""
    rivals: list[list[int]] | None = None
    """The indices of the classes that are mutually exclusive with each class."""
    head_starts: list[float] | None = None
    """Logit offsets, added only to compare mutually exclusive classes at a pixel; 0 if None."""
    speck_areas: list[float] | None = None
    """Connected components below this fraction of the image are removed."""
    hole_areas: list[float] | None = None
    """Holes below this fraction of the image are filled. None uses `speck_areas`."""

    def postprocess_logits(self, logits: np.ndarray) -> np.ndarray:
        """Apply the thresholds, resolve overlaps, remove small components and fill holes.

        Args:
            logits: The network's output, shape [classes, h, w].

        Returns:
            Logits of the same shape, positive inside each class's mask. Those of two mutually
            exclusive classes never sum to more than 0, which any bilinear resize preserves.
        """
        shifted_logits = logits - _to_per_class_array(self.thresholds)
        class_indices = np.flatnonzero((shifted_logits > 0).any((1, 2)))
        if not len(class_indices):
            return shifted_logits
        # Only the classes with a positive pixel change, and each step takes them all at once.
        planes = shifted_logits[class_indices]
        is_exclusive = np.zeros((len(logits), len(logits)), bool)
        for index, others in enumerate(self.rivals or ()):
            is_exclusive[index, others] = True
        offsets = np.float32(self.head_starts or [0] * len(logits))[class_indices]
        min_areas = np.array(self.speck_areas or [0] * len(logits))[class_indices]
        # After removing small components, resolve the overlaps again. Otherwise each would leave
        # a hole in the class that it had displaced.
        while True:
            resolved = _resolve_overlaps(
                planes, is_exclusive[np.ix_(class_indices, class_indices)], offsets
            )
            is_small = _find_small_components(resolved > 0, min_areas)
            if not is_small.any():
                break
            planes[is_small] *= -1
        shifted_logits[class_indices] = resolved
        self._fill_holes(shifted_logits, class_indices, is_exclusive)
        return shifted_logits

    def _fill_holes(
        self, logits: np.ndarray, class_indices: np.ndarray, is_exclusive: np.ndarray
    ) -> None:
        """Fill small holes in place, but never with the pixels of a mutually exclusive class."""
        areas = np.array(self.hole_areas or self.speck_areas or [0] * len(logits))
        holes = _find_small_components(logits[class_indices] <= 0, areas[class_indices])
        for position in np.flatnonzero(holes.any((1, 2))):
            index, is_hole = class_indices[position], holes[position]
            hole_logits = logits[:, is_hole]
            max_logits = -hole_logits[is_exclusive[index]].max(0, initial=-MAX_FILLED_HOLE_LOGIT)
            logits[index, is_hole] = np.where(max_logits > 0, max_logits, hole_logits[index])


def _resolve_overlaps(
    logits: np.ndarray, is_exclusive: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Assign each pixel to at most one of several mutually exclusive classes.

    Args:
        logits: Logits minus the class thresholds, shape [classes, h, w].
        is_exclusive: Whether two classes are mutually exclusive, shape [classes, classes].
        offsets: What is added to each class's logits to compare them.

    Returns:
        Logits of the same shape. Among exclusive classes that are positive at a pixel, only the
        one with the largest logit plus offset stays positive.
    """
    resolved = logits.reshape(len(logits), -1).copy()
    # A logit changes only where its sum with another is positive.
    pixels = np.flatnonzero((resolved > -resolved.max(0)).sum(0, np.uint8) > 1)
    values = resolved.take(pixels, axis=1)
    offset_values = values + offsets[:, None]
    limits = np.maximum(offset_values[:, None] - offset_values, -values)
    limits[~is_exclusive] = np.inf
    resolved[:, pixels] = np.minimum(values, limits.min(1))
    return resolved.reshape(logits.shape)


def _to_per_class_array(values: list[float] | None) -> np.ndarray:
    return np.array(values or 0, np.float32).reshape(-1, 1, 1)


def _find_small_components(masks: np.ndarray, min_areas: np.ndarray) -> np.ndarray:
    """Mark the components of `masks` [classes, h, w] below a fraction of the image, by class."""
    min_pixel_counts = min_areas * masks[0].size
    is_small = np.zeros(masks.shape, bool)
    for index in np.flatnonzero(min_pixel_counts > 1):
        from scipy import ndimage

        labels: np.ndarray = ndimage.label(masks[index], _FOUR_CONNECTIVITY)[0]  # pyright: ignore
        is_small_label = np.bincount(labels.ravel()) < min_pixel_counts[index]
        is_small_label[0] = False
        if is_small_label.any():
            is_small[index] = is_small_label[labels]
    return is_small
