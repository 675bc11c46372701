"""Which of an encoder's parameters train, and at what learning rate."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import nn

from ...core.components import Component, ComponentSpec
from ...core.errors import UserError
from ...core.setting_names import format_setting

ALL_STAGES = "all"


def _assign_group_indices(
    encoder: nn.Module, spec: ComponentSpec, coarse: bool, setting: str
) -> dict[str, int]:
    """Map parameter names to timm's groups: 0 for the stem, then each stage or each block."""
    from timm.models import group_parameters

    from .timm_models import TimmModel

    is_custom = Component.from_spec(spec).module_name is not None
    model: Any = getattr(encoder, "model", encoder)
    if not is_custom:
        model = TimmModel.from_spec(spec).create_meta_model()
    if not hasattr(model, "group_matcher"):
        raise UserError(
            f"{setting}: the encoder does not define its stages. Give it a method "
            "group_matcher(coarse), as timm's models have."
        )
    children = dict(model.named_children())

    def restore_timm_name(name: str) -> str:
        """Undo the wrappers, and a feature extractor's flattening of `stages.0` to `stages_0`."""
        first, dot, rest = name.removeprefix("model.").partition(".")
        return (first if first in children else re.sub(r"_(\d+)$", r".\1", first)) + dot + rest

    names = {restore_timm_name(name): name for name, _ in encoder.named_parameters()}
    renamed: Any = SimpleNamespace(named_parameters=names.items)
    groups: Any = group_parameters(renamed, model.group_matcher(coarse), reverse=True)
    return {names[name]: index for name, index in groups.items()}


def _list_frozen_layers(module: nn.Module, prefix: str = "") -> list[str]:
    """List the outermost submodules that have parameters, none of which trains."""
    is_trainable = [parameter.requires_grad for parameter in module.parameters()]
    if not any(is_trainable):
        return [prefix.removesuffix(".")] if is_trainable else []
    children = module.named_children()
    return [n for name, child in children for n in _list_frozen_layers(child, f"{prefix}{name}.")]


def _add_lora_adapters(encoder: nn.Module, rank: int) -> None:
    """Adapt each trainable linear layer or, if there is none, convolution. Freeze all the rest."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise UserError.from_setting(
            "lora_rank", rank, "needs the extra `lora`. Run `pip install peft`."
        ) from None
    layers: dict[type, list[str]] = {nn.Linear: [], nn.Conv2d: []}
    layer: Any
    for name, layer in encoder.named_modules():
        if (
            type(layer) in layers
            and layer.weight.requires_grad
            and getattr(layer, "groups", 1) == 1
        ):
            layers[type(layer)].append(name)
        if hasattr(layer, "qkv_bias_separate"):  # otherwise it reads `qkv.weight`, without LoRA
            layer.qkv_bias_separate = True
    if not (names := layers[nn.Linear] or layers[nn.Conv2d]):
        raise UserError.from_setting(
            "lora_rank", rank, "the encoder has no trainable layer to adapt."
        )
    pattern = "|".join(map(re.escape, names))
    # With alpha = rank, the update is B @ A, as `merge_lora_weights` expects.
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), encoder)


def _enable_gradient_checkpointing(encoder: nn.Module) -> None:
    for layer in encoder.modules():
        if callable(enable := getattr(layer, "set_grad_checkpointing", None)):
            enable(True)
            return
    raise UserError.from_setting(
        "gradient_checkpointing", True, "the encoder has no method set_grad_checkpointing."
    )


@dataclass(frozen=True)
class FineTuning:
    """How an encoder is fine-tuned. The image modules document the fields."""

    layer_decay: float = 1.0
    frozen_stages: int | str = 0
    lora_rank: int = 0
    gradient_checkpointing: bool = False

    def _freeze_stages(self, encoder: nn.Module, spec: ComponentSpec) -> None:
        count, setting = self.frozen_stages, format_setting("frozen_stages", self.frozen_stages)
        if count == ALL_STAGES:
            encoder.requires_grad_(False)
        elif not isinstance(count, int) or count < 0:
            raise UserError(f"{setting}: must be a number of stages, or {ALL_STAGES}.")
        elif count:
            indices = _assign_group_indices(encoder, spec, True, setting)
            if count > (last_index := max(indices.values())):
                raise UserError(f"{setting}: must be at most {last_index}, or {ALL_STAGES}.")
            for name, parameter in encoder.named_parameters():
                parameter.requires_grad_(parameter.requires_grad and indices[name] > count)

    def configure_encoder(self, encoder: nn.Module, spec: ComponentSpec) -> list[str]:
        """Modify `encoder` in place, and return the names of the submodules of frozen stages.

        Autograd records nothing before the first trainable parameter, so those stages run without
        gradients. They must stay in eval mode.
        """
        self._freeze_stages(encoder, spec)
        frozen_layers = _list_frozen_layers(encoder) if self.frozen_stages else []
        if self.lora_rank:
            _add_lora_adapters(encoder, self.lora_rank)
        if self.gradient_checkpointing:
            _enable_gradient_checkpointing(encoder)
        return frozen_layers

    def compute_lr_scales(self, encoder: nn.Module, spec: ComponentSpec) -> dict[str, float]:
        """Compute the layer decay by parameter name: 1 for the last group. Empty without decay."""
        if self.layer_decay == 1:
            return {}
        setting = format_setting("layer_decay", self.layer_decay)
        if not 0 < self.layer_decay < 1:
            raise UserError(f"{setting}: must be above 0 and at most 1.")
        indices = _assign_group_indices(encoder, spec, False, setting)
        last_index = max(indices.values())
        return {name: self.layer_decay ** (last_index - index) for name, index in indices.items()}
