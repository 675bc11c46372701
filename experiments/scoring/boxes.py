"""The `score boxes` command, which ranks readers and models against ground-truth boxes."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError, format_truncated_list, suggest_closest_name
from ...core.manifest import list_seed_directories
from ...core.records import MaskDataset, Sample
from ...evaluation.boxes import score_boxes
from ...evaluation.results import Results, Rows
from ...processing.mask_geometry import compute_mask_boxes
from ...sources.anatomy.box_exports import (
    EXPORT_SUFFIXES,
    BoxAnnotations,
    read_box_annotations,
)
from ...sources.formats import read_mask_dataset
from ...sources.io.label_maps import build_label_state_table, read_label_map, read_mask
from ...sources.io.name_lookup import (
    ImageNameMatcher,
    NameMatcher,
    list_files,
    list_files_recursively,
    list_subdirectories,
    map_names_to_paths,
    normalize_name,
    to_class_directory_name,
)
from ...sources.io.tables import read_table

logger = logging.getLogger(__name__)

BoxesByImage = dict[str, np.ndarray]


def _compute_normalized_boxes(mask: np.ndarray) -> np.ndarray:
    return compute_mask_boxes(mask) / np.tile(mask.shape[::-1], 2)


def _find_reader_files(prediction_path: Path) -> dict[str, Path]:
    """Find each reader's export: a file, or a directory with one, such as an unzipped archive."""
    if prediction_path.is_file():
        return {prediction_path.stem: prediction_path}
    named_paths = [(path, path.stem) for path in list_files(prediction_path, EXPORT_SUFFIXES)]
    named_paths += [
        (path, directory.name)
        for directory in list_subdirectories(prediction_path)
        for path in list_files_recursively(directory, EXPORT_SUFFIXES)
    ]
    if not named_paths:
        raise UserError(
            f"{prediction_path}: contains no .xml, .json or .zip export. Check the path."
        )
    return map_names_to_paths(*zip(*named_paths, strict=True))


def _select_label(
    label: str | None, valid_labels: Sequence[str], exports: Iterable[BoxAnnotations]
) -> str:
    labels_by_key = {normalize_name(name): name for name in valid_labels}
    export_keys = {key for export in exports for image in export.images.values() for key in image}
    requested_keys = {normalize_name(label)} if label else export_keys
    candidates = [labels_by_key[key] for key in requested_keys & labels_by_key.keys()]
    if len(candidates) != 1 and (label or len(valid_labels) != 1):
        hint = suggest_closest_name(label or "", valid_labels)
        raise UserError(
            f"--label: must name exactly one structure of the ground truth, got {label!r}. {hint}",
            key="--label",
        )
    return candidates[0] if candidates else valid_labels[0]


def _compute_target_boxes(dataset: MaskDataset, sample: Sample, label: str) -> np.ndarray:
    class_index = dataset.classes.index(label)
    if class_index not in sample.annotated + sample.absent:
        raise UserError(
            f"{sample.image}: has no mask or weak label for {label}. Remove it from the exports."
        )
    is_positive = build_label_state_table(dataset, sample)[:, class_index] == 1
    return _compute_normalized_boxes(is_positive[read_label_map(dataset, sample)])


def _read_model_boxes(run_directory: Path, image_names: Iterable[str], label: str) -> BoxesByImage:
    """Read a run's held-out masks as boxes. Each is from the fold that tested its surgery."""
    run_directory = list_seed_directories(run_directory)[0]
    class_directory = run_directory / "predictions" / to_class_directory_name(label)
    paths = {image: class_directory / f"{image}.png" for image in image_names}
    if missing := [image for image, path in paths.items() if not path.is_file()]:
        raise UserError(
            f"{run_directory}: has no held-out {label} mask of "
            f"{format_truncated_list(missing, 3)}. Train with split.folds=4, so that every "
            "surgery is in the test set of one fold."
        )
    return {image: _compute_normalized_boxes(read_mask(path) > 0) for image, path in paths.items()}


