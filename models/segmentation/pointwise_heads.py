"""Class heads of 1x1 convolutions, computed for all classes at once."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d


def _list_layers(head: nn.Module) -> list[nn.Module]:
    return list(head) if type(head) is nn.Sequential else [head]


def _is_pointwise_convolution(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.kernel_size == layer.stride == (1, 1)
        and layer.padding == (0, 0)
        and layer.groups == 1
        and layer.bias is not None
    )


def is_pointwise_head(head: nn.Module) -> bool:
    """Return whether `head` is a 1x1 convolution, followed only by such and by leaky ReLUs."""
    first, *others = _list_layers(head)
    return _is_pointwise_convolution(first) and all(
        _is_pointwise_convolution(layer) or type(layer) is nn.LeakyReLU for layer in others
    )


def run_pointwise_heads(heads: Iterable[nn.Module], features: Tensor) -> Tensor:
    """Compute the logits [B, classes, h, w] of equally built `heads`, with one call per layer."""
    x = features
    for depth, layers in enumerate(zip(*map(_list_layers, heads), strict=True)):
        if not isinstance(layers[0], nn.Conv2d):
            x = layers[0](x)
            continue
        weight = torch.stack([layer.weight for layer in layers]).flatten(2)
        if depth:  # block-diagonal, which is faster than a grouped convolution of this size
            identity = torch.eye(len(layers), dtype=weight.dtype, device=weight.device)
            weight = (weight[:, :, None] * identity[:, None, :, None]).flatten(2)
        bias = torch.cat([layer.bias for layer in layers])
        x = conv2d(x, weight.flatten(0, 1)[:, :, None, None], bias)
    return x
