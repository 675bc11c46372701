"""Depthwise convolutions with a faster backward pass on CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

MIN_KERNEL_SIZE = 7
"""For smaller kernels, PyTorch's backward pass is equally fast."""


class _DepthwiseConvFunction(torch.autograd.Function):
    """A convolution whose weight gradient convolves each input plane with its output gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))
        ctx.save_for_backward(x.to(output.dtype), weight.to(output.dtype))  # autocast's dtype
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (gradient,) = gradients
        x, weight = ctx.saved_tensors
        padding = weight.shape[-1] // 2
        input_gradient = conv2d(gradient, weight.flip(2, 3), padding=padding, groups=len(weight))
        planes = x.flatten(0, 1)[None]
        kernels = gradient.flatten(0, 1)[:, None]
        per_image_gradients = conv2d(planes, kernels, padding=padding, groups=len(kernels))
        weight_gradient = per_image_gradients.reshape(len(x), *weight.shape).float().sum(0)
        bias_gradient = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return input_gradient, weight_gradient, bias_gradient


class DepthwiseConv2d(nn.Conv2d):
    """An `nn.Conv2d` with the same weights and outputs, and a faster CPU backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and self.weight.requires_grad:
            return _DepthwiseConvFunction.apply(input, self.weight, self.bias)  # pyright: ignore
        return super().forward(input)


def _is_large_depthwise(layer: nn.Conv2d) -> bool:
    kernel_size = layer.kernel_size[0]
    return (
        layer.groups == layer.in_channels == layer.out_channels
        and kernel_size >= MIN_KERNEL_SIZE
        and layer.kernel_size == (kernel_size // 2 * 2 + 1, kernel_size)
        and layer.padding == (kernel_size // 2, kernel_size // 2)
        and layer.stride == layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
    )


def replace_depthwise_convolutions(module: nn.Module) -> None:
    """Convert large-kernel depthwise layers, such as ConvNeXt's, to `DepthwiseConv2d` in place."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d and _is_large_depthwise(layer):
            layer.__class__ = DepthwiseConv2d
