"""The single-frame feature network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.components import ComponentSpec
from .encoders.factory import EncoderFactory


class FrameNet(nn.Module):
    """An image encoder, and a linear head that predicts phases or progress.

    Args:
        encoder: A timm model name, a Hugging Face hub id or an `Encoder` subclass.
        outputs: Number of logits.
        size: Image (height, width) in pixels.
        norm: Treatment of the encoder's BatchNorm layers: `frozen`, `group` or `batch`.
        pretrained: Whether to initialize the encoder with pretrained weights.
        weights: Path of the pretrained weights. None downloads the published ones.
    """

    def __init__(
        self,
        encoder: ComponentSpec,
        outputs: int,
        size: Sequence[int],
        norm: str,
        pretrained: bool = False,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        built_encoder = EncoderFactory(
            encoder, (size[0], size[1]), norm, pretrained, weights
        ).build_pooled_encoder()
        self.normalise = built_encoder.normalizer
        self.encoder = built_encoder.module
        self.encoder_spec = built_encoder.offline_spec
        self.feature_width = built_encoder.channels[-1]
        self.head = nn.Linear(self.feature_width, outputs)
        self.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map RGB images [B, H, W, 3] in 0..255 to features and logits.

        Returns:
            Features of shape [B, feature_width] and logits of shape [B, outputs].
        """
        features = self.encoder(self.normalise(images))
        return features, self.head(features)
