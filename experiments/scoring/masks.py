"""The `score masks` command, which scores segmentation predictions."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ...core.concurrency import map_with_progress
from ...core.errors import Problems, UserError, format_truncated_list, suggest_closest_name
from ...core.records import MaskDataset, Sample
from ...evaluation.boundaries import DEFAULT_NSD_TOLERANCE_PX
from ...evaluation.masks import PixelCounts, score_masks
from ...evaluation.results import Results
from ...processing.mask_postprocessing import compute_alarm_area
from ...processing.run_length_encoding import RunLengthLabels
from ...sources.formats import read_mask_dataset
from ...sources.io.images import resize_labels
from ...sources.io.label_maps import compute_class_area_fractions, read_label_map
from ...sources.io.name_lookup import find_name_indices, find_unmatched_names
from ..loading import load_common_config, read_run_state
from .mask_counts import compute_sample_counts, is_blank_sample
from .mask_files import create_mask_reader
from .scored_run import ScoredRun


def _resolve_class_indices(
    dataset: MaskDataset, class_names: Sequence[str] | None, run: ScoredRun | None
) -> list[int]:
    if class_names and (unknown := find_unmatched_names(class_names, dataset.classes)):
        raise UserError(
            f"--classes: the ground truth has no class '{unknown[0]}'. "
            f"{suggest_closest_name(unknown[0], dataset.classes)}",
            key="--classes",
        )
    class_names = class_names or (run.load_manifest().classes if run else dataset.classes)
    indices = find_name_indices(class_names, dataset.classes)
    return sorted({index for index in indices if index is not None})


def score_mask_files(
    truth_path: Path,
    prediction_directory: Path,
    classes: Sequence[str] | None = None,
    surgery_pattern: str | None = None,
    surgeries: Collection[str] = (),
    nsd_tolerance_px: float | None = None,
) -> Results:
    """Score predicted masks. A surgery with any prediction must have one for every image.

    Args:
        truth_path: A dataset with masks.
        prediction_directory: A run, or a directory of per-class masks or label maps.
        classes: The class names to score. None uses the run's, or else all of the dataset's.
        surgery_pattern: The pattern that finds the surgery id in an image name. None uses the
            run's `data.surgery_pattern`, if there is a run.
        surgeries: If not empty, predictions for other surgeries are ignored.
        nsd_tolerance_px: The tolerance of the NSD. None uses the run's, or else the default.
    """
    run = ScoredRun.find_enclosing(prediction_directory)
    if run and not surgery_pattern:
        surgery_pattern = load_common_config(run.directory).data.surgery_pattern
    dataset = read_mask_dataset(
        truth_path, surgery_pattern=surgery_pattern, checks_surgery_ids=False
    )
    if (prediction_directory / "predictions").is_dir():
        prediction_directory /= "predictions"
    settings = read_run_state(run.directory).get("settings", {}) if run else {}
    if nsd_tolerance_px is None:
        nsd_tolerance_px = settings.get("seg.nsd_tolerance_px", DEFAULT_NSD_TOLERANCE_PX)
    uses_input_size = settings.get("seg.score_at") == "input"
    size = run.load_manifest().size if run and uses_input_size else None
    requested_indices = _resolve_class_indices(dataset, classes, run)
    reader = create_mask_reader(prediction_directory, dataset, requested_indices, bool(surgeries))
    predicted_surgeries = {
        sample.surgery for sample in dataset.samples if sample.name in reader.image_names
    }
    scored_surgeries = predicted_surgeries.intersection(surgeries) or predicted_surgeries
    samples = [sample for sample in dataset.samples if sample.surgery in scored_surgeries]
    annotated_indices = {index for sample in samples for index in sample.annotated}
    missing = annotated_indices.intersection(requested_indices).difference(reader.class_indices)
    if missing:
        missing_names = format_truncated_list(dataset.classes[index] for index in sorted(missing))
        unmatched = reader.unmatched_names
        detail = f", but has {format_truncated_list(unmatched)}" if unmatched else ""
        raise UserError(
            f"{prediction_directory}: has no directory for {missing_names}{detail}. Name a "
            "directory after each class, or select the classes with --classes."
        )
    reference_samples = [
        sample for sample in dataset.samples if dataset.splits.get(sample.surgery) == "train"
    ] or list(dataset.samples)

    def measure_areas(sample: Sample) -> np.ndarray:
        return compute_class_area_fractions(dataset, sample, read_label_map(dataset, sample))

    def score_sample(sample: Sample) -> list[PixelCounts]:
        labels = read_label_map(dataset, sample)
        if is_blank_sample(dataset, sample, labels):
            return []
        labels = resize_labels(labels, size) if size else labels
        class_indices = {*sample.annotated, *sample.absent}.intersection(reader.class_indices)
        masks = {}
        for index, mask in reader.read_masks(sample, class_indices).items():
            if mask.shape != labels.shape:
                raise UserError(
                    f"{mask.path}: has size {mask.shape[::-1]}, but the ground truth has size "
                    f"{labels.shape[::-1]}. Save the mask at that size."
                )
            masks[dataset.classes[index]] = (mask.edges, index, alarm_areas[index])
        runs = RunLengthLabels.from_pixels(labels)
        return compute_sample_counts(dataset, sample, runs, masks, nsd_tolerance_px)

    with Problems() as errors:
        areas = map_with_progress("Measuring", "images", measure_areas, reference_samples, errors)
        alarm_areas = {
            index: compute_alarm_area([row[index] for row in areas if row is not None])
            for index in reader.class_indices
        }
        sample_counts = map_with_progress("Scoring", "images", score_sample, samples, errors)
    results = score_masks(
        [row for rows in sample_counts for row in rows or ()],
        [dataset.classes[index] for index in reader.class_indices],
    )
    coverage = {"images": len(samples), "images_not_predicted": len(dataset.samples) - len(samples)}
    results.metrics = {
        key.removeprefix("test/"): value for key, value in results.metrics.items()
    } | coverage
    results.add_row("scored", **coverage)
    return results
