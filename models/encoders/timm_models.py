"""timm models as encoders, selected by name or by Hugging Face hub id."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ...core.components import Component, ComponentSpec
from ...core.errors import UserError, format_exception, suggest_closest_name
from .checkpoint_loading import StateDict, read_state_dict, remap_state_dict

COCO_RESNET = "resnet50.coco"
"""torchvision's DeepLabV3 backbone. timm's ResNet-50 has the same keys and dilation."""
HF_HUB_PREFIX = "hf-hub:"
TOKEN_POOLING = "token+avg"
"""A value of `global_pool` that concatenates the class token and the mean patch token."""
FOUNDATION_MODELS = {
    name: f"vit_{size}_patch{patch_size}_{family}.{tag}"
    for size in ("small", "base", "large")
    for family, patch_size, tag, hub_name in (
        ("dinov2", 14, "lvd142m", f"dinov2-{size}"),
        ("dinov3", 16, "lvd1689m", f"dinov3-vit{size[0]}16-pretrain-lvd1689m"),
    )
    for name in (f"{family}-{size}", f"facebook/{hub_name}")
}
"""timm's model for each short name and publisher's hub id. They default to `TOKEN_POOLING`."""

EncoderWithChannels = tuple[nn.Module, list[int]]
"""An encoder, and the channel count of each of its outputs."""


@dataclass(frozen=True)
class TimmModel:
    """The resolved name and configuration of a timm model, before it is built."""

    name: str
    """The model name for `timm.create_model`."""
    args: dict[str, Any]
    pretrained_config: dict[str, Any]
    """timm's configuration of the pretrained weights."""
    offline_spec: ComponentSpec
    pools_tokens: bool = False
    """Whether a frame's features are pooled by `TOKEN_POOLING`."""

    @staticmethod
    def from_spec(spec: ComponentSpec) -> TimmModel:
        component = Component.from_spec(spec)
        if name := FOUNDATION_MODELS.get(component.name.removeprefix(HF_HUB_PREFIX)):
            component = Component(name, {"global_pool": TOKEN_POOLING} | component.args)
        model = TimmModel._resolve_component(component, spec)
        if model.args.get("global_pool") != TOKEN_POOLING:
            return model
        args = {key: value for key, value in model.args.items() if key != "global_pool"}
        return replace(model, args=args, pools_tokens=True)

    @staticmethod
    def _resolve_component(component: Component, spec: ComponentSpec) -> TimmModel:
        if "/" in component.name:
            return _resolve_hub_model(component)
        name = "resnet50.tv_in1k" if component.name == COCO_RESNET else component.name
        if not timm.is_model(name):
            raise UserError(
                f"model.encoder: timm has no model '{name}'. "
                f"{suggest_closest_name(name, [*timm.list_models(), *FOUNDATION_MODELS])}",
                key="model.encoder",
            )
        try:
            config = timm.models.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise UserError(
                f"model.encoder: {error} Omit the pretrained tag after the dot.",
                key="model.encoder",
            ) from None
        config = config or timm.models.PretrainedCfg()
        return TimmModel(name, component.args, config.to_dict(), spec)

    @property
    def mean(self) -> tuple[float, ...]:
        return self.pretrained_config.get("mean", timm.models.PretrainedCfg.mean)

    @property
    def std(self) -> tuple[float, ...]:
        return self.pretrained_config.get("std", timm.models.PretrainedCfg.std)

    def get_model_kwargs(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return arguments for `timm.create_model`. Most transformers require the input size."""
        return self.args | (
            {"img_size": size} if self.pretrained_config.get("fixed_input_size") else {}
        )

    def create_meta_model(self, **model_kwargs: Any) -> Any:
        """Create the model on the meta device, which allocates no memory for weights."""
        with torch.device("meta"):
            return timm.create_model(self.name, **self.args | model_kwargs)

    def get_drop_path_kwargs(self, rate: float) -> dict[str, float]:
        """Return the `drop_path_rate` argument, unless it is 0, unsupported or set in `args`."""
        drop_path_kwargs = {"drop_path_rate": rate}
        if not rate or drop_path_kwargs.keys() <= self.args.keys():
            return {}
        try:
            self.create_meta_model(**drop_path_kwargs)
        except TypeError:
            return {}
        return drop_path_kwargs

    def create_pretrained_encoder(
        self,
        create_encoder: Callable[..., EncoderWithChannels],
        weights: str | None,
        requires_running_stats: bool,
    ) -> EncoderWithChannels:
        """Create an encoder with pretrained weights.

        Args:
            create_encoder: Builds the encoder from timm's pretrained keyword arguments.
            weights: Path of the weights. None downloads the published ones.
            requires_running_stats: Whether the weights must include BatchNorm statistics.
        """
        if weights is not None:
            return self._create_from_state_dict(
                create_encoder, read_state_dict(Path(weights)), requires_running_stats
            )
        if Component.from_spec(self.offline_spec).name != COCO_RESNET:
            return create_encoder(pretrained=True)
        from torchvision.models.segmentation import DeepLabV3_ResNet50_Weights

        state = DeepLabV3_ResNet50_Weights.COCO_WITH_VOC_LABELS_V1.get_state_dict(weights_only=True)
        return self._create_from_state_dict(create_encoder, dict(state), requires_running_stats)

    def _create_from_state_dict(
        self,
        create_encoder: Callable[..., EncoderWithChannels],
        state: StateDict,
        requires_running_stats: bool,
    ) -> EncoderWithChannels:
        """Create an encoder from `state`, and verify that no tensor was left uninitialized.

        timm adapts weights to the input size, and leaves missing ones random. The encoder is
        built twice to detect those: a tensor that differs between builds is not from the file.
        """
        expected = self.create_meta_model().state_dict()
        state = remap_state_dict(expected, state)
        classifier = self.pretrained_config.get("classifier") or ()
        classifier_layers = [classifier] if isinstance(classifier, str) else classifier
        encoder_state = {
            key: value
            for key, value in state.items()
            if key.rpartition(".")[0] not in classifier_layers
        }

        def build_encoder() -> EncoderWithChannels:
            # timm requires a complete classification model, even if only early layers are used.
            full_state = dict(state)
            if state.keys() <= expected.keys():
                random_state = {
                    key: torch.rand(value.shape).to(value.dtype) for key, value in expected.items()
                }
                full_state = random_state | encoder_state
            return create_encoder(
                pretrained=True, pretrained_cfg_overlay={"state_dict": full_state}
            )

        encoder, channels = build_encoder()
        second_encoder, _ = build_encoder()
        second_state = second_encoder.state_dict()
        for name, tensor in encoder.state_dict().items():
            is_required = requires_running_stats or "running_" not in name
            if is_required and not torch.equal(tensor, second_state[name]):
                raise ValueError(f"the state dict lacks {name}")
        return encoder, channels


def _resolve_hub_model(component: Component) -> TimmModel:
    hub_id = component.name.replace("hf_hub:", HF_HUB_PREFIX).removeprefix(HF_HUB_PREFIX)
    try:
        config, architecture, args = timm.models.load_model_config_from_hf(hub_id)
    except Exception as error:  # hub, connection and config errors have different types
        raise UserError(
            f"model.encoder: found no timm model '{hub_id}' on the Hugging Face hub "
            f"({format_exception(error)}). Check the id. For a local file, set model.encoder to "
            "the model's name and model.weights to the file.",
            key="model.encoder",
        ) from None
    offline_spec = Component(architecture, args | component.args).to_spec()
    return TimmModel(HF_HUB_PREFIX + hub_id, component.args, config, offline_spec)


def create_pooled_encoder(
    model: TimmModel, size: tuple[int, int], **pretrained_kwargs: Any
) -> EncoderWithChannels:
    """Create the model without its classifier, so that it returns pooled features."""
    if model.pools_tokens:
        pooled = _TokenPooledViT(model, size, pretrained_kwargs)
        return pooled, [2 * pooled.model.embed_dim]
    model_kwargs: dict[str, Any] = (
        model.get_model_kwargs(size) | pretrained_kwargs | {"num_classes": 0}
    )
    encoder: Any = timm.create_model(model.name, **model_kwargs)
    return encoder, [getattr(encoder, "head_hidden_size", encoder.num_features)]


def create_pyramid_encoder(
    model: TimmModel, size: tuple[int, int], output_stride: int, **pretrained_kwargs: Any
) -> EncoderWithChannels:
    """Create the model as an extractor of one feature map per scale."""
    from segmentation_models_pytorch.encoders import TimmUniversalEncoder

    model_kwargs = model.get_model_kwargs(size) | pretrained_kwargs
    if len(set(model.create_meta_model(features_only=True).feature_info.reduction())) == 1:
        encoder = _PlainViT(model.name, model_kwargs | {"img_size": size})
    else:
        encoder = TimmUniversalEncoder(model.name, output_stride=output_stride, **model_kwargs)
    return encoder, encoder.out_channels


class _TokenPooledViT(nn.Module):
    """A vision transformer's class token and mean patch token, for images of any size."""

    def __init__(self, model: TimmModel, size: tuple[int, int], kwargs: dict[str, Any]) -> None:
        super().__init__()
        meta_model = model.create_meta_model()
        if getattr(meta_model, "cls_token", None) is None:
            raise ValueError(f"global_pool={TOKEN_POOLING} needs a class token")
        patch_size = meta_model.patch_embed.patch_size[0]
        # The patch embedding would drop the pixels after the last whole patch.
        self.size = tuple(max(1, round(length / patch_size)) * patch_size for length in size)
        kwargs = model.args | kwargs | {"img_size": self.size, "num_classes": 0}
        self.model: Any = timm.create_model(model.name, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.size:
            x = nn.functional.interpolate(x, self.size, mode="bilinear")
        tokens = self.model.forward_features(x)
        return torch.cat([tokens[:, 0], tokens[:, self.model.num_prefix_tokens :].mean(1)], dim=1)


class _PlainViT(nn.Module):
    """Feature maps from four evenly spaced blocks of a single-scale vision transformer."""

    def __init__(self, name: str, model_kwargs: dict[str, Any]) -> None:
        super().__init__()
        model_kwargs = {"patch_size": 16} | model_kwargs | {"num_classes": 0}
        self.model: Any = timm.create_model(name, **model_kwargs)
        depth = len(self.model.feature_info)
        self.indices = [max(0, depth * quarter // 4 - 1) for quarter in range(1, 5)]
        self.out_channels = [self.model.embed_dim] * 4

    def forward(self, x: Tensor) -> list[Tensor]:
        block_indices = sorted(set(self.indices))
        feature_maps = self.model.forward_intermediates(
            x, block_indices, norm=True, intermediates_only=True
        )
        return [feature_maps[block_indices.index(index)] for index in self.indices]
