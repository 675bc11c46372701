"""Operations on timelines, which hold one phase index per second."""

from collections.abc import Sequence

import numpy as np

UNLABELLED = -1
"""The phase of a second that has no label, and the state of a pixel that has none."""


def compute_remaining_s(duration_s: int) -> np.ndarray:
    """Compute the ground truth RSD(t) = T - t for t = 0 .. T-1, where T is `duration_s`."""
    return np.arange(duration_s, 0, -1)


def _find_run_starts(values: np.ndarray, previous_value: int) -> np.ndarray:
    """Find the start index of each element's run, or -1 if the run began before `values`."""
    changed = values != np.concatenate([[previous_value], values[:-1]])
    return np.maximum.accumulate(np.where(changed, np.arange(len(values)), -1))


def forward_fill_phases(phases: np.ndarray, previous_phase: int = UNLABELLED) -> np.ndarray:
    """Replace each unlabeled second with the last label, or `previous_phase` before the first."""
    labeled_positions = np.where(phases != UNLABELLED, np.arange(1, len(phases) + 1), 0)
    return np.concatenate([[previous_phase], phases])[np.maximum.accumulate(labeled_positions)]


def infer_phase_order(timelines: Sequence[np.ndarray]) -> list[int]:
    """Return the phases that occur in `timelines`, sorted by their median start time."""
    starts: dict[int, list[int]] = {}
    for phases in timelines:
        for phase, start in zip(*np.unique(phases, return_index=True), strict=True):
            starts.setdefault(int(phase), []).append(int(start))
    starts.pop(UNLABELLED, None)
    return sorted(starts, key=lambda phase: (float(np.median(starts[phase])), phase))


def compute_phase_durations_s(timelines: Sequence[np.ndarray], phase_count: int) -> np.ndarray:
    """Compute the total duration of each phase, shape [surgeries, phases], with 0 if absent."""
    durations_s = []
    for phases in timelines:
        # Bin 0 counts the seconds before the first label.
        counts = np.bincount(forward_fill_phases(phases) + 1, minlength=phase_count + 1)
        durations_s.append(counts[1:])
    return np.stack(durations_s)


class RunLengthCounter:
    """A streaming counter of the seconds since a value last changed."""

    def __init__(self) -> None:
        self.last_value = UNLABELLED
        self.run_elapsed_s = -1

    def count_elapsed_s(self, values: np.ndarray) -> np.ndarray:
        """Count the seconds since the last change for the next n values, with 0 at a change."""
        starts = _find_run_starts(values, self.last_value)
        indices = np.arange(len(values))
        elapsed_s = np.where(starts < 0, self.run_elapsed_s + 1 + indices, indices - starts)
        self.last_value = int(values[-1])
        self.run_elapsed_s = int(elapsed_s[-1])
        return elapsed_s
