"""An image-level classifier of each class's presence, and the gate that it applies to masks."""

import math

import torch
from torch import Tensor, nn

PEAK_WEIGHT = 2 / 3
"""The weight of a class's largest pixel logit in its presence score. The head has the rest."""
GATE_SLOPE = 20.0
"""The amount by which pixel logits fall for each unit that the score is below the threshold."""
SUPPRESSED_LOGIT = -4.0
"""The largest logit of a fully suppressed class. A lower one would delay a smoothed overlay."""


class PresenceHead(nn.Module):
    """A classifier of whether each class is in view, from global and local features.

    The Dice loss covers only images that contain the class, so the pixel logits say where a class
    would be if it were present. This head learns whether it is.

    Args:
        encoder_channels: The channel count of the encoder's coarsest feature map.
        decoder_channels: The channel count of the decoder's output.
        class_count: The number of classes.

    Attributes:
        thresholds: For each class, the score below which its mask is suppressed. It is 0 unless
            the model's manifest has `gate_thresholds`.
    """

    thresholds: Tensor

    def __init__(self, encoder_channels: int, decoder_channels: int, class_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(encoder_channels, elementwise_affine=False)
        self.global_logits = nn.Linear(encoder_channels, class_count, bias=False)
        self.local_logits = nn.Conv2d(decoder_channels, class_count, 1)
        nn.init.zeros_(self.global_logits.weight)
        self.register_buffer("thresholds", torch.zeros(class_count), persistent=False)

    def forward(self, encoder_features: Tensor, decoder_features: Tensor) -> Tensor:
        """Compute presence logits [B, classes] from two feature maps [B, channels, h, w]."""
        local_logits = self.local_logits(decoder_features).flatten(2).float()
        pooled_logits = local_logits.logsumexp(2) - math.log(local_logits.shape[2])
        return pooled_logits + self.global_logits(self.norm(encoder_features.mean((2, 3))))

    def suppress_logits(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Lower the `logits` [B, classes, h, w] of the classes whose `scores` are too low."""
        max_reductions = (logits.amax((2, 3)) - SUPPRESSED_LOGIT).clamp(min=0)
        reductions = GATE_SLOPE * (self.thresholds - scores).clamp(min=0)
        return logits - torch.minimum(reductions, max_reductions)[:, :, None, None]


def compute_presence_scores(logits: Tensor, presence_logits: Tensor) -> Tensor:
    """Combine pixel `logits` [B, classes, h, w] and the head's logits into scores [B, classes]."""
    return PEAK_WEIGHT * logits.amax((2, 3)) + (1 - PEAK_WEIGHT) * presence_logits
