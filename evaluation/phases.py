"""Phase recognition metrics, strict or as in Cholec80's legacy "relaxed" script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from ..core.records import find_phase_boundaries_s
from ..processing.timelines import UNLABELLED
from .bootstrap import compute_pooled_metric, stack_sums_and_counts
from .results import (
    Rows,
    compute_mean,
    compute_mean_along_axis,
    compute_sample_sd,
    format_sd_key,
    safe_divide,
)
from .segments import (
    IOU_THRESHOLDS_PERCENT,
    Segments,
    compute_edit_score,
    compute_transition_delays_s,
    count_matched_segments,
)

RELAXED_WINDOW_S = 10


PER_PHASE_METRICS = ("jaccard", "precision", "recall", "f1")
RELAXED_METRICS = ("accuracy", "jaccard", "precision", "recall")


@dataclass(frozen=True)
class PhaseScores:
    """The scores of one method's phase predictions."""

    summary: dict[str, float]
    by_phase: Rows
    by_video: Rows
    by_video_and_phase: Rows
    confusion: np.ndarray
    """Confusion matrix in seconds, shape [target phases, predicted phases]."""
    totals: dict[str, np.ndarray]
    """Sums and counts of shape [videos, 2, groups] by metric, including per-phase metrics."""


def _compute_relaxed_matches(
    target: np.ndarray, predicted: np.ndarray, phase_count: int
) -> np.ndarray:
    """Compute which seconds the legacy script counts as correct, including its indexing bug."""
    difference = predicted - target
    for start, end in pairwise(find_phase_boundaries_s(target)):
        segment = difference[start:end]
        phase = target[start]
        window_s = min(RELAXED_WINDOW_S, len(segment))
        first_window = segment[:window_s]
        last_window = segment[-window_s:]
        first_window[np.isin(first_window, (-1, -2) if phase >= phase_count - 2 else -1)] = 0
        # The script tests the last window but zeroes the first. Published results include this bug.
        first_window[np.isin(last_window, (1, 2) if phase >= phase_count - 4 else 1)] = 0
    return (difference == 0) & (predicted != UNLABELLED)


def compute_accuracy(is_correct: np.ndarray) -> float:
    """Compute one surgery's accuracy over its labeled seconds; NaN if there are none."""
    return float(safe_divide(is_correct.sum(), len(is_correct)))


def _compute_per_phase_scores(
    target: np.ndarray, predicted: np.ndarray, is_correct: np.ndarray, phase_count: int
) -> np.ndarray:
    """Compute one video's scores, shape [PER_PHASE_METRICS, phases]; NaN for absent phases."""
    target_s = np.bincount(target, minlength=phase_count)
    valid_predictions = predicted[predicted != UNLABELLED]
    predicted_s = np.bincount(valid_predictions, minlength=phase_count)
    intersection_s = np.bincount(target[target == predicted], minlength=phase_count)
    # A relaxed match counts for both its target and its predicted phase.
    correct_s = np.bincount(target[is_correct], minlength=phase_count) + np.bincount(
        predicted[is_correct], minlength=phase_count
    )
    denominators = [
        target_s + predicted_s - intersection_s,
        predicted_s,
        target_s,
        (target_s + predicted_s) / 2,
    ]
    return np.where(
        target_s > 0, safe_divide(correct_s - intersection_s, denominators).clip(max=1), np.nan
    )


def _compute_segment_scores(
    target: np.ndarray, predicted: np.ndarray, phases: Sequence[str]
) -> tuple[dict[str, float], np.ndarray]:
    """Compute one video's segment metrics, and the counts for pooling F1 over videos.

    The counts are twice the matches at each IoU threshold, then the number of target and
    predicted segments.
    """
    target_segments = Segments.from_labels(target).drop_background(phases)
    predicted_segments = Segments.from_labels(predicted).drop_background(phases)
    counts = np.append(
        2 * count_matched_segments(target_segments, predicted_segments),
        len(target_segments) + len(predicted_segments),
    )
    delays_s = compute_transition_delays_s(Segments.from_labels(target), predicted)
    f1_scores = {
        f"f1_at_{percent}": float(safe_divide(count, counts[-1]))
        for percent, count in zip(IOU_THRESHOLDS_PERCENT, counts[:-1], strict=True)
    }
    scores = {
        "edit": compute_edit_score(target_segments, predicted_segments),
        **f1_scores,
        "segments": len(predicted_segments),
    }
    return scores | {
        "delay_s": compute_mean(delays_s),
        "missed_changes": compute_mean(np.isnan(delays_s)),
    }, counts


