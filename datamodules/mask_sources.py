"""The items of segmentation: images, label maps, and the state of each label for each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..core.batches import MaskBatch, MaskTarget
from ..core.concurrency import count_usable_cores, imap_ordered
from ..core.records import MaskDataset, Sample
from ..processing.black_borders import FULL_FRAME, CropBox
from ..processing.timelines import UNLABELLED
from ..sources.cache.masked_images import CachedSample
from ..sources.cache.soft_masks import SoftMask
from ..sources.io.images import decode_jpeg, read_rgb, resize_frame, resize_labels
from ..sources.io.label_maps import build_label_state_table, read_label_map
from ..sources.prepared.images import PreparedImages
from .base import stack_labels
from .distillation import DistillationTargets
from .image_augmentation import ImageAugmentation


@dataclass(frozen=True)
class LabelStateMapper:
    """A mapping from a sample to its label states [256, classes]: 1, 0, or -1 for unknown."""

    dataset: MaskDataset
    class_indices: list[int]
    exclusion: bool = False
    weak_labels: bool = False

    def __call__(self, sample: Sample) -> np.ndarray:
        states = build_label_state_table(self.dataset, sample, self.exclusion, self.weak_labels)
        return states[:, self.class_indices]

    def get_visible_flags(self, sample: Sample) -> np.ndarray:
        """Return, for each class, whether a weak label says that it is in view without a mask."""
        return np.isin(self.class_indices, sample.visible) & self.weak_labels

    def filter_annotated_samples(self, samples: Sequence[CachedSample]) -> list[CachedSample]:
        """Return the samples that have a known label state for at least one class."""
        return [cached for cached in samples if (self(cached.sample) >= 0).any()]


class _MaskItem(NamedTuple):
    """One image with its targets."""

    name: str
    image: np.ndarray
    labels: np.ndarray
    label_states: np.ndarray
    is_visible: np.ndarray
    soft_mask: SoftMask | None
    crop_box: CropBox = FULL_FRAME
    surgery: str = ""


@dataclass
class MaskBatchSource:
    """One item for each sample, followed by `pseudo_labeled_count` random pseudo-labeled frames."""

    data: PreparedImages
    samples: Sequence[CachedSample]
    state_mapper: LabelStateMapper
    augmentation: ImageAugmentation
    distillation_targets: DistillationTargets | None = None
    pseudo_labeled_count: int = 0

    def __len__(self) -> int:
        return len(self.samples) + self.pseudo_labeled_count

    def _load_item(self, index: int, rng: np.random.Generator | None) -> _MaskItem:
        if index < len(self.samples):
            cached = self.samples[index]
            sample = cached.sample
            soft_mask = self.distillation_targets and self.distillation_targets.soft_masks.get(
                sample.name
            )
            return _MaskItem(
                sample.name,
                *cached.load(),
                self.state_mapper(sample),
                self.state_mapper.get_visible_flags(sample),
                soft_mask,
                cached.crop_box,
                sample.surgery,
            )
        assert self.distillation_targets and rng
        frame = self.distillation_targets.sample_frame(rng)
        image = decode_jpeg(frame.blob_store[frame.index])
        labels = np.zeros(image.shape[:2], np.uint8)
        states = np.full((256, len(self.state_mapper.class_indices)), UNLABELLED, np.int8)
        is_visible = np.zeros(states.shape[1], bool)
        return _MaskItem("unlabelled", image, labels, states, is_visible, frame.soft_mask)

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> MaskBatch:
        items = [
            self._load_item(index, rngs[position] if rngs else None)
            for position, index in enumerate(indices)
        ]
        images = np.stack([item.image for item in items])
        labels = np.stack([item.labels for item in items])
        teacher_logits = (
            self.distillation_targets
            and self.distillation_targets.load_teacher_logits([item.soft_mask for item in items])
        )
        transforms = self.augmentation.prepare_batch_transforms(
            rngs, images, labels, teacher_logits
        )
        states = np.stack([item.label_states for item in items]).transpose(2, 0, 1)
        is_visible = np.stack([item.is_visible for item in items])
        is_pair = (
            (states >= 0).any(2) | is_visible.T | [item.soft_mask is not None for item in items]
        )
        class_indices, image_indices = np.nonzero(is_pair)
        names = [item.name for item in items]
        surgeries = [item.surgery for item in items]
        return MaskBatch(
            torch.from_numpy(images),
            torch.from_numpy(labels),
            pair_class=torch.from_numpy(class_indices),
            pair_image=torch.from_numpy(image_indices),
            pair_states=torch.from_numpy(states[is_pair]),
            pairs_per_class=is_pair.sum(1),
            is_visible=torch.from_numpy(is_visible),
            transforms=transforms,
            teacher_logits=None if teacher_logits is None else torch.from_numpy(teacher_logits),
            crop_boxes=[item.crop_box for item in items],
            names=names,
            surgeries=surgeries,
            frame_labels=stack_labels(self.data.frame_labels, names),
            video_labels=stack_labels(self.data.video_labels, surgeries),
        )


class OriginalFrameSource(MaskBatchSource):
    """Test items, which are preprocessed from their original files as `predict` does it.

    Args:
        data: The data set.
        samples: The images.
        state_mapper: Selects the classes.
        score_at: The size of each batch's `targets`: `native` or `input`.
    """

    def __init__(
        self,
        data: PreparedImages,
        samples: Sequence[CachedSample],
        state_mapper: LabelStateMapper,
        score_at: str,
    ) -> None:
        super().__init__(data, samples, state_mapper, ImageAugmentation())
        self.score_at = score_at

    def _read_original(self, cached: CachedSample) -> tuple[np.ndarray, MaskTarget]:
        sample, size = cached.sample, self.data.size
        image = resize_frame(cached.crop_box.crop_frame(read_rgb(sample.image)), size)
        labels = read_label_map(self.data.dataset, sample)
        if self.score_at == "input":
            labels = resize_labels(labels, size)
        return image, MaskTarget(labels, self.state_mapper(sample))

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> MaskBatch:
        samples = [self.samples[index] for index in indices]
        thread_count = 1 if get_worker_info() else count_usable_cores()
        images, targets = zip(
            *imap_ordered(self._read_original, samples, thread_count), strict=True
        )
        return replace(
            super().build_batch(indices, None),
            images=torch.from_numpy(np.stack(images)),
            targets=list(targets),
        )
