"""The errors of anticipation (Rivoir et al. 2020), pooled over seconds and averaged by class."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..processing.anticipation import EVENT_GROUPS, compute_targets_min, format_horizon
from .bootstrap import compute_pooled_metric
from .results import Results, compute_mean, safe_divide

ERROR_NAMES = ("wmae", "inmae", "outmae", "pmae", "emae")
TRUE_TIME_BIN_COUNT = 10


@dataclass(frozen=True)
class EventPrediction:
    """One surgery's targets and predictions.

    Attributes:
        events: The names of the tools and phases.
        time_to_event_s: The targets, without a horizon, shape [seconds, events].
        minutes: The predictions, shape [seconds, events, horizons].
    """

    events: Sequence[str]
    time_to_event_s: np.ndarray
    minutes: np.ndarray


def sum_errors(
    target: np.ndarray, predicted: np.ndarray, horizon: np.ndarray | float
) -> np.ndarray:
    """Sum the absolute errors over the first axis, in the regions of inMAE, outMAE, pMAE and eMAE.

    Returns:
        The sums and the counts, shape [2, ..., 4].
    """
    errors = np.abs(predicted - target)
    regions = (
        (target > 0) & (target < horizon),
        target >= horizon,
        (predicted > horizon / 10) & (predicted < horizon * 9 / 10),
        (target > 0) & (target < horizon / 10),
    )
    return np.stack([[(errors * region).sum(0), region.sum(0)] for region in regions], -1)


def compute_weighted_mae(sums_and_counts: np.ndarray) -> np.ndarray:
    """Compute wMAE [...] from a result of `sum_errors`. It is NaN if a region has no second."""
    return safe_divide(*sums_and_counts[..., :2]).mean(-1)


def _sum_surgery_errors(
    predictions: Collection[EventPrediction], horizons_min: Sequence[float]
) -> tuple[list[str], np.ndarray]:
    """Return the events of all surgeries, and totals [surgeries, 2, events, horizons, regions]."""
    events = list(dict.fromkeys(event for prediction in predictions for event in prediction.events))
    totals = np.zeros((len(predictions), 2, len(events), len(horizons_min), 4))
    for surgery_totals, prediction in zip(totals, predictions, strict=True):
        targets = compute_targets_min(prediction.time_to_event_s, horizons_min)
        surgery_totals[:, [*map(events.index, prediction.events)]] = sum_errors(
            targets, prediction.minutes, np.array(horizons_min)
        )
    return events, totals


def compute_mean_weighted_mae(
    predictions: Collection[EventPrediction], horizons_min: Sequence[float]
) -> float:
    """Compute the mean wMAE over all events and horizons, which is the validation metric."""
    totals = _sum_surgery_errors(predictions, horizons_min)[1]
    return compute_mean(compute_weighted_mae(totals.sum(0)))


def _split_by_error(totals: np.ndarray) -> dict[str, np.ndarray]:
    """Convert totals [surgeries, 2, events, regions] to each error's [surgeries, 2, groups]."""
    has_both_regions = totals[:, 1, :, :2].any(0).all(-1)
    weighted = (totals[..., :2] * has_both_regions[:, None]).reshape(len(totals), 2, -1)
    return dict(zip(ERROR_NAMES, (weighted, *np.moveaxis(totals, -1, 0)), strict=True))


def _compute_pooled_errors(totals: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: float(compute_pooled_metric(values)) for name, values in totals.items()}


def add_anticipation_scores(
    results: Results,
    method: str,
    predictions: Mapping[str, EventPrediction],
    horizons_min: Sequence[float],
    tools: Collection[str],
) -> None:
    """Add one method's metrics, totals and table rows to `results`.

    Args:
        results: Receives the keys `test/<method>/<tools or phases>/<error>_<h>min`.
        method: A baseline's name, or "" for the model, which also gets a wMAE for each event.
        predictions: By surgery name.
        horizons_min: The horizons of the predictions.
        tools: The events that are tools. The others are phases.
    """
    events, totals = _sum_surgery_errors(predictions.values(), horizons_min)
    prefix = f"test/{method}/" if method else "test/"

    for group, is_tool in zip(EVENT_GROUPS, (True, False), strict=True):
        indices = [index for index, event in enumerate(events) if (event in tools) == is_tool]
        for horizon_index, horizon in enumerate(horizons_min if indices else ()):
            horizon_totals, suffix = totals[:, :, :, horizon_index], format_horizon(horizon)
            row = {"group": group, "horizon_min": f"{horizon:g}"}
            by_error = _split_by_error(horizon_totals[:, :, indices])
            by_key = {f"{group}/{name}_{suffix}": values for name, values in by_error.items()}
            results.add_row(
                "anticipation", **row, method=method or "model", **_compute_pooled_errors(by_error)
            )
            for index in () if method else indices:
                by_error = _split_by_error(horizon_totals[:, :, [index]])
                by_key[f"{group}/wmae_{suffix}/{events[index]}"] = by_error["wmae"]
                results.add_row(
                    "events", event=events[index], **row, **_compute_pooled_errors(by_error)
                )
            results.metrics |= {
                prefix + key: value for key, value in _compute_pooled_errors(by_key).items()
            }
            results.add_totals(prefix, predictions, by_key)


def add_prediction_quantiles(
    results: Results, predictions: Collection[EventPrediction], horizons_min: Sequence[float]
) -> None:
    """Add the table `predicted_times`: quartiles of the prediction, by event and true time.

    They are those of the longest horizon. Each event's last row has the seconds beyond it.
    """
    horizon, horizon_index = max(horizons_min), np.argmax(horizons_min)
    pairs: dict[str, list[np.ndarray]] = {}
    for prediction in predictions:
        for index, event in enumerate(prediction.events):
            true_min = np.minimum(prediction.time_to_event_s[:, index] / 60, horizon)
            pair = np.stack([true_min, prediction.minutes[:, index, horizon_index]])
            pairs.setdefault(event, []).append(pair[:, true_min > 0])
    for event, arrays in pairs.items():
        true_min, predicted = np.concatenate(arrays, axis=1)
        bins = (true_min / horizon * TRUE_TIME_BIN_COUNT).astype(int)
        for is_in_bin in (bins == index for index in np.unique(bins)):
            quartiles = np.quantile(predicted[is_in_bin], [0.25, 0.5, 0.75]).tolist()
            columns = dict(zip(("low_min", "median_min", "high_min"), quartiles, strict=True))
            results.add_row(
                "predicted_times", event=event, true_min=true_min[is_in_bin].mean(), **columns
            )
