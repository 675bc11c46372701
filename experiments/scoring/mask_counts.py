"""Per-image pixel counts, shared by `score masks` and the test stage."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...core.records import MaskDataset, Sample
from ...evaluation.boundaries import compute_boundary_scores
from ...evaluation.masks import PixelCounts, count_pixels
from ...evaluation.segmentation_error_analysis import NO_CLASS_LABEL
from ...processing.run_length_encoding import RunLengthLabels, unite_masks
from ...sources.io.images import is_blank, read_rgb
from ...sources.io.label_maps import build_label_state_table, compute_class_area_fractions


def is_blank_sample(dataset: MaskDataset, sample: Sample, labels: np.ndarray) -> bool:
    """Check whether the image is blank and its label map `labels` has no positive pixel.

    Such a sample does not test a model, and would only lower its false alarm rate.
    """
    has_mask = compute_class_area_fractions(dataset, sample, labels).any()
    return not has_mask and is_blank(read_rgb(sample.image))


def compute_sample_counts(
    dataset: MaskDataset,
    sample: Sample,
    labels: RunLengthLabels,
    masks: Mapping[str, tuple[np.ndarray, int, float]],
    nsd_tolerance_px: float | None = None,
) -> list[PixelCounts]:
    """Compare one image's predicted masks with its label map.

    Args:
        dataset: The dataset that contains `sample`.
        sample: The image to score.
        labels: Its label map.
        masks: By structure, the edges of the predicted mask of the same size, the class index
            and the alarm area.
        nsd_tolerance_px: The tolerance of the NSD. None omits the boundary scores.

    Returns:
        The counts of each structure that has at least one scored pixel.
    """
    label_states = build_label_state_table(dataset, sample)
    rows = []
    for structure, (edges, class_index, alarm_area) in masks.items():
        states = label_states[:, class_index]
        tp, fp, fn, tn = counts = count_pixels(edges, labels, states)
        row = PixelCounts(sample.name, sample.surgery, 0, structure, counts, alarm_area)
        if tp + fn and nsd_tolerance_px is not None:
            boundary = compute_boundary_scores(edges, labels, states, nsd_tolerance_px)
            row = replace(row, boundary=boundary)
        if tp + fp + fn + tn:
            rows.append(row)
    return rows


def count_confusions(
    dataset: MaskDataset,
    sample: Sample,
    labels: RunLengthLabels,
    masks: Mapping[str, np.ndarray],
    class_indices: Mapping[str, int],
) -> dict[str, dict[str, int]]:
    """Count each target class's pixels in every predicted mask.

    Args:
        dataset: The dataset that contains `sample`.
        sample: The image to score.
        labels: Its label map.
        masks: By class name, the edges of the predicted mask of the same size.
        class_indices: The dataset's index of each class to count. Other masks are ignored.

    Returns:
        The nonzero pixel counts by target class, then by predicted class. Pixels that are in no
        mask are counted under `NO_CLASS_LABEL`.
    """
    is_positive = build_label_state_table(dataset, sample) == 1
    class_masks = {name: mask for name, mask in masks.items() if name in class_indices}
    label_counts = {name: labels.count_inside(edges) for name, edges in class_masks.items()}
    union = unite_masks(class_masks.values())
    label_counts[NO_CLASS_LABEL] = labels.totals - labels.count_inside(union)
    overlaps = {name: counts @ is_positive for name, counts in label_counts.items()}
    return {
        target: {name: int(counts[index]) for name, counts in overlaps.items() if counts[index]}
        for target, index in class_indices.items()
    }
