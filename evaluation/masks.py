"""Segmentation metrics, computed from per-image counts and so independent of batching."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..processing.run_length_encoding import RunLengthLabels
from .boundaries import BoundaryScores
from .results import (
    Results,
    compute_mean,
    compute_mean_along_axis,
    compute_sample_sd,
    format_sd_key,
    safe_divide,
)

MASK_METRIC_NAMES = ("f1", "iou", "precision", "recall", "specificity")
BOUNDARY_METRIC_NAMES = ("nsd", "hd95_px")
ConfusionCounts = tuple[int, int, int, int]
"""True positives, false positives, false negatives, true negatives."""


@dataclass(frozen=True)
class PixelCounts:
    """Confusion counts of one class in one image, over the annotated pixels."""

    image: str
    surgery: str
    fold: int
    structure: str
    counts: ConfusionCounts
    alarm_area: float
    """Fraction of the image that a prediction must exceed to be a false alarm."""
    at_thresholds: list[ConfusionCounts] | None = None
    """Counts at each of `LOGIT_THRESHOLDS`, at the model's resolution."""
    taken_for: dict[str, int] | None = None
    """Number of target pixels predicted as each class, and as no class."""
    boundary: BoundaryScores | None = None
    """The boundary scores, if the class is present and they were computed."""


def count_pixels(
    mask_edges: np.ndarray, labels: RunLengthLabels, label_states: np.ndarray
) -> ConfusionCounts:
    """Compute the confusion counts of one class in one image.

    Args:
        mask_edges: The predicted mask, as `find_mask_edges` gives it.
        labels: The label map, of the same size.
        label_states: State of the class at each label value, shape [256]: 1 present, 0 absent,
            -1 ignored.
    """
    predicted_counts = labels.count_inside(mask_edges)
    present = label_states == 1
    absent = label_states == 0
    unpredicted_counts = labels.totals - predicted_counts
    tp = predicted_counts @ present
    fp = predicted_counts @ absent
    fn = unpredicted_counts @ present
    tn = unpredicted_counts @ absent
    return int(tp), int(fp), int(fn), int(tn)


