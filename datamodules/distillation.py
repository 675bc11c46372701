"""Distillation targets for segmentation: a teacher's soft masks, and pseudo-labeled frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.records import Fold
from ..sources.cache.blob_store import BlobStore
from ..sources.cache.masked_images import cache_samples
from ..sources.cache.soft_masks import SoftMask, SoftMaskSource, cache_soft_masks
from ..sources.io.name_lookup import find_name_indices
from ..sources.prepared.images import PreparedImages
from ..sources.prepared.unlabelled import UnlabelledImages

MIN_CLASS_AREA_FRACTION = 0.002
"""The fraction of a frame's area above which a teacher's class counts as present."""


@dataclass(frozen=True)
class PseudoLabeledFrame:
    """A cached image whose only target is the teacher's soft mask."""

    blob_store: BlobStore
    index: int
    soft_mask: SoftMask


def build_pseudo_labeled_frames(
    teacher: SoftMaskSource, images: UnlabelledImages, keys: Sequence[str], every_s: int
) -> list[PseudoLabeledFrame]:
    """Pseudo-label the frames of unlabeled surgeries, and cache the soft masks.

    Args:
        teacher: The model that predicts the soft masks.
        images: The unlabeled data set.
        keys: The surgeries to use.
        every_s: Seconds between the frames of a video. All still images are used.
    """
    student_frames = images.load_frames(images.primary_data.size)
    teacher_frames = images.load_frames(teacher.size)
    selections = []
    for key in keys:
        blob_store = teacher_frames[key].blob_store
        step = every_s if images.surgeries[key].parts else 1
        selections.append((blob_store, range(0, len(blob_store), step)))
    soft_masks = cache_soft_masks(teacher, selections, images.cache)
    return [
        PseudoLabeledFrame(student_frames[key].blob_store, index, mask)
        for key, (_, indices), masks in zip(keys, selections, soft_masks, strict=True)
        for index, mask in zip(indices, masks, strict=True)
    ]


def _get_soft_masks_by_name(
    teacher: SoftMaskSource, data: PreparedImages, surgeries: Sequence[str]
) -> dict[str, SoftMask]:
    if not surgeries:
        return {}
    samples_by_surgery = cache_samples(data.dataset, data.cache, teacher.size, data.crop)
    sample_groups = [samples_by_surgery[name] for name in surgeries]
    images = [
        (samples[0].blob_store, [cached.image_blob_index for cached in samples])
        for samples in sample_groups
    ]
    return {
        cached.sample.name: mask
        for samples, masks in zip(
            sample_groups, cache_soft_masks(teacher, images, data.cache), strict=True
        )
        for cached, mask in zip(samples, masks, strict=True)
    }


class DistillationTargets:
    """A teacher's targets for the training of one fold.

    Args:
        teacher: The model that predicts the soft masks.
        data: The labeled data set.
        class_indices: The indices in `data` of the student's classes.
        fold: The fold whose training surgeries are used.
        unlabelled: Pseudo-labeled frames of other surgeries.

    Attributes:
        teacher_class_indices: For each student class, its index among the teacher's classes.
        soft_masks: By sample name, for the training surgeries in which some class lacks a mask.
            They replace the missing masks.
        frames: The `unlabelled` frames. If there are none and no mask is missing, the training
            images.
    """

    def __init__(
        self,
        teacher: SoftMaskSource,
        data: PreparedImages,
        class_indices: Sequence[int],
        fold: Fold,
        unlabelled: list[PseudoLabeledFrame],
    ) -> None:
        self.teacher_class_indices = np.array(
            find_name_indices(data.get_class_names(class_indices), teacher.classes)
        )
        partially_labeled = [
            name
            for name in fold.train
            if any(
                set(class_indices) - set(cached.sample.annotated)
                for cached in data.samples_by_surgery[name]
            )
        ]
        self.soft_masks = _get_soft_masks_by_name(teacher, data, partially_labeled)
        self.frames = unlabelled
        if not unlabelled and not partially_labeled:
            soft_masks = _get_soft_masks_by_name(teacher, data, fold.train)
            self.frames = [
                PseudoLabeledFrame(
                    cached.blob_store, cached.image_blob_index, soft_masks[cached.sample.name]
                )
                for cached in data.get_samples(fold.train)
            ]
        area_fractions = np.reshape(
            [frame.soft_mask.area_fractions for frame in self.frames], (-1, len(teacher.classes))
        )
        frame_indices_by_class = [
            np.flatnonzero(column > MIN_CLASS_AREA_FRACTION)
            for column in area_fractions.T[self.teacher_class_indices]
        ]
        self._sampling_groups = [np.arange(len(self.frames)), *filter(len, frame_indices_by_class)]

    def sample_frame(self, rng: np.random.Generator) -> PseudoLabeledFrame:
        """Sample a class and then a frame that contains it, as most frames contain few classes."""
        return self.frames[
            rng.choice(self._sampling_groups[rng.integers(len(self._sampling_groups))])
        ]

    def load_teacher_logits(self, soft_masks: Sequence[SoftMask | None]) -> np.ndarray:
        """Load logits [images, student classes, h, w].

        A fully annotated image has no soft mask and gets zeros, which are never read. A batch
        without any soft mask gets logits too, because all ranks must run the same collectives.
        """
        logits_by_index = {
            index: soft_mask.load()[self.teacher_class_indices]
            for index, soft_mask in enumerate(soft_masks)
            if soft_mask
        }
        default_shape = (len(self.teacher_class_indices), 1, 1)
        shape = next((logits.shape for logits in logits_by_index.values()), default_shape)
        zeros = np.zeros(shape, np.float32)
        return np.stack([logits_by_index.get(index, zeros) for index in range(len(soft_masks))])
