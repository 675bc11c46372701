"""Contract checks for built-in and custom backbones, encoders and decoders.

Each check raises a `UserError` that describes the violation. A run applies them before it reads
any data.
"""

from collections.abc import Generator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..core.components import Component, ComponentSpec
from ..core.errors import UserError, format_exception
from ..core.setting_names import format_setting
from .frame import FrameNet
from .segmentation.network import SegmentationNet
from .temporal.backbones import BACKBONE
from .temporal.base import TemporalBackbone

SEQUENCE_LENGTH = 130
PHASE_COUNT = 5
RELATIVE_TOLERANCE = 1e-4
"""Relative to the largest absolute output."""
_NON_CAUSAL_HINT = "If it is meant to be non-causal, set causal = False in its class."


@contextmanager
def _isolate_check(error_prefix: str, hint: str) -> Generator[None]:
    """Preserve the caller's RNG state, and wrap exceptions in a `UserError` with the prefix."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # custom or timm code may raise anything
            raise UserError(f"{error_prefix}: fails ({format_exception(error)}). {hint}") from error


def _exceeds_tolerance(expected: Tensor, actual: Tensor) -> bool:
    return not (expected - actual).abs().max() <= RELATIVE_TOLERANCE * expected.abs().max()


def _forward_from_zero_state(backbone: TemporalBackbone, x: Tensor) -> Tensor:
    """Run `backbone` from a zero state, with the same RNG seed on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return backbone(x, x.new_zeros(len(x), backbone.state_size))[0]


def _find_shape_error(backbone: TemporalBackbone, x: Tensor, output_size: int) -> str | None:
    state = x.new_zeros(len(x), backbone.state_size)
    output, next_state = backbone(x, state)
    expected_shape = (*x.shape[:2], output_size)
    if output.dim() != 4 or tuple(output.shape[1:]) != expected_shape:
        return (
            f"returns {list(output.shape)} as its output shape, expected "
            f"[stages, {', '.join(map(str, expected_shape))}]."
        )
    if next_state.shape != state.shape:
        return f"returns a state of shape {list(next_state.shape)}, expected {list(state.shape)}."
    if not output.isfinite().all():
        return "returns NaN or infinite values, expected finite outputs."
    return None


def _find_causality_error(backbone: TemporalBackbone, x: Tensor) -> str | None:
    """Check that later steps, padding and other batch items do not affect an output."""
    midpoint = SEQUENCE_LENGTH // 2
    perturbed_future = x.clone()
    perturbed_batch = x.clone()
    perturbed_future[:, midpoint:] = 3 * torch.randn_like(x[:, midpoint:])
    perturbed_batch[1:] = 3 * torch.randn_like(x[1:])
    for training in (False, True):
        expected = _forward_from_zero_state(backbone.train(training), x)
        actual = _forward_from_zero_state(backbone, perturbed_future)
        if _exceeds_tolerance(expected[:, :, :midpoint], actual[:, :, :midpoint]):
            mode = " in training mode, where it would read the padding" if training else ""
            return f"looks ahead{mode}: later inputs change earlier outputs. {_NON_CAUSAL_HINT}"
        actual = _forward_from_zero_state(backbone, perturbed_batch)
        if _exceeds_tolerance(expected[:, :1], actual[:, :1]):
            return "mixes the surgeries of a batch, as BatchNorm does. Use LayerNorm."
    return None


def _find_streaming_error(backbone: TemporalBackbone, x: Tensor) -> str | None:
    """Check that stepwise outputs (live prediction) equal full-sequence outputs (testing)."""
    full_output = _forward_from_zero_state(backbone.eval(), x)
    state = x.new_zeros(len(x), backbone.state_size)
    outputs = []
    for step in x.split(1, dim=1):
        output, state = backbone(step, state)
        outputs.append(output)
    if _exceeds_tolerance(full_output, torch.cat(outputs, dim=2)):
        return (
            "returns different outputs step by step than on a full sequence, so it looks ahead "
            "or its state is incomplete. Store everything that it carries between calls in the "
            f"state. {_NON_CAUSAL_HINT}"
        )
    return None


