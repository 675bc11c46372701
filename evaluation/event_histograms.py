"""The anticipation baselines of Rivoir et al. 2020, from a histogram over relative time.

MeanHist stretches the histogram to the mean training duration. OracleHist stretches it to the
surgery's true duration, so it is offline.
"""

from collections.abc import Sequence

import numpy as np

from ..processing.anticipation import NEVER_S, compute_targets_min, compute_time_to_event_s
from .results import safe_divide

MEAN_HISTOGRAM = "mean-hist"
ORACLE_HISTOGRAM = "oracle-hist"
BIN_COUNT = 1000
MAX_THRESHOLD_COUNT = 64
MAX_TUNING_SECONDS = 20_000
"""Thresholds are selected on about this many evenly spaced training seconds."""

PresentRanges = list[list[list[list[int]]]]
"""For each event and horizon, the [start, stop) ranges of the bins that count as present."""


def _predict_seconds(
    is_present: np.ndarray, seconds: np.ndarray, durations_s: np.ndarray | float
) -> np.ndarray:
    """Predict the time to event [seconds, columns] from the present bins [BIN_COUNT, columns]."""
    positions = seconds * BIN_COUNT / durations_s
    bins = np.minimum(positions.astype(int), BIN_COUNT)
    bins_ahead = compute_time_to_event_s(np.pad(is_present, ((0, 1), (0, 0))))[bins]
    ahead_s = (bins_ahead - (positions % 1)[:, None]) * np.reshape(durations_s, (-1, 1)) / BIN_COUNT
    return np.where(bins_ahead == NEVER_S, NEVER_S, ahead_s.clip(0))


def fit_present_ranges(
    method: str, presence: Sequence[np.ndarray], horizons_min: Sequence[float]
) -> PresentRanges:
    """Threshold each event's histogram where the training wMAE of a horizon is lowest.

    Args:
        method: `MEAN_HISTOGRAM` or `ORACLE_HISTOGRAM`.
        presence: For each training surgery, booleans of shape [seconds, events].
        horizons_min: The horizons.
    """
    lengths = np.array([len(rows) for rows in presence])
    histograms = np.zeros((BIN_COUNT, presence[0].shape[1]), int)
    for rows in presence:
        np.add.at(histograms, np.arange(len(rows)) * BIN_COUNT // len(rows), rows)
    sample = slice(None, None, 1 + lengths.sum() // MAX_TUNING_SECONDS)
    seconds = np.concatenate([np.arange(length) for length in lengths])[sample]
    durations_s = lengths.repeat(lengths)[sample] if method == ORACLE_HISTOGRAM else lengths.mean()
    time_to_event_s = np.concatenate([*map(compute_time_to_event_s, presence)])[sample]
    ranges: PresentRanges = []
    for histogram, target_s in zip(histograms.T, time_to_event_s.T, strict=True):
        thresholds = np.unique(np.linspace(0, histogram.max(), MAX_THRESHOLD_COUNT).astype(int))
        candidates = histogram[:, None] > thresholds
        predicted_min = _predict_seconds(candidates, seconds, durations_s) / 60
        ranges.append([])
        targets = compute_targets_min(target_s, horizons_min).T
        for horizon, target in zip(horizons_min, targets, strict=True):
            regions = np.array([(target > 0) & (target < horizon), target >= horizon])
            weights = np.nan_to_num(safe_divide(regions, regions.sum(1, keepdims=True))).sum(0)
            errors = weights @ np.abs(np.minimum(predicted_min, horizon) - target[:, None])
            changes = np.diff(candidates[:, errors.argmin()], prepend=False, append=False)
            ranges[-1].append(np.flatnonzero(changes).reshape(-1, 2).tolist())
    return ranges


def predict_from_ranges(
    ranges: PresentRanges, horizons_min: Sequence[float], second_count: int, duration_s: float
) -> np.ndarray:
    """Predict minutes [second_count, events, horizons], with the bins stretched to `duration_s`."""
    is_present = np.zeros((BIN_COUNT, len(ranges), len(horizons_min)), bool)
    for event, horizon in np.ndindex(is_present.shape[1:]):
        for start, stop in ranges[event][horizon]:
            is_present[start:stop, event, horizon] = True
    predicted_s = _predict_seconds(
        is_present.reshape(BIN_COUNT, -1), np.arange(second_count), duration_s
    )
    return np.minimum(predicted_s.reshape(second_count, len(ranges), -1) / 60, horizons_min)
