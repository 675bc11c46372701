"""The sections of a report on phase recognition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..evaluation.phases import PhaseScores
from ..evaluation.results import Results, compute_mean
from .page import Section, SectionEntry
from .tables import format_class_table, format_table
from .timelines import TARGET_LABEL, plot_phase_timelines


@dataclass(frozen=True)
class PhaseReportData:
    """The phase predictions and scores that a report plots."""

    method: str
    phases: Sequence[str]
    timelines: Mapping[str, tuple[np.ndarray, np.ndarray]]
    """By surgery, the target and the predicted phase indices."""
    scores: PhaseScores
    is_dense: bool
    """Whether the timelines have an entry for every second, and not for sparse frames."""


def build_timeline_sections(data_by_label: Mapping[str, PhaseReportData]) -> list[Section]:
    """Build each surgery's timelines, with a band for each of `data_by_label`, such as a seed."""
    first = next(iter(data_by_label.values()))
    if not first.is_dense:
        return []
    accuracies = {
        rows[0]["case"]: compute_mean([row["accuracy"] for row in rows])
        for rows in zip(*(data.scores.by_video for data in data_by_label.values()), strict=True)
    }
    entries = []
    # The accuracy of a surgery without labels is NaN.
    for accuracy, surgery in sorted((a, name) for name, a in accuracies.items() if a == a):
        timelines = {TARGET_LABEL: first.timelines[surgery][0]}
        timelines |= {label: data.timelines[surgery][1] for label, data in data_by_label.items()}
        figure = plot_phase_timelines(surgery, timelines, first.phases)
        entries.append(SectionEntry(surgery, f"accuracy {accuracy:.3f}", [figure]))
    return [
        Section("Phase timelines", ["From the lowest to the highest accuracy."], entries=entries)
    ]


def build_phase_sections(results: Results, data: PhaseReportData) -> list[Section]:
    """Build the score tables of a phase recognition report."""
    text = (
        "Mean ± SD over test surgeries. Jaccard, precision, recall and F1 are then averaged over "
        f"phases. The sections that follow show {data.method}."
    )
    names = ("phase_scores", "segment_scores")
    score_tables = [format_table(results.tables[name]) for name in names if name in results.tables]
    return [
        Section("Phase recognition", [text], score_tables),
        Section("By phase", tables=[format_class_table(data.scores.by_phase)]),
        Section("By surgery", tables=[format_table(data.scores.by_video)], is_collapsed=True),
    ]
