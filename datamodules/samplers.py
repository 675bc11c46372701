"""Global batches, sharded across ranks, in an order that depends only on the seed and the epoch.

Lightning's sampler pads each rank's shard with duplicates, which metrics then count twice.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from ..core.batches import Batch


class BatchSource(Protocol):
    """A collection of items, such as frames or surgeries, that collates them into batches."""

    def __len__(self) -> int: ...

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> Batch:
        """Build the batch of the items at `indices`.

        Args:
            indices: Item indices.
            rngs: One generator for each item in training, and None otherwise.
        """
        ...


class ShardedBatchDataset(Dataset[Batch]):
    """One rank's shard of each global batch. An index is `epoch * len(self) + batch_index`.

    Args:
        source: The items.
        batch_size: Items in a batch, summed over all ranks.
        seed: The seed for shuffling and augmentation. None disables both.
        rank: The global rank of this process.
        world_size: The number of ranks.
    """

    def __init__(
        self, source: BatchSource, batch_size: int, seed: int | None, rank: int, world_size: int
    ) -> None:
        self.source = source
        self.batch_size = batch_size
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self._item_order = np.arange(len(source))
        self._shuffled_epoch: int | None = None

    def __len__(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def _get_global_batch_indices(self, epoch: int, batch_index: int) -> list[int]:
        if self.seed is not None and self._shuffled_epoch != epoch:
            self._item_order = np.random.default_rng([self.seed, epoch]).permutation(
                len(self.source)
            )
            self._shuffled_epoch = epoch
        return self._item_order[batch_index * self.batch_size :][: self.batch_size].tolist()

    def __getitem__(self, index: int) -> Batch:
        epoch, batch_index = divmod(index, len(self))
        global_indices = self._get_global_batch_indices(epoch, batch_index)
        local_indices = global_indices[self.rank :: self.world_size]
        # A rank with an empty shard repeats an item at weight 0, so that it joins every collective.
        item_indices = local_indices or global_indices[:1]
        rngs = None
        if self.seed is not None:
            rngs = [np.random.default_rng([self.seed, epoch, item, 1]) for item in item_indices]
        weight = torch.full((len(item_indices),), float(bool(local_indices)))
        return replace(self.source.build_batch(item_indices, rngs), weight=weight)


class EpochSampler(DistributedSampler[int]):
    """The indices of one epoch's batches.

    It subclasses `DistributedSampler` because Lightning would shard any other sampler again.

    Args:
        dataset: This rank's batches.
        resume_position: The (epoch, batch index) at which a checkpoint resumes. Lightning starts
            the workers of a resumed fit before it calls `set_epoch`.
    """

    def __init__(
        self, dataset: ShardedBatchDataset, resume_position: tuple[int, int] = (0, 0)
    ) -> None:
        super().__init__(dataset, num_replicas=1, rank=0, shuffle=False)
        self.resume_position = resume_position

    def __iter__(self) -> Iterator[int]:
        epoch, start_index = max((self.epoch, 0), self.resume_position)
        return iter(range(epoch * len(self) + start_index, (epoch + 1) * len(self)))
