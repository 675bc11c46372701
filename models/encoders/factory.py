"""Construction of the encoder in `model.encoder`, with the requested initial weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...core.components import Component, ComponentSpec, accepts_parameter
from ...core.errors import UserError, format_exception
from .base import ENCODER, Encoder
from .checkpoint_loading import read_state_dict, remap_state_dict
from .depthwise import replace_depthwise_convolutions
from .norms import ImageNormalizer, replace_batch_norm


@dataclass(frozen=True)
class BuiltEncoder:
    """An encoder module, with the metadata that a network needs to use it."""

    module: nn.Module
    normalizer: ImageNormalizer
    channels: list[int]
    """Channel count of each feature map, or of a pooled encoder's feature vector."""
    offline_spec: ComponentSpec
    """A spec that builds the same layers without a download."""


@dataclass(frozen=True)
class EncoderFactory:
    """A builder of timm and custom encoders.

    Attributes:
        spec: A timm model name, a Hugging Face hub id or an `Encoder` subclass.
        size: Input (height, width) in pixels.
        norm: Treatment of BatchNorm layers: `frozen`, `group` or `batch`.
        pretrained: Whether to initialize with pretrained weights.
        weights: Path of the pretrained weights. None downloads the published ones.
        drop_path: Stochastic depth rate, for the timm models that support it.
    """

    spec: ComponentSpec
    size: tuple[int, int]
    norm: str
    pretrained: bool = False
    weights: str | None = None
    drop_path: float = 0.0

    def build_pooled_encoder(self) -> BuiltEncoder:
        """Build an encoder that returns feature vectors of shape [B, channels]."""
        if Component.from_spec(self.spec).module_name:
            encoder = self._build_custom_encoder()
            return self._finalize_encoder(
                _AveragePooledEncoder(encoder),
                encoder.mean,
                encoder.std,
                encoder.out_channels[-1:],
                self.spec,
            )
        from .timm_models import create_pooled_encoder  # timm takes seconds to import

        return self._build_timm_encoder(create_pooled_encoder)

    def build_pyramid_encoder(self, output_stride: int) -> BuiltEncoder:
        """Build an encoder that returns feature maps, dilating timm models to `output_stride`."""
        if Component.from_spec(self.spec).module_name:
            encoder = self._build_custom_encoder()
            return self._finalize_encoder(
                encoder, encoder.mean, encoder.std, encoder.out_channels, self.spec
            )
        from .timm_models import create_pyramid_encoder

        return self._build_timm_encoder(
            partial(create_pyramid_encoder, output_stride=output_stride)
        )

    def check_weights(self, build_encoder: Callable[[EncoderFactory], BuiltEncoder]) -> None:
        """Check, without downloading them, that the pretrained weights are usable.

        Args:
            build_encoder: Builds the encoder from this factory as the network will.

        Raises:
            UserError: If `weights` does not match the encoder, or no weights are published.
        """
        if self.weights or Component.from_spec(self.spec).module_name:
            build_encoder(self)
            return
        from .timm_models import TimmModel

        model = TimmModel.from_spec(self.spec)
        if not any(model.pretrained_config.get(source) for source in ("url", "file", "hf_hub_id")):
            raise self._create_weights_error(LookupError("timm has none published"))

    def _finalize_encoder(
        self,
        module: nn.Module,
        mean: Any,
        std: Any,
        channels: list[int],
        offline_spec: ComponentSpec,
    ) -> BuiltEncoder:
        replace_batch_norm(module, self.norm)
        replace_depthwise_convolutions(module)
        offline_spec = Component.from_spec(offline_spec).to_spec()
        return BuiltEncoder(module, ImageNormalizer(mean, std), list(channels), offline_spec)

    def _build_custom_encoder(self) -> Encoder:
        name = Component.from_spec(self.spec).name
        loads_in_constructor = self.pretrained and self.weights is None
        if loads_in_constructor and not accepts_parameter(
            ENCODER.resolve_class(self.spec), "pretrained"
        ):
            raise UserError(
                f"model.encoder={name}: takes no argument 'pretrained', so its weights would be "
                "random. Set model.weights to a file, or model.pretrained=false.",
                key="model.encoder",
            )
        encoder = ENCODER.build_component(
            self.spec, pretrained=loads_in_constructor, size=self.size
        )
        if not hasattr(encoder, "out_channels"):
            raise UserError(
                f"model.encoder={name}: has no attribute out_channels. Set it in __init__.",
                key="model.encoder",
            )
        if self.pretrained and self.weights:
            expected_state = encoder.state_dict()
            state = remap_state_dict(expected_state, read_state_dict(Path(self.weights)))
            try:
                encoder.load_state_dict({key: state[key] for key in expected_state if key in state})
            except RuntimeError as error:
                raise self._create_weights_error(error) from None
        return encoder

    def _build_timm_encoder(
        self, create_encoder: Callable[..., tuple[nn.Module, list[int]]]
    ) -> BuiltEncoder:
        from .timm_models import TimmModel

        model = TimmModel.from_spec(self.spec)
        create_encoder = partial(
            create_encoder, model, self.size, **model.get_drop_path_kwargs(self.drop_path)
        )
        try:
            if not self.pretrained:
                module, channels = create_encoder(pretrained=False)
            else:
                module, channels = model.create_pretrained_encoder(
                    create_encoder, self.weights, self.norm != "group"
                )
        except UserError:
            raise
        except Exception as error:  # the hub, file readers and models raise different types
            if self.pretrained:
                raise self._create_weights_error(error) from None
            raise UserError(
                f"model.encoder: timm cannot build {model.name} for this network at size "
                f"{list(self.size)} ({format_exception(error)}). Check its args, or choose another "
                "data.size, decoder or encoder.",
                key="model.encoder",
            ) from None
        return self._finalize_encoder(module, model.mean, model.std, channels, model.offline_spec)

    def _create_weights_error(self, error: Exception) -> UserError:
        source = f"from {self.weights}" if self.weights else "from the internet"
        return UserError(
            f"model.encoder: could not load the weights of {Component.from_spec(self.spec).name} "
            f"{source} ({format_exception(error)}). Set model.weights to a file of that "
            "encoder's weights, choose another model.encoder, or set model.pretrained=false to "
            "train from random weights.",
            key="model.encoder",
        )


class _AveragePooledEncoder(nn.Module):
    """Global average pooling of an encoder's last feature map."""

    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[-1].mean((2, 3))
