"""The unit of the segmentation loss: a pair is one class in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..core.batches import MaskBatch
from ..core.errors import UserError
from ..core.records import UNLABELLED_PIXEL
from ..processing.timelines import UNLABELLED
from .base import require_batch_field


@dataclass(frozen=True)
class ClassImagePairs:
    """The (class, image) pairs of a batch that have a target."""

    logits: Tensor
    target: Tensor
    """Shape [pairs, h, w], like `logits`: 1, 0, or -1 for unknown."""
    class_index: Tensor
    weight: Tensor
    has_labels: Tensor
    """Whether the pair has a known label state, rather than only a teacher's soft mask."""
    batch: MaskBatch
    """The batch with its pair fields, which a plain label map lacks."""
    head_outputs: tuple[Tensor, Tensor | None] | None
    """The result of `SegmentationNet.run_heads`, if every head ran."""


def add_class_image_pairs(batch: MaskBatch, class_count: int) -> MaskBatch:
    """Add all pairs for a plain label map, in which 0 is background and c + 1 is class c."""
    image_count = len(batch.images)
    labels = require_batch_field(batch.labels, "labels")
    if ((labels > class_count) & (labels != UNLABELLED_PIXEL)).any() or labels.min() < 0:
        raise UserError(
            f"The batch's labels must be 0 to {class_count}, or 255 for unlabeled, but got "
            f"{labels.unique().tolist()}.",
            key="labels",
        )
    pair_class = torch.arange(class_count, device=labels.device).repeat_interleave(image_count)
    states = (torch.arange(256, device=labels.device) == pair_class[:, None] + 1).to(torch.int8)
    states[:, UNLABELLED_PIXEL] = UNLABELLED
    return replace(
        batch,
        pair_class=pair_class,
        pair_image=torch.arange(image_count, device=labels.device).repeat(class_count),
        pair_states=states,
        pairs_per_class=np.full(class_count, image_count),
    )


def resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(logits.float().contiguous(), tuple(size), mode="bilinear")


def select_pairs(logits: Tensor, batch: MaskBatch) -> Tensor:
    """Convert `logits` [B, classes, h, w] to those of each pair, at the size of the labels."""
    size = require_batch_field(batch.labels, "labels").shape[1:]
    return resize_logits(logits[batch.pair_image, batch.pair_class, None], size)[:, 0]


def find_presence_targets(
    target: Tensor, teacher_logits: Tensor | None, batch: MaskBatch
) -> tuple[Tensor, Tensor]:
    """Return whether each pair's class is in view, and whether that is known, each [pairs].

    Args:
        target: The pairs' pixel labels, after augmentation.
        teacher_logits: The pairs' soft masks, which are 0 wherever they are not the target.
        batch: Has the pairs' label states and the weak labels.
    """
    is_present = (target > 0).flatten(1).any(1)
    # Mutual exclusion gives a state to other classes' pixels, but none to the background.
    is_known = require_batch_field(batch.pair_states, "pair_states")[:, 0] >= 0
    if batch.is_visible is not None:
        is_present = is_present | batch.is_visible[batch.pair_image, batch.pair_class]
    if teacher_logits is not None:
        is_present = is_present | (teacher_logits > 0).flatten(1).any(1)
        is_known = is_known | (teacher_logits != 0).flatten(1).any(1)
    return is_present, is_known | is_present
