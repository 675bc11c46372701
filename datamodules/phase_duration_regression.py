"""The expected duration of a phase, given the surgery's covariates and its other phases."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from .timelines import Timeline

PRIOR_VARIANCES = (1e-9, 0.004, 0.02, 0.1, 0.5, 2.5)
"""Prior variances of the ridge coefficients, relative to the noise. The first disables inputs."""
MIN_RELATIVE_IMPROVEMENT = 0.1
"""The relative error reduction required to use the covariates, and to use the other phases."""
MIN_SURGERY_COUNT = 4
MIN_DURATION_FRACTION = 0.1
"""Durations are clipped to at least this fraction of the phase's mean, to limit outliers."""


def _predict_ridge_leave_one_out(
    inputs: np.ndarray, variances: np.ndarray, target: np.ndarray, is_present: np.ndarray
) -> np.ndarray:
    """Fit on the rows in `is_present`. No row's prediction depends on its own target."""
    design = np.column_stack([np.ones(len(inputs)), inputs])
    train_design = design[is_present]
    pseudo_inverse = np.linalg.solve(
        train_design.T @ train_design + np.diag([0, *1 / variances]), train_design.T
    )
    predicted = design @ (pseudo_inverse @ target[is_present])
    leverage = (train_design * pseudo_inverse.T).sum(1)
    predicted[is_present] = target[is_present] - (target - predicted)[is_present] / (1 - leverage)
    return predicted


@dataclass(frozen=True)
class PhaseDurationModel:
    """Expected phase durations, in log space. The last phase index represents unlabeled seconds."""

    expected: np.ndarray
    """Shape [surgeries, phases + 1], relative to each phase's mean."""
    residual_sd: np.ndarray
    """The residual standard deviation, shape [phases + 1]."""


def fit_phase_duration_model(timelines: Sequence[Timeline], phase_count: int) -> PhaseDurationModel:
    """Regress each phase's log duration on the surgery's covariates and its other phases.

    The two ridge penalties are selected by leave-one-out cross-validation, so the expected values
    are near 0 where phases are uncorrelated.
    """
    column_count = phase_count + 1
    durations_s = np.array(
        [
            np.bincount(timeline.phases % column_count, minlength=column_count)
            for timeline in timelines
        ]
    )
    is_present = durations_s > 0
    mean_s = durations_s.mean(0)
    log_durations = (
        np.log(np.maximum(durations_s, MIN_DURATION_FRACTION * mean_s).clip(1)) * is_present
    )
    log_durations = (log_durations - log_durations.sum(0) / is_present.sum(0).clip(1)) * is_present
    standardized = log_durations / log_durations.std(0).clip(1e-6)
    covariates = np.array([np.concatenate([[], *timeline.covariates]) for timeline in timelines])

    def predict_log_durations(covariate_variance: float, phase_variance: float) -> np.ndarray:
        variances = np.repeat(
            [covariate_variance, phase_variance], [covariates.shape[1], phase_count]
        )
        expected = np.zeros_like(log_durations)
        for phase in np.flatnonzero(is_present.sum(0) >= MIN_SURGERY_COUNT):
            inputs = np.hstack([covariates, np.delete(standardized, phase, axis=1)])
            expected[:, phase] = _predict_ridge_leave_one_out(
                inputs, variances, log_durations[:, phase], is_present[:, phase]
            )
        return expected

    def sum_squared_errors(expected: np.ndarray) -> np.ndarray:
        return (is_present * (expected - log_durations) ** 2).sum(0)

    def compute_penalized_error(candidate: tuple[float, float]) -> float:
        """Penalize each input group in use, as the best of many fits gains by chance."""
        group_count = sum(variance > PRIOR_VARIANCES[0] for variance in candidate)
        return float(sum_squared_errors(predict_log_durations(*candidate)) @ mean_s) * (
            1 + MIN_RELATIVE_IMPROVEMENT * group_count
        )

    candidates = product(
        PRIOR_VARIANCES if covariates.size else PRIOR_VARIANCES[:1], PRIOR_VARIANCES
    )
    best_prediction = predict_log_durations(*min(candidates, key=compute_penalized_error))
    return PhaseDurationModel(
        best_prediction, np.sqrt(sum_squared_errors(best_prediction) / is_present.sum(0).clip(1))
    )
