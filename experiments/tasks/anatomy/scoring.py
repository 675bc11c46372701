"""The pixel counts of one image, for the test stage and for the tuning of thresholds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....core.files import read_json
from ....core.records import MaskDataset, Sample
from ....evaluation.masks import ConfusionCounts, PixelCounts
from ....processing.mask_postprocessing import LOGIT_THRESHOLDS
from ....processing.mask_results import AnatomyResult
from ....processing.run_length_encoding import RunLengthLabels
from ....sources.io.images import resize_labels
from ....sources.io.label_maps import build_label_state_table
from ...scoring.mask_counts import compute_sample_counts, count_confusions, is_blank_sample

COUNTS_DIRECTORY = "counts"
ScoredClasses = Mapping[str, tuple[int, float]]
"""Each scored structure's index in the data, and its alarm area."""


def load_counts(directory: Path, fold_index: int) -> list[PixelCounts]:
    paths = sorted((directory / COUNTS_DIRECTORY).glob("[0-9]*.json"))
    return [PixelCounts(**row | {"fold": fold_index}) for path in paths for row in read_json(path)]


def count_result(
    result: AnatomyResult,
    dataset: MaskDataset,
    sample: Sample,
    labels: np.ndarray,
    scored: ScoredClasses,
    input_size: list[int],
    nsd_tolerance_px: float | None = None,
) -> list[PixelCounts]:
    """Count the masks of `result` against `labels`, and other thresholds at `input_size`."""

    is_known = (build_label_state_table(dataset, sample) >= 0).any(0)
    scored_here = {name: values for name, values in scored.items() if is_known[values[0]]}

    def count_mask_pixels(
        result: AnatomyResult, labels: RunLengthLabels, tolerance_px: float | None = None
    ) -> list[PixelCounts]:
        masks = {name: (result.get_mask_edges(name), *v) for name, v in scored_here.items()}
        return compute_sample_counts(dataset, sample, labels, masks, tolerance_px)

    if is_blank_sample(dataset, sample, labels):
        return []
    label_runs = RunLengthLabels.from_pixels(labels)
    resized_runs = RunLengthLabels.from_pixels(resize_labels(labels, input_size))
    by_threshold: dict[str, list[ConfusionCounts]] = {}
    for logit in LOGIT_THRESHOLDS:
        postprocessor = replace(result.decoding, thresholds=[logit] * len(result.classes))
        shifted = replace(result, shape=(input_size[0], input_size[1]), decoding=postprocessor)
        for row in count_mask_pixels(shifted, resized_runs):
            by_threshold.setdefault(row.structure, []).append(row.counts)
    class_indices = {name: index for name, (index, _) in scored.items()}
    confusions = count_confusions(dataset, sample, label_runs, result.mask_edges, class_indices)
    return [
        replace(
            row,
            at_thresholds=by_threshold.get(row.structure),
            taken_for=confusions.get(row.structure),
        )
        for row in count_mask_pixels(result, label_runs, nsd_tolerance_px)
    ]
