"""The base class of custom image encoders."""

from torch import Tensor, nn

from ...core.components import ComponentFactory


class Encoder(nn.Module):
    """Base class of custom image encoders, for `model.encoder`.

    Subclasses set `out_channels` and implement `forward`. `check_encoder` tests the contract.

    The constructor receives the component's `args` as keyword arguments, and each of the
    following that it declares.

    - `pretrained`: Whether the constructor must load pretrained weights itself. It is
      `model.pretrained`, or False when weights are loaded afterwards from `model.weights` or from a
      trained model. Without this parameter, `model.pretrained=true` requires `model.weights`.
    - `size`: Input (height, width) in pixels. Segmentation rounds each to a multiple of 32.

    Attributes:
        out_channels: Channel count of each feature map that `forward` returns. Required.
        mean: Per-channel mean that is subtracted from RGB values in [0, 1] before `forward`.
            Defaults to ImageNet's.
        std: Per-channel standard deviation that they are then divided by. Defaults to ImageNet's.
    """

    out_channels: list[int]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Compute feature maps.

        Args:
            x: Normalized RGB images, shape [B, 3, H, W].

        Returns:
            Feature maps from fine to coarse; map i has shape [B, out_channels[i], h_i, w_i].
                Segmentation uses the last four, ideally at strides 4, 8, 16 and 32. A frame's
                feature vector is the spatial mean of the last map.
        """
        raise NotImplementedError


ENCODER = ComponentFactory("model.encoder", Encoder)
