"""Statistics and sample frames of a surgery dataset."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core.concurrency import map_with_progress
from ...core.errors import Problems
from ...core.records import Surgery, SurgeryDataset
from ...evaluation.results import Rows
from ...processing.timelines import UNLABELLED
from ...reports.inspection import SampledImages
from ...sources.io.images import is_blank, read_rgb
from ...sources.video.keyframe_sampling import sample_keyframes

FRAMES_PER_SURGERY = 12
MAX_FIGURES = 12


def summarize_surgeries(dataset: SurgeryDataset) -> dict[str, dict[str, Any]]:
    """Compute the duration in seconds of each surgery and of each phase that occurs in it."""
    summaries = {}
    for name, surgery in dataset.surgeries.items():
        counts = np.bincount(surgery.phases[surgery.phases != UNLABELLED]).tolist()
        phases = {dataset.phases[index]: count for index, count in enumerate(counts) if count}
        summaries[name] = {"seconds": surgery.duration_s, "phases": phases}
    return summaries


def build_duration_rows(dataset: SurgeryDataset, subsets: Mapping[str, list[str]]) -> Rows:
    """Tabulate each subset's minimum, median and maximum surgery duration, in minutes."""
    rows = []
    for subset, names in subsets.items():
        minutes = np.array([dataset.surgeries[name].duration_s / 60 for name in names])
        quantiles = np.quantile(minutes, [0, 0.5, 1]).tolist()
        columns = dict(zip(("shortest_min", "median_min", "longest_min"), quantiles, strict=True))
        rows.append({"subset": subset, "surgeries": len(names)} | columns)
    return rows


def build_balance_rows(dataset: SurgeryDataset, subsets: Mapping[str, list[str]]) -> Rows:
    """Tabulate each phase's fraction of each subset's total duration."""
    rows: Rows = [{"phase": phase} for phase in (*dataset.phases, "(unlabelled)")]
    for subset, names in subsets.items():
        labels = np.concatenate([dataset.surgeries[name].phases for name in names])
        counts = np.bincount(labels % len(rows), minlength=len(rows))
        for row, fraction in zip(rows, (counts / len(labels)).tolist(), strict=True):
            row[subset] = fraction
    return rows


def _iter_sample_frames(surgery: Surgery) -> Iterator[tuple[int, np.ndarray]]:
    """Yield `(second, frame)` for about `FRAMES_PER_SURGERY` evenly spaced frames."""
    seconds = sorted(surgery.images)
    for second in seconds[:: 1 + len(seconds) // FRAMES_PER_SURGERY]:
        yield second, read_rgb(surgery.images[second])
    offset_s = 0.0
    for segment in surgery.parts:
        frame_count = math.ceil(FRAMES_PER_SURGERY / len(surgery.parts))
        for time_s, frame in sample_keyframes(segment, frame_count):
            yield min(int(offset_s + time_s - segment.start_s), surgery.duration_s - 1), frame
        offset_s += segment.end_s - segment.start_s


def sample_frames(dataset: SurgeryDataset, errors: Problems) -> SampledImages:
    """Detect blank frames and draw up to `MAX_FIGURES` frames, adding read errors to `errors`."""
    surgeries = [
        surgery for surgery in dataset.surgeries.values() if surgery.parts or surgery.images
    ]
    stride = 1 + len(surgeries) // MAX_FIGURES
    figure_indices = {surgery.name: index for index, surgery in enumerate(surgeries[::stride])}

    def sample_surgery(surgery: Surgery) -> SampledImages:
        frames = list(_iter_sample_frames(surgery))
        blank_names = [
            f"{surgery.name} at {second} s" for second, frame in frames if is_blank(frame)
        ]
        sampled = SampledImages(len(frames), blank_names)
        if surgery.name in figure_indices and frames:
            second, frame = frames[(len(frames) // 2 + figure_indices[surgery.name]) % len(frames)]
            phase = [*dataset.phases, "unlabelled"][surgery.phases[second]]
            sampled.add_overlay_figure(frame, {}, f"{surgery.name} at {second} s: {phase}")
        return sampled

    return SampledImages.merge_samples(
        map_with_progress("Checking", "surgeries", sample_surgery, surgeries, errors)
    )
