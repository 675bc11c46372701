"""Losses of phase recognition."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...core.components import ComponentFactory


class PhaseLoss(nn.Module):
    """Base class of phase losses, for `cnn.loss`, `phase.loss` and `phase_lstm.loss`.

    Subclasses implement `forward`. The constructor receives the component's `args` as keyword
    arguments, and the following if it declares it.

    - `class_weights`: One weight per phase, or None if phases are not weighted.
    """

    def forward(self, logits: Tensor, phases: Tensor) -> Tensor:
        """Compute the unreduced loss.

        Args:
            logits: Predicted logits, shape [N, classes].
            phases: Target phase indices in [0, classes), shape [N].

        Returns:
            One loss per item, shape [N].
        """
        raise NotImplementedError


class CrossEntropy(PhaseLoss):
    """Cross-entropy, with optional weights and label smoothing."""

    class_weights: Tensor | None

    def __init__(
        self, class_weights: Sequence[float] | None = None, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        weights = None if class_weights is None else torch.tensor(class_weights)
        self.register_buffer("class_weights", weights, persistent=False)
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, phases: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            phases,
            self.class_weights,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )


PHASE_LOSS = ComponentFactory("loss", PhaseLoss, {"cross_entropy": CrossEntropy})
