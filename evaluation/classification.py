"""Multi-label classification: average precision and balanced accuracy, pooled over frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .bootstrap import compute_binned_precision, compute_pooled_metric
from .results import Results, compute_mean
from .significance import MetricSamples, estimate_metric

PREVALENCE_BASELINE = "prevalence"
DECISION_THRESHOLD = 0.5
SCORE_BIN_COUNT = 32
MAX_CURVE_POINTS = 100


@dataclass(frozen=True)
class LabelPrediction:
    """One surgery's arrays, each of shape [frames, labels].

    Attributes:
        targets: 0, 1, or NaN where a label is not annotated.
        scores: The predicted probabilities.
    """

    targets: np.ndarray
    scores: np.ndarray


def _compute_precision_at_positives(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute, for each positive frame, the precision of the frames that score at least as high."""
    positive_scores = scores[is_positive]
    true_counts, counts = (
        len(values) - np.searchsorted(np.sort(values), positive_scores)
        for values in (positive_scores, scores)
    )
    return true_counts / counts


def compute_average_precision(targets: np.ndarray, scores: np.ndarray) -> float:
    """Compute one label's uninterpolated average precision; NaN without a positive target."""
    is_annotated = ~np.isnan(targets)
    return compute_mean(
        _compute_precision_at_positives(targets[is_annotated] == 1, scores[is_annotated])
    )


def compute_mean_average_precision(predictions: Sequence[LabelPrediction]) -> float:
    """Pool the frames of `predictions`, and average over the labels that have a positive frame."""
    pooled = pool_predictions(predictions)
    return compute_mean(
        [*map(compute_average_precision, pooled.targets.T, pooled.scores.T, strict=True)]
    )


def pool_predictions(predictions: Sequence[LabelPrediction]) -> LabelPrediction:
    return LabelPrediction(
        np.concatenate([prediction.targets for prediction in predictions]),
        np.concatenate([prediction.scores for prediction in predictions]),
    )


