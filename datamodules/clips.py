"""The DataModule of clips, for training an encoder through a temporal network."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ..core.batches import ClipBatch, ClipInfo
from ..core.components import ComponentSpec
from ..core.errors import UserError
from ..core.manifest import Manifest
from ..core.records import Fold
from ..processing.input_features import InputSpec
from ..sources.cache.frames import CachedFrames
from ..sources.deduplication.duplicates import DuplicateOverrides
from ..sources.prepared.base import ReaderOptions
from ..sources.prepared.manifests import build_surgery_manifest
from ..sources.prepared.surgeries import PreparedSurgeries
from .base import BaseDataModule, DataSelection, StrPath, compute_inverse_frequency_weights
from .clip_streams import ClipDataset, ClipSource
from .image_augmentation import ImageAugmentation, apply_batch_transforms
from .samplers import BatchSource, ShardedBatchDataset
from .sequences import SequenceBatchSource
from .timelines import Timeline

logger = logging.getLogger(__name__)

AUGMENTATION_CHUNK_SIZE = 32
"""Frames are warped as floats, so a whole clip at once would take several times its memory."""


@dataclass(frozen=True)
class _WholeSurgerySource:
    """One item for each surgery, whose frames the module decodes in chunks."""

    sequences: SequenceBatchSource
    frames: Sequence[CachedFrames]

    def __len__(self) -> int:
        return len(self.frames)

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> ClipBatch:
        batch = self.sequences.build_batch(indices, None)
        return ClipBatch(**vars(batch), frames=[self.frames[index] for index in indices])


class ClipDataModule(BaseDataModule[PreparedSurgeries]):
    """Clips of consecutive 1 fps frames, in batches of type `ClipBatch`.

    Training has `batch_size` streams. Each yields whole surgeries in order, so a module can carry
    its state from one clip to the next. Validation and the test give one whole surgery to each
    rank, without loading its frames.

    Args:
        data: The data set's directory, or `PreparedSurgeries`, which then determines `size`,
            `format`, `cache`, `fps`, `times`, `crop` and `tier`.
        size: The (height, width) in pixels to which frames are resized. Default: (216, 384).
        split_file: A table of surgeries and their subsets. Default: the split that a recipe
            creates with `split.folds=1`.
        split_name: A published split, such as Cholec80's `40-40`. Default: none.
        fold: The index of a fold, required if `split_file` has several, or a custom `Fold`.
        batch_size: Clips in a batch, summed over all ranks. Default: 1.
        clip_length: Frames in a clip. Default: 64.
        clock: Whether to add the elapsed time as an input. Default: False.
        classes: The phase names, in the order of a trained module. Default: from the data.
        class_weighting: The exponent of a phase's inverse frequency that gives its weight.
            Default: 0, equal weights.
        augment: Training augmentation, as `FrameDataModule` takes it. It is the same for all
            frames of a clip.
        workers: Loader processes for each rank. Default: 0 on a CPU, and otherwise the rank's
            cores minus one, up to 12.
        seed: The seed for shuffling and augmentation. Default: that of `seed_everything`, or 0.
        format: The directory layout: a built-in name or a custom class. Default: detected.
        cache: The directory for decoded frames. Default: `~/.cache/lapsight`.
        fps: The frame rate of the frame numbers in label files. Default: from the label files or
            their videos.
        times: How to parse an ambiguous time such as 2:35: hours `elapsed` since the start, a
            `clock` time of day, or `minutes`. Default: inferred from the table or a video.
        crop: Whether to crop black borders before resizing. Default: True.
        tier: The tier, track or subject that holds the phases, if label files have several.
        unrelated_ids: Whether surgeries with equal ids and no other evidence of duplication count
            as different. Default: False.
        distinct_surgeries: Pairs of surgery names that are not duplicates. Default: none.

    Raises:
        UserError: On first use, if the data or the split is invalid, or the frames are sparse.
    """

    item_unit = "clips"

    def __init__(
        self,
        data: StrPath | PreparedSurgeries,
        size: Sequence[int] = (216, 384),
        *,
        split_file: StrPath | None = None,
        split_name: str | None = None,
        fold: int | Fold | None = None,
        batch_size: int = 1,
        clip_length: int = 64,
        clock: bool = False,
        classes: Sequence[str] | None = None,
        class_weighting: float = 0.0,
        augment: Mapping[str, Any] | None = None,
        workers: int | None = None,
        seed: int | None = None,
        format: ComponentSpec | None = None,
        cache: StrPath | None = None,
        fps: float | None = None,
        times: str | None = None,
        crop: bool = True,
        tier: str | None = None,
        unrelated_ids: bool = False,
        distinct_surgeries: Sequence[Sequence[str]] = (),
    ) -> None:
        if clip_length < 1:
            raise UserError.from_setting("clip_length", clip_length, "must be at least 1.")
        options = ReaderOptions(format, cache, fps, times, tier)
        selection = DataSelection(
            data
            if isinstance(data, PreparedSurgeries)
            else partial(PreparedSurgeries, data, "video", size, crop, options),
            split_file,
            split_name,
            fold,
            DuplicateOverrides(unrelated_ids, distinct_surgeries),
            None,
            None,
        )
        super().__init__(selection, batch_size, workers, seed)
        self.save_hyperparameters(logger=False)
        self._convert_hparams_to_primitives()
        self._augmentation = ImageAugmentation.from_config(augment)

    @cached_property
    def _classes(self) -> list[str]:
        return list(self.hparams["classes"] or self.data.get_phase_names(self.fold))

    def _iter_fold_errors(self, fold: Fold) -> Iterable[str]:
        self.data.check_has_times()
        self.data.check_frames_are_dense("phase-cnn")
        if not fold.train:
            yield "fold: has no training surgeries, which determine the inputs' unit."
        yield from self.data.iter_fold_errors(fold)

    def train_phases(self) -> list[np.ndarray]:
        """Return the phase indices [seconds] of each training surgery."""
        return [self.data.get_phase_indices(name, self._classes) for name in self.fold.train]

    @cached_property
    def info(self) -> ClipInfo:
        """The classes, frame size and input spec, derived from the training surgeries."""
        data, power = self.data, self.hparams["class_weighting"]
        durations_s = data.get_durations_s(self.fold.train)
        input_spec = InputSpec(1, float(np.median(durations_s)), self.hparams["clock"], False)
        class_weights = None
        if power and self._classes:
            labels = np.concatenate(self.train_phases())
            class_weights = compute_inverse_frequency_weights(labels, len(self._classes), power)
        return ClipInfo(
            self._classes,
            input_spec.compute_input_width(0),
            input_spec,
            from_features=True,
            members=1,
            class_weights=class_weights,
            train_durations_s=durations_s,
            all_durations_s=data.get_durations_s(list(data.dataset.surgeries)),
            size=data.size,
        )

    def build_manifest(self) -> Manifest:
        """Describe the preprocessing and the training surgeries, for a module's checkpoints."""
        return build_surgery_manifest(self.data, self.fold, self._classes)

    def _build_source(self, subset: str) -> BatchSource:
        names, timelines = getattr(self.fold, subset), []
        for name in names:
            phases = self.data.get_phase_indices(name, self._classes)
            rows = np.zeros((len(phases), 0), np.float32)
            timelines.append(Timeline(rows, phases, np.ones(1, bool), name))
        frames, input_spec = [self.data.frames[name] for name in names], self.info.input_spec
        if subset != "train":
            return _WholeSurgerySource(
                SequenceBatchSource(timelines, input_spec, None, True), frames
            )
        clip_length = self.hparams["clip_length"]
        return ClipSource(
            timelines, frames, input_spec, self._augmentation, clip_length, self.batch_size
        )

    def _build_dataset(
        self, source: BatchSource, seed: int | None, rank: int, world_size: int
    ) -> ShardedBatchDataset:
        if seed is None:
            return ShardedBatchDataset(source, world_size, None, rank, world_size)
        if rank == 0 and self.batch_size < world_size:
            logger.warning(
                f"A batch has {self.batch_size} clip(s), so only that many of {world_size} ranks "
                f"train. Raise the batch size to {world_size}."
            )
        return ClipDataset(source, self.batch_size, seed, rank, world_size)

    def _get_worker_count(self, training: bool) -> int | None:
        return self.workers if training else 0

    def held_out_batches(self) -> Iterator[ClipBatch]:
        """Yield a batch for each validation surgery."""
        source: Any = self.val_source
        return (source.build_batch([index], None) for index in range(len(source)))

    def on_after_batch_transfer(self, batch: ClipBatch, dataloader_idx: int) -> ClipBatch:
        if batch.transforms is None or batch.images is None:
            return batch
        chunks = (
            t.flatten(0, 1).split(AUGMENTATION_CHUNK_SIZE) for t in (batch.images, batch.transforms)
        )
        images = [
            apply_batch_transforms(*pair)[0].round_().byte() for pair in zip(*chunks, strict=True)
        ]
        return replace(batch, images=torch.cat(images).view_as(batch.images), transforms=None)
