"""Remaining-duration metrics: the paper's table and curves, and forecast quality."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..estimators.duration_statistics import INTERVAL_QUANTILE_LEVELS
from ..processing.timelines import compute_remaining_s
from .bootstrap import compute_bootstrap_interval, stack_sums_and_counts
from .results import Results, compute_mean, compute_sample_sd, safe_divide

DURATION_RANGES = ("short", "medium", "long")
RELIABILITY_MINUTES = (5, 10, 15, 20, 25, 30)
RELIABILITY_WINDOW_S = 120
MINUTES_BEFORE_END = (30, 20, 10, 5)
CALIBRATION_BIN_COUNT = 10
GAIN_PERIODS = {
    "gain_s": ("the whole surgery", slice(None)),
    "gain_first_minute_s": ("the first minute", slice(60)),
}


@dataclass(frozen=True)
class DurationPrediction:
    """One method's prediction columns for one surgery, with a row per second from second 0."""

    surgery: str
    fold: int
    duration_s: int
    columns: Mapping[str, np.ndarray]
    horizon_s: float
    """Remaining-time threshold for `p_ends_soon` and for calling the next patient."""

    @property
    def target_s(self) -> np.ndarray:
        return compute_remaining_s(self.duration_s)[: len(self.columns["rsd_s"])]

    @property
    def absolute_errors_s(self) -> np.ndarray:
        return compute_absolute_errors_s(self.columns["rsd_s"], self.target_s)


def compute_absolute_errors_s(predicted_s: np.ndarray, target_s: np.ndarray) -> np.ndarray:
    """Compute the absolute error at each second. Their mean is the surgery's MAE."""
    return np.abs(predicted_s - target_s)


def compute_mae_by_range(
    mae_s: np.ndarray, durations_s: Sequence[int], quartiles: Sequence[float]
) -> dict[str, float]:
    """Average the per-surgery `mae_s` over the short, the medium and the long surgeries."""
    range_masks = compute_range_masks(durations_s, quartiles)
    return {f"mae_{name}_s": compute_mean(mae_s[mask]) for name, mask in range_masks.items()}


def compute_quartiles_s(durations_s: Sequence[int]) -> tuple[float, float]:
    """Compute the first and third quartile of `durations_s`."""
    first_quartile, third_quartile = np.quantile(durations_s, [0.25, 0.75])
    return float(first_quartile), float(third_quartile)


def compute_range_masks(
    durations_s: Sequence[int], quartiles: Sequence[float]
) -> dict[str, np.ndarray]:
    """Compute masks of the surgeries with duration T <= Q1, Q1 < T <= Q3 and T > Q3."""
    range_indices = np.searchsorted(quartiles, durations_s, side="left")
    return {name: range_indices == index for index, name in enumerate(DURATION_RANGES)}


def compute_call_delay_s(prediction: DurationPrediction) -> float:
    """Compute how late the predicted remaining time first reaches the horizon.

    A negative delay is an early call. A prediction that never reaches the horizon calls at the
    end of the surgery.
    """
    horizon_s = prediction.horizon_s
    call_times_s = np.flatnonzero(prediction.columns["rsd_s"] <= horizon_s)
    call_s = call_times_s[0] if len(call_times_s) else prediction.duration_s
    ideal_call_s = max(0, prediction.duration_s - horizon_s)
    return float(call_s - ideal_call_s)


def _get_error_before_end_s(errors_s: np.ndarray, duration_s: int, minutes: int) -> float:
    second = duration_s - 60 * minutes
    return errors_s[second] if 0 <= second < len(errors_s) else np.nan


