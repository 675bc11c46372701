"""The cache of images and label maps at the training size."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import Problems
from ...core.files import hash_value
from ...core.progress import Progress
from ...core.records import MaskDataset, Sample
from ...processing.black_borders import FULL_FRAME, CropBox, detect_crop_box
from ..io.images import JPEG_QUALITY, decode_jpeg, is_blank, read_rgb, resize_labels
from ..io.label_maps import compute_class_area_fractions, read_label_map
from ..io.perceptual_hash import compute_thumbnail, encode_thumbnails
from .blob_store import BlobStore, get_or_create_entry, populate_cache
from .frames import resize_and_encode_frame

ENTRY_VERSION = 2
"""Increment it when entry metadata changes. Unlike `CACHE_VERSION`, it keeps cached video valid."""


@dataclass(frozen=True)
class CachedSample:
    """A sample, and the location of its resized image and label map in the cache."""

    sample: Sample
    blob_store: BlobStore
    index: int

    @property
    def image_blob_index(self) -> int:
        """The image's index in `blob_store`. The label map is the next blob."""
        return 2 * self.index

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """Load the RGB image [H, W, 3] and its label map [H, W], both uint8."""
        image = decode_jpeg(self.blob_store[self.image_blob_index])
        label_bytes = zlib.decompress(self.blob_store[self.image_blob_index + 1])
        labels = np.frombuffer(bytearray(label_bytes), np.uint8)
        return image, labels.reshape(image.shape[:2])

    @property
    def crop_box(self) -> CropBox:
        """The region of the original image that the cached image shows."""
        return CropBox(*self.blob_store.metadata["crop_boxes"][self.index])

    @property
    def area_fractions(self) -> dict[int, float]:
        """The fraction of the image that each annotated class covers, by class index."""
        fractions = self.blob_store.metadata["areas"][self.index]
        return dict(zip(self.sample.annotated, fractions, strict=True))


def build_samples_cache_key(
    dataset: MaskDataset, samples: list[Sample], size: list[int], crop: bool
) -> tuple[list[Path], list[Any]]:
    """Return the source files and settings that form the cache key of a surgery's samples."""
    sources = [path for sample in samples for path in (sample.image, *sample.masks)]
    annotated = [sample.annotated for sample in samples]
    settings = ["images", size, JPEG_QUALITY, dataset.values, annotated, crop, ENTRY_VERSION]
    # A shape's label is an index into the classes, which other surgeries' files also determine.
    has_shapes = any(sample.shapes for sample in samples)
    return sources, [*settings, dataset.classes] if has_shapes else settings


def cache_samples(
    dataset: MaskDataset, cache_directory: Path, size: list[int], crop: bool
) -> dict[str, list[CachedSample]]:
    """Validate, resize and cache the images and masks that are not cached yet.

    Args:
        dataset: The data set to cache.
        cache_directory: The data set's cache directory.
        size: The cached [height, width] in pixels.
        crop: Whether to remove black borders before resizing.

    Returns:
        The cached samples, by surgery name.
    """
    samples_by_surgery = dataset.by_surgery()

    def load_samples(samples: list[Sample], wait: bool) -> list[CachedSample]:
        def write_entry(metadata: dict[str, Any]) -> Iterator[bytes]:
            metadata.update(areas=[], images=[], masks=[], crop_boxes=[])
            thumbnails = []
            with Problems() as errors:
                for sample in samples:
                    with errors.collect():
                        image = read_rgb(sample.image)
                        labels = read_label_map(dataset, sample, image.shape)
                        areas = compute_class_area_fractions(dataset, sample, labels)
                        # A blank image gets no hash, because unrelated ones are often equal.
                        is_blank_image = is_blank(image)
                        metadata["areas"].append(areas[list(sample.annotated)])
                        metadata["images"].append(
                            None if is_blank_image else hash_value(image.tobytes())
                        )
                        metadata["masks"].append(hash_value(labels.tobytes()))
                        thumbnails.append(compute_thumbnail(image))
                        crop_box = detect_crop_box(image) if crop else FULL_FRAME
                        metadata["crop_boxes"].append(crop_box)
                        yield resize_and_encode_frame(crop_box.crop_frame(image), size)
                        resized_labels = resize_labels(crop_box.crop_frame(labels), size)
                        yield zlib.compress(resized_labels.tobytes(), 1)
                    advance(1)
            metadata["thumbnails"] = encode_thumbnails(thumbnails)

        with progress.track_subtask(len(samples)) as advance:
            sources, settings = build_samples_cache_key(dataset, samples, size, crop)
            blob_store = get_or_create_entry(cache_directory, sources, settings, write_entry, wait)
        return [CachedSample(sample, blob_store, index) for index, sample in enumerate(samples)]

    names = sorted(samples_by_surgery)
    with Progress("Resizing", len(dataset.samples), "images") as progress:
        cached_samples = populate_cache(load_samples, [samples_by_surgery[name] for name in names])
    return dict(zip(names, cached_samples, strict=True))
