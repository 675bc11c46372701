"""Statistics and sample images of a mask dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.concurrency import map_with_progress
from ...core.errors import Problems
from ...core.records import MaskDataset, Sample
from ...evaluation.results import Rows
from ...processing.run_length_encoding import count_label_pixels
from ...reports.inspection import SampledImages
from ...sources.io.images import is_blank, read_rgb
from ...sources.io.label_maps import build_label_state_table, read_label_map

MAX_CHECKED_IMAGES = 500
"""The number of images checked for blankness: the smallest files, as blank ones compress best."""
MAX_FIGURES = 12


def count_class_pixels(dataset: MaskDataset, errors: Problems) -> np.ndarray:
    """Count the pixels of each class in each image, and add read errors to `errors`.

    Returns:
        Counts of shape [images, classes], with -1 where the class's state is unknown.
    """

    def count_sample_pixels(sample: Sample) -> np.ndarray:
        states = build_label_state_table(dataset, sample)
        counts = count_label_pixels(read_label_map(dataset, sample)) @ (states == 1)
        return np.where((states >= 0).any(0), counts, -1)

    rows = map_with_progress("Counting", "masks", count_sample_pixels, dataset.samples, errors)
    return np.array([np.full(len(dataset.classes), -1) if row is None else row for row in rows])


def compute_class_totals(
    dataset: MaskDataset, pixel_counts: np.ndarray
) -> dict[str, dict[str, Any]]:
    """Compute each class's positive image count and total pixel count."""
    totals = {"images": (pixel_counts > 0).sum(0), "pixels": pixel_counts.clip(0).sum(0)}
    return {
        key: dict(zip(dataset.classes, values.tolist(), strict=True))
        for key, values in totals.items()
    }


def _is_in_subset(dataset: MaskDataset, surgeries: list[str]) -> np.ndarray:
    return np.isin([sample.surgery for sample in dataset.samples], surgeries)


def build_size_rows(dataset: MaskDataset, subsets: Mapping[str, list[str]]) -> Rows:
    """Tabulate each subset's surgery count and image count."""
    rows: Rows = []
    for subset, names in subsets.items():
        image_count = int(_is_in_subset(dataset, names).sum())
        rows.append({"subset": subset, "surgeries": len(names), "images": image_count})
    return rows


def build_balance_rows(
    dataset: MaskDataset,
    pixel_counts: np.ndarray,
    subsets: Mapping[str, list[str]],
    blank_names: list[str],
) -> Rows:
    """Tabulate, per subset, the images in which each class is present or known to be absent.

    Args:
        dataset: The dataset to summarize.
        pixel_counts: The result of `count_class_pixels`, shape [images, classes].
        subsets: The surgery names of each subset.
        blank_names: The blank images, which are excluded unless they have a positive pixel.
    """
    rows: Rows = [{"structure": name} for name in dataset.classes]
    is_blank_image = np.isin([sample.name for sample in dataset.samples], blank_names)
    is_scored = (pixel_counts > 0).any(1) | ~is_blank_image
    for subset, names in subsets.items():
        subset_counts = pixel_counts[_is_in_subset(dataset, names) & is_scored]
        for row, class_counts in zip(rows, subset_counts.T, strict=True):
            row[f"{subset}: shown"] = int((class_counts > 0).sum())
            row[f"{subset}: absent"] = int((class_counts == 0).sum())
    return rows


def sample_images(
    dataset: MaskDataset, pixel_counts: np.ndarray, errors: Problems
) -> SampledImages:
    """Detect blank images and draw overlays of evenly spaced images that have a mask.

    Args:
        dataset: The dataset to sample.
        pixel_counts: The result of `count_class_pixels`, shape [images, classes].
        errors: The collector of read errors.
    """
    samples_by_size = sorted(dataset.samples, key=lambda sample: sample.image.stat().st_size)
    checked = samples_by_size[:MAX_CHECKED_IMAGES]
    blank_flags = map_with_progress(
        "Checking", "images", lambda sample: is_blank(read_rgb(sample.image)), checked, errors
    )
    blank_names = [sample.name for sample, flag in zip(checked, blank_flags, strict=True) if flag]
    sampled = SampledImages(len(checked), sorted(blank_names))
    positive_indices = np.flatnonzero((pixel_counts > 0).any(1))
    for index in positive_indices[:: 1 + len(positive_indices) // MAX_FIGURES]:
        sample = dataset.samples[index]
        with errors.collect():
            image = read_rgb(sample.image)
            labels = read_label_map(dataset, sample, image.shape)
            class_lookups = (build_label_state_table(dataset, sample) == 1).T
            masks = {
                name: is_positive[labels]
                for name, is_positive in zip(dataset.classes, class_lookups, strict=True)
            }
            sampled.add_overlay_figure(image, masks, sample.name)
    return sampled
