"""Statistical models of the remaining duration.

Each accepts any number of consecutive seconds of one surgery, so that offline and live prediction
run the same code.
"""

from collections.abc import Sequence

import numpy as np

from ..processing.timelines import UNLABELLED, RunLengthCounter, forward_fill_phases

INTERVAL_QUANTILE_LEVELS = (0.1, 0.9)
PATIENT_PREPARATION_S = 1500.0
"""The time that preparing the next patient takes."""
FALLBACK_HORIZONS_S = (1, 2, 5, 10, 15, 30, 60, 120, 180, 300, 600)


def compute_default_horizon_s(durations_s: Sequence[int]) -> float:
    """Compute the horizon of `p_ends_soon`: 25 minutes, if the median duration exceeds that.

    Otherwise it is a round value of at most half the median, so that folds rarely differ.
    """
    median_s = float(np.median(durations_s))
    if median_s > PATIENT_PREPARATION_S:
        return PATIENT_PREPARATION_S
    candidates_s = [horizon_s for horizon_s in FALLBACK_HORIZONS_S if horizon_s <= median_s / 2]
    return float(max(candidates_s, default=1))


def predict_naive_remaining_s(reference_s: float, seconds: np.ndarray) -> np.ndarray:
    return np.maximum(0.0, reference_s - seconds)


def predict_from_elapsed_time(
    durations_s: Sequence[int], seconds: np.ndarray, horizon_s: float
) -> dict[str, np.ndarray]:
    """Predict from the training surgeries that last longer than the elapsed time.

    Args:
        durations_s: The durations of the training surgeries.
        seconds: The elapsed time in seconds, shape [n].
        horizon_s: The horizon of `p_ends_soon`.

    Returns:
        The median remaining time, its 80% interval, and the probability of ending within the
        horizon, each of shape [n]. Past the longest training surgery, the remaining time is 0.
    """
    sorted_s = np.sort(durations_s)
    surgery_count = len(sorted_s)
    first_running = np.minimum(np.searchsorted(sorted_s, seconds, side="right"), surgery_count - 1)
    running_count = surgery_count - first_running

    def compute_quantile_s(level: float) -> np.ndarray:
        rank = first_running + level * (running_count - 1)
        end_s = np.interp(rank, np.arange(surgery_count), sorted_s)
        return np.maximum(0.0, end_s - seconds)

    ending_count = np.searchsorted(sorted_s, seconds + horizon_s, side="right") - first_running
    return {
        "rsd_s": compute_quantile_s(0.5),
        "rsd_low_s": compute_quantile_s(INTERVAL_QUANTILE_LEVELS[0]),
        "rsd_high_s": compute_quantile_s(INTERVAL_QUANTILE_LEVELS[1]),
        "p_ends_soon": ending_count / running_count,
    }


class PhaseInferred:
    """The remainder of the current phase's reference duration, plus those of all later phases.

    Args:
        reference_durations_s: The reference duration of each phase, in phase order.
        debounce_s: How long a new phase must last to be accepted. Its elapsed time then counts
            from its first second. A shorter flicker does not reset the current phase's time.
    """

    def __init__(self, reference_durations_s: Sequence[float], debounce_s: int = 1) -> None:
        # Index -1 is the state before the first label, in which all phases remain.
        self.reference_durations_s = np.append(reference_durations_s, 0.0)
        self.later_phases_s = np.append(
            self.reference_durations_s.sum() - np.cumsum(reference_durations_s),
            self.reference_durations_s.sum(),
        )
        self.debounce_s = debounce_s
        self.raw_phase_counter = RunLengthCounter()
        self.debounced_phase_counter = RunLengthCounter()

    def predict_remaining_s(self, phases: np.ndarray) -> np.ndarray:
        """Predict the remaining time, shape [n], from the phases of the next n seconds."""
        is_stable = self.raw_phase_counter.count_elapsed_s(phases) >= self.debounce_s - 1
        debounced = forward_fill_phases(
            np.where(is_stable, phases, UNLABELLED), self.debounced_phase_counter.last_value
        )
        in_phase_s = self.debounced_phase_counter.count_elapsed_s(debounced) + self.debounce_s - 1
        phase_remaining_s = np.maximum(0.0, self.reference_durations_s[debounced] - in_phase_s)
        return phase_remaining_s + self.later_phases_s[debounced]
