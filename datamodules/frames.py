"""Single frames with their phase and the surgery's progress."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ..core.batches import FrameBatch, FrameInfo
from ..core.components import ComponentSpec
from ..core.errors import UserError
from ..core.manifest import Manifest
from ..core.records import Fold
from ..processing.timelines import UNLABELLED
from ..sources.cache.frames import CachedFrames
from ..sources.deduplication.duplicates import DuplicateOverrides
from ..sources.prepared.base import ReaderOptions
from ..sources.prepared.custom_labels import LabelSet, LabelSource
from ..sources.prepared.manifests import build_surgery_manifest
from ..sources.prepared.surgeries import PreparedSurgeries
from .base import (
    BaseDataModule,
    DataSelection,
    StrPath,
    compute_inverse_frequency_weights,
    stack_labels,
)
from .image_augmentation import ImageAugmentation, apply_batch_transforms


@dataclass(frozen=True)
class LabeledVideo:
    """A surgery's cached frames and its label for each second."""

    name: str
    frames: CachedFrames
    phases: np.ndarray
    frame_indices: np.ndarray
    """The indices into `frames` that may be sampled."""
    frame_labels: np.ndarray | None = None
    """The custom label of each second."""


class FrameBatchSource:
    """One item for each interval of `every_s` seconds that contains a usable frame.

    Training samples a random frame of the interval in each epoch. Validation takes the first.
    """

    def __init__(
        self,
        videos: Sequence[LabeledVideo],
        augmentation: ImageAugmentation,
        every_s: int,
        video_labels: LabelSet | None = None,
    ) -> None:
        self.video_labels = video_labels
        self.videos = videos
        self.augmentation = augmentation
        self.frame_indices = np.concatenate([video.frame_indices for video in videos])
        surgery_indices = np.repeat(
            np.arange(len(videos)), [len(video.frame_indices) for video in videos]
        )
        interval_indices = np.concatenate(
            [video.frames.seconds[video.frame_indices] // every_s for video in videos]
        )
        interval_starts = np.flatnonzero(
            np.diff(surgery_indices, prepend=-1) | np.diff(interval_indices, prepend=-1)
        )
        self.surgery_indices = surgery_indices[interval_starts]
        self.interval_boundaries = np.append(interval_starts, len(surgery_indices))

    def __len__(self) -> int:
        return len(self.surgery_indices)

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> FrameBatch:
        positions = self.interval_boundaries[indices]
        if rngs is not None:
            positions = [
                rng.integers(*self.interval_boundaries[index : index + 2])
                for index, rng in zip(indices, rngs, strict=True)
            ]
        videos = [self.videos[surgery_index] for surgery_index in self.surgery_indices[indices]]
        selected_frames = list(zip(videos, self.frame_indices[positions], strict=True))
        phases_and_seconds = [
            (video.phases, int(video.frames.seconds[frame_index]))
            for video, frame_index in selected_frames
        ]
        images = np.stack([video.frames[frame_index] for video, frame_index in selected_frames])
        transforms = self.augmentation.prepare_batch_transforms(rngs, images)
        names = [video.name for video in videos]
        frame_labels = [
            video.frame_labels[video.frames.seconds[frame_index]]
            for video, frame_index in selected_frames
            if video.frame_labels is not None
        ]
        return FrameBatch(
            torch.from_numpy(images),
            phases=torch.tensor([int(phases[second]) for phases, second in phases_and_seconds]),
            progress=torch.tensor([second / len(phases) for phases, second in phases_and_seconds]),
            surgery=torch.from_numpy(self.surgery_indices[indices]),
            second=torch.tensor([second for _, second in phases_and_seconds]),
            transforms=transforms,
            names=names,
            frame_labels=torch.from_numpy(np.stack(frame_labels)) if frame_labels else None,
            video_labels=stack_labels(self.video_labels, names),
        )


class FrameDataModule(BaseDataModule[PreparedSurgeries]):
    """Surgeries' frames at 1 fps, in batches of type `FrameBatch`. The first use decodes them.

    Args:
        data: The data set's directory, or `PreparedSurgeries`, which then determines `size`,
            `format`, `cache`, `fps`, `times`, `crop` and `tier`.
        size: The (height, width) in pixels to which frames are resized. Default: (224, 224).
        split_file: A table of surgeries and their subsets. Default: the split that a recipe
            creates with `split.folds=1`.
        split_name: A published split, such as Cholec80's `40-40`. Default: none.
        fold: The index of a fold, required if `split_file` has several, or a custom `Fold`.
        batch_size: Frames in a batch, summed over all ranks. Default: 32.
        target: `phase`; `progress`, the elapsed fraction of the surgery, which needs no labels;
            `labels`, for custom labels; or `auto`, which is `labels` if there are custom ones, and
            otherwise `phase` if there are phase labels. Training and validation take only frames
            that have the target. Default: `auto`.
        classes: The phase names, in the order of a trained module. Default: from the data.
        every_s: An epoch samples one frame from each interval of this many seconds. Validation
            takes the first frame of each interval, and the test every frame. Default: 1.
        class_weighting: The exponent of the inverse frequency that gives the weight of a phase,
            or of a binary label's positive frames. Default: 0, equal weights.
        augment: Training augmentation, as a dict of maximum changes in either direction: `scale`
            (fraction, default 0.1), `shift` (fraction of the image, 0.1), `rotation_deg` (5),
            `brightness` (fraction, 0.2) and `colour` (fraction, 0); also `flip` (False) and
            `transform` (a custom `Transform`, None).
        frame_labels: Custom labels for each frame, which batches carry as `frame_labels`: arrays
            [seconds, ...] by surgery name, or a table with the columns `video` and `second` and
            a numeric column for each label. Default: none.
        video_labels: Custom labels for each surgery, which batches carry as `video_labels`: a
            number or an array by surgery name, or a table with the column `video` and a numeric
            column for each label. Default: none.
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
        UserError: On first use, if the data or the split is invalid, or the data does not support
            `target`.
    """

    def __init__(
        self,
        data: StrPath | PreparedSurgeries,
        size: Sequence[int] = (224, 224),
        *,
        split_file: StrPath | None = None,
        split_name: str | None = None,
        fold: int | Fold | None = None,
        batch_size: int = 32,
        target: str = "auto",
        classes: Sequence[str] | None = None,
        every_s: int = 1,
        class_weighting: float = 0.0,
        augment: Mapping[str, Any] | None = None,
        frame_labels: LabelSource | None = None,
        video_labels: LabelSource | None = None,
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
        options = ReaderOptions(format, cache, fps, times, tier)
        selection = DataSelection(
            data
            if isinstance(data, PreparedSurgeries)
            else partial(PreparedSurgeries, data, "video", size, crop, options),
            split_file,
            split_name,
            fold,
            DuplicateOverrides(unrelated_ids, distinct_surgeries),
            frame_labels,
            video_labels,
        )
        super().__init__(selection, batch_size, workers, seed)
        self.save_hyperparameters(logger=False)
        self._convert_hparams_to_primitives()
        self._augmentation = ImageAugmentation.from_config(augment)

    @cached_property
    def _target(self) -> str:
        data, target = self.data, self.hparams["target"]
        supported_targets = ["labels"] if data.frame_labels or data.video_labels else []
        supported_targets += ["phase", "progress"] if data.dataset.phases else ["progress"]
        if target not in ("auto", *supported_targets):
            raise UserError(
                f"target={target}: this data supports only {' or '.join(supported_targets)}.",
                key="target",
            )
        return supported_targets[0] if target == "auto" else target

    @cached_property
    def _classes(self) -> list[str]:
        return list(self.hparams["classes"] or self.data.get_phase_names(self.fold))

    def _iter_fold_errors(self, fold: Fold) -> Iterable[str]:
        return () if self._target == "labels" else self.data.iter_fold_errors(fold)

    @cached_property
    def info(self) -> FrameInfo:
        """The classes, size, target and class weights, derived from the training surgeries."""
        class_weights = None
        if self._target == "phase" and self.fold.train:
            videos = [self._load_video(name, labeled_only=True) for name in self.fold.train]
            labels = [video.phases[video.frames.seconds[video.frame_indices]] for video in videos]
            class_weights = compute_inverse_frequency_weights(
                np.concatenate(labels), len(self._classes), self.hparams["class_weighting"]
            )
        return FrameInfo(
            self._classes, self.data.size, self._target, class_weights, *self._describe_labels()
        )

    def _describe_labels(self) -> tuple[list[str], list[float] | None]:
        """Return the names and the positive weights of the `frame_labels`, if they are binary."""
        labels = self.data.frame_labels
        if not labels or not self.fold.train:
            return list(labels.columns if labels else ()), None
        frames = self.data.frames
        rows = np.concatenate([labels.values[n][frames[n].seconds] for n in self.fold.train])
        if rows.ndim != 2 or not np.isin(np.nan_to_num(rows), (0, 1)).all():
            return [], None
        ratios = (rows == 0).sum(0).clip(1) / (rows == 1).sum(0).clip(1)
        names = labels.columns or [f"label_{index}" for index in range(rows.shape[1])]
        return list(names), (ratios ** self.hparams["class_weighting"]).tolist()

    def build_manifest(self) -> Manifest | None:
        """Describe the preprocessing and the training surgeries, if there are any."""
        if not self.fold.train:
            return None
        return build_surgery_manifest(self.data, self.fold, self._classes)

    def _load_video(self, name: str, labeled_only: bool) -> LabeledVideo:
        data = self.data
        frames = data.frames[name]
        phases = data.get_phase_indices(name, self._classes)
        frame_labels = data.frame_labels.values[name] if data.frame_labels else None
        is_usable = np.ones(len(phases), bool)
        if labeled_only and self._target == "phase":
            is_usable = phases != UNLABELLED
        elif labeled_only and self._target == "labels" and frame_labels is not None:
            is_usable = ~np.isnan(frame_labels).reshape(len(phases), -1).all(1)
        elif labeled_only and self._target == "labels" and data.video_labels:
            is_usable[:] = not np.isnan(data.video_labels.values[name]).all()
        frame_indices = np.flatnonzero(is_usable[frames.seconds])
        return LabeledVideo(name, frames, phases, frame_indices, frame_labels)

    def _build_source(self, subset: str) -> FrameBatchSource:
        is_test = subset == "test"
        videos = [self._load_video(name, not is_test) for name in getattr(self.fold, subset)]
        every_s = 1 if is_test else self.hparams["every_s"]
        return FrameBatchSource(videos, self._augmentation, every_s, self.data.video_labels)

    def on_after_batch_transfer(self, batch: FrameBatch, dataloader_idx: int) -> FrameBatch:
        if batch.transforms is None:
            return batch
        images, _ = apply_batch_transforms(batch.images, batch.transforms)
        return replace(batch, images=images, transforms=None)