def compute_iou(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> np.ndarray:
    """Compute the per-image IoU, which is NaN where the class is absent."""
    return np.where(tp + fn > 0, safe_divide(tp, tp + fp + fn), np.nan)


def compute_image_scores(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute `MASK_METRIC_NAMES` per row of `counts` [n, 4]; NaN where the class is absent."""
    tp, fp, fn, tn = counts.T
    values = (
        safe_divide(2 * tp, 2 * tp + fp + fn),
        compute_iou(tp, fp, fn),
        safe_divide(tp, tp + fp),
        safe_divide(tp, tp + fn),
        safe_divide(tn, tn + fp),
    )
    return {
        name: np.where(tp + fn > 0, scores, np.nan)
        for name, scores in zip(MASK_METRIC_NAMES, values, strict=True)
    }


def detect_false_alarms(counts: np.ndarray, alarm_areas: Sequence[float]) -> np.ndarray:
    """Flag rows of `counts` [n, 4] with an absent class predicted on over `alarm_areas`."""
    tp, fp, fn, _ = counts.T
    return (tp + fn == 0) & (safe_divide(fp, counts.sum(1)) > alarm_areas)


def list_surgery_names(pixel_counts: Sequence[PixelCounts]) -> list[str]:
    return sorted({row.surgery for row in pixel_counts})


def compute_surgery_totals(
    pixel_counts: Sequence[PixelCounts],
    classes: Sequence[str],
    sums: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Accumulate a metric's terms by surgery and class.

    Args:
        pixel_counts: One row per image and class.
        classes: Class names, in output order.
        sums: Each row's term of the numerator, shape [rows].
        counts: Each row's term of the denominator, shape [rows].

    Returns:
        Totals of shape [surgeries, 2, classes], sorted by surgery name.
    """
    surgery_indices = {name: index for index, name in enumerate(list_surgery_names(pixel_counts))}
    indices = (
        [surgery_indices[row.surgery] for row in pixel_counts],
        [classes.index(row.structure) for row in pixel_counts],
    )
    totals = np.zeros((2, len(surgery_indices), len(classes)))
    for table, terms in zip(totals, (sums, counts), strict=True):
        np.add.at(table, tuple(np.array(indices, int)), terms)
    return totals.transpose(1, 0, 2)


def compute_whole_image_baseline_totals(
    pixel_counts: Sequence[PixelCounts], classes: Sequence[str]
) -> np.ndarray:
    """Compute the IoU totals of predicting every pixel, where IoU is the target's area fraction."""
    tp, fp, fn, tn = np.array([row.counts for row in pixel_counts]).reshape(-1, 4).T
    return compute_surgery_totals(
        pixel_counts, classes, (tp + fn) / (tp + fp + fn + tn), tp + fn > 0
    )


def _summarize_scores(scores: Mapping[str, np.ndarray], is_class: np.ndarray) -> dict[str, float]:
    row = {}
    for key, values in scores.items():
        row[key] = compute_mean(values[is_class])
        row[format_sd_key(key)] = compute_sample_sd(values[is_class])
    return row


def _collect_boundary_scores(
    pixel_counts: Sequence[PixelCounts], present: np.ndarray
) -> dict[str, np.ndarray]:
    """Return `BOUNDARY_METRIC_NAMES` per row, or nothing unless every present class has them."""
    values = np.array([row.boundary or (np.nan, np.nan) for row in pixel_counts]).reshape(-1, 2)
    is_complete = not np.isnan(values[present]).any()
    return dict(zip(BOUNDARY_METRIC_NAMES, values.T, strict=True)) if is_complete else {}


def score_masks(pixel_counts: Sequence[PixelCounts], classes: Sequence[str]) -> Results:
    """Compute the segmentation metrics, and the tables `structures`, `boundaries`, `per_image`."""
    results = Results()
    structures = np.array([row.structure for row in pixel_counts])
    counts = np.array([row.counts for row in pixel_counts]).reshape(-1, 4)
    (tp, fp, fn, _) = counts.T
    present = tp + fn > 0
    overlap_scores = compute_image_scores(counts)
    boundary_scores = {"dice": overlap_scores["f1"]} | _collect_boundary_scores(
        pixel_counts, present
    )
    scores = overlap_scores | boundary_scores
    alarms = detect_false_alarms(counts, [row.alarm_area for row in pixel_counts])
    for name in classes:
        is_class = structures == name
        row: dict[str, float] = {"images": int((is_class & present).sum())}
        row |= _summarize_scores(overlap_scores, is_class)
        row["iou_pooled"] = float(safe_divide(tp[is_class].sum(), (tp + fp + fn)[is_class].sum()))
        row["false_alarms"] = int(alarms[is_class].sum())
        row["absent_images"] = int((is_class & ~present).sum())
        row["false_alarm_rate"] = float(safe_divide(row["false_alarms"], row["absent_images"]))
        boundary_row = _summarize_scores(boundary_scores, is_class)
        boundary_row["empty_predictions"] = int((is_class & present & (tp + fp == 0)).sum())
        results.add_row("structures", structure=name, **row)
        results.add_row("boundaries", structure=name, **boundary_row)
        results.metrics |= {f"test/{key}/{name}": v for key, v in (row | boundary_row).items()}
    for key in (*scores, "iou_pooled"):
        class_scores = [results.metrics[f"test/{key}/{name}"] for name in classes]
        results.metrics[f"test/{key}"] = float(compute_mean_along_axis(class_scores))
    results.metrics |= {
        "test/false_alarms": int(alarms.sum()),
        "test/absent_images": int((~present).sum()),
        "test/false_alarm_rate": float(safe_divide(alarms.sum(), (~present).sum())),
    }
    terms = {key: (np.nan_to_num(values), ~np.isnan(values)) for key, values in scores.items()}
    terms |= {"iou_pooled": (tp, tp + fp + fn), "false_alarm_rate": (alarms, ~present)}
    totals = {}
    for key, (numerators, denominators) in terms.items():
        totals[key] = compute_surgery_totals(pixel_counts, classes, numerators, denominators)
        totals |= {f"{key}/{name}": totals[key][..., [index]] for index, name in enumerate(classes)}
    totals["false_alarm_rate"] = totals["false_alarm_rate"].sum(-1, keepdims=True)
    results.add_totals("test/", list_surgery_names(pixel_counts), totals)
    results.tables["per_image"] = [
        {"image": row.image, "surgery": row.surgery, "fold": row.fold, "structure": row.structure}
        | dict(zip(("tp", "fp", "fn", "tn"), row.counts, strict=True))
        | {key: float(values[index]) for key, values in overlap_scores.items()}
        | {"false_alarm": None if present[index] else int(alarms[index])}
        | {key: float(values[index]) for key, values in boundary_scores.items()}
        for index, row in enumerate(pixel_counts)
    ]
    return results
