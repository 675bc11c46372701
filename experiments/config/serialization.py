"""Views of a config: the settings in use, those that decide a result, and those that are public."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...core.components import Component
from ...core.config_escaping import escape_interpolation
from ...core.files import write_text
from .fields import Setting, iter_settings
from .schema import TaskConfig
from .yaml_io import format_yaml

ARCHITECTURE_SETTINGS = ("module", "encoder", "backbone", "decoder")
_RANKED_SETTINGS = (
    *("task", "inputs", "the model", *ARCHITECTURE_SETTINGS, "the split", "pretrained", "weights"),
    *("init_from", "teacher", "facts", "label_only", "clip_length", "frozen_stages", "lora_rank"),
    *("size", "classes", "methods", "loss", "activation", "members", "layers", "hidden", "width"),
    *("max_epochs", "optimiser", "lr", "schedule", "batch_size"),
)
"""Keys, or their last parts: the data and the architecture, then its size, then optimization."""


def list_active_settings(config: TaskConfig) -> list[Setting]:
    """List the settings in use. A stage's `trainer` key is in use only if it is set."""
    stage_trainers = tuple(f"{name}.trainer." for name in config.list_training_sections())
    return [
        setting
        for setting in iter_settings(config)
        if config.is_active(setting.key)
        and not (setting.key.startswith(stage_trainers) and setting.value is None)
    ]


def select_result_settings(settings: Iterable[Setting]) -> dict[str, Any]:
    """Select the values that can change a result, except paths, which count by their content."""
    return {
        key: value
        for key, value, flags, _ in settings
        if flags.affects_results and not flags.is_path
    }


def get_components(config: TaskConfig) -> dict[str, Component]:
    """Return each component in use, by its key."""
    components = {}
    for key, value, flags, _ in list_active_settings(config):
        if flags.is_component_map:
            components |= {f"{key}.{name}": Component.from_spec(value[name]) for name in value}
        elif flags.is_component and value is not None:
            components[key] = Component.from_spec(value)
    return components


def _contains_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_contains_text, value))
    return isinstance(value, str | dict)


def get_public_settings(config: TaskConfig) -> dict[str, Any]:
    """Return the settings that may leave the hospital: those in use, without paths.

    A component's argument is omitted if it contains text, which may be a path or a secret.
    """
    public = {
        key: value
        for key, value, flags, _ in list_active_settings(config)
        if not (flags.is_path or flags.is_private or flags.is_component_map)
    }
    for key, component in get_components(config).items():
        public[key] = component.name
        arguments = component.args.items()
        public |= {f"{key}.args.{name}": v for name, v in arguments if not _contains_text(v)}
    return public


def select_model_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Select the settings that name an architecture, and the input size of an encoder."""
    names = (*ARCHITECTURE_SETTINGS, *(["size"] if "model.encoder" in settings else []))
    keys = (key for key in settings if ".args." not in key and key.rpartition(".")[2] in names)
    return {key: settings[key] for key in sorted(keys, key=rank_setting)}


def rank_setting(key: str) -> int:
    """Return a sort key that puts the settings with the largest effect on a result first."""
    name = key if key in _RANKED_SETTINGS else key.rpartition(".")[2]
    return _RANKED_SETTINGS.index(name) if name in _RANKED_SETTINGS else len(_RANKED_SETTINGS)


def to_nested_settings(config: TaskConfig) -> dict[str, Any]:
    """Return the settings in use, nested as in a recipe."""
    tree: dict[str, Any] = {}
    for key, value, *_ in list_active_settings(config):
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def save_config(config: TaskConfig, path: Path) -> None:
    write_text(path, format_yaml(escape_interpolation(to_nested_settings(config))))
