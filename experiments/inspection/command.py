"""Inspection of a dataset directory with the same readers that a run uses."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ...core.errors import Problems, UserError
from ...core.records import Fold, MaskDataset, SurgeryDataset
from ...reports.inspection import InspectionResult, format_inspection_summary
from ...sources.base import MaskFormat, Request
from ...sources.formats import (
    detect_format,
    filter_formats,
    read_mask_dataset,
    read_surgery_dataset,
)
from ...sources.io.name_lookup import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files_recursively
from ...sources.io.read_log import log_detection, record_read_log
from ...sources.prepared.base import PreparedData, ReaderOptions
from ...sources.prepared.presence import read_labelled_frames
from ...sources.splits.files import build_fold_from_subsets, read_split
from ...sources.splits.published import describe_named_splits, list_named_splits
from ...sources.surgeries.frame_labels import FrameLabels
from . import images, surgeries
from .files import UNREFERENCED_REASON, list_unused_files


def _resolve_subsets(
    surgery_names: list[str], dataset_split: Mapping[str, str], split_file: Path | None
) -> dict[str, list[str]]:
    if split_file:
        fold = read_split(split_file, surgery_names)[0]
        source = f"the first fold of {split_file.name}"
    else:
        fold = build_fold_from_subsets(dict(dataset_split))
        source = (
            "the data set's predefined split, which a run uses with split.folds=1"
            if dataset_split
            else "none is given"
        )
    log_detection("Split", source)
    return _group_by_subset(fold, surgery_names)


def _log_named_splits(dataset: SurgeryDataset | MaskDataset, surgeries: Collection[str]) -> None:
    if splits := list_named_splits(dataset):
        log_detection("Values of split.name", describe_named_splits(splits, surgeries))


def _group_by_subset(fold: Fold, surgery_names: list[str]) -> dict[str, list[str]]:
    fold_subsets = {"train": fold.train, "val": fold.val, "test": fold.test}
    unassigned = sorted(set(surgery_names).difference(*fold_subsets.values()))
    subsets = {
        subset: [name for name in names if name in surgery_names]
        for subset, names in fold_subsets.items()
    }
    subsets["left out" if len(unassigned) < len(surgery_names) else "all"] = unassigned
    return {subset: names for subset, names in subsets.items() if names}


def _inspect_surgery_dataset(
    request: Request, format_name: str | None, split_file: Path | None
) -> InspectionResult:
    """Inspect surgeries. Label errors are raised; video and image errors are only reported."""
    errors = Problems()
    with record_read_log() as read_log:
        dataset = read_surgery_dataset(request, format_name)
        dataset_split = dataset.splits[0] if dataset.splits else {}
        subsets = _resolve_subsets(list(dataset.surgeries), dataset_split, split_file)
        _log_named_splits(dataset, dataset.surgeries)
    if list_files_recursively(request.root, VIDEO_SUFFIXES | IMAGE_SUFFIXES):
        with errors.collect(), record_read_log() as media_read_log:
            dataset = read_surgery_dataset(replace(request, pictures=True), format_name)
            read_log.detection_counts |= media_read_log.detection_counts
            subsets = _resolve_subsets(list(dataset.surgeries), dataset_split, split_file)
    if FrameLabels.detect(request.root):
        options = ReaderOptions(format_name, None, request.fps, request.times, request.tier)
        options = replace(options, surgery_pattern=request.surgery_pattern)
        with errors.collect():
            data = read_labelled_frames(request.root, "phases", (), False, options, "table", ())
            read_log.detection_counts["Labels"] = data.read_log.detection_counts["Labels"]
            read_log.opened_files |= data.read_log.opened_files
    return InspectionResult(
        read_log.summarize_by_topic(),
        {"cases": surgeries.summarize_surgeries(dataset)},
        surgeries.build_duration_rows(dataset, subsets),
        surgeries.build_balance_rows(dataset, subsets) if dataset.phases else [],
        list_unused_files(request.root, read_log, dataset.files()),
        surgeries.sample_frames(dataset, errors),
        errors.messages,
        dataset,
        subsets,
    )


def _inspect_mask_dataset(
    request: Request, format_name: str | None, split_file: Path | None
) -> InspectionResult:
    root = request.root
    errors = Problems()
    with record_read_log() as read_log:
        dataset = read_mask_dataset(root, format_name, surgery_pattern=request.surgery_pattern)
        subsets = _resolve_subsets(list(dataset.by_surgery()), dataset.splits, split_file)
        _log_named_splits(dataset, dataset.by_surgery())
    pixel_counts = images.count_class_pixels(dataset, errors)
    sampled = images.sample_images(dataset, pixel_counts, errors)
    return InspectionResult(
        read_log.summarize_by_topic(),
        images.compute_class_totals(dataset, pixel_counts),
        images.build_size_rows(dataset, subsets),
        images.build_balance_rows(dataset, pixel_counts, subsets, sampled.blank_names),
        list_unused_files(root, read_log, dataset.files()),
        sampled,
        errors.messages,
    )


def inspect_directory(
    request: Request, format_name: str | None, split_file: Path | None
) -> InspectionResult:
    """Read a dataset and summarize its contents.

    Args:
        request: The dataset directory and its read options.
        format_name: The dataset format. None detects it from the files.
        split_file: A split file whose first fold overrides the dataset's split, or None.
    """
    if request.root.is_file():
        raise UserError(f"{request.root}: is a file. Pass the directory that contains it.")
    if (format_name or detect_format(request.root)) in filter_formats(MaskFormat):
        return _inspect_mask_dataset(request, format_name, split_file)
    return _inspect_surgery_dataset(request, format_name, split_file)


def format_data_summary(data: PreparedData) -> list[str]:
    """Format the summary for `prepare`, omitting unreferenced media if the recipe reads none."""
    media_files = data.files
    unused_rows = list_unused_files(data.root, data.read_log, media_files)
    unused_rows = [row for row in unused_rows if media_files or row["why"] != UNREFERENCED_REASON]
    return format_inspection_summary(
        data.read_log.summarize_by_topic(), unused_rows, data.list_blank_images()
    )
