"""The loss of multi-label classification."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def compute_label_losses(
    logits: Tensor, targets: Tensor, positive_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the binary cross-entropy of each label of each frame.

    Args:
        logits: Shape [B, labels].
        targets: 0, 1, or NaN where a label is not annotated, shape [B, labels].
        positive_weights: The weight of a positive frame relative to a negative one, shape [labels].

    Returns:
        The losses, and a mask of the annotated labels, both of shape [B, labels].
    """
    targets = targets.float()
    losses = binary_cross_entropy_with_logits(
        logits, targets.nan_to_num(), pos_weight=positive_weights, reduction="none"
    )
    return losses, ~targets.isnan()
