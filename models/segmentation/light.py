"""The default decoder: one multi-scale neck for all classes, and a small head for each."""

import torch
from torch import Tensor, nn

from .decoder import Decoder, create_logit_layer, resize_feature_map

KERNEL_SIZE_BY_STRIDE = {4: 3, 8: 5, 16: 7, 32: 7}


class _SeparableResidualBlock(nn.Module):
    """A residual depthwise-separable block with no batch statistics."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, groups=width)
        self.expand = nn.Conv2d(width, 2 * width, 1)
        self.project = nn.Conv2d(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(torch.relu(self.expand(self.spatial(x))))


class LightDecoder(Decoder):
    """A top-down merge of the encoder's feature maps into `width` channels at `stride`."""

    resizes_maps = True
    label_stride = 2

    def __init__(self, channels: list[int], width: int, stride: int, size: tuple[int, int]) -> None:
        super().__init__()
        strides = [level_stride for level_stride in KERNEL_SIZE_BY_STRIDE if level_stride >= stride]
        self.feature_map_sizes = [
            (size[0] // level_stride, size[1] // level_stride) for level_stride in strides
        ]
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_channels, width, 1), nn.GroupNorm(1, width))
            for in_channels in channels[-len(strides) :]
        )
        self.scene = nn.Conv2d(width, width, 1)
        self.blocks = nn.ModuleList(
            _SeparableResidualBlock(width, KERNEL_SIZE_BY_STRIDE[level_stride])
            for level_stride in strides
        )
        self.out_channels = width

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = None
        for level in range(-1, -len(self.feature_map_sizes) - 1, -1):
            size = self.feature_map_sizes[level]
            lateral = resize_feature_map(self.laterals[level](maps[level]), size)
            top_down = (
                self.scene(lateral.mean((2, 3), True)) if x is None else resize_feature_map(x, size)
            )
            x = self.blocks[level](lateral + top_down)
        assert x is not None
        return x

    def class_head(self) -> nn.Module:
        logit_layer = create_logit_layer(16)
        return nn.Sequential(nn.Conv2d(self.out_channels, 16, 1), nn.LeakyReLU(0.1), logit_layer)
