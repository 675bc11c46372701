"""Output heads of temporal networks, with their default losses."""

import statistics
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from ...core.errors import UserError, suggest_closest_name
from ...estimators.quantiles import MEDIAN_INDEX, QUANTILE_LEVELS
from ..losses.duration import compute_pinball_loss


class Head(nn.Module):
    """The output layer: one output per entry of `levels`, followed by the phase logits.

    Args:
        hidden: Number of input features.
        phases: Number of phase logits, which may be 0.

    Attributes:
        levels: Quantile level of the remaining time for each leading output.
        phase_weight: Weight of the phase loss relative to the remaining-time loss.
        start_weight: Additional loss weight of the first step, which decays within a few steps.
        smoothing_s: Length of the trailing window over which predicted times are averaged.
    """

    levels: ClassVar[tuple[float, ...]] = ()
    phase_weight: ClassVar[float] = 1.0
    start_weight: ClassVar[float] = 0.0
    smoothing_s: ClassVar[int] = 1

    def __init__(self, hidden: int, phases: int) -> None:
        super().__init__()
        self.phase_count = phases
        self.linear: nn.Module = nn.Linear(hidden, len(self.levels) + phases)

    @staticmethod
    def compute_time_unit_s(durations_s: Sequence[int]) -> float:
        """Compute the unit of the head's times from the durations of the training surgeries."""
        return float(statistics.median(durations_s))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden)

    def get_phase_logits(self, outputs: Tensor) -> Tensor:
        return outputs[..., len(self.levels) :]

    def decode_remaining_times(self, outputs: Tensor) -> Tensor:
        """Convert [..., outputs] to remaining times in the head's unit, shape [..., levels]."""
        raise NotImplementedError

    def decode_median_time(self, outputs: Tensor) -> Tensor:
        return self.decode_remaining_times(outputs)[..., self.levels.index(0.5)]

    def compute_time_loss(self, outputs: Tensor, remaining: Tensor) -> Tensor:
        """Compute the loss [...] of `outputs` [..., outputs] for the target `remaining` [...]."""
        raise NotImplementedError


class PhaseHead(Head):
    """A head that predicts only phase logits."""


class NormalizedHead(Head):
    """The paper's head, whose sigmoid output is remaining time / longest training duration."""

    levels = (0.5,)
    smoothing_s = 15

    def __init__(self, hidden: int, phases: int) -> None:
        super().__init__(hidden, 0)

    @staticmethod
    def compute_time_unit_s(durations_s: Sequence[int]) -> float:
        return float(max(durations_s))

    def decode_remaining_times(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def compute_time_loss(self, outputs: Tensor, remaining: Tensor) -> Tensor:
        target = remaining.clamp(max=1)
        return binary_cross_entropy_with_logits(outputs[..., 0], target, reduction="none")


class QuantileHead(Head):
    """Ordered quantiles of log(remaining time / median duration), with no upper bound."""

    levels = QUANTILE_LEVELS
    phase_weight = 0.1
    start_weight = 10.0
    level_tensor: Tensor

    def __init__(self, hidden: int, phases: int) -> None:
        super().__init__(hidden, phases)
        self.register_buffer("level_tensor", torch.tensor(QUANTILE_LEVELS), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        raw_outputs = self.linear(hidden).float()
        increments = softplus(raw_outputs[..., : len(QUANTILE_LEVELS) - 1] - 2) + 1e-3
        offsets = nn.functional.pad(increments.cumsum(-1), (1, 0))
        median = raw_outputs[..., len(QUANTILE_LEVELS) - 1 : len(QUANTILE_LEVELS)] - 1
        quantiles = median + offsets - offsets[..., MEDIAN_INDEX : MEDIAN_INDEX + 1]
        return torch.cat([quantiles, self.get_phase_logits(raw_outputs)], dim=-1)

    def decode_remaining_times(self, outputs: Tensor) -> Tensor:
        return outputs[..., : len(QUANTILE_LEVELS)].exp()

    def compute_time_loss(self, outputs: Tensor, remaining: Tensor) -> Tensor:
        # Quantiles are equivariant under monotonic transforms. The square root is nearly linear,
        # like MAE, and still gives the last minutes a gradient.
        sqrt_quantiles = (0.5 * outputs[..., : len(QUANTILE_LEVELS)]).exp()
        return compute_pinball_loss(sqrt_quantiles, remaining.sqrt(), self.level_tensor)


HEADS: dict[str, type[Head]] = {
    "phase": PhaseHead,
    "rsd": NormalizedHead,
    "quantiles": QuantileHead,
}


def get_head_class(name: str) -> type[Head]:
    if name not in HEADS:
        raise UserError(
            f"head={name}: unknown head. {suggest_closest_name(name, HEADS)}", key="head"
        )
    return HEADS[name]
