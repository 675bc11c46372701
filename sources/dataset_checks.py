"""Validation of the records from custom formats. Built-in readers validate their files instead."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..core.errors import Problems, UserError
from ..core.limits import LENGTH_TOLERANCE_S, MAX_CLASS_COUNT, MAX_SURGERY_DURATION_S
from ..core.records import (
    SUBSET_NAMES,
    UNLABELLED_PIXEL,
    MaskDataset,
    Sample,
    Surgery,
    SurgeryDataset,
)
from ..processing.timelines import UNLABELLED
from .base import Request
from .io.name_lookup import check_file_name
from .surgeries.recordings import measure_video_durations_s

FORMAT_SETTING_KEY = "data.format"
MAX_BINARY_MASKS = 7
"""Each mask uses one bit of a label map, whose maximum value means "not annotated"."""


def _check_dataset_type(dataset: object, expected_type: type) -> None:
    if not isinstance(dataset, expected_type):
        raise UserError(
            f"{FORMAT_SETTING_KEY}: read must return a {expected_type.__name__}, "
            f"got {type(dataset).__name__}.",
            key=FORMAT_SETTING_KEY,
        )


def _iter_label_errors(surgery: Surgery, dataset: SurgeryDataset) -> Iterator[str]:
    phases = surgery.phases
    if not isinstance(phases, np.ndarray) or phases.ndim != 1 or phases.dtype.kind != "i":
        yield "phases must be a 1-D array of signed integers, with one index per second."
    elif not 1 <= len(phases) <= MAX_SURGERY_DURATION_S:
        yield (
            f"lasts {len(phases)} s, outside 1 to {MAX_SURGERY_DURATION_S}. "
            "Give one phase index per second."
        )
    elif phases.min() < UNLABELLED or phases.max() >= len(dataset.phases):
        yield (
            f"phase indices must be in 0 to {len(dataset.phases) - 1}, or -1 for unlabelled, "
            f"got {phases.min()} to {phases.max()}."
        )
    elif dataset.tools and np.shape(surgery.tools) != (len(phases), len(dataset.tools)):  # pyright: ignore
        yield f"tools must have the shape [seconds, tools] = [{len(phases)}, {len(dataset.tools)}]."


def _iter_frame_source_errors(
    surgery: Surgery, video_durations_s: dict[Path, float]
) -> Iterator[str]:
    if bool(surgery.parts) == bool(surgery.images):
        yield "this run needs frames. Set exactly one of parts and images."
    if any(not 0 <= second < surgery.duration_s for second in surgery.images):
        yield f"the keys of images must be seconds in 0 to {surgery.duration_s - 1}."
    segments_duration_s = sum(part.end_s - part.start_s for part in surgery.parts)
    if surgery.parts and abs(segments_duration_s - surgery.duration_s) > LENGTH_TOLERANCE_S:
        yield (
            f"its parts last {segments_duration_s:.0f} s, but its phases {surgery.duration_s} s. "
            "The durations must match."
        )
    for part in surgery.parts:
        if part.end_s > video_durations_s.get(part.file, part.end_s) + LENGTH_TOLERANCE_S:
            yield (
                f"{part.file} lasts {video_durations_s[part.file]:.0f} s, "
                f"but its part has end_s={part.end_s:.0f}."
            )


def check_surgery_dataset(dataset: SurgeryDataset, request: Request, errors: Problems) -> None:
    """Add an error to `errors` for each invalid label array, frame source or surgery name."""
    _check_dataset_type(dataset, SurgeryDataset)
    files = [part.file for surgery in dataset.surgeries.values() for part in surgery.parts]
    video_durations_s = (
        measure_video_durations_s(files, request, errors) if request.pictures else {}
    )
    for name, surgery in dataset.surgeries.items():
        check_file_name(name, FORMAT_SETTING_KEY)
        messages = list(_iter_label_errors(surgery, dataset))
        if request.pictures and not messages:
            messages += _iter_frame_source_errors(surgery, video_durations_s)
        if name != surgery.name:
            messages.append(f"is the key of '{surgery.name}'. Each key must equal Surgery.name.")
        for message in messages:
            errors.add(f"{FORMAT_SETTING_KEY}: '{name}': {message}", key=FORMAT_SETTING_KEY)


def _iter_sample_errors(sample: Sample, dataset: MaskDataset) -> Iterator[str]:
    if not {*sample.annotated, *sample.absent} <= set(range(len(dataset.classes))):
        yield f"annotated and absent must be class indices in 0 to {len(dataset.classes) - 1}."
    if dataset.values is not None and len(sample.masks) != 1:
        yield (
            f"has {len(sample.masks)} masks, expected one label map. "
            "Set values=None for binary masks."
        )
    has_matching_masks = len(sample.masks) == len(sample.annotated) <= MAX_BINARY_MASKS
    if dataset.values is None and not (sample.masks and has_matching_masks):
        yield f"needs one binary mask for each annotated class, and 1 to {MAX_BINARY_MASKS}."


def check_mask_dataset(dataset: MaskDataset, errors: Problems) -> None:
    """Add an error to `errors` for each invalid class count, label, subset or sample."""
    _check_dataset_type(dataset, MaskDataset)
    if not 1 <= len(dataset.classes) <= MAX_CLASS_COUNT:
        errors.add(
            f"{FORMAT_SETTING_KEY}: has {len(dataset.classes)} classes, "
            f"expected 1 to {MAX_CLASS_COUNT}.",
            key=FORMAT_SETTING_KEY,
        )
    valid_labels = {*range(len(dataset.classes) + 1), UNLABELLED_PIXEL}
    if not set((dataset.values or {}).values()) <= valid_labels:
        errors.add(
            f"{FORMAT_SETTING_KEY}: values has an unknown label. "
            "Use 0, 255, and c + 1 for class c.",
            key=FORMAT_SETTING_KEY,
        )
    if not set(dataset.splits.values()) <= set(SUBSET_NAMES):
        errors.add(
            f"{FORMAT_SETTING_KEY}: splits has an unknown subset. Use train, val and test.",
            key=FORMAT_SETTING_KEY,
        )
    name_counts = Counter(sample.name for sample in dataset.samples)
    for sample in dataset.samples:
        for path_component in sample.name.split("/"):
            check_file_name(path_component or "/", FORMAT_SETTING_KEY)
        messages = list(_iter_sample_errors(sample, dataset))
        if name_counts[sample.name] > 1:
            messages.insert(0, "is the name of several images. Sample names must be unique.")
        for message in messages:
            errors.add(f"{FORMAT_SETTING_KEY}: '{sample.name}': {message}", key=FORMAT_SETTING_KEY)
