"""Input normalization, and replacement of an encoder's BatchNorm layers."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...core.errors import UserError

NORM_TYPES = ("frozen", "group", "batch")


class ImageNormalizer(nn.Module):
    """Conversion of RGB [B, H, W, 3] in 0..255 to normalized, channels-last [B, 3, H, W]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() != 4 or images.shape[3] != 3:
            raise UserError(
                f"images has shape {list(images.shape)}. Give [B, H, W, 3] with RGB values "
                "from 0 to 255; the network normalizes them.",
                key="images",
            )
        return (images.permute(0, 3, 1, 2).float() - self.mean) / self.std


class FrozenBatchNorm(nn.Module):
    """A BatchNorm with fixed running statistics. Its affine parameters still train."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.norm = norm.eval()

    def train(self, mode: bool = True) -> FrozenBatchNorm:
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


def replace_batch_norm(module: nn.Module, norm: str) -> None:
    """Replace BatchNorm layers in place, so that outputs do not depend on batch or world size.

    Args:
        module: The module whose descendants are replaced.
        norm: `frozen` for `FrozenBatchNorm`, `group` for GroupNorm, or `batch` for no change.
    """
    if norm not in NORM_TYPES:
        raise UserError(f"norm={norm}: must be one of auto, {', '.join(NORM_TYPES)}.", key="norm")
    for name, child in module.named_children():
        if not isinstance(child, nn.BatchNorm2d):
            replace_batch_norm(child, norm)
        elif norm == "frozen":
            setattr(module, name, FrozenBatchNorm(child))
        elif norm == "group":
            from timm.layers.norm_act import BatchNormAct2d, GroupNormAct

            channels = child.num_features
            group_count = next(
                count for count in (32, 16, 8, 4, 2, 1) if channels % (4 * count) == 0 or count == 1
            )
            group_norm = GroupNormAct(channels, group_count, apply_act=False)
            if isinstance(child, BatchNormAct2d):
                group_norm.act = cast(Any, child.act)
            setattr(module, name, group_norm)
