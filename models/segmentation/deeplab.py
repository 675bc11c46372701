"""The paper's decoder: a complete DeepLabV3 head for each class."""

from torch import Tensor, nn

from .decoder import Decoder

ATROUS_RATES = (12, 24, 36)


class PerClassDeepLabDecoder(Decoder):
    """A decoder whose classes share only the encoder, which is dilated to stride 8."""

    output_stride = 8
    resizes_maps = True

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.out_channels = channels[-1]

    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[-1]

    def class_head(self) -> nn.Module:
        return _DeepLabHead(self.out_channels)


class _DeepLabHead(nn.Module):
    def __init__(self, channels: int) -> None:
        from segmentation_models_pytorch.decoders.deeplabv3.decoder import DeepLabV3Decoder

        super().__init__()
        self.decoder = DeepLabV3Decoder(
            channels, 256, ATROUS_RATES, aspp_separable=False, aspp_dropout=0.5
        )
        self.logit = nn.Conv2d(256, 1, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.logit(self.decoder([features]))
