"""Calibration and decoding of the forecast's quantiles of the remaining time."""

from collections.abc import Sequence

import numpy as np

from ..processing.timelines import compute_remaining_s
from .duration_statistics import INTERVAL_QUANTILE_LEVELS

QUANTILE_LEVELS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
LOW_INDEX, MEDIAN_INDEX, HIGH_INDEX = (
    QUANTILE_LEVELS.index(level)
    for level in (INTERVAL_QUANTILE_LEVELS[0], 0.5, INTERVAL_QUANTILE_LEVELS[1])
)
CALIBRATION_SAMPLES_PER_SURGERY = 200
"""The number of evenly spaced seconds that each surgery contributes to the calibration."""
SLOPE_PENALTY = 0.1
"""The L2 penalty that keeps the calibration's slopes small when there are few surgeries."""
MIN_INTERVAL_SCALE = 0.1


def _compute_calibration_features(log_quantiles: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
    """Map the predicted remaining time and the elapsed time into [0, 1), shape [T, 2]."""
    times = np.column_stack([np.exp(log_quantiles[:, MEDIAN_INDEX]), elapsed])
    return times / (1 + times)


def _fit_half_interval_scale(
    required_scales: np.ndarray, features: np.ndarray, surgery_count: int
) -> tuple[float, list[float]]:
    """Fit a quantile regression of the scale at which the interval covers each sample's target."""
    from scipy.optimize import minimize  # slow to import, and not needed for prediction

    level = INTERVAL_QUANTILE_LEVELS[1]

    def compute_intercept(slopes: np.ndarray) -> float:
        return float(np.quantile(required_scales - features @ slopes, level))

    def compute_loss(slopes: np.ndarray) -> float:
        residuals = required_scales - features @ slopes - compute_intercept(slopes)
        pinball_loss = np.maximum(level * residuals, (level - 1) * residuals).mean()
        return float(pinball_loss + SLOPE_PENALTY * slopes @ slopes / surgery_count)

    options = {"initial_simplex": np.eye(3, 2), "xatol": 0.01}
    slopes = minimize(compute_loss, np.zeros(2), method="Nelder-Mead", options=options).x
    return compute_intercept(slopes), slopes.tolist()


def fit_interval_calibration(
    outputs: Sequence[np.ndarray], unit_s: float
) -> tuple[list[float], list[list[float]]]:
    """Fit scale factors for the two halves of the interval, so that 10% of seconds miss each side.

    The seconds of one surgery are not independent, so each surgery contributes the same number.

    Args:
        outputs: The log quantiles of each whole held-out surgery, shape [T, levels].
        unit_s: The unit of the quantiles, in seconds.

    Returns:
        The intercepts of the lower and the upper factor, and each factor's slopes in the predicted
        and the elapsed time. The slopes keep the miss rate at 10% both early and late in a surgery.
    """
    sampled_seconds, sampled_quantiles, sampled_remaining_s = [], [], []
    for surgery_outputs in outputs:
        duration_s = len(surgery_outputs)
        grid = np.linspace(0, duration_s, CALIBRATION_SAMPLES_PER_SURGERY, endpoint=False)
        seconds = grid.astype(int)
        sampled_seconds.append(seconds)
        sampled_quantiles.append(surgery_outputs[seconds])
        sampled_remaining_s.append(compute_remaining_s(duration_s)[seconds])
    log_quantiles = np.concatenate(sampled_quantiles).astype(np.float64)
    log_targets = np.log(np.concatenate(sampled_remaining_s) / unit_s)
    elapsed = np.concatenate(sampled_seconds) / unit_s
    features = _compute_calibration_features(log_quantiles, elapsed)
    median = log_quantiles[:, MEDIAN_INDEX]

    intercepts, slopes = [], []
    for bound_index in (LOW_INDEX, HIGH_INDEX):
        required_scales = (log_targets - median) / (log_quantiles[:, bound_index] - median)
        intercept, half_slopes = _fit_half_interval_scale(required_scales, features, len(outputs))
        intercepts.append(intercept)
        slopes.append(half_slopes)
    return intercepts, slopes


def scale_quantiles(
    log_quantiles: np.ndarray,
    elapsed: np.ndarray,
    scale: Sequence[float],
    slopes: Sequence[Sequence[float]] | None,
) -> np.ndarray:
    """Scale log quantiles about their median, with the result of `fit_interval_calibration`.

    Args:
        log_quantiles: The network's output, shape [T, levels].
        elapsed: The elapsed time in the unit of the quantiles, shape [T].
        scale: The intercepts of the lower and the upper half's scale factor.
        slopes: The factors' slopes, shape [2, 2]. None means constant factors.
    """
    features = _compute_calibration_features(log_quantiles, elapsed)
    half_scales = scale + features @ np.transpose(slopes or np.zeros((2, 2)))
    level_scales = np.repeat(
        half_scales.clip(MIN_INTERVAL_SCALE),
        [MEDIAN_INDEX, len(QUANTILE_LEVELS) - MEDIAN_INDEX],
        axis=1,
    )
    median = log_quantiles[:, [MEDIAN_INDEX]].astype(np.float64)
    return median + level_scales * (log_quantiles - median)


def decode_quantiles(
    log_quantiles: np.ndarray, unit_s: float, horizon_s: float
) -> dict[str, np.ndarray]:
    """Convert log quantiles to prediction columns.

    Args:
        log_quantiles: Quantiles of log(remaining time / `unit_s`), shape [T, levels].
        unit_s: The unit of the quantiles, in seconds.
        horizon_s: The horizon of `p_ends_soon`.
    """
    # Between and beyond the quantiles, log-odds are linear in log time.
    level_log_odds = np.log(QUANTILE_LEVELS) - np.log1p(-np.array(QUANTILE_LEVELS))
    log_horizon = np.log(horizon_s / unit_s)
    upper_index = np.clip((log_quantiles < log_horizon).sum(1), 1, len(QUANTILE_LEVELS) - 1)
    rows = np.arange(len(log_quantiles))
    lower_quantile = log_quantiles[rows, upper_index - 1]
    upper_quantile = log_quantiles[rows, upper_index]
    fraction = (log_horizon - lower_quantile) / (upper_quantile - lower_quantile)
    log_odds = level_log_odds[upper_index - 1] + fraction * np.diff(level_log_odds)[upper_index - 1]
    return {
        "rsd_s": unit_s * np.exp(log_quantiles[:, MEDIAN_INDEX]),
        "rsd_low_s": unit_s * np.exp(log_quantiles[:, LOW_INDEX]),
        "rsd_high_s": unit_s * np.exp(log_quantiles[:, HIGH_INDEX]),
        "p_ends_soon": sigmoid(log_odds),
    }


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x.astype(np.float64) / 2)
