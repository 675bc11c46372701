"""From layers of settings to a config: OmegaConf merges and interpolates, and pydantic checks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast, get_origin

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from ...core.components import to_primitives
from ...core.config_escaping import escape_interpolation
from ...core.errors import Problems, UserError
from .fields import describe_unknown_key, iter_leaf_types
from .keys import Key, find_key, flatten_settings, get_section_class, list_keys
from .schema import TaskConfig
from .validation import iter_config_errors
from .yaml_io import NULLS, ArgumentText, PlainScalar, parse_scalars, parse_yaml

Layer = dict[str, Any]
"""Values by dotted key."""


def flatten_layer(config_class: type[TaskConfig], tree: Mapping[str, Any]) -> Layer:
    """Flatten dotted or nested settings. A command-line value may be YAML, unless it is text."""
    parsed = {}
    for name, value in tree.items():
        key = find_key(config_class, name)
        is_text = key is not None and key.annotation in (str, str | None, Path, Path | None)
        is_text = is_text and not (key and key.component_key)
        is_yaml = isinstance(value, ArgumentText) and value.startswith(("{", "[", "'", '"'))
        parsed[name] = parse_yaml(value, name) if is_yaml and not is_text else to_primitives(value)
    return dict(flatten_settings(config_class, parsed))


def _get_defaults(section: type[BaseModel]) -> dict[str, Any]:
    defaults = {}
    for name, field in section.model_fields.items():
        if not field.is_required():
            value = field.get_default(call_default_factory=True)
            defaults[name] = value.model_dump() if isinstance(value, BaseModel) else value
        elif inner := get_section_class(field.annotation):
            defaults[name] = _get_defaults(inner)
    return defaults


def _to_plain_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _to_plain_strings(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_to_plain_strings(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _convert_value(key: Key, value: Any) -> Any:
    """Read scalars as numbers, booleans and null, except where the setting takes text."""
    container = get_origin(key.annotation)
    if key.annotation is Any:
        return parse_scalars(value)
    if value in (None, "") or (isinstance(value, PlainScalar) and value in NULLS):
        return container() if container in (list, dict) else None
    if container is list and isinstance(value, str) and not value.startswith("${"):
        value = [PlainScalar(item.strip()) for item in value.split(",")]
    takes_text = not {str, Path}.isdisjoint(iter_leaf_types(key.annotation))
    return _to_plain_strings(value) if takes_text else parse_scalars(value)


def _set_component(tree: DictConfig, name: str, key: Key, value: Any) -> None:
    """Components are `{name, args}` while they merge. Another class starts without arguments."""
    component_key = str(key.component_key)
    node = OmegaConf.select(tree, component_key)
    spec = cast(dict, OmegaConf.to_container(node)) if OmegaConf.is_dict(node) else {"name": node}
    is_argument = name.startswith(f"{component_key}.args")
    if not is_argument and not isinstance(value, str | None):
        raise UserError.from_setting(name, value, "must be a name, or module:Class.")
    if not is_argument and spec["name"] != value:
        spec = {"name": value}
    OmegaConf.update(tree, component_key, {"args": {}} | spec, merge=False)
    if is_argument:
        if key.has_children and value is not None:
            raise UserError.from_setting(name, value, "must be like {argument: value}.")
        OmegaConf.update(tree, name, {} if key.has_children else value, merge=False)


def _set_value(tree: DictConfig, config_class: type[TaskConfig], name: str, value: Any) -> None:
    key = find_key(config_class, name)
    if key is None:
        raise UserError(f"{name}: {describe_unknown_key(name, list_keys(config_class))}", key=name)
    converted = _convert_value(key, value)
    if key.flags.is_component_map and not key.component_key and converted != {}:
        raise UserError.from_setting(name, value, f"must be like {name}.<any name>=module:Class.")
    if get_section_class(key.annotation):
        raise UserError.from_setting(name, value, f"is a section. Set {name}.<key>=<value>.")
    try:
        if key.component_key:
            _set_component(tree, name, key, converted)
        else:
            OmegaConf.update(tree, name, converted, merge=False)
    except OmegaConfBaseException:
        reason = "is not a valid interpolation. For the text itself, write \\${."
        raise UserError.from_setting(
            name, value, reason if "${" in str(value) else "has an unsupported type."
        ) from None


def _merge_layer(
    tree: DictConfig, config_class: type[TaskConfig], layer: Layer, errors: Problems
) -> None:
    """Merge `layer`. Its `trainer.x` also replaces the `<stage>.trainer.x` of earlier layers."""
    for section, _, argument in (name.partition(".") for name in layer):
        for stage in config_class.list_training_sections() if section == "trainer" else ():
            tree[stage].trainer.pop(argument, None)
    for name in sorted(layer, key=lambda name: ".args" in name):
        with errors.collect():
            _set_value(tree, config_class, name, layer[name])


def _validate[ConfigT: TaskConfig](tree: DictConfig, config_class: type[ConfigT]) -> ConfigT:
    try:
        return config_class.model_validate(OmegaConf.to_container(tree, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(
            f"{error.full_key}: cannot be resolved ({str(error).splitlines()[0]}). If you mean "
            "that text, write \\${.",
            key=error.full_key,
        ) from None
    except ValidationError as error:
        messages: dict[str, str] = {}
        for detail in error.errors():
            names = [str(name) for name in detail["loc"]]
            while names and find_key(config_class, ".".join(names)) is None:
                names.pop()  # a list's index, or a member of a union
            key = ".".join(names)
            reason = detail["msg"].replace("Input should", "must").removeprefix("Value error, ")
            message = f"{key}={OmegaConf.select(tree, key)}: {reason}" if key else reason
            if detail["type"] == "missing":
                message = f"{key}: is required. Set it."
            messages.setdefault(key, message.removesuffix(".") + "." * (message[-1] != "?"))
        only_key = next(iter(messages)) if len(messages) == 1 else None
        raise UserError(*messages.values(), key=only_key) from None


def build_config[ConfigT: TaskConfig](
    config_class: type[ConfigT], layers: Sequence[Layer]
) -> ConfigT:
    """Merge flat `layers` over the defaults of `config_class`, later ones first, and check them."""
    tree = OmegaConf.create(escape_interpolation(to_primitives(_get_defaults(config_class))))
    requested_keys: list[str] = []
    with Problems() as errors:
        for layer in layers:
            keys = filter(None, (find_key(config_class, name) for name in layer))
            if any(key.flags.selects_stages for key in keys):
                requested_keys = []
            requested_keys += layer
            _merge_layer(tree, config_class, layer, errors)
        config = _validate(tree, config_class)
    if config.seeds and "${seed}" in str(layers):
        raise UserError(
            "${seed}: would be the same for all `seeds`. Remove it: the run seeds Python, NumPy "
            "and torch, and sets PL_GLOBAL_SEED, before it builds a module.",
            key="seeds",
        )
    if messages := list(iter_config_errors(config, requested_keys)):
        raise UserError(*messages)
    return config
