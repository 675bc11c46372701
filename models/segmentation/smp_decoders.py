"""Decoders from segmentation-models-pytorch (smp), with smp's argument names.

Imports are deferred, because smp takes seconds to import and temporal networks do not need it.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from .decoder import Decoder
from .deeplab import ATROUS_RATES

_PLACEHOLDER_CHANNELS = [3, 0]
"""smp's decoders expect the image and a map at stride 2 first. They read only their sizes."""


class _SmpDecoder(Decoder):
    decoder: nn.Module

    def forward(self, maps: list[Tensor]) -> Tensor:
        batch_size, _, height, width = maps[0].shape
        placeholders = [
            maps[0].new_zeros(batch_size, 0, scale * height, scale * width) for scale in (4, 2)
        ]
        return self.decoder(placeholders + maps)


class Unet(_SmpDecoder):
    """U-Net, whose output has the resolution of the input image."""

    def __init__(
        self,
        channels: list[int],
        decoder_channels: Sequence[int] = (256, 128, 64, 32, 16),
        attention_type: str | None = None,
    ) -> None:
        from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoder

        super().__init__()
        self.decoder = UnetDecoder(
            _PLACEHOLDER_CHANNELS + channels, decoder_channels, attention_type=attention_type
        )
        self.out_channels = decoder_channels[-1]


class FPN(_SmpDecoder):
    """A feature pyramid network."""

    def __init__(
        self,
        channels: list[int],
        pyramid_channels: int = 256,
        segmentation_channels: int = 128,
        dropout: float = 0.2,
    ) -> None:
        from segmentation_models_pytorch.decoders.fpn.decoder import FPNDecoder

        super().__init__()
        self.decoder = FPNDecoder(
            _PLACEHOLDER_CHANNELS + channels,
            pyramid_channels=pyramid_channels,
            segmentation_channels=segmentation_channels,
            dropout=dropout,
        )
        self.out_channels = segmentation_channels


class UPerNet(_SmpDecoder):
    """UPerNet: pyramid pooling on top of a feature pyramid."""

    def __init__(self, channels: list[int], decoder_channels: int = 256) -> None:
        from segmentation_models_pytorch.decoders.upernet.decoder import UPerNetDecoder

        super().__init__()
        self.decoder = UPerNetDecoder(
            _PLACEHOLDER_CHANNELS + channels, decoder_channels=decoder_channels
        )
        self.out_channels = decoder_channels


class SegFormer(_SmpDecoder):
    """SegFormer's decoder of linear layers."""

    def __init__(self, channels: list[int], segmentation_channels: int = 256) -> None:
        from segmentation_models_pytorch.decoders.segformer.decoder import SegformerDecoder

        super().__init__()
        self.decoder = SegformerDecoder(
            _PLACEHOLDER_CHANNELS + channels, segmentation_channels=segmentation_channels
        )
        self.out_channels = segmentation_channels


class DeepLabV3Plus(_SmpDecoder):
    """DeepLabV3+, on an encoder that is dilated to stride 16."""

    output_stride = 16

    def __init__(
        self,
        channels: list[int],
        out_channels: int = 256,
        atrous_rates: Sequence[int] = ATROUS_RATES,
        aspp_dropout: float = 0.5,
    ) -> None:
        from segmentation_models_pytorch.decoders.deeplabv3.decoder import DeepLabV3PlusDecoder

        super().__init__()
        self.decoder = DeepLabV3PlusDecoder(
            _PLACEHOLDER_CHANNELS + channels,
            encoder_depth=5,
            out_channels=out_channels,
            atrous_rates=atrous_rates,
            output_stride=16,
            aspp_separable=True,
            aspp_dropout=aspp_dropout,
        )
        self.out_channels = out_channels
