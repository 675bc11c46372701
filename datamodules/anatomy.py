"""The DataModule of images with masks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..core.batches import MaskBatch, MaskInfo
from ..core.components import ComponentSpec
from ..core.errors import UserError
from ..core.manifest import Manifest
from ..core.records import Fold
from ..sources.cache.soft_masks import SoftMaskSource
from ..sources.deduplication.duplicates import DuplicateOverrides
from ..sources.deduplication.provenance import TrainingProvenance
from ..sources.prepared.base import ReaderOptions, SurgerySummary
from ..sources.prepared.custom_labels import LabelSource
from ..sources.prepared.images import PreparedImages
from ..sources.prepared.leakage import check_teacher
from ..sources.prepared.manifests import build_mask_manifest
from ..sources.prepared.unlabelled import UnlabelledImages
from .base import BaseDataModule, DataSelection, StrPath
from .distillation import DistillationTargets, build_pseudo_labeled_frames
from .image_augmentation import ImageAugmentation, apply_batch_transforms, warp_logits
from .mask_sources import LabelStateMapper, MaskBatchSource, OriginalFrameSource

MAX_POSITIVE_WEIGHT = 100.0


class AnatomyDataModule(BaseDataModule[PreparedImages]):
    """Images and masks, in batches of type `MaskBatch`. The first use fills the cache.

    Args:
        data: The data set's directory, or `PreparedImages`, which then determines `size`,
            `format`, `cache`, `multilabel`, `crop` and `surgery_pattern`.
        size: The (height, width) in pixels to which images and masks are resized.
            Default: (512, 640).
        split_file: A table of surgeries and their subsets. Default: the split that a recipe
            creates with `split.folds=1`.
        split_name: A published split, such as Cholec80's `40-40`. Default: none.
        fold: The index of a fold, required if `split_file` has several, or a custom `Fold`.
        batch_size: Images in a batch, summed over all ranks. Default: 8.
        classes: The names of the structures to segment. Default: all.
        exclusion: Whether, in training, the pixels of an annotated class are negatives for the
            classes without a mask. Default: True.
        weak_labels: Whether, in training, a class that is known to be out of view is negative
            at every pixel. Default: True.
        class_weighting: The exponent of a class's background-to-foreground area ratio that gives
            its positive weight, clipped to [1, 100]. 0 disables weighting. Default: 0.25.
        augment: Training augmentation, as a dict of maximum changes in either direction: `scale`
            (fraction, default 0.1), `shift` (fraction of the image, 0.1), `rotation_deg` (5),
            `brightness` (fraction, 0.2) and `colour` (fraction, 0); also `flip` (False) and
            `transform` (a custom `Transform`, None).
        teacher: A `lapsight.inference.Teacher`, whose soft masks are the target wherever a class
            has no mask. The first use caches them. Default: no distillation.
        unlabelled: A directory of images or videos without masks, or `UnlabelledImages`, for
            `teacher` to pseudo-label. Default: none.
        unlabelled_ratio: Pseudo-labeled frames that an epoch samples for each training image.
            Default: 1.
        unlabelled_every_s: Seconds between the frames of an `unlabelled` video. Default: 4.
        score_at: The size at which the test scores masks: `native`, that of each original frame,
            or `input`, which is `size`. Default: `native`.
        frame_labels: Custom labels for each image, which batches carry as `frame_labels`: a
            number or an array by image name, or a table with the column `frame` and a numeric
            column for each label. Default: none.
        video_labels: Custom labels for each surgery, which batches carry as `video_labels`: a
            number or an array by surgery name, or a table with the column `video` and a numeric
            column for each label. Default: none.
        workers: Loader processes for each rank. Default: 0 on a CPU, and otherwise the rank's
            cores minus one, up to 12.
        seed: The seed for shuffling and augmentation. Default: that of `seed_everything`, or 0.
        format: The directory layout: a built-in name or a custom class. Default: detected.
        cache: The directory for resized images. Default: `~/.cache/lapsight`.
        multilabel: Whether to use DSAD's `multilabel` masks. Default: True.
        crop: Whether to crop black borders before resizing. Default: True.
        surgery_pattern: A regular expression whose first group is the surgery id in a file name.
        unrelated_ids: Whether surgeries with equal ids and no other evidence of duplication count
            as different. Default: False.
        distinct_surgeries: Pairs of surgery names that are not duplicates. Default: none.

    Raises:
        UserError: If `unlabelled` is given without `teacher`. On first use, if the data or the
            split is invalid, or the split or `teacher` leaks held-out surgeries.
    """

    def __init__(
        self,
        data: StrPath | PreparedImages,
        size: Sequence[int] = (512, 640),
        *,
        split_file: StrPath | None = None,
        split_name: str | None = None,
        fold: int | Fold | None = None,
        batch_size: int = 8,
        classes: Sequence[str] = (),
        exclusion: bool = True,
        weak_labels: bool = True,
        class_weighting: float = 0.25,
        augment: Mapping[str, Any] | None = None,
        teacher: SoftMaskSource | None = None,
        unlabelled: StrPath | UnlabelledImages | None = None,
        unlabelled_ratio: float = 1.0,
        unlabelled_every_s: int = 4,
        score_at: str = "native",
        frame_labels: LabelSource | None = None,
        video_labels: LabelSource | None = None,
        workers: int | None = None,
        seed: int | None = None,
        format: ComponentSpec | None = None,
        cache: StrPath | None = None,
        multilabel: bool = True,
        crop: bool = True,
        surgery_pattern: str | None = None,
        unrelated_ids: bool = False,
        distinct_surgeries: Sequence[Sequence[str]] = (),
    ) -> None:
        options = ReaderOptions(
            format, cache, multilabel=multilabel, surgery_pattern=surgery_pattern
        )
        selection = DataSelection(
            data
            if isinstance(data, PreparedImages)
            else partial(PreparedImages, data, size, crop, options),
            split_file,
            split_name,
            fold,
            DuplicateOverrides(unrelated_ids, distinct_surgeries),
            frame_labels,
            video_labels,
        )
        super().__init__(selection, batch_size, workers, seed)
        self.save_hyperparameters(logger=False, ignore=["teacher", "unlabelled"])
        self._convert_hparams_to_primitives()
        if unlabelled and not teacher:
            raise UserError(
                "unlabelled: needs a teacher to pseudo-label its frames, but teacher=None. "
                "Pass a teacher, or omit unlabelled.",
                key="unlabelled",
            )
        if score_at not in ("native", "input"):
            raise UserError(f"score_at={score_at}: must be native or input.", key="score_at")
        self._augmentation = ImageAugmentation.from_config(augment)
        self._teacher = teacher
        self._unlabelled_source = unlabelled

    @cached_property
    def _class_indices(self) -> list[int]:
        return self.data.resolve_class_indices(self.hparams["classes"])

    @cached_property
    def _unlabelled(self) -> UnlabelledImages | None:
        source = self._unlabelled_source
        if source is None or isinstance(source, UnlabelledImages):
            return source
        return UnlabelledImages(source, self.data)

    @cached_property
    def _unlabelled_surgeries(self) -> dict[str, SurgerySummary]:
        if self._unlabelled is None:
            return {}
        return self._unlabelled.select_training_surgeries(self.fold, self._duplicate_overrides)

    def _iter_fold_errors(self, fold: Fold) -> Iterable[str]:
        return self.data.iter_fold_errors(fold, self._class_indices) if fold.train else ()

    def _check_other_inputs(self) -> TrainingProvenance:
        if self._teacher is None:
            return TrainingProvenance()
        provenance = check_teacher(
            self._teacher, self.data, self._class_indices, self.fold, self._duplicate_overrides
        )
        summaries = self._unlabelled_surgeries.values()
        return provenance | TrainingProvenance(
            tuple(summary.surgery_fingerprint for summary in summaries)
        )

    @cached_property
    def info(self) -> MaskInfo:
        """The classes, size and positive weights, derived from the training surgeries."""
        data = self.data
        area_fractions = np.array(
            [
                np.mean(data.get_area_fractions(self.fold.train, index) or 0)
                for index in self._class_indices
            ]
        )
        odds = (1 - area_fractions) / area_fractions.clip(min=1e-6)
        weights = (odds ** self.hparams["class_weighting"]).clip(1, MAX_POSITIVE_WEIGHT)
        return MaskInfo(data.get_class_names(self._class_indices), data.size, weights.tolist())

    def build_manifest(self) -> Manifest:
        """Describe the preprocessing and the training images, for a module's checkpoints."""
        return build_mask_manifest(self.data, self.fold, self._class_indices)

    def prepare_data(self) -> None:
        """Resize the images into the cache, and cache the teacher's soft masks."""
        super().prepare_data()
        if self._teacher and (self.trainer is None or self.trainer.state.fn == "fit"):
            _ = self.train_source

    def _build_source(self, subset: str) -> MaskBatchSource:
        data, hparams = self.data, self.hparams
        samples = data.get_samples(getattr(self.fold, subset))
        mapper = LabelStateMapper(data.dataset, self._class_indices)
        if subset == "test":
            return OriginalFrameSource(data, samples, mapper, hparams["score_at"])
        if subset == "train":
            mapper = replace(
                mapper, exclusion=hparams["exclusion"], weak_labels=hparams["weak_labels"]
            )
        if subset == "val" or self._teacher is None:
            samples = mapper.filter_annotated_samples(samples)
            return MaskBatchSource(data, samples, mapper, self._augmentation)
        if data.frame_labels or data.video_labels:
            raise UserError(
                "teacher: its pseudo-labeled frames have no custom labels. Omit teacher, or "
                "frame_labels and video_labels.",
                key="teacher",
            )
        _ = self.provenance  # a teacher that leaks is rejected before it labels anything
        frames = []
        if self._unlabelled:
            frames = build_pseudo_labeled_frames(
                self._teacher,
                self._unlabelled,
                list(self._unlabelled_surgeries),
                hparams["unlabelled_every_s"],
            )
        targets = DistillationTargets(self._teacher, data, self._class_indices, self.fold, frames)
        count = math.ceil(hparams["unlabelled_ratio"] * len(samples)) if targets.frames else 0
        return MaskBatchSource(data, samples, mapper, self._augmentation, targets, count)

    def on_after_batch_transfer(self, batch: MaskBatch, dataloader_idx: int) -> MaskBatch:
        if batch.transforms is None:
            return batch
        # A module with coarse logits trains on downsampled labels, which saves time.
        stride = getattr(self.trainer and self.trainer.lightning_module, "label_stride", 1)
        images, labels = apply_batch_transforms(
            batch.images, batch.transforms, batch.labels, stride
        )
        logits = batch.teacher_logits
        if logits is not None and labels is not None:
            logits = warp_logits(logits, batch.transforms, labels.shape[1:])
        return replace(batch, images=images, labels=labels, transforms=None, teacher_logits=logits)