def score_duration_predictions(
    results: Results,
    method: str,
    input_type: str,
    predictions: Sequence[DurationPrediction],
    quartiles: Sequence[float],
) -> None:
    """Add one method's metrics and table rows to `results`.

    Args:
        results: Modified in place.
        method: Method name, used in the keys `test/<method>/...`.
        input_type: The method's input type, written to the `fed` column.
        predictions: One per surgery.
        quartiles: Q1 and Q3 in seconds, which separate short, medium and long surgeries.
    """
    durations_s = [prediction.duration_s for prediction in predictions]
    range_masks = compute_range_masks(durations_s, quartiles)
    errors_by_surgery = [prediction.absolute_errors_s for prediction in predictions]
    mae_s = np.array([errors_s.mean() for errors_s in errors_by_surgery])
    folds = np.array([prediction.fold for prediction in predictions])
    mae_metrics = {
        "mae_s": compute_mean(mae_s),
        "mae_sd_s": compute_sample_sd(mae_s),
        "mae_fold_sd_s": compute_sample_sd(
            [mae_s[folds == fold].mean() for fold in np.unique(folds)]
        ),
        "mae_pooled_s": compute_mean(np.concatenate(errors_by_surgery)),
    } | compute_mae_by_range(mae_s, durations_s, quartiles)
    delays_s = np.array([compute_call_delay_s(prediction) for prediction in predictions])
    timing_by_surgery = {
        f"mae_{minutes}min_before_end_s": [
            _get_error_before_end_s(errors_s, duration_s, minutes)
            for errors_s, duration_s in zip(errors_by_surgery, durations_s, strict=True)
        ]
        for minutes in MINUTES_BEFORE_END
    } | {"call_early_s": (-delays_s).clip(0), "call_late_s": delays_s.clip(0)}
    timing_metrics = {key: compute_mean(values) for key, values in timing_by_surgery.items()}
    totals = {
        "mae_s": stack_sums_and_counts(mae_s),
        "mae_pooled_s": stack_sums_and_counts(
            [errors_s.sum() for errors_s in errors_by_surgery],
            [len(errors_s) for errors_s in errors_by_surgery],
        ),
        **{
            f"mae_{name}_s": stack_sums_and_counts(mae_s * mask, mask)
            for name, mask in range_masks.items()
        },
        **{key: stack_sums_and_counts(values) for key, values in timing_by_surgery.items()},
    }
    surgeries = [prediction.surgery for prediction in predictions]
    results.add_totals(f"test/{method}/", surgeries, totals)
    results.add_row("mae", method=method, fed=input_type, **mae_metrics)
    results.add_row("timing", method=method, fed=input_type, **timing_metrics)
    metrics = mae_metrics | timing_metrics
    subset_masks = {"all": np.ones(len(predictions), bool)} | range_masks
    _add_reliability_rows(results, method, predictions, errors_by_surgery, subset_masks)
    if all(
        "rsd_low_s" in prediction.columns and "rsd_high_s" in prediction.columns
        for prediction in predictions
    ):
        metrics |= _score_prediction_intervals(
            results, method, input_type, predictions, subset_masks
        )
    if all("p_ends_soon" in prediction.columns for prediction in predictions):
        metrics["brier"] = _score_calibration(results, method, predictions)
    results.metrics |= {f"test/{method}/{key}": value for key, value in metrics.items()}
    for prediction, error_s, delay_s in zip(predictions, mae_s, delays_s, strict=True):
        results.add_row(
            "per_video",
            method=method,
            fed=input_type,
            case=prediction.surgery,
            fold=prediction.fold,
            duration_s=prediction.duration_s,
            mae_s=float(error_s),
            call_delay_s=float(delay_s),
        )


def score_covariate_gain(
    results: Results,
    without_covariates: Sequence[DurationPrediction],
    with_covariates: Sequence[DurationPrediction],
) -> None:
    """Add the MAE reduction due to covariates, from paired predictions of the same surgeries."""
    for key, (period, seconds) in GAIN_PERIODS.items():
        mae_without_s = [
            prediction.absolute_errors_s[seconds].mean() for prediction in without_covariates
        ]
        mae_with_s = [
            prediction.absolute_errors_s[seconds].mean() for prediction in with_covariates
        ]
        gains_s = np.subtract(mae_without_s, mae_with_s)
        low_s, high_s = compute_bootstrap_interval(stack_sums_and_counts(gains_s))
        results.metrics[f"test/facts/{key}"] = compute_mean(gains_s)
        results.add_row(
            "facts",
            during=period,
            without_s=compute_mean(np.array(mae_without_s)),
            with_s=compute_mean(np.array(mae_with_s)),
            gain_s=compute_mean(gains_s),
            gain_low_s=low_s,
            gain_high_s=high_s,
        )


def _add_reliability_rows(
    results: Results,
    method: str,
    predictions: Sequence[DurationPrediction],
    errors_by_surgery: Sequence[np.ndarray],
    subset_masks: Mapping[str, np.ndarray],
) -> None:
    """Add the MAE over the seconds whose *prediction* is near each of `RELIABILITY_MINUTES`."""
    for minutes in RELIABILITY_MINUTES:
        windows = [
            abs(prediction.columns["rsd_s"] - 60 * minutes) <= RELIABILITY_WINDOW_S / 2
            for prediction in predictions
        ]
        sums = np.array(
            [
                errors_s[window].sum()
                for errors_s, window in zip(errors_by_surgery, windows, strict=True)
            ]
        )
        counts = np.array([window.sum() for window in windows])
        for name, mask in subset_masks.items():
            results.add_row(
                "reliability",
                method=method,
                range=name,
                predicted_min=minutes,
                mae_s=float(safe_divide(sums[mask].sum(), counts[mask].sum())),
                seconds=int(counts[mask].sum()),
            )