def _read_reader_metadata(
    path: Path | None, reader_names: Iterable[str]
) -> dict[str, dict[str, str]]:
    if path is None:
        return {}
    columns = ("profession", "experience")
    matcher = NameMatcher(reader_names)
    metadata = {}
    table = read_table(path, ["reader"], columns, {"name": "reader", "participant": "reader"})
    rows = zip(
        table.text("reader"), *(table.text(column, False) for column in columns), strict=True
    )
    for row_index, (raw_name, *values) in enumerate(rows):
        name = matcher.match_name(raw_name) or matcher.match_name(Path(raw_name).stem)
        if name is None or name in metadata:
            reason = "has no export" if name is None else "has two rows"
            raise UserError(
                f"{table.where(row_index)}: reader '{raw_name}' {reason}. Expected at most one "
                "row for each export."
            )
        metadata[name] = dict(zip(columns, values, strict=True))
    return metadata


def score_box_files(
    truth_path: Path,
    prediction_path: Path,
    label: str | None,
    reader_table_path: Path | None,
    run_directories: Sequence[Path],
    min_score: float = 0.5,
) -> Results:
    """Rank readers and models by the IoU of their boxes with the ground truth.

    Args:
        truth_path: A dataset with masks, or an export file.
        prediction_path: An export file, or a directory with one export for each reader.
        label: The structure to score. None infers it, if there is only one candidate.
        reader_table_path: A table with the columns reader, profession and experience, or None.
        run_directories: Runs whose held-out masks are ranked with the readers.
        min_score: COCO results with a lower score are dropped.
    """
    files = _find_reader_files(prediction_path)
    if truth_path.is_file():
        ground_truth = truth_export = read_box_annotations(truth_path)
        samples = {}
        valid_labels = list(truth_export.labels.values())
    else:
        ground_truth = read_mask_dataset(truth_path, checks_surgery_ids=False)
        truth_export = None
        samples = {sample.name: sample for sample in ground_truth.samples}
        valid_labels = ground_truth.classes
    exports = {}
    with Problems() as errors:
        for name, path in files.items():
            with errors.collect():
                exports[name] = read_box_annotations(path, truth_export, min_score)
    label = _select_label(label, valid_labels, exports.values())
    matcher = ImageNameMatcher(
        samples if truth_export is None else truth_export.images, "is not in the ground truth"
    )
    boxes_by_reader = {}
    with Problems() as errors:
        for name, export in exports.items():
            with errors.collect():
                boxes_by_reader[name] = {
                    matcher.match_image(image, files[name]): export.get_boxes(image, label)
                    for image in export.images
                }
                if export.labels and normalize_name(label) not in export.labels:
                    errors.add(
                        f"{files[name]}: has the labels "
                        f"{format_truncated_list(export.labels.values())}, but not {label}. "
                        "Rename the label in the export."
                    )
            for warning, count in export.warning_counts.items():
                logger.warning("%s: %s %s", files[name], count, warning)
        image_names = sorted({image for boxes in boxes_by_reader.values() for image in boxes})
        for name, boxes in boxes_by_reader.items():
            if missing := sorted(set(image_names) - set(boxes)):
                errors.add(
                    f"{files[name]}: does not list {format_truncated_list(missing, 3)}, which "
                    "other exports do. Export all images."
                )
    target_boxes = {
        image: ground_truth.get_boxes(image, label)
        if isinstance(ground_truth, BoxAnnotations)
        else _compute_target_boxes(ground_truth, samples[image], label)
        for image in image_names
    }
    metadata = _read_reader_metadata(reader_table_path, files)
    empty_metadata = {"profession": "", "experience": ""}
    entries = [
        (name, "model" if exports[name].is_coco_results else "reader", boxes)
        for name, boxes in boxes_by_reader.items()
    ]
    entries += [
        (directory.resolve().name, "model", _read_model_boxes(directory, image_names, label))
        for directory in run_directories
    ]
    rows: Rows = [
        {"name": name, "kind": entry_type}
        | metadata.get(name if entry_type == "reader" else "", empty_metadata)
        | score_boxes(target_boxes, boxes)
        for name, entry_type, boxes in entries
    ]
    ious = np.nan_to_num([row["iou"] for row in rows], nan=-1)
    iou_metrics = {f"iou/{row['name']}": row["iou"] for row in rows}
    results = Results({"images": len(image_names), **iou_metrics})
    for index in np.argsort(-ious, kind="stable"):
        results.add_row("ranking", rank=int((ious > ious[index]).sum()) + 1, **rows[index])
    results.add_row("scored", structure=label, images=len(image_names))
    return results
