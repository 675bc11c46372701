"""Readers of predicted masks: a directory for each class, or a label map for each image."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import UserError, format_truncated_list
from ...core.records import MaskDataset, Sample
from ...processing.run_length_encoding import find_mask_edges
from ...sources.anatomy.value_masks import read_class_table
from ...sources.io.label_maps import read_mask_runs
from ...sources.io.name_lookup import (
    ImageNameMatcher,
    find_images_recursively,
    find_name_indices,
    find_unmatched_names,
    list_subdirectories,
    normalize_name,
    to_class_directory_name,
)
from ...sources.io.tables import find_table
from ...sources.io.text import wrap_read_errors

MAX_CACHED_MASKS = 16


class PredictedMask(NamedTuple):
    """One class's mask in one image."""

    path: Path
    shape: tuple[int, ...]
    edges: np.ndarray
    """As `find_mask_edges` gives them."""


class ClassDirectoryReader:
    """A reader of binary masks stored as `<class>/<image>.png`.

    Attributes:
        class_indices: The requested classes that are predicted, as indices into the dataset's.
        image_names: The images that have at least one prediction.
        unmatched_names: The predicted class names that match no class of the dataset.
    """

    def __init__(
        self, prediction_directory: Path, dataset: MaskDataset, requested_indices: Collection[int]
    ) -> None:
        subdirectories = {
            normalize_name(path.name): path for path in list_subdirectories(prediction_directory)
        }
        self.directories: dict[int, Path] = {}
        for index in requested_indices:
            class_name = dataset.classes[index]
            for spelling in (class_name, to_class_directory_name(class_name)):
                if (key := normalize_name(spelling)) in subdirectories:
                    self.directories[index] = subdirectories[key]
        sample_names = {sample.name for sample in dataset.samples}
        self.files = {
            index: {
                name if name in sample_names else name.removeprefix("images/"): path
                for name, path in find_images_recursively(directory).items()
            }
            for index, directory in self.directories.items()
        }
        self.class_indices = list(self.files)
        self.image_names = {name for files in self.files.values() for name in files}
        unused_names = [
            path.name for path in subdirectories.values() if path not in self.directories.values()
        ]
        self.unmatched_names = find_unmatched_names(unused_names, dataset.classes)
        self._empty_mask_shapes: dict[bytes, tuple[int, ...]] = {}

    def read_masks(
        self, sample: Sample, class_indices: Collection[int]
    ) -> dict[int, PredictedMask]:
        """Read the mask of `sample` for each of `class_indices`."""
        masks = {}
        for index in class_indices:
            if (path := self.files[index].get(sample.name)) is None:
                raise UserError(
                    f"{self.directories[index] / sample.name}.png: is missing. Write an empty "
                    "mask where nothing is predicted."
                )
            masks[index] = self._read_mask(path)
        return masks

    def _read_mask(self, path: Path) -> PredictedMask:
        """Read a mask. Most are empty, and their equal files are decoded once."""
        with wrap_read_errors(path, "Replace it."):
            content = path.read_bytes()
        if shape := self._empty_mask_shapes.get(content):
            return PredictedMask(path, shape, np.zeros(0, int))
        labels, lengths, shape = read_mask_runs(path)
        if not labels.any() and len(self._empty_mask_shapes) < MAX_CACHED_MASKS:
            self._empty_mask_shapes[content] = shape
        return PredictedMask(path, shape, find_mask_edges(labels > 0, lengths))


class LabelMapReader:
    """A reader of label maps stored as `<image>.png`, with `ClassDirectoryReader`'s attributes.

    Pixel values are those of the ground truth, unless the directory has a `classes.csv`.
    """

    def __init__(
        self,
        prediction_directory: Path,
        dataset: MaskDataset,
        requested_indices: Collection[int],
        skip_unknown: bool,
    ) -> None:
        self.directory = prediction_directory
        matcher = ImageNameMatcher(
            (sample.name for sample in dataset.samples), "is not in the ground truth"
        )
        paths = find_images_recursively(self.directory)
        if skip_unknown:
            paths = {name: path for name, path in paths.items() if matcher.find_candidates(name)}
        self.files = {
            matcher.match_image(name, self.directory): path for name, path in paths.items()
        }
        if len(self.files) < len(paths):
            raise UserError(
                f"{self.directory}: has two files for one image. If the subdirectories hold "
                "per-class masks, name them after the classes."
            )
        self.image_names = set(self.files)
        class_names = dataset.classes
        self.values = dataset.values
        class_table_path = find_table(self.directory, "classes")
        if class_table_path.exists():
            class_names, self.values = read_class_table(class_table_path)
        elif paths and self.values is None:
            raise UserError(
                f"{class_table_path}: is missing. Add it with the columns value,name to map pixel "
                "values to classes."
            )
        matches = enumerate(find_name_indices(class_names, dataset.classes), start=1)
        self.label_by_index = {index: label for label, index in matches if index is not None}
        self.class_indices = [index for index in requested_indices if index in self.label_by_index]
        self.unmatched_names = find_unmatched_names(class_names, dataset.classes)

    def read_masks(
        self, sample: Sample, class_indices: Collection[int]
    ) -> dict[int, PredictedMask]:
        """Read the mask of `sample` for each of `class_indices`."""
        if (path := self.files.get(sample.name)) is None:
            raise UserError(f"{self.directory / sample.name}.png: is missing. Predict every image.")
        labels, lengths, shape = read_mask_runs(path, self.values or {})
        return {
            index: PredictedMask(
                path, shape, find_mask_edges(labels == self.label_by_index[index], lengths)
            )
            for index in class_indices
        }


def create_mask_reader(
    prediction_directory: Path,
    dataset: MaskDataset,
    requested_indices: Collection[int],
    skip_unknown: bool,
) -> ClassDirectoryReader | LabelMapReader:
    """Detect the layout of predicted masks and create its reader.

    Args:
        prediction_directory: The directory with the masks.
        dataset: The ground truth.
        requested_indices: The classes to read, as indices into `dataset.classes`.
        skip_unknown: Whether to ignore label maps that match no image of `dataset`.

    Raises:
        UserError: If no mask matches an image of `dataset`.
    """
    reader = ClassDirectoryReader(prediction_directory, dataset, requested_indices)
    sample_names = {sample.name for sample in dataset.samples}
    cause = ""
    if not reader.class_indices:
        try:
            reader = LabelMapReader(prediction_directory, dataset, requested_indices, skip_unknown)
        except UserError as error:
            cause = f" {error}"
    if sample_names.isdisjoint(reader.image_names):
        file_name = f"{dataset.samples[0].name}.png"
        class_directory = prediction_directory / to_class_directory_name(dataset.classes[0])
        raise UserError(
            f"{prediction_directory}: no mask matches a class "
            f"({format_truncated_list(dataset.classes)}) and an image of the ground truth. "
            f"Name masks like {class_directory / file_name}, or label maps like "
            f"{prediction_directory / file_name}.{cause}"
        )
    return reader
