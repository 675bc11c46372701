from copy import deepcopy

import pytest
import torch
from torch import nn

from lapsight.models.encoders.depthwise import DepthwiseConv2d, replace_depthwise_convolutions
from lapsight.models.encoders.factory import EncoderFactory


def compute_gradients(layer, x, use_bfloat16):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
        output = layer(x)
    output.float().square().mean().backward()
    return [x.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.mark.parametrize("use_bfloat16", [False, True])
@pytest.mark.parametrize(("size", "bias"), [((9, 14), True), ((2, 1), False)])
def test_depthwise_conv_gradients_match_pytorch(size, bias, use_bfloat16):
    torch.manual_seed(0)
    reference_layer = nn.Conv2d(4, 4, 7, padding=3, groups=4, bias=bias)
    converted_layer = deepcopy(reference_layer)
    replace_depthwise_convolutions(converted_layer)
    assert type(converted_layer) is DepthwiseConv2d
    x = torch.randn(3, 4, *size).to(memory_format=torch.channels_last)
    pairs = zip(
        compute_gradients(converted_layer, x, use_bfloat16),
        compute_gradients(reference_layer, x, False),
        strict=True,
    )
    for actual, expected in pairs:
        assert (actual - expected).norm() < (0.02 if use_bfloat16 else 1e-5) * expected.norm()


@pytest.mark.parametrize(
    "overrides", [{"stride": 2}, {"dilation": 2}, {"padding": 0}, {"groups": 2}, {"kernel_size": 8}]
)
def test_replace_depthwise_skips_unsupported_convolutions(overrides):
    layer = nn.Conv2d(4, 4, **{"kernel_size": 7, "padding": 3, "groups": 4} | overrides)
    replace_depthwise_convolutions(layer)
    assert type(layer) is nn.Conv2d


def test_encoder_factory_replaces_every_convnext_depthwise_conv():
    encoder = EncoderFactory("convnext_atto", (32, 32), "group").build_pooled_encoder().module
    assert sum(type(layer) is DepthwiseConv2d for layer in encoder.modules()) == 12
