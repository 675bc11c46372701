"""The anticipation network, which predicts a distribution of the time until each event.

wMAE is a weighted absolute error, so its optimum is a weighted median of that distribution. One
distribution therefore serves every horizon, and ensemble members average before the median.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...core.components import ComponentSpec
from .network import SequenceNet

BINS_PER_HORIZON = 6
LOSS_BALANCING_POWER = 0.5
"""In the loss, seconds within the longest horizon weigh more, by their rarity to this power."""


class AnticipationNet(SequenceNet):
    """A `SequenceNet` whose outputs are the minutes until each event, for each horizon.

    Each event has a logit for "present", for each interval up to the longest horizon, and for
    "later or never".

    Args:
        inputs: Number of input features per time step.
        events: The names of the tools and phases.
        horizons_min: The horizons.
        backbone: A name in `BACKBONE`, or a `TemporalBackbone` subclass.
        hidden: The backbone's hidden size.
        layers: The backbone's number of layers.
        dropout: Dropout probability, in the backbone and before the head.
        members: Ensemble size.
    """

    edges_s: Tensor
    widths_min: Tensor
    loss_weights: Tensor
    median_weights: Tensor

    def __init__(
        self,
        inputs: int,
        events: Sequence[str],
        horizons_min: Sequence[float],
        backbone: ComponentSpec,
        hidden: int,
        layers: int,
        dropout: float,
        members: int,
    ) -> None:
        horizons_s = 60 * np.array(horizons_min, float)
        edges_s = np.unique(np.linspace(0, horizons_s, BINS_PER_HORIZON + 1).round(3))
        shape = (len(events), len(edges_s) + 1)
        logit_count = shape[0] * shape[1]
        super().__init__(inputs, logit_count, "phase", backbone, hidden, layers, dropout, members)
        is_within = edges_s[1:] <= horizons_s.round(3)[:, None]
        widths_min = np.pad(np.diff(edges_s) / 60 * is_within, ((0, 0), (1, 1)))
        self.register_buffer("edges_s", torch.tensor(edges_s).float(), persistent=False)
        self.register_buffer("widths_min", torch.tensor(widths_min).float(), persistent=False)
        self.register_buffer("loss_weights", torch.ones(shape))
        self.register_buffer("median_weights", torch.ones(shape[0], len(horizons_s), shape[1]))

    def set_region_ratios(self, ratios: Tensor) -> None:
        """Weight the two regions of wMAE equally.

        Args:
            ratios: The seconds beyond a horizon for each one within it, shape [events, horizons].
        """
        is_within = self.widths_min > 0
        longest = is_within.sum(1).argmax()
        balancing = ratios[:, longest, None] ** LOSS_BALANCING_POWER
        self.loss_weights = balancing.where(is_within[longest], 1.0)
        self.median_weights = ratios[..., None].where(is_within, 1.0) / self.loss_weights[:, None]

    def compute_losses(self, logits: Tensor, time_to_event_s: Tensor) -> Tensor:
        """Compute the losses [...] of `logits` [..., outputs] for targets [..., events]."""
        bins = torch.bucketize(time_to_event_s.float(), self.edges_s, right=True)
        bins = bins.where(time_to_event_s > 0, 0)
        weights = self.loss_weights[torch.arange(bins.shape[-1], device=bins.device), bins]
        bins = bins.expand(*logits.shape[:-1], -1)
        flat_logits = logits.reshape(-1, self.loss_weights.shape[1])
        losses = cross_entropy(flat_logits, bins.flatten(), reduction="none").view(bins.shape)
        return (losses * weights).mean(-1)

    def decode_minutes(self, logits: Tensor) -> Tensor:
        """Convert `logits` [..., outputs] to minutes [..., events, horizons]."""
        probabilities = logits.float().unflatten(-1, self.loss_weights.shape).softmax(-1)
        masses = probabilities.unsqueeze(-2) * self.median_weights
        cumulative = masses.cumsum(-1)
        fractions = 1 + (cumulative[..., -1:] / 2 - cumulative) / masses.clamp(min=1e-12)
        return (fractions.clamp(0, 1) * self.widths_min).sum(-1)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minutes [B, T, events x horizons] and the next state [B, state_size]."""
        logits, state = super().forward(x, state)
        return self.decode_minutes(logits).flatten(-2), state
