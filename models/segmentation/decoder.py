"""The base class of decoders."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate

PRIOR_LOGIT = -3.0


class Decoder(nn.Module):
    """Base class of segmentation decoders, for `seg.decoder`.

    A decoder computes one feature map that all classes share (`forward`), and creates a head for
    each class (`class_head`). Subclasses set `out_channels` and implement `forward`.
    `check_decoder` tests the contract. BatchNorm layers are replaced with GroupNorm, because a
    head often receives only one image of a batch on a rank.

    The constructor receives `channels` positionally, each of `width`, `stride` and `size` that it
    declares, and the component's `args` as keyword arguments.

    - `channels`: Channel counts of the encoder's four feature maps, from fine to coarse.
    - `width`: Number of decoder channels, from `seg.width`.
    - `stride`: Stride of the decoder's output in input pixels, from `seg.stride`.
    - `size`: Input (height, width) in pixels, each rounded to a multiple of 32.

    Attributes:
        out_channels: Channel count of the feature map that `forward` returns. Required.
        output_stride: Stride of the coarsest input map. Below 32, timm encoders are dilated. It
            is read before construction, so set it on the class. Defaults to 32.
        resizes_maps: Whether `forward` accepts maps of any size. If False, the default, they are
            resized to the nominal strides first.
        label_stride: Factor by which training labels may be downsampled from the image size.
            Defaults to 1.
    """

    out_channels: int
    output_stride: int = 32
    resizes_maps: bool = False
    label_stride: int = 1

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Compute the feature map that all class heads share.

        Args:
            maps: Four feature maps; map i has shape [B, channels[i], h_i, w_i]. Their nominal
                strides are 4, 8, 16 and 32, each capped at `output_stride`.

        Returns:
            A feature map of shape [B, out_channels, h, w], for any h and w.
        """
        raise NotImplementedError

    def class_head(self) -> nn.Module:
        """Create the head of one class. This hook is called once per class.

        Returns:
            A new module that maps the output of `forward`, shape [B, out_channels, h, w], to logits
                of shape [B, 1, h', w'], for any h' and w'. The default is a 1x1 convolution whose
                bias initially predicts background.
        """
        return create_logit_layer(self.out_channels)


def create_logit_layer(channels: int) -> nn.Module:
    """Create a 1x1 convolution that initially predicts background, the majority of pixels."""
    layer = nn.Conv2d(channels, 1, 1)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, PRIOR_LOGIT)
    return layer


def resize_feature_map(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[-2:]) == tuple(size) else interpolate(x, tuple(size), mode="bilinear")
