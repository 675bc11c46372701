"""Segment metrics (Lea et al. 2017). A segment is a maximal run of one phase."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.records import find_phase_boundaries_s

IOU_THRESHOLDS_PERCENT = (10, 25, 50)
"""Minimum IoUs at which a predicted segment matches a target segment."""
BACKGROUND_PHASE_NAME = "background"
"""As in MS-TCN's script, the runs of a phase with this name are not segments."""


@dataclass(frozen=True)
class Segments:
    """The phase index, start second and exclusive end second of each segment."""

    phase: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @staticmethod
    def from_labels(phases: np.ndarray) -> Segments:
        edges = np.array(find_phase_boundaries_s(phases))
        return Segments(phases[edges[:-1]], edges[:-1], edges[1:])

    def drop_background(self, phase_names: Sequence[str]) -> Segments:
        """Remove the segments whose name in `phase_names` is `BACKGROUND_PHASE_NAME`."""
        background_indices = [
            index
            for index, name in enumerate(phase_names)
            if name.casefold() == BACKGROUND_PHASE_NAME
        ]
        is_kept = ~np.isin(self.phase, background_indices)
        return Segments(self.phase[is_kept], self.start[is_kept], self.end[is_kept])

    def __len__(self) -> int:
        return len(self.phase)


def compute_edit_score(target: Segments, predicted: Segments) -> float:
    """Compute 1 minus the Levenshtein distance of the phase sequences over the longer length."""
    shorter, longer = sorted((target.phase, predicted.phase), key=len)
    indices = np.arange(len(longer) + 1)
    distances = indices
    for row, phase in enumerate(shorter, start=1):
        without_insertions = np.minimum(distances[1:] + 1, distances[:-1] + (longer != phase))
        distances = np.minimum.accumulate(np.append(row, without_insertions) - indices) + indices
    return float(1 - distances[-1] / len(longer)) if len(longer) else np.nan


def count_matched_segments(target: Segments, predicted: Segments) -> np.ndarray:
    """Count target segments that are a prediction's best match, at each IoU threshold."""
    if not len(target):
        return np.zeros(len(IOU_THRESHOLDS_PERCENT), int)
    intersection = np.minimum.outer(predicted.end, target.end) - np.maximum.outer(
        predicted.start, target.start
    )
    union = np.maximum.outer(predicted.end, target.end) - np.minimum.outer(
        predicted.start, target.start
    )
    iou = intersection / union * np.equal.outer(predicted.phase, target.phase)
    best_indices = iou.argmax(1)
    best_ious = iou.max(1)
    return np.array(
        [
            len(np.unique(best_indices[best_ious >= percent / 100]))
            for percent in IOU_THRESHOLDS_PERCENT
        ]
    )


def compute_transition_delays_s(target: Segments, predicted: np.ndarray) -> np.ndarray:
    """Compute the seconds from each target transition until the new phase is predicted.

    The delay is NaN if the target segment ends first.
    """
    delays_s = []
    for phase, start, end in zip(target.phase[1:], target.start[1:], target.end[1:], strict=True):
        match_offsets = np.flatnonzero(predicted[start:end] == phase)
        delays_s.append(match_offsets[0] if len(match_offsets) else np.nan)
    return np.array(delays_s, float)