def _score_prediction_intervals(
    results: Results,
    method: str,
    input_type: str,
    predictions: Sequence[DurationPrediction],
    subset_masks: Mapping[str, np.ndarray],
) -> dict[str, float]:
    scores_by_second = [_compute_interval_scores(prediction) for prediction in predictions]
    coverage, width_s, score_s = np.array([scores.mean(1) for scores in scores_by_second]).T
    scores_by_surgery = {"coverage": coverage, "width_s": width_s, "interval_score_s": score_s}
    totals = {key: stack_sums_and_counts(values) for key, values in scores_by_surgery.items()}
    results.add_totals(
        f"test/{method}/", (prediction.surgery for prediction in predictions), totals
    )
    metrics = {}
    for name, mask in subset_masks.items():
        low, high = compute_bootstrap_interval(stack_sums_and_counts(coverage[mask]))
        row = {"coverage": compute_mean(coverage[mask]), "coverage_low": low, "coverage_high": high}
        row |= {
            "width_s": compute_mean(width_s[mask]),
            "interval_score_s": compute_mean(score_s[mask]),
        }
        results.add_row("intervals", method=method, fed=input_type, range=name, **row)
        range_metrics = {f"coverage_{name}": row["coverage"], f"width_{name}_s": row["width_s"]}
        metrics |= row if name == "all" else range_metrics
    return metrics | _score_coverage_by_tertile(
        results, method, predictions, np.hstack(scores_by_second)
    )


def _compute_interval_scores(prediction: DurationPrediction) -> np.ndarray:
    """Compute coverage, width and interval score at each second, shape [3, seconds].

    The interval score (Gneiting and Raftery) is the width plus 10 times the distance from the
    interval to a target outside it.
    """
    low_s = prediction.columns["rsd_low_s"]
    high_s = prediction.columns["rsd_high_s"]
    target_s = prediction.target_s
    outside_s = np.maximum(low_s - target_s, target_s - high_s).clip(0)
    return np.stack(
        [outside_s == 0, high_s - low_s, high_s - low_s + outside_s / INTERVAL_QUANTILE_LEVELS[0]]
    )


def _compute_time_step_weights(predictions: Sequence[DurationPrediction]) -> np.ndarray:
    """Compute weights of the concatenated seconds that sum to 1 and weight surgeries equally."""
    lengths = np.array([len(prediction.target_s) for prediction in predictions])
    return np.repeat(1 / (lengths * len(predictions)), lengths)


def _score_coverage_by_tertile(
    results: Results, method: str, predictions: Sequence[DurationPrediction], scores: np.ndarray
) -> dict[str, float]:
    """Score intervals by tertile of predicted and elapsed time, both known at prediction time.

    `scores` has shape [3, seconds], with the seconds of all surgeries concatenated.
    """
    weights = _compute_time_step_weights(predictions)
    times_by_variable = {
        "predicted": np.concatenate([prediction.columns["rsd_s"] for prediction in predictions]),
        "elapsed": np.concatenate(
            [np.arange(len(prediction.target_s)) for prediction in predictions]
        ),
    }
    metrics = {}
    for variable, times_s in times_by_variable.items():
        edges_s = np.quantile(times_s, [1 / 3, 2 / 3], weights=weights, method="inverted_cdf")
        tertiles = np.searchsorted(edges_s, times_s)
        for tertile in np.unique(tertiles):
            in_tertile = tertiles == tertile
            coverage, width_s, score_s = np.average(
                scores[:, in_tertile], 1, weights[in_tertile]
            ).tolist()
            metrics[f"coverage_{variable}_{tertile + 1}"] = coverage
            results.add_row(
                "coverage",
                method=method,
                by=f"{variable} time",
                from_s=round(times_s[in_tertile].min()),
                to_s=round(times_s[in_tertile].max()),
                coverage=coverage,
                width_s=width_s,
                interval_score_s=score_s,
            )
    return metrics


def _score_calibration(
    results: Results, method: str, predictions: Sequence[DurationPrediction]
) -> float:
    """Add the observed frequency in each bin of `p_ends_soon`, and return the Brier score."""
    probabilities = np.concatenate(
        [prediction.columns["p_ends_soon"] for prediction in predictions]
    )
    ends_soon = np.concatenate(
        [prediction.target_s <= prediction.horizon_s for prediction in predictions]
    )
    weights = _compute_time_step_weights(predictions)
    bins = (probabilities * CALIBRATION_BIN_COUNT).astype(int).clip(0, CALIBRATION_BIN_COUNT - 1)
    for in_bin in (bins == index for index in np.unique(bins)):
        results.add_row(
            "calibration",
            method=method,
            stated=float(np.average(probabilities[in_bin], weights=weights[in_bin])),
            observed=float(np.average(ends_soon[in_bin], weights=weights[in_bin])),
            share=float(weights[in_bin].sum()),
        )
    starts = np.cumsum([len(prediction.target_s) for prediction in predictions])[:-1]
    brier_scores = [
        squared_errors.mean()
        for squared_errors in np.split((probabilities - ends_soon) ** 2, starts)
    ]
    results.add_totals(
        f"test/{method}/",
        (prediction.surgery for prediction in predictions),
        {"brier": stack_sums_and_counts(brier_scores)},
    )
    return compute_mean(brier_scores)
