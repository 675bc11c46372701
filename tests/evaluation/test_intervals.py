"""Calibration and scoring of prediction intervals."""

import numpy as np
import pytest
from scipy.stats import norm

from lapsight.estimators.quantiles import (
    QUANTILE_LEVELS,
    decode_quantiles,
    fit_interval_calibration,
    scale_quantiles,
)
from lapsight.evaluation.duration import DurationPrediction, score_duration_predictions
from lapsight.evaluation.results import Results
from lapsight.processing.timelines import compute_remaining_s

QUANTILE_OFFSETS = np.array(QUANTILE_LEVELS) - 0.5


def build_biased_outputs(errors):
    """Build log quantiles in units of 100 s, with the median `errors` [T] below the target."""
    return (np.log(compute_remaining_s(len(errors)) / 100) - errors)[:, None] + QUANTILE_OFFSETS


def score_forecasts(*columns):
    predictions = [
        DurationPrediction("", 0, len(forecast["rsd_s"]), forecast, 10) for forecast in columns
    ]
    results = Results()
    score_duration_predictions(results, "m", "phases", predictions, (1, 2))
    return {key.removeprefix("test/m/"): value for key, value in results.metrics.items()}


def test_decode_quantiles_uses_scaled_quantiles():
    forecast = decode_quantiles(
        scale_quantiles(QUANTILE_OFFSETS[None], np.zeros(1), [2, 2], None), 100, 100 * np.exp(0.8)
    )
    expected = [100, 44.93, 222.55, 0.9]
    assert [value.item() for value in forecast.values()] == pytest.approx(expected, abs=0.01)


def test_calibration_weights_surgeries_equally():
    outputs = [build_biased_outputs(np.full(100, error)) for error in np.linspace(-1, 1, 101)]
    scale, slopes = fit_interval_calibration(
        [*outputs, build_biased_outputs(np.full(50_000, 3.0))], 100
    )
    forecasts = [
        decode_quantiles(scale_quantiles(output, np.arange(100) / 100, scale, slopes), 100, 1)
        for output in outputs
    ]
    assert score_forecasts(*forecasts)["coverage"] == pytest.approx(0.8, abs=0.02)


def test_calibration_equalizes_coverage_across_tertiles():
    """The network's errors triple in the course of a surgery, and its intervals do not."""
    offsets = norm.ppf(np.linspace(0.005, 0.995, 100))
    outputs = [build_biased_outputs(offset * np.linspace(0.1, 0.3, 150)) for offset in offsets]
    scale, slopes = fit_interval_calibration(outputs, 100)
    elapsed = np.arange(150) / 100

    def compute_tertile_coverages(scale, slopes):
        metrics = score_forecasts(
            *(
                decode_quantiles(scale_quantiles(output, elapsed, scale, slopes), 100, 1)
                for output in outputs
            )
        )
        return [
            metrics[f"coverage_{variable}_{tertile}"]
            for variable in ("predicted", "elapsed")
            for tertile in (1, 2, 3)
        ]

    assert min(compute_tertile_coverages([0.64, 0.64], None)) < 0.7
    assert compute_tertile_coverages(scale, slopes) == pytest.approx([0.8] * 6, abs=0.04)


def test_interval_metrics_match_worked_example():
    # The targets are 3, 2, 1 and 6, 5, 4, 3, 2, 1. Each second of `short` has twice the weight.
    short = {"rsd_s": [30, 20, 10], "rsd_low_s": [4, 1, 1], "rsd_high_s": [40, 30, 11]}
    long = {
        "rsd_s": [31, 29, 19, 18, 9, 8],
        "rsd_low_s": [0] * 6,
        "rsd_high_s": [4, 5, 4, 1, 2, 2],
    }
    metrics = score_forecasts(
        *(
            {key: np.array(values, float) for key, values in forecast.items()}
            for forecast in (short, long)
        )
    )
    assert metrics["interval_score_s"] == pytest.approx(((75 + 10) / 3 + (18 + 40) / 6) / 2)
    assert [metrics[f"coverage_predicted_{tertile}"] for tertile in (1, 2, 3)] == pytest.approx(
        [1, 0.75, 0.25]
    )
    assert [metrics[f"coverage_elapsed_{tertile}"] for tertile in (1, 2, 3)] == pytest.approx(
        [0.5, 1, 2 / 3]
    )
