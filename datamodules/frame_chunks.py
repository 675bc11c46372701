"""All cached frames of several surgeries in order, decoded ahead of a network."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..core.batches import FrameBatch
from ..sources.cache.frames import CachedFrames
from .base import build_loader
from .samplers import ShardedBatchDataset


class _ChunkSource:
    """One item for each run of up to `size` consecutive frames of a surgery."""

    def __init__(self, surgeries: Sequence[CachedFrames], size: int) -> None:
        self.chunks = [
            (frames, range(start, min(start + size, len(frames))))
            for frames in surgeries
            for start in range(0, len(frames), size)
        ]

    def __len__(self) -> int:
        return len(self.chunks)

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> FrameBatch:
        frames, frame_indices = self.chunks[indices[0]]
        return FrameBatch(torch.from_numpy(np.stack([frames[index] for index in frame_indices])))


def iter_frame_chunks(
    surgeries: Sequence[CachedFrames], size: int, worker_count: int
) -> Iterator[np.ndarray]:
    """Yield RGB uint8 arrays [frames, H, W, 3], each of up to `size` frames of one surgery.

    Args:
        surgeries: The frames of each surgery.
        size: The maximum frame count of an array.
        worker_count: Loader processes. 0 decodes in the calling thread.
    """
    dataset = ShardedBatchDataset(_ChunkSource(surgeries, size), 1, None, 0, 1)
    for batch in build_loader(dataset, min(worker_count, len(dataset) // 2), pin_memory=False):
        yield batch.images.numpy()
