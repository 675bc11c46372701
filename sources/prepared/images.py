"""A data set of images with masks, ready for training."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...core.files import hash_value
from ...core.records import Fold
from ...processing.run_length_encoding import count_label_pixels
from ..cache.blob_store import is_cached
from ..cache.layout import resolve_cache_directory
from ..cache.masked_images import CachedSample, build_samples_cache_key, cache_samples
from ..deduplication.fingerprint import SurgeryFingerprint
from ..formats import read_mask_dataset
from ..io.label_maps import build_label_state_table
from ..io.name_lookup import find_name_indices, find_unmatched_names, is_synthetic_dataset
from ..io.perceptual_hash import decode_thumbnails
from ..io.read_log import record_read_log
from ..splits.published import list_named_splits
from .base import PreparedData, ReaderOptions, SurgerySummary
from .custom_labels import LabelSet, LabelSource, read_item_labels


class PreparedImages(PreparedData):
    """A validated data set of images with masks, which are resized and cached on first access.

    Args:
        root: The data set's directory.
        size: The height and width to which images are resized, in pixels.
        crop: Whether to remove black borders before resizing.
        options: How the files are read.
    """

    reserves_cnn_subset = False
    input_type = "images"

    def __init__(
        self,
        root: str | PathLike[str],
        size: Sequence[int] = (512, 640),
        crop: bool = True,
        options: ReaderOptions = ReaderOptions(),  # noqa: B008
    ) -> None:
        self.root = Path(root).expanduser().absolute()
        self.size = list(size)
        self.crop = crop
        self.surgery_pattern = options.surgery_pattern
        with record_read_log() as self.read_log:
            self.dataset = read_mask_dataset(
                self.root, options.format, options.multilabel, options.surgery_pattern
            )
        self.cache = resolve_cache_directory(options.cache, self.root)
        self.official_splits = [self.dataset.splits] if self.dataset.splits else []
        self.named_splits = list_named_splits(self.dataset)

    def list_surgery_names(self) -> list[str]:
        return list(self.dataset.by_surgery())

    def _read_frame_labels(self, source: LabelSource) -> LabelSet:
        names = [sample.name for sample in self.dataset.samples]
        return read_item_labels(source, names, "frame", "frame_labels")

    def resolve_class_indices(self, names: Sequence[str]) -> list[int]:
        """Return the sorted indices of the classes `names`, or of all if `names` is empty."""
        classes = self.dataset.classes
        if unknown := find_unmatched_names(names, classes):
            hint = suggest_closest_name(unknown[0], classes)
            raise UserError(
                f"data.classes: the data has no '{unknown[0]}'. {hint}", key="data.classes"
            )
        indices = find_name_indices(names or classes, classes)
        return sorted({index for index in indices if index is not None})

    def get_class_names(self, class_indices: Iterable[int]) -> list[str]:
        return [self.dataset.classes[index] for index in class_indices]

    @cached_property
    def samples_by_surgery(self) -> dict[str, list[CachedSample]]:
        return cache_samples(self.dataset, self.cache, self.size, self.crop)

    @cached_property
    def surgery_summaries(self) -> dict[str, SurgerySummary]:
        return {
            name: self._add_label_hashes(
                self._summarize_surgery(name, samples),
                name,
                [cached.sample.name for cached in samples],
            )
            for name, samples in self.samples_by_surgery.items()
        }

    def is_cached(self) -> bool:
        groups = self.dataset.by_surgery().values()
        keys = (
            build_samples_cache_key(self.dataset, group, self.size, self.crop) for group in groups
        )
        return all(is_cached(self.cache, *key) for key in keys)

    @property
    def files(self) -> list[Path]:
        return self.dataset.files()

    def list_blank_images(self) -> list[str]:
        samples = self.get_samples(self.samples_by_surgery)
        return [
            cached.sample.name
            for cached in samples
            if cached.blob_store.metadata["images"][cached.index] is None
        ]

    def _summarize_surgery(self, name: str, samples: list[CachedSample]) -> SurgerySummary:
        blob_store = samples[0].blob_store
        annotations = [
            (cached.sample.name, cached.sample.annotated, cached.sample.absent)
            for cached in samples
        ]
        label_hash = hash_value([self.dataset.classes, annotations, blob_store.metadata["masks"]])
        image_hashes = tuple(
            image_hash for image_hash in blob_store.metadata["images"] if image_hash
        )
        fingerprint = SurgeryFingerprint(
            name,
            is_synthetic_dataset(self.root),
            picture_hashes=image_hashes,
            thumbnails=blob_store.metadata["thumbnails"],
            stills=True,
        )
        data_hash = hash_value([label_hash, blob_store.digest, image_hashes])
        return SurgerySummary(len(samples), data_hash, label_hash, image_hashes, fingerprint)

    def get_samples(self, names: Iterable[str]) -> list[CachedSample]:
        return [sample for name in names for sample in self.samples_by_surgery[name]]

    def get_thumbnails(self, surgery: str) -> dict[str, np.ndarray]:
        """Return the thumbnail of each image of `surgery`, by image name."""
        names = [cached.sample.name for cached in self.samples_by_surgery[surgery]]
        fingerprint = self.surgery_summaries[surgery].surgery_fingerprint
        return dict(zip(names, decode_thumbnails(fingerprint.thumbnails), strict=True))

    def get_area_fractions(self, names: Iterable[str], class_index: int) -> list[float]:
        """Return the class's area fraction in each image of `names` in which it is annotated."""
        return [
            cached.area_fractions[class_index]
            for cached in self.get_samples(names)
            if class_index in cached.sample.annotated
        ]

    def find_mutually_exclusive_classes(
        self, names: Iterable[str], class_indices: Sequence[int]
    ) -> list[list[int]]:
        """Find the classes whose masks never overlap.

        Args:
            names: The surgeries whose masks are examined.
            class_indices: Indices into the data set's classes.

        Returns:
            For each class, the positions in `class_indices` of those that it never overlaps.
        """
        overlap = np.eye(len(class_indices), dtype=bool)
        # Masks with one value per pixel cannot overlap.
        samples = self.get_samples(names) if self.dataset.values is None else ()
        for cached in samples:
            if len(cached.sample.annotated) > 1:
                labels = np.flatnonzero(count_label_pixels(cached.load()[1]))
                states = build_label_state_table(self.dataset, cached.sample)
                present = states[labels][:, class_indices] == 1
                overlap |= present.T @ present
        return [np.flatnonzero(~row).tolist() for row in overlap]

    def iter_fold_errors(self, fold: Fold, class_indices: Sequence[int]) -> Iterator[str]:
        """Yield an error if the training or validation subset shows none of `class_indices`."""
        for subset, names in (("training", fold.train), ("validation", fold.val)):
            if names and not any(
                any(self.get_area_fractions(names, index)) for index in class_indices
            ):
                class_names = format_truncated_list(self.get_class_names(class_indices))
                yield (
                    f"No {subset} surgery ({format_truncated_list(names)}) shows {class_names}. "
                    "Change the split, or leave it out of data.classes."
                )
