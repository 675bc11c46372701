"""Segmentation errors by surgery, mask size, confused class and logit threshold."""

import math
from collections.abc import Sequence

import numpy as np

from ..processing.mask_postprocessing import LOGIT_THRESHOLDS
from .confusion import PREDICTED_CLASS_PREFIX
from .masks import PixelCounts, compute_iou, detect_false_alarms
from .results import Rows, compute_mean, safe_divide

SIZE_CATEGORIES = ("small", "medium", "large")
NO_CLASS_LABEL = "no class"


def _filter_by_class(pixel_counts: Sequence[PixelCounts], class_name: str) -> list[PixelCounts]:
    return [row for row in pixel_counts if row.structure == class_name]


def _compute_iou_and_false_alarms(
    rows: Sequence[PixelCounts], counts: Sequence[Sequence[int]]
) -> dict[str, float]:
    table = np.array(counts).reshape(-1, 4)
    tp, fp, fn, _ = table.T
    false_alarm_count = int(detect_false_alarms(table, [row.alarm_area for row in rows]).sum())
    absent_count = int((tp + fn == 0).sum())
    return {
        "iou": compute_mean(compute_iou(tp, fp, fn)),
        "false_alarms": false_alarm_count,
        "absent_images": absent_count,
    }


def score_by_surgery(pixel_counts: Sequence[PixelCounts], classes: Sequence[str]) -> Rows:
    """Score each surgery, in ascending order of the mean IoU over the classes present in it."""
    rows_by_surgery: dict[str, list[PixelCounts]] = {}
    for row in pixel_counts:
        rows_by_surgery.setdefault(row.surgery, []).append(row)
    table = []
    for surgery, rows in rows_by_surgery.items():
        ious = {}
        for name in classes:
            class_rows = _filter_by_class(rows, name)
            class_counts = [row.counts for row in class_rows]
            ious[f"iou/{name}"] = _compute_iou_and_false_alarms(class_rows, class_counts)["iou"]
        scores = _compute_iou_and_false_alarms(rows, [row.counts for row in rows])
        scores["iou"] = compute_mean([*ious.values()])
        image_count = len({row.image for row in rows})
        table.append({"surgery": surgery, "images": image_count} | scores | ious)
    return sorted(table, key=lambda row: np.nan_to_num(row["iou"], nan=np.inf))


def score_by_mask_size(pixel_counts: Sequence[PixelCounts], classes: Sequence[str]) -> Rows:
    """Compute each class's IoU for each tertile of target mask area."""
    table = []
    for name in classes:
        counts = np.array([row.counts for row in _filter_by_class(pixel_counts, name)]).reshape(
            -1, 4
        )
        tp, fp, fn, _ = counts.T
        areas = (tp + fn) / counts.sum(1)
        order = [index for index in np.argsort(areas, kind="stable") if areas[index] > 0]
        for size, indices in zip(
            SIZE_CATEGORIES, np.array_split(order, len(SIZE_CATEGORIES)), strict=True
        ):
            if len(indices):
                size_columns = {
                    "images": len(indices),
                    "median_area": float(np.median(areas[indices])),
                }
                iou = compute_mean(compute_iou(tp, fp, fn)[indices])
                table.append({"structure": name, "size": size} | size_columns | {"iou": iou})
    return table


def compute_confusion_table(pixel_counts: Sequence[PixelCounts], classes: Sequence[str]) -> Rows:
    """Compute the fraction of each class's target pixels predicted as each class, or as none."""
    table = []
    for name in classes:
        rows = [row for row in _filter_by_class(pixel_counts, name) if row.taken_for]
        target_pixel_count = sum(row.counts[0] + row.counts[2] for row in rows)
        if target_pixel_count:
            fractions = {
                PREDICTED_CLASS_PREFIX + predicted_class: sum(
                    (row.taken_for or {}).get(predicted_class, 0) for row in rows
                )
                / target_pixel_count
                for predicted_class in (*classes, NO_CLASS_LABEL)
            }
            table.append({"structure": name} | fractions)
    return table


def score_by_threshold(pixel_counts: Sequence[PixelCounts], classes: Sequence[str]) -> Rows:
    """Compute each class's IoU and false alarms at each of `LOGIT_THRESHOLDS`."""
    table = []
    for name in classes:
        rows = [row for row in _filter_by_class(pixel_counts, name) if row.at_thresholds]
        for index, logit in enumerate(LOGIT_THRESHOLDS if rows else ()):
            scores = _compute_iou_and_false_alarms(
                rows, [(row.at_thresholds or [])[index] for row in rows]
            )
            rate = float(safe_divide(scores["false_alarms"], scores["absent_images"]))
            threshold = {"logit": logit, "probability": 1 / (1 + math.exp(-logit))}
            table.append({"structure": name} | threshold | scores | {"false_alarm_rate": rate})
    return table


def select_operating_point(curve: Rows, max_rate: float) -> dict[str, float]:
    """Select the lowest logit threshold >= 0 whose false alarm rate is within `max_rate`.

    The rate must hold with one more false alarm than was observed. It then holds in expectation
    on new images from the same distribution, not only on those that selected the threshold.

    Args:
        curve: One class's rows of `score_by_threshold`.
        max_rate: Maximum fraction of false alarms among the images without the class.

    Returns:
        The selected row or, if none qualifies, the row with the fewest false alarms.
    """
    candidates = [row for row in curve if row["logit"] >= 0]
    max_false_alarms = math.floor(max_rate * (candidates[0]["absent_images"] + 1)) - 1
    return min(candidates, key=lambda row: max(row["false_alarms"], max_false_alarms))
