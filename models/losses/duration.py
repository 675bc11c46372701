"""Losses for remaining duration and progress."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...core.components import ComponentFactory


class DurationLoss(nn.Module):
    """Base class of regression losses, for `time_lstm.loss` and `forecast.loss`.

    It is also the base of `cnn.loss` with `cnn.target=progress`. Subclasses implement `forward`.

    Times are normalized by the head's time unit: the duration of the longest training surgery
    or, for the quantile head, the median duration.

    The constructor receives the component's `args` as keyword arguments, and the following if it
    declares it.

    - `levels`: Quantile level of each of the K predictions; `[0.5]` for a point prediction.
    """

    def forward(self, predicted: Tensor, truth: Tensor) -> Tensor:
        """Compute the unreduced loss.

        Args:
            predicted: Predicted values at each quantile level, shape [N, K].
            truth: Target values in the same unit, shape [N].

        Returns:
            One loss per item, shape [N].
        """
        raise NotImplementedError


def compute_pinball_loss(quantiles: Tensor, target: Tensor, levels: Tensor) -> Tensor:
    """Compute the quantile loss, averaged over levels.

    Args:
        quantiles: Predicted quantiles, shape [..., K].
        target: Target values, shape [...].
        levels: Quantile levels in (0, 1), shape [K].

    Returns:
        The loss, shape [...].
    """
    error = target[..., None] - quantiles
    return torch.maximum(levels * error, (levels - 1) * error).mean(-1)


class PinballLoss(DurationLoss):
    """The quantile loss. For a single prediction it is half the absolute error."""

    levels: Tensor

    def __init__(self, levels: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("levels", torch.tensor(levels), persistent=False)

    def forward(self, predicted: Tensor, truth: Tensor) -> Tensor:
        return compute_pinball_loss(predicted, truth, self.levels)


DURATION_LOSS = ComponentFactory("loss", DurationLoss, {"pinball": PinballLoss})
