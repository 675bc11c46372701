"""Phase score tables, shared by a run's test stage and `score phases`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...evaluation.confusion import ConfusionMatrix
from ...evaluation.phases import (
    PER_PHASE_METRICS,
    PhaseScores,
    compute_relaxed_summary,
    score_phases,
)
from ...evaluation.results import Results, safe_divide
from ...evaluation.segments import IOU_THRESHOLDS_PERCENT
from ...sources.surgeries.cholec80 import RELAXED_PROTOCOL_PHASE_SETS

_FRAME_METRICS = ("accuracy", *PER_PHASE_METRICS, "undefined_precisions")
_SEGMENT_METRICS = (
    "edit",
    *(f"f1_at_{percent}" for percent in IOU_THRESHOLDS_PERCENT),
    "segments",
    "delay_s",
    "missed_changes",
)


def _select_metrics(summary: Mapping[str, float], keys: Sequence[str]) -> dict[str, float]:
    """Select `keys` and their standard deviations from `summary`."""
    return {key: value for key, value in summary.items() if key.replace("_sd", "") in keys}


@dataclass(frozen=True)
class PhaseTable:
    """One method's strict scores, and its relaxed scores if the dataset has that protocol."""

    strict: PhaseScores
    relaxed: dict[str, float]

    @staticmethod
    def from_timelines(
        videos: Mapping[str, tuple[np.ndarray, np.ndarray]],
        phases: Sequence[str],
        every_second: bool = True,
    ) -> PhaseTable:
        """Score predicted phase timelines.

        Args:
            videos: By video, the target and the predicted phase indices, each of shape [time].
            phases: The phase names, in index order.
            every_second: Whether the timelines have an entry for every second. Segment metrics
                and the relaxed protocol are computed only if so.
        """
        has_relaxed_protocol = every_second and tuple(phases) in RELAXED_PROTOCOL_PHASE_SETS
        relaxed = compute_relaxed_summary(videos, phases) if has_relaxed_protocol else {}
        return PhaseTable(
            score_phases(videos, phases, include_segment_metrics=every_second), relaxed
        )

    def get_metrics(self, prefix: str = "") -> dict[str, float]:
        """Return the strict and the `relaxed_*` metrics, with `prefix` before each key."""
        relaxed = {f"relaxed_{key}": value for key, value in self.relaxed.items()}
        return {prefix + key: value for key, value in (self.strict.summary | relaxed).items()}

    def get_metrics_by_phase(self, prefix: str = "") -> dict[str, float]:
        """Return each phase's strict metrics, with keys such as `<prefix>jaccard/Preparation`."""
        rows = self.strict.by_phase
        return {f"{prefix}{k}/{row['phase']}": row[k] for k in PER_PHASE_METRICS for row in rows}

    def add_totals(self, results: Results, prefix: str) -> None:
        """Replace the per-video totals of `results` under the metric prefix `prefix`."""
        for key in self.strict.totals:  # an undefined metric must not keep another method's totals
            results.by_case.pop(prefix + key, None)
        results.add_totals(
            prefix, (row["case"] for row in self.strict.by_video), self.strict.totals
        )

    def add_rows(self, results: Results, **labels: str) -> None:
        """Append the summary rows, and replace the per-phase and per-video tables.

        Args:
            results: The results to update.
            **labels: Columns that identify the method in each summary row.
        """
        summary = self.strict.summary
        results.add_row(
            "phase_scores", **labels, protocol="strict", **_select_metrics(summary, _FRAME_METRICS)
        )
        if self.relaxed:
            results.add_row("phase_scores", **labels, protocol="relaxed (legacy)", **self.relaxed)
        if "edit" in summary:
            results.add_row(
                "segment_scores", **labels, **_select_metrics(summary, _SEGMENT_METRICS)
            )
        results.tables["phases"] = self.strict.by_phase
        counts, names = self.strict.confusion, [row["phase"] for row in self.strict.by_phase]
        fractions = safe_divide(counts, counts.sum(1, keepdims=True))
        results.tables["confusion"] = ConfusionMatrix(names, names, fractions).to_rows("phase")
        results.tables["phase_per_video"] = self.strict.by_video
        results.tables["phase_per_video_and_phase"] = self.strict.by_video_and_phase
