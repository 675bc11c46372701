"""Box IoU, as in the paper's comparison of annotators and models."""

from collections.abc import Mapping

import numpy as np

from .results import compute_mean, compute_sample_sd, safe_divide


def compute_union_iou(first_boxes: np.ndarray, second_boxes: np.ndarray) -> float:
    """Compute the IoU of the unions of two sets of boxes.

    Args:
        first_boxes: Rows of (left, top, right, bottom), shape [n, 4].
        second_boxes: Rows of (left, top, right, bottom), shape [m, 4].

    Returns:
        The IoU, or NaN if both sets are empty.
    """
    corners = np.concatenate([first_boxes, second_boxes])
    if not len(corners):
        return np.nan
    x_edges = np.unique(corners[:, ::2])
    y_edges = np.unique(corners[:, 1::2])
    covered = np.zeros((2, len(y_edges) - 1, len(x_edges) - 1), bool)
    for cells, boxes in zip(covered, (first_boxes, second_boxes), strict=True):
        columns = np.searchsorted(x_edges, boxes[:, ::2])
        rows = np.searchsorted(y_edges, boxes[:, 1::2])
        for (left, right), (top, bottom) in zip(columns, rows, strict=True):
            cells[top:bottom, left:right] = True
    cell_areas = np.outer(np.diff(y_edges), np.diff(x_edges))
    return float(safe_divide(cell_areas[covered.all(0)].sum(), cell_areas[covered.any(0)].sum()))


def score_boxes(
    target_boxes: Mapping[str, np.ndarray], predicted_boxes: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Compute the mean box IoU of one annotator or model.

    An image with neither target nor predicted boxes has no IoU and counts as `rightly_empty`.

    Args:
        target_boxes: Boxes of shape [n, 4] by image name.
        predicted_boxes: Boxes of shape [m, 4] for each image in `target_boxes`.
    """
    ious = np.array(
        [compute_union_iou(boxes, predicted_boxes[image]) for image, boxes in target_boxes.items()]
    )
    return {
        "iou": compute_mean(ious),
        "iou_sd": compute_sample_sd(ious),
        "images_scored": int((~np.isnan(ious)).sum()),
        "rightly_empty": int(np.isnan(ious).sum()),
        "false_boxes": sum(
            len(predicted_boxes[image]) > 0 and not len(boxes)
            for image, boxes in target_boxes.items()
        ),
    }
