"""The cache of a teacher model's logits for each image of a surgery."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...core.progress import Progress
from ..io.images import decode_jpeg
from .blob_store import BlobStore, get_or_create_entry, populate_cache

LOGIT_QUANTIZATION_SCALE = 8
MAX_ABS_LOGIT = 10
"""Logits are clipped to this magnitude, so that confident regions compress well."""


class SoftMaskSource(Protocol):
    """The interface of a teacher model, which `lapsight.inference.Teacher` implements."""

    folder: Path
    digest: str
    classes: list[str]
    size: list[int]

    @property
    def batch_size(self) -> int: ...

    def logits(self, images: Sequence[np.ndarray]) -> np.ndarray: ...


@dataclass(frozen=True)
class SoftMask:
    """The location of one image's teacher logits in the cache."""

    blob_store: BlobStore
    index: int

    def load(self) -> np.ndarray:
        """Load the logits as float32 [teacher classes, h, w]."""
        quantized_logits = np.frombuffer(zlib.decompress(self.blob_store[self.index]), np.int8)
        return quantized_logits.reshape(self.blob_store.metadata["shape"]) / np.float32(
            LOGIT_QUANTIZATION_SCALE
        )

    @property
    def area_fractions(self) -> list[float]:
        """The fraction of the image that the teacher predicts for each class."""
        return self.blob_store.metadata["areas"][self.index]


def cache_soft_masks(
    teacher: SoftMaskSource,
    images: Sequence[tuple[BlobStore, Sequence[int]]],
    cache_directory: Path,
) -> list[list[SoftMask]]:
    """Compute and cache the teacher's logits for the images that are not cached yet.

    Args:
        teacher: The model that computes the logits.
        images: Pairs of a blob store and the indices of JPEG images in it.
        cache_directory: The data set's cache directory.

    Returns:
        For each pair in `images`, one soft mask per index.
    """

    def load_soft_masks(item: tuple[BlobStore, Sequence[int]], wait: bool) -> list[SoftMask]:
        image_store, indices = item

        def write_entry(metadata: dict[str, Any]) -> Iterator[bytes]:
            metadata["areas"] = []
            for batch in batched(indices, teacher.batch_size, strict=False):
                for logits in teacher.logits([decode_jpeg(image_store[index]) for index in batch]):
                    metadata["shape"] = logits.shape
                    metadata["areas"].append((logits > 0).mean((1, 2)).round(5))
                    scaled_logits = (
                        logits.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT) * LOGIT_QUANTIZATION_SCALE
                    )
                    yield zlib.compress(scaled_logits.round().astype(np.int8).tobytes(), 1)
                advance(len(batch))

        with progress.track_subtask(len(indices)) as advance:
            settings = ["soft masks", teacher.digest, image_store.digest, list(indices)]
            logit_store = get_or_create_entry(cache_directory, [], settings, write_entry, wait)
        return [SoftMask(logit_store, index) for index in range(len(indices))]

    with Progress(
        "Pseudo-labeling", sum(len(indices) for _, indices in images), "images"
    ) as progress:
        return populate_cache(load_soft_masks, images)
