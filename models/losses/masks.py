"""Segmentation losses. A pair is one class in one image."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ...core.components import ComponentFactory
from ...processing.timelines import UNLABELLED


class MaskLoss(nn.Module):
    """Base class of segmentation losses, for `seg.loss`.

    A loss is computed per pair, which is one class in one image. Subclasses implement `forward`,
    and override `terms` if their terms are averaged over different pairs.

    The constructor receives the component's `args` as keyword arguments, and the following if it
    declares it.

    - `dice`: Weight of the overlap term, from `seg.dice`.
    """

    def forward(self, logits: Tensor, target: Tensor, positive_weight: Tensor) -> Tensor:
        """Compute the unreduced loss.

        Args:
            logits: Predicted logits, shape [pairs, H, W].
            target: Pixel labels, shape [pairs, H, W]: 1 present, 0 absent, and -1 unlabeled.
                Unlabeled pixels must not contribute to the loss.
            positive_weight: Weight of positive pixels relative to negative ones, shape [pairs].

        Returns:
            One loss per pair, shape [pairs].
        """
        raise NotImplementedError

    def terms(
        self, logits: Tensor, target: Tensor, positive_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the loss as separate terms, each with the pairs that it is averaged over.

        Training calls this hook, and minimizes the sum of the terms' means. The default returns
        the result of `forward` as a single term over all pairs.

        Args:
            logits: Predicted logits, shape [pairs, H, W].
            target: Pixel labels, shape [pairs, H, W]: 1 present, 0 absent, and -1 unlabeled.
            positive_weight: Weight of positive pixels relative to negative ones, shape [pairs].

        Returns:
            The losses, shape [terms, pairs], and a mask of the same shape that is 1 where a pair is
                included in the term's mean and 0 elsewhere.
        """
        losses = self(logits, target, positive_weight)[None]
        return losses, torch.ones_like(losses)


class CrossEntropyAndDice(MaskLoss):
    """Pixelwise binary cross-entropy plus a weighted Dice loss.

    Overlap is uninformative where the class is absent, so that term includes only the pairs with
    a positive pixel. This is a batched form of smp's `SoftBCEWithLogitsLoss` and `DiceLoss`
    applied to each pair.

    Args:
        dice: Weight of the overlap term.
    """

    def __init__(self, dice: float = 1.0) -> None:
        super().__init__()
        self.dice = dice

    def compute_pixel_loss(self, logits: Tensor, target: Tensor, positive_weight: Tensor) -> Tensor:
        present = (target > 0).float()
        weight = (target >= 0) + present * (positive_weight[:, None, None] - 1)
        losses = binary_cross_entropy_with_logits(logits, present, weight, reduction="none")
        return losses.flatten(1).mean(1)

    def compute_overlap_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        present = (target > 0).flatten(1)
        predicted = (logits.sigmoid() * (target >= 0)).flatten(1)
        total = predicted.sum(1) + present.sum(1)
        return 1 - 2 * (predicted * present).sum(1) / total.clamp(min=1)

    def terms(
        self, logits: Tensor, target: Tensor, positive_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_present = (target > 0).flatten(1).any(1)
        pixel_loss = self.compute_pixel_loss(logits, target, positive_weight)
        overlap_loss = self.dice * self.compute_overlap_loss(logits, target) * is_present
        return torch.stack([pixel_loss, overlap_loss]), torch.stack(
            [torch.ones_like(pixel_loss), is_present]
        )

    def forward(self, logits: Tensor, target: Tensor, positive_weight: Tensor) -> Tensor:
        return self.terms(logits, target, positive_weight)[0].sum(0)


def compute_distillation_terms(
    logits: Tensor, teacher_logits: Tensor, pixel_mask: Tensor, positive_weight: Tensor, dice: float
) -> tuple[Tensor, Tensor]:
    """Compute the soft-target equivalent of `CrossEntropyAndDice.terms`.

    Both terms are minimal where student and teacher agree, even where the teacher is uncertain.

    Args:
        logits: Student logits, shape [pairs, H, W].
        teacher_logits: Teacher logits, shape [pairs, H, W].
        pixel_mask: Boolean mask of the pixels to distill, shape [pairs, H, W].
        positive_weight: Weight of positive pixels relative to negative ones, shape [pairs].
        dice: Weight of the overlap term.

    Returns:
        The pixel and overlap losses, shape [2, pairs], and the mask of pairs in each mean.
    """
    target = teacher_logits.sigmoid() * pixel_mask
    weight = pixel_mask + target * (positive_weight[:, None, None] - 1)
    losses = binary_cross_entropy_with_logits(logits, target, weight, reduction="none")
    predicted = logits.sigmoid() * pixel_mask
    l1_distance = (predicted - target).abs().flatten(1).sum(1)
    overlap_loss = dice * l1_distance / (predicted + target).flatten(1).sum(1).clamp(min=1)
    term_masks = [pixel_mask.flatten(1).any(1), (target > 0.5).flatten(1).any(1)]
    return torch.stack([losses.flatten(1).mean(1), overlap_loss]), torch.stack(term_masks)


class _SmpMaskLoss(CrossEntropyAndDice):
    """Base of losses that replace one term with an smp loss, which receives `args`."""

    smp_class_name: ClassVar[str]

    def __init__(self, dice: float = 1.0, **args: Any) -> None:
        from segmentation_models_pytorch import losses  # takes seconds to import

        super().__init__(dice)
        self.smp_loss = getattr(losses, self.smp_class_name)(
            "binary", ignore_index=UNLABELLED, **args
        )

    def compute_smp_loss_per_pair(self, logits: Tensor, target: Tensor) -> Tensor:
        """Apply the smp loss to each pair, since its batch pooling would depend on world size."""
        pairs = zip(logits[:, None, None], target[:, None, None].float(), strict=True)
        return torch.stack([self.smp_loss(*pair) for pair in pairs]).nan_to_num()


class _SmpOverlapLoss(_SmpMaskLoss):
    def compute_overlap_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.compute_smp_loss_per_pair(logits, target)


class CrossEntropyAndJaccard(_SmpOverlapLoss):
    """Cross-entropy, and smp's Jaccard loss."""

    smp_class_name = "JaccardLoss"


class CrossEntropyAndTversky(_SmpOverlapLoss):
    """Cross-entropy, and smp's Tversky loss."""

    smp_class_name = "TverskyLoss"


class CrossEntropyAndLovasz(_SmpOverlapLoss):
    """Cross-entropy, and smp's Lovasz hinge loss."""

    smp_class_name = "LovaszLoss"


class FocalAndDice(_SmpMaskLoss):
    """smp's focal loss, and Dice. Focal loss weights pixels itself and ignores class weights."""

    smp_class_name = "FocalLoss"

    def compute_pixel_loss(self, logits: Tensor, target: Tensor, positive_weight: Tensor) -> Tensor:
        return self.compute_smp_loss_per_pair(logits, target)


MASK_LOSS = ComponentFactory(
    "loss",
    MaskLoss,
    {
        "dice": CrossEntropyAndDice,
        "jaccard": CrossEntropyAndJaccard,
        "tversky": CrossEntropyAndTversky,
        "lovasz": CrossEntropyAndLovasz,
        "focal": FocalAndDice,
    },
)