def compute_precision_recall_curve(
    targets: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute recall and precision at up to `MAX_CURVE_POINTS` thresholds, by rising recall."""
    is_annotated = ~np.isnan(targets)
    is_positive, scores = targets[is_annotated] == 1, scores[is_annotated]
    positive_scores = scores[is_positive]
    thresholds, first_indices, counts = np.unique(
        positive_scores, return_index=True, return_counts=True
    )
    precision = _compute_precision_at_positives(is_positive, scores)[first_indices[::-1]]
    recall = counts[::-1].cumsum() / max(1, len(positive_scores))
    point_count = min(MAX_CURVE_POINTS, len(thresholds))
    indices = np.linspace(0, len(thresholds) - 1, point_count).astype(int)
    return recall[indices], precision[indices]


def _count_score_bins(
    targets: np.ndarray, scores: np.ndarray, surgery_indices: np.ndarray, surgery_count: int
) -> np.ndarray:
    """Compute one label's totals [surgeries, 3, bins], as `compute_pooled_metric` defines them."""
    is_annotated = ~np.isnan(targets)
    is_positive, scores = targets[is_annotated] == 1, scores[is_annotated]
    totals = np.zeros((surgery_count, 3, SCORE_BIN_COUNT))
    if not is_positive.any():
        return totals
    levels = np.arange(1, SCORE_BIN_COUNT - 1) / (SCORE_BIN_COUNT - 1)
    thresholds = np.quantile(scores[is_positive], [0, *levels], method="lower")
    bins = len(thresholds) - np.searchsorted(thresholds, scores, side="right")
    cells = surgery_indices[is_annotated] * SCORE_BIN_COUNT + bins

    def count_cells(cells: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        counts = np.bincount(cells, weights, surgery_count * SCORE_BIN_COUNT)
        return counts.reshape(surgery_count, -1)

    totals[:, 1], totals[:, 2] = count_cells(cells), count_cells(cells[is_positive])
    binned_precision = compute_binned_precision(*totals[:, 1:].sum(0))[bins[is_positive]]
    corrections = _compute_precision_at_positives(is_positive, scores) / binned_precision
    totals[:, 0] = count_cells(cells[is_positive], corrections)
    return totals


def _count_decisions(predictions: Sequence[LabelPrediction]) -> np.ndarray:
    """Count the correct and all frames [surgeries, 2, labels, (positive, negative)]."""
    counts = []
    for prediction in predictions:
        is_predicted = prediction.scores >= DECISION_THRESHOLD
        is_target = np.stack([prediction.targets == 1, prediction.targets == 0], -1)
        is_correct = is_target & np.stack([is_predicted, ~is_predicted], -1)
        counts.append([is_correct.sum(0), is_target.sum(0)])
    return np.array(counts, float)


def _add_method_scores(
    results: Results, prefix: str, predictions: Mapping[str, LabelPrediction], labels: Sequence[str]
) -> None:
    surgeries = list(predictions.values())
    pooled = pool_predictions(surgeries)
    indices = np.repeat(np.arange(len(surgeries)), [len(p.targets) for p in surgeries])
    columns = zip(pooled.targets.T, pooled.scores.T, strict=True)
    bins = np.stack([_count_score_bins(*column, indices, len(surgeries)) for column in columns], 2)
    decisions = _count_decisions(surgeries)
    decisions[:, :, ~decisions[:, 1].any(0).all(-1)] = 0  # a label needs frames of both values
    totals = {"map": bins, "balanced_accuracy": decisions.reshape(len(surgeries), 2, -1)}
    totals |= {f"ap/{label}": bins[:, :, [index]] for index, label in enumerate(labels)}
    totals |= {f"balanced_accuracy/{name}": decisions[:, :, i] for i, name in enumerate(labels)}
    for name, values in totals.items():
        results.metrics[prefix + name] = float(compute_pooled_metric(values))
    results.add_totals(prefix, predictions, totals)


def _compute_ap_columns(results: Results, key: str) -> dict[str, float]:
    """Return the table columns of an average precision and its 95% interval."""
    if key not in results.by_case:
        return {"ap": np.nan}
    totals = np.array(list(results.by_case[key].values()))
    estimate = estimate_metric(MetricSamples([totals], True, bounds=(0, 1)))
    return {"ap": estimate.mean, "low": estimate.low, "high": estimate.high}


def score_label_predictions(
    predictions: Mapping[str, LabelPrediction], labels: Sequence[str]
) -> Results:
    """Score `predictions` by surgery name, beside a baseline that gives every frame one score."""
    results = Results()
    constant = {
        name: LabelPrediction(prediction.targets, np.zeros_like(prediction.scores))
        for name, prediction in predictions.items()
    }
    _add_method_scores(results, "test/", predictions, labels)
    _add_method_scores(results, f"test/{PREVALENCE_BASELINE}/", constant, labels)
    pooled, metrics = pool_predictions(list(predictions.values())), results.metrics
    for label, column, scores in zip(labels, pooled.targets.T, pooled.scores.T, strict=True):
        for recall, precision in np.transpose(compute_precision_recall_curve(column, scores)):
            results.add_row("precision_recall", label=label, recall=recall, precision=precision)
        results.add_row(
            "labels",
            label=label,
            **_compute_ap_columns(results, f"test/ap/{label}"),
            prevalence=compute_mean(column),
            balanced_accuracy=metrics[f"test/balanced_accuracy/{label}"],
            positives=int((column == 1).sum()),
            annotated=int((~np.isnan(column)).sum()),
        )
    results.add_row(
        "labels",
        label="mean",
        **_compute_ap_columns(results, "test/map"),
        prevalence=metrics[f"test/{PREVALENCE_BASELINE}/map"],
        balanced_accuracy=metrics["test/balanced_accuracy"],
    )
    for name, prediction in predictions.items():
        score = compute_mean_average_precision([prediction])
        results.add_row("per_video", case=name, frames=len(prediction.targets), map=score)
    return results