def check_backbone(
    backbone: ComponentSpec,
    inputs: int = 8,
    hidden: int = 16,
    layers: int = 2,
    dropout: float = 0.1,
) -> None:
    """Check a `TemporalBackbone`'s shapes and, unless `causal` is False, its causality.

    Later steps and other batch items must not affect an output, and stepwise outputs must equal
    full-sequence outputs. The weights are perturbed first, because a zero-initialized branch
    would hide its dependencies. The caller's RNG state is preserved.

    Args:
        backbone: A built-in name, `module:Class`, a class, or a mapping with `name` and `args`.
        inputs: Number of input features per time step. Defaults to 8.
        hidden: Hidden size. Defaults to 16.
        layers: Number of layers. Defaults to 2.
        dropout: Dropout probability. Defaults to 0.1.

    Raises:
        UserError: If the backbone cannot be built or run, or violates the contract.
    """
    error_prefix = format_setting("backbone", Component.from_spec(backbone).name)
    with _isolate_check(error_prefix, "See TemporalBackbone for its arguments and shapes."):
        module = BACKBONE.build_component(
            backbone, inputs, hidden, layers, dropout, phases=PHASE_COUNT
        ).eval()
        output_size = PHASE_COUNT if module.gives_logits else hidden
        for parameter in module.parameters():
            fan_in = parameter[0].numel() if parameter.dim() > 1 else 4
            parameter += 0.3 * torch.randn_like(parameter) / fan_in**0.5
        x = torch.randn(2, SEQUENCE_LENGTH, inputs)
        error = _find_shape_error(module, x, output_size) or _find_shape_error(
            module, x[:1, :1], output_size
        )
        if module.causal:
            error = error or _find_causality_error(module, x) or _find_streaming_error(module, x)
    if error:
        raise UserError(f"{error_prefix}: {error}", key="backbone")


def _forward_random_image(network: nn.Module, size: Sequence[int]) -> Tensor:
    return network.eval()(torch.randint(256, (1, *size, 3), dtype=torch.uint8))


def check_encoder(
    encoder: ComponentSpec, size: Sequence[int] = (224, 224), norm: str = "frozen"
) -> None:
    """Check that an encoder, with random weights, computes features from one frame.

    Args:
        encoder: A timm model name, a Hugging Face hub id, an `Encoder` subclass or its
            `module:Class` path, or a mapping with `name` and `args`.
        size: Frame (height, width) in pixels. Defaults to (224, 224).
        norm: Treatment of BatchNorm layers: `frozen` (the default), `group` or `batch`.

    Raises:
        UserError: If the encoder cannot be built, or fails at `size`.
    """
    error_prefix = f"model.encoder={Component.from_spec(encoder).name} at data.size={list(size)}"
    with _isolate_check(error_prefix, "Choose another size or encoder."):
        _forward_random_image(FrameNet(encoder, 1, size, norm), size)


def check_decoder(
    decoder: ComponentSpec,
    encoder: ComponentSpec = "resnet18",
    size: Sequence[int] = (64, 96),
    norm: str = "frozen",
    width: int = 64,
    stride: int = 4,
) -> None:
    """Check that a decoder, on top of `encoder`, computes one class's logits from an image.

    Args:
        decoder: A built-in name, a `Decoder` subclass or its `module:Class` path, or a mapping
            with `name` and `args`.
        encoder: A timm model name, a Hugging Face hub id, an `Encoder` subclass or its
            `module:Class` path, or a mapping with `name` and `args`. Defaults to `resnet18`.
        size: Image (height, width) in pixels. Defaults to (64, 96).
        norm: Treatment of the encoder's BatchNorm layers: `frozen` (the default), `group` or
            `batch`.
        width: Number of channels, for a decoder that accepts `width`. Defaults to 64.
        stride: Output stride, for a decoder that accepts `stride`. Defaults to 4.

    Raises:
        UserError: If the network cannot be built or run, or the logits are not [B, 1, h, w].
    """
    error_prefix = (
        f"{format_setting('decoder', Component.from_spec(decoder).name)} on "
        f"model.encoder={Component.from_spec(encoder).name} at data.size={list(size)}"
    )
    with _isolate_check(error_prefix, "Choose another size, encoder or decoder."):
        network = SegmentationNet(encoder, decoder, 1, size, width, norm, stride=stride)
        logits = _forward_random_image(network, size)
    if logits.dim() != 4 or logits.shape[:2] != (1, 1):
        raise UserError(
            f"{error_prefix}: a head returns {list(logits.shape)}, expected shape [B, 1, h, w].",
            key="decoder",
        )
