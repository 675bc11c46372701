"""Conversion of mask files to label maps, and of labels to three states per class.

A label is 0 for background and UNLABELLED_PIXEL for ignored pixels. In a multi-class mask, class c
has label c + 1. With binary masks, which may overlap, mask k sets bit k.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from ...core.errors import UserError, format_truncated_list
from ...core.records import UNLABELLED_PIXEL, MaskDataset, Sample
from ...processing.run_length_encoding import count_label_pixels, encode_run_lengths
from ...processing.timelines import UNLABELLED
from .coco_shapes import rasterize_shapes
from .images import open_image
from .text import wrap_read_errors

BINARY_VALUE_MAP = {0: 0, 1: 1}


def _extract_candidate_values(image: Image.Image, path: Path, is_binary: bool) -> list[np.ndarray]:
    """Return each possible interpretation of the mask's pixel values.

    A palette image may encode classes as gray levels or as palette indices. If `is_binary`, both 1
    and 255 mean foreground.
    """
    if image.mode.startswith("I"):
        return [np.asarray(image)]
    if image.mode in ("L", "1") and not image.has_transparency_data:
        return [np.asarray(image if image.mode == "L" else image.convert("L"))]
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
    max_channel = np.maximum(np.maximum(red, green), blue)
    is_opaque = alpha > alpha.max() // 2
    is_colored = (red != green) | (red != blue)
    if is_binary and not is_opaque.all():
        if is_opaque.any() and not any(
            np.ptp(channel[is_opaque]) for channel in (red, green, blue)
        ):
            return [is_opaque.astype(np.uint8)]  # one color on a transparent background
        if not is_opaque.any() and not np.ptp(max_channel):
            return [is_opaque.astype(np.uint8)]
    if is_binary and is_colored.any() and ((max_channel == 255) & ~is_colored).any():
        raise UserError(
            f"{path}: the mask has a colour on white, so the foreground is ambiguous. Save the "
            "class as white on black."
        )
    if image.mode == "P":
        candidates = [np.asarray(image)] if is_colored.any() else [red, np.asarray(image)]
    elif is_binary or not is_colored.any():
        candidates = [max_channel]
    else:
        raise UserError(
            f"{path}: is a colour mask, expected one value per pixel. Save it as grayscale or "
            "with a palette."
        )
    has_transparent_values = (is_binary or image.mode != "P") and candidates[-1][~is_opaque].any()
    if (
        is_opaque.any()
        and not is_opaque.all()
        and (has_transparent_values or not candidates[-1].any())
    ):
        raise UserError(
            f"{path}: its transparency and its pixel values mark different regions. Save it "
            "without transparency."
        )
    return candidates


def read_mask(path: Path, values: dict[int, int] = BINARY_VALUE_MAP) -> np.ndarray:
    """Read a mask file as a uint8 label map [height, width], as `read_mask_runs` does."""
    labels, run_lengths, shape = read_mask_runs(path, values)
    return labels.repeat(run_lengths).reshape(shape)


def read_mask_runs(
    path: Path, values: dict[int, int] = BINARY_VALUE_MAP
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Read a mask file as the uint8 label and the length of each run, and its shape.

    Args:
        path: The mask image.
        values: The label for each pixel value. With one class, 0/1 and 0/255 masks are equivalent.

    Raises:
        UserError: If the mask has an undeclared value or an ambiguous encoding.
    """
    is_binary = set(values.values()) - {UNLABELLED_PIXEL} == {0, 1} and values[0] == 0
    label_by_value = {1: 1, 255: 1} | values if is_binary else values
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[list(label_by_value)] = list(label_by_value.values())
    valid_candidates = []
    undeclared_values = set()
    for pixels in _extract_candidate_values(
        open_image(path), path, is_binary and label_by_value[255] == 1
    ):
        run_values, run_lengths = encode_run_lengths(pixels)
        present_values = set(np.unique(run_values).tolist())
        undeclared_values = present_values - label_by_value.keys()
        if not undeclared_values:
            runs = lookup_table[run_values], run_lengths, pixels.shape
            valid_candidates.append((present_values, runs))
    if not valid_candidates:
        raise UserError(
            f"{path}: holds the undeclared value "
            f"{format_truncated_list(sorted(undeclared_values))}; "
            f"expected one of {format_truncated_list(sorted(label_by_value), 20)}. "
            "Declare it as a class, or correct the mask."
        )
    present_values, runs = valid_candidates[0]
    if (
        present_values == {0, 255}
        and label_by_value[255] == UNLABELLED_PIXEL
        and (np.repeat(*runs[:2]) != np.repeat(*valid_candidates[-1][1][:2])).any()
    ):
        raise UserError(
            f"{path}: has a black and white palette, so white may mean a class or 'ignore'. "
            "Save the mask as grayscale."
        )
    return runs


def read_label_map(
    dataset: MaskDataset, sample: Sample, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Combine the masks or shapes of `sample` into a uint8 label map [height, width].

    Args:
        dataset: The data set, which maps pixel values to labels.
        sample: The sample to read.
        shape: The image's shape, which every mask must match. None uses that of the first mask.
    """
    if sample.shapes:
        with wrap_read_errors(sample.masks[0], f"Correct the objects of {sample.name}."):
            label_maps = [rasterize_shapes(sample.shapes)]
    else:
        label_maps = [read_mask(path, dataset.values or BINARY_VALUE_MAP) for path in sample.masks]
    height, width = (shape or label_maps[0].shape)[:2]
    for path, labels in zip(sample.masks, label_maps, strict=True):
        if labels.shape != (height, width):
            raise UserError(
                f"{path}: the mask is {labels.shape[1]} x {labels.shape[0]}, but "
                f"{sample.image.name} is {width} x {height}. Save both at the same size."
            )
    for bit, labels in enumerate(label_maps[1:], start=1):
        label_maps[0] |= labels << bit
    return label_maps[0]


def build_label_state_table(
    dataset: MaskDataset, sample: Sample, exclusion: bool = False, weak_labels: bool = True
) -> np.ndarray:
    """Build the lookup table from a label to the state of each class.

    Args:
        dataset: The data set, which defines the classes and the label encoding.
        sample: The sample, which lists its annotated and absent classes.
        exclusion: Whether pixels of an annotated class are negative for every class without a mask.
        weak_labels: Whether a class known to be out of view is negative at every pixel.

    Returns:
        An int8 array [256, classes]: 1 for present, 0 for absent, UNLABELLED for not annotated.
    """
    labels = np.arange(256)[:, None]
    annotated = np.array(sample.annotated, int)
    bits = (labels >> np.arange(len(annotated))) & 1 if dataset.values is None else None
    present = labels == annotated + 1 if bits is None else bits == 1
    table = np.full((256, len(dataset.classes)), UNLABELLED, np.int8)
    if exclusion:
        table[present.any(1)] = 0
    if weak_labels:
        table[:, list(sample.absent)] = 0
    table[:, annotated] = present
    table[UNLABELLED_PIXEL] = UNLABELLED
    return table


def compute_class_area_fractions(
    dataset: MaskDataset, sample: Sample, labels: np.ndarray
) -> np.ndarray:
    """Compute the fraction of the image that each class covers, or 0 if it is not annotated."""
    return (
        count_label_pixels(labels) @ (build_label_state_table(dataset, sample) == 1) / labels.size
    )