def _compute_mean_and_sd(key: str, values: ArrayLike) -> dict[str, float]:
    return {key: compute_mean(values), format_sd_key(key): compute_sample_sd(values)}


def score_phases(
    videos: Mapping[str, tuple[np.ndarray, np.ndarray]],
    phases: Sequence[str],
    relaxed: bool = False,
    include_segment_metrics: bool = True,
) -> PhaseScores:
    """Score phase predictions, excluding unlabeled seconds.

    Args:
        videos: Target and predicted phase indices by video name, each of shape [seconds].
        phases: Phase names, in index order.
        relaxed: Whether to apply the legacy script's tolerance at phase boundaries.
        include_segment_metrics: Whether to compute edit score, segment F1 and transition
            delays, which require a row for every second.
    """
    phase_count = len(phases)
    by_video = []
    by_video_and_phase = []
    score_tables = []
    confusion = np.zeros((phase_count, phase_count), int)
    segment_counts = np.zeros((len(videos), len(IOU_THRESHOLDS_PERCENT) + 1))
    for video_index, (name, (target, predicted)) in enumerate(videos.items()):
        is_labeled = target != UNLABELLED
        target = target[is_labeled].astype(int)
        predicted = predicted[is_labeled].astype(int)
        is_correct = (
            _compute_relaxed_matches(target, predicted, len(phases))
            if relaxed and len(target)
            else target == predicted
        )
        score_tables.append(_compute_per_phase_scores(target, predicted, is_correct, phase_count))
        row = {"case": name, "accuracy": compute_accuracy(is_correct)}
        row |= zip(
            PER_PHASE_METRICS,
            compute_mean_along_axis(score_tables[-1], axis=1).tolist(),
            strict=True,
        )
        if include_segment_metrics and len(target):
            scores, segment_counts[video_index] = _compute_segment_scores(target, predicted, phases)
            row |= scores
        by_video.append(row)
        for phase, seconds in zip(*np.unique(target, return_counts=True), strict=True):
            phase_scores = dict(
                zip(PER_PHASE_METRICS, score_tables[-1][:, phase].tolist(), strict=True)
            )
            row_keys = {"case": name, "phase": phases[phase], "seconds": int(seconds)}
            by_video_and_phase.append(row_keys | phase_scores)
        has_prediction = predicted != UNLABELLED
        confusion += np.bincount(
            target[has_prediction] * phase_count + predicted[has_prediction],
            minlength=phase_count * phase_count,
        ).reshape(phase_count, phase_count)
    summary: dict[str, float] = {}
    totals = {}
    for key in dict.fromkeys(key for row in by_video for key in row if key != "case"):
        values = [row.get(key, np.nan) for row in by_video]
        summary |= _compute_mean_and_sd(key, values)
        totals[key] = stack_sums_and_counts(values)
    by_phase: Rows = [{"phase": phase} for phase in phases]
    for key, table in zip(
        PER_PHASE_METRICS, np.array(score_tables).transpose(1, 0, 2), strict=True
    ):
        totals[key] = stack_sums_and_counts(table)
        # Average over videos first, then over phases.
        summary[key] = float(compute_pooled_metric(totals[key]))
        for row, values in zip(by_phase, table.T, strict=True):
            row |= _compute_mean_and_sd(key, values)
            totals[f"{key}/{row['phase']}"] = stack_sums_and_counts(values)
    summary["undefined_precisions"] = sum(
        math.isnan(phase_row["precision"]) for phase_row in by_video_and_phase
    )
    for index, percent in enumerate(IOU_THRESHOLDS_PERCENT if include_segment_metrics else ()):
        key = f"f1_at_{percent}_pooled"
        totals[key] = stack_sums_and_counts(segment_counts[:, index], segment_counts[:, -1])
        summary[key] = float(compute_pooled_metric(totals[key]))
    return PhaseScores(summary, by_phase, by_video, by_video_and_phase, confusion, totals)


def compute_relaxed_summary(
    videos: Mapping[str, tuple[np.ndarray, np.ndarray]], phases: Sequence[str]
) -> dict[str, float]:
    """Compute the metrics that the legacy script prints, with their SDs over videos."""
    summary = score_phases(videos, phases, relaxed=True, include_segment_metrics=False).summary
    return {
        key: value for key, value in summary.items() if key.removesuffix("_sd") in RELAXED_METRICS
    }
