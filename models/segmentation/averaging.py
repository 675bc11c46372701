"""The average of several segmentation networks: an ensemble's folds, or one network's scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .decoder import resize_feature_map

MAX_LOGIT = 60.0


class AveragedSegmentationNet(nn.Module):
    """A network with the mean probabilities of several `SegmentationNet`s, at the finest size."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleList(networks)

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB [B, H, W, 3] in 0..255 to logits [B, classes, h, w]."""
        first = self.networks[0]
        outputs = [net.apply_gate(*net.run_heads(images)).float() for net in self.networks]
        size = max(output.shape[2:] for output in outputs)
        logits = torch.stack([resize_feature_map(output, size) for output in outputs])
        # ONNX Runtime's sigmoid has a large relative error near 0, which the logarithm would keep.
        odds = logits.clamp(-MAX_LOGIT, MAX_LOGIT).exp()
        background = 1 / (1 + (odds.sum(2, keepdim=True) if first.is_softmax else odds))
        return first.activate((odds * background).sum(0).log() - background.sum(0).log())
