"""The base of the DataModules: the split, the loaders, and resuming within an epoch."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from ..core.batches import PROVENANCE_KEY, Batch
from ..core.components import to_primitives
from ..core.concurrency import count_cores_per_rank
from ..core.errors import UserError
from ..core.lightning_internals import get_processed_batch_count
from ..core.records import Fold
from ..processing.timelines import UNLABELLED
from ..sources.deduplication.duplicates import DuplicateOverrides
from ..sources.deduplication.provenance import TrainingProvenance
from ..sources.prepared.base import PreparedData, SplitOptions
from ..sources.prepared.custom_labels import LabelSet, LabelSource
from ..sources.prepared.leakage import (
    check_no_leakage,
    check_weights_leakage,
    get_fold_provenance,
)
from .samplers import BatchSource, EpochSampler, ShardedBatchDataset
from .worker_transport import prepare_for_transport

MAX_WORKERS = 12
# With Python's default start method, each worker imports torch, copies the data set, and runs the
# user's script again. Forking does none of that, but is safe on Linux only.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else None

StrPath = str | PathLike[str]


def _ignore_signals(worker_id: int) -> None:
    """Keep a worker alive until the last checkpoint, as signals reach the whole process group."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def build_loader(
    dataset: ShardedBatchDataset,
    worker_count: int,
    pin_memory: bool,
    resume_position: tuple[int, int] = (0, 0),
) -> DataLoader[Batch]:
    """Build a loader over whole batches. `resume_position` is an (epoch, batch index)."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=EpochSampler(dataset, resume_position),
        collate_fn=prepare_for_transport,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        multiprocessing_context=WORKER_START_METHOD if worker_count > 0 else None,
        worker_init_fn=_ignore_signals,
        pin_memory=pin_memory,
    )


def resolve_worker_count(workers: int | None, device_type: str, local_world_size: int) -> int:
    """Return `workers` or its default, which on a CPU leaves all cores to the network."""
    if workers is not None:
        return workers
    if device_type == "cpu":
        return 0
    return max(0, min(MAX_WORKERS, count_cores_per_rank(local_world_size) - 1))


def stack_labels(labels: LabelSet | None, names: Sequence[str]) -> Tensor | None:
    """Stack the custom label of each of `names`, or return None without `labels`."""
    return labels and torch.from_numpy(np.stack([labels.values[name] for name in names]))


@dataclass(frozen=True)
class DataSelection[DataT: PreparedData]:
    """A DataModule's arguments that select its data set, its labels and its fold."""

    data: DataT | Callable[[], DataT]
    """The data set, or a function that reads it."""
    split_file: StrPath | None
    split_name: str | None
    fold: int | Fold | None
    overrides: DuplicateOverrides
    frame_labels: LabelSource | None
    video_labels: LabelSource | None


