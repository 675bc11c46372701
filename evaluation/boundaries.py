"""Boundary metrics of one mask: normalized surface Dice (NSD) and 95% Hausdorff distance."""

import math

import numpy as np

from ..processing.run_length_encoding import RunLengthLabels, intersect_masks, list_mask_pixels

DEFAULT_NSD_TOLERANCE_PX = 5.0
HAUSDORFF_PERCENTILE = 95
BoundaryScores = tuple[float, float]
"""The NSD, and the HD95 in pixels."""


def find_border_pixels(mask_edges: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Find the row and column [pixels, 2] of a mask minus its 4-neighbor erosion.

    Args:
        mask_edges: The mask, as `find_mask_edges` gives it.
        shape: The image's height and width. Pixels outside the image are background.
    """
    height, width = shape
    row_starts = width * np.arange(height)[:, None]
    inner_columns = (row_starts + np.array([1, max(1, width - 1)])).ravel()
    shifted = [mask_edges + offset for offset in (0, -1, 1, -width, width)]
    eroded = intersect_masks([*shifted, inner_columns])
    # The erosion lies inside the mask, so the merged edges delimit their difference.
    border_edges = np.sort(np.concatenate([mask_edges, eroded]))
    return np.stack(np.divmod(list_mask_pixels(border_edges), width), axis=1)


def compute_boundary_scores(
    mask_edges: np.ndarray,
    labels: RunLengthLabels,
    label_states: np.ndarray,
    tolerance_px: float,
) -> BoundaryScores:
    """Score a prediction of a class that is present in the image.

    An empty prediction has an NSD of 0, and the image's diagonal as its HD95.

    Args:
        mask_edges: The predicted mask, as `find_mask_edges` gives it.
        labels: The label map, of the same size.
        label_states: State of the class at each label value, shape [256]: 1 present, 0 absent,
            -1 ignored. Ignored pixels are removed from the prediction.
        tolerance_px: The largest distance at which a border pixel counts as correct.
    """
    from scipy.spatial import KDTree

    mask_edges = intersect_masks([mask_edges, labels.select_mask(label_states >= 0)])
    predicted = find_border_pixels(mask_edges, labels.shape)
    if not len(predicted):
        return 0.0, math.hypot(*labels.shape)
    target = find_border_pixels(labels.select_mask(label_states == 1), labels.shape)
    distances = [
        np.asarray(KDTree(others, 32, compact_nodes=False, balanced_tree=False).query(pixels)[0])
        for pixels, others in ((predicted, target), (target, predicted))
    ]
    nsd = np.mean(np.concatenate(distances) <= tolerance_px)
    return float(nsd), float(max(np.percentile(d, HAUSDORFF_PERCENTILE) for d in distances))
