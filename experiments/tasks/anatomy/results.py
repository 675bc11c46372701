"""The anatomy task's metrics, tables and figures, computed from test pixel counts."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ....evaluation.bootstrap import compute_pooled_metric
from ....evaluation.builtin_metrics import WHOLE_IMAGE_BASELINE
from ....evaluation.masks import (
    compute_whole_image_baseline_totals,
    list_surgery_names,
    score_masks,
)
from ....evaluation.results import Results, Rows
from ....evaluation.segmentation_error_analysis import (
    compute_confusion_table,
    score_by_mask_size,
    score_by_surgery,
    score_by_threshold,
)
from ....reports.anatomy import ImageGallerySource, build_anatomy_sections
from ....reports.page import Section
from ....sources.io.images import read_rgb
from ....sources.io.label_maps import build_label_state_table, read_label_map, read_mask
from ....sources.io.name_lookup import to_class_directory_name
from ....sources.io.perceptual_hash import is_same_scene
from ....sources.prepared.images import PreparedImages
from ...config.schema import ReportConfig
from ...pipeline.task import FoldOutput
from .scoring import load_counts

logger = logging.getLogger(__name__)

ERROR_TABLES = {
    "per_surgery": score_by_surgery,
    "confusion": compute_confusion_table,
    "sizes": score_by_mask_size,
    "thresholds": score_by_threshold,
}


def _select_distinct_scenes(data: PreparedImages, rows: Rows, max_rows: int) -> Rows:
    """Select the first `max_rows` rows of the per-image table that show different scenes."""
    selected: list[tuple[dict[str, Any], np.ndarray]] = []
    for row in rows:
        if len(selected) == max_rows:
            break
        thumbnail = data.get_thumbnails(row["surgery"])[row["image"]]
        if not any(is_same_scene(thumbnail, other) for _, other in selected):
            selected.append((row, thumbnail))
    return [row for row, _ in selected]


def score_folds(outputs: Sequence[FoldOutput], classes: Sequence[str]) -> Results:
    """Compute metrics and error tables for `classes` from the pixel counts of all folds."""
    counts = [row for output in outputs for row in load_counts(output.directory, output.index)]
    results = score_masks(counts, list(classes))
    if "test/nsd" not in results.metrics:
        logger.warning(
            "A fold was tested by a release without NSD and HD95. Run evaluate for them."
        )
    baseline = compute_whole_image_baseline_totals(counts, list(classes))
    results.metrics[f"test/{WHOLE_IMAGE_BASELINE}/iou"] = float(compute_pooled_metric(baseline))
    results.add_totals(
        f"test/{WHOLE_IMAGE_BASELINE}/", list_surgery_names(counts), {"iou": baseline}
    )
    for name, build_table in ERROR_TABLES.items():
        if rows := build_table(counts, list(classes)):
            results.tables[name] = rows
    return results


def build_sections(
    config: ReportConfig,
    data: PreparedImages,
    results: Results,
    outputs: Sequence[FoldOutput],
    classes: Mapping[str, int],
) -> list[Section]:
    """Build the report's sections.

    Args:
        config: The report settings.
        data: The prepared data set.
        results: The return value of `score_folds`.
        outputs: The test output of each fold.
        classes: The data set's index of each scored class, by name.
    """
    dataset = data.dataset
    samples = {sample.name: sample for sample in dataset.samples}
    prediction_directories = {output.index: output.directory / "predictions" for output in outputs}

    def load_example(row: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Load the image, target mask and predicted mask of a per-image table row."""
        sample = samples[row["image"]]
        states = build_label_state_table(dataset, sample)[:, classes[row["structure"]]]
        predicted = read_mask(
            prediction_directories[row["fold"]]
            / to_class_directory_name(row["structure"])
            / f"{sample.name}.png"
        )
        return read_rgb(sample.image), states[read_label_map(dataset, sample)] == 1, predicted

    gallery = ImageGallerySource(load_example, partial(_select_distinct_scenes, data), config.worst)
    return build_anatomy_sections(results, gallery if config.images else None)