class BaseDataModule[DataT: PreparedData](LightningDataModule):
    """A DataModule on one fold. Every item counts once, whatever the world size.

    The constructor reads nothing. `prepare_data` fills the cache, and `setup` splits the data and
    checks it for leakage. An attribute that is read earlier, such as `info`, does what it needs.

    A subclass implements `_build_source` and `_iter_fold_errors`.

    Args:
        selection: The data set and the fold.
        batch_size: Items in a batch, summed over all ranks.
        workers: Loader processes for each rank. None is 0 on a CPU, and otherwise the rank's
            cores minus one, up to 12.
        seed: The seed for shuffling and augmentation. None is that of `seed_everything`, or 0.
    """

    item_unit = "frames"

    def __init__(
        self,
        selection: DataSelection[DataT],
        batch_size: int,
        workers: int | None,
        seed: int | None,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise UserError(f"batch_size={batch_size}: must be at least 1.", key="batch_size")
        fold = selection.fold
        if isinstance(fold, Fold) and (
            overlap := set(fold.test) & set(fold.train_and_val) | set(fold.val) & set(fold.train)
        ):
            raise UserError(
                f"fold: train, val and test must be disjoint, but two subsets contain "
                f"{sorted(overlap)}, which would leak. Keep each surgery in one subset.",
                key="fold",
            )
        self._selection = selection
        self._duplicate_overrides = selection.overrides
        self.batch_size = batch_size
        self.workers = workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self._resume_position = (0, 0)

    def _convert_hparams_to_primitives(self) -> None:
        """Keep checkpoints loadable with `weights_only`. Call it after `save_hyperparameters`."""
        for name, value in list(self.hparams.items()):
            if isinstance(value, PreparedData):
                value = value.root
            # Surgery names and labels are patient data, which a checkpoint must not contain.
            is_private = isinstance(value, Fold) or (
                name in ("frame_labels", "video_labels") and isinstance(value, Mapping)
            )
            self.hparams[name] = None if is_private else to_primitives(value)

    @cached_property
    def data(self) -> DataT:
        """The data set, with its custom labels."""
        selection = self._selection
        data = cast(DataT, selection.data() if callable(selection.data) else selection.data)
        if selection.frame_labels is None and selection.video_labels is None:
            return data
        return data.add_labels(selection.frame_labels, selection.video_labels)

    @cached_property
    def fold(self) -> Fold:
        """The training, validation and test surgeries."""
        fold = self._select_fold()
        if errors := list(self._iter_fold_errors(fold)):
            raise UserError(*errors)
        return fold

    def _select_fold(self) -> Fold:
        split_file, fold = self._selection.split_file, self._selection.fold
        if isinstance(fold, Fold):
            return fold
        split_name = self._selection.split_name
        if split_file and split_name:
            raise UserError("split_name: split_file is given too. Omit one.", key="split_name")
        split_path = Path(split_file).expanduser() if split_file else None
        folds = self.data.choose_folds(
            SplitOptions(split_path, overrides=self._duplicate_overrides, name=split_name)
        )
        if fold is None and len(folds) == 1:
            return folds[0]
        if fold is None or not 0 <= fold < len(folds):
            raise UserError(
                f"fold={fold}: must be a fold index, and the split has the folds 0 to "
                f"{len(folds) - 1}.",
                key="fold",
            )
        return folds[fold]

    def _iter_fold_errors(self, fold: Fold) -> Iterable[str]:
        raise NotImplementedError

    @cached_property
    def provenance(self) -> TrainingProvenance:
        """The surgeries that a model trained on this data sees. Checkpoints record them."""
        return get_fold_provenance(self.data, self.fold) | self._check_other_inputs()

    def _check_other_inputs(self) -> TrainingProvenance:
        """Check teachers, features and the like for leakage, and return what they have seen."""
        return TrainingProvenance()

    def _build_source(self, subset: str) -> BatchSource:
        """Build the items of `train`, `val` or `test`."""
        raise NotImplementedError

    @cached_property
    def train_source(self) -> BatchSource:
        return self._build_source("train")

    @cached_property
    def val_source(self) -> BatchSource:
        return self._build_source("val")

    @cached_property
    def test_source(self) -> BatchSource:
        return self._build_source("test")

    def prepare_data(self) -> None:
        """Decode the data into the cache. Processes that call it concurrently divide the work."""
        self.data.populate_cache()

    def setup(self, stage: str) -> None:
        _ = self.provenance
        self._resume_position = (0, 0)  # Lightning loads a checkpoint's state after this

    def register_initial_weights(self, path: StrPath) -> None:
        """Check the weights file at `path` for leakage, and merge its provenance into this one."""
        self.provenance |= check_weights_leakage(
            Path(path), self.data, self.fold, self._duplicate_overrides
        )

    def register_checkpoint(self, record: Mapping[str, Any]) -> None:
        """Check a checkpoint's provenance `record` for leakage, and merge it into this one."""
        provenance = TrainingProvenance.from_record(record)
        hint = "Use the split that it was trained with."
        check_no_leakage(
            provenance, self.data, self.fold, self._duplicate_overrides, "The checkpoint", hint
        )
        self.provenance |= provenance

    @property
    def train_items(self) -> int:
        """The number of items in a training epoch, over all ranks."""
        return len(self.train_source)

    def _build_dataset(
        self, source: BatchSource, seed: int | None, rank: int, world_size: int
    ) -> ShardedBatchDataset:
        """Build this rank's batches. `seed` is None outside training."""
        return ShardedBatchDataset(source, self.batch_size, seed, rank, world_size)

    def _get_worker_count(self, training: bool) -> int | None:
        return self.workers

    def _build_loader(self, source: BatchSource, training: bool = False) -> DataLoader[Batch]:
        _ = self.provenance  # a loader that is used without `setup` is checked for leakage too
        trainer = self.trainer
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        device_type = trainer.strategy.root_device.type if trainer else "cpu"
        workers = self._get_worker_count(training)
        return build_loader(
            self._build_dataset(source, self.seed if training else None, rank, world_size),
            resolve_worker_count(workers, device_type, trainer.num_devices if trainer else 1),
            device_type == "cuda",
            self._resume_position if training else (0, 0),
        )

    def train_dataloader(self) -> DataLoader[Batch]:
        return self._build_loader(self.train_source, training=True)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._build_loader(self.val_source)

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._build_loader(self.test_source)

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Return a loader over the test surgeries."""
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        state = {PROVENANCE_KEY: to_primitives(self.provenance.to_anonymous_record())}
        if self.trainer is None or not self.trainer.train_dataloader:
            return state
        processed_count = get_processed_batch_count(self.trainer)
        return state | {"next": divmod(processed_count, int(self.trainer.num_training_batches))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resume_position = state_dict.get("next", (0, 0))


def compute_inverse_frequency_weights(
    labels: np.ndarray, class_count: int, power: float
) -> list[float]:
    """Compute class weights whose mean over the labeled seconds is 1.

    Args:
        labels: Phase indices, shape [seconds]; -1 where unlabeled.
        class_count: The number of phases.
        power: The exponent of the inverse frequency. 0 gives equal weights.
    """
    labels = labels[labels != UNLABELLED]
    weights = np.bincount(labels, minlength=class_count).clip(1) ** -float(power)
    return (weights / weights[labels].mean()).tolist()
