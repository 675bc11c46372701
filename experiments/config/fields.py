"""The declaration of settings: pydantic fields, with flags that say how a run treats each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from ...core.components import Component, to_primitives
from ...core.errors import suggest_closest_name

_FLAGS_KEY = "lapsight"


@dataclass(frozen=True)
class SettingFlags:
    """How a run treats a setting. A plain pydantic field has the defaults."""

    choices: Sequence[Any] = ()
    """The valid values, of each item if it is a list. A component also takes `module:Class`."""
    is_path: bool = False
    """It is made absolute, is hashed by content and is never sent to W&B. So is any `Path`."""
    is_private: bool = False
    """It may name surgeries, so it is never sent to W&B."""
    is_component: bool = False
    """It takes a name or `module:Class`, with `args`."""
    is_component_map: bool = False
    """It holds any number of components, under names that the user chooses."""
    builds_network: bool = False
    """It is a component that a stored model needs in order to predict."""
    affects_results: bool = True
    """If false, it is in no hash."""
    affects_training: bool = True
    """If false, only stages after training read it, so a sweep cannot tune it."""
    selects_stages: bool = False
    """A layer that sets it may leave the settings of earlier layers without a stage."""


def config_field(default: Any, description: str, **options: Any) -> Any:
    """Declare a setting.

    Args:
        default: Its default value.
        description: Its text in the config reference.
        **options: Fields of `SettingFlags`, and constraints of pydantic's `Field`, such as `gt`.
    """
    flags = {name: options.pop(name) for name in SettingFlags.__dataclass_fields__ & options.keys()}
    return Field(default, description=description, json_schema_extra={_FLAGS_KEY: flags}, **options)


def override_default(section: type[Section], name: str, default: Any) -> Any:
    """Declare the setting `name` of `section` with another `default`, for a subclass."""
    field = section.model_fields[name]
    constraints = {
        bound: getattr(constraint, bound)
        for constraint in field.metadata
        for bound in ("ge", "gt", "le", "lt")
        if hasattr(constraint, bound)
    }
    return config_field(default, field.description or "", **vars(get_flags(field)), **constraints)


def iter_leaf_types(annotation: Any) -> Iterator[Any]:
    """Yield the types, and the types of literals, inside unions and containers."""
    for argument in get_args(annotation):
        yield from iter_leaf_types(argument)
    if not get_args(annotation):
        yield type(annotation) if isinstance(annotation, str | int) else annotation


def get_flags(field: FieldInfo) -> SettingFlags:
    extra: Any = field.json_schema_extra
    declared = extra.get(_FLAGS_KEY, {}) if isinstance(extra, dict) else {}
    return replace(SettingFlags(is_path=Path in iter_leaf_types(field.annotation)), **declared)


def _normalize_component(spec: Any) -> Any:
    """Return a component in the shortest form, which is stored and hashed."""
    if not isinstance(spec, dict):
        return spec
    if spec["name"] is None and spec.get("args"):
        raise ValueError("has args but no class. Set its name too.")
    return spec["name"] and Component.from_spec(spec).to_spec()


class Section(BaseModel):
    """A group of settings. Subclass it for a nested section of a task's config."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def get_extra_flags(cls, name: str) -> SettingFlags | None:
        """Return the flags of the undeclared setting `name`, or None if there are no such."""
        return None

    @field_validator("*")
    @classmethod
    def _apply_flags(cls, value: Any, info: ValidationInfo) -> Any:
        flags = get_flags(cls.model_fields[str(info.field_name)])
        if flags.is_path and value and isinstance(value, str | Path):
            return type(value)(str(Path(value).expanduser().absolute()))
        if flags.is_component_map:
            components = {name: _normalize_component(spec) for name, spec in value.items()}
            return {name: spec for name, spec in components.items() if spec}
        items = value if isinstance(value, list) else [value]
        if flags.is_component and (value := _normalize_component(value)):
            component = Component.from_spec(value)
            items = [] if component.module_name else [component.name]
        for item in items if flags.choices and value is not None else ():
            if item not in flags.choices:
                hint = suggest_closest_name(str(item), map(str, flags.choices))
                raise ValueError(f"{item} is not a valid choice. {hint}")
        return value


class Setting(NamedTuple):
    """One value of a config."""

    key: str
    value: Any
    flags: SettingFlags
    description: str = ""


def iter_settings(section: BaseModel, prefix: str = "") -> Iterator[Setting]:
    """Yield every setting of a config or a section, with its dotted key and a primitive value."""
    fields = type(section).model_fields
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from iter_settings(value, f"{prefix}{name}.")
        elif field := fields.get(name):
            description = field.description or ""
            yield Setting(prefix + name, to_primitives(value), get_flags(field), description)
        elif isinstance(section, Section):
            yield Setting(prefix + name, value, section.get_extra_flags(name) or SettingFlags())


def describe_unknown_key(key: str, valid_keys: Iterable[str]) -> str:
    """Format the reason and a hint. A bare `lr` or `epochs` is the suffix of several keys."""
    valid_keys = list(valid_keys)
    section, _, name = key.rpartition(".")
    similar = [
        valid
        for valid in valid_keys
        if valid.startswith(section) and valid.endswith((f".{name}", f"_{name}"))
    ]
    min_depth = min((valid.count(".") for valid in similar), default=0)
    closest = [valid for valid in similar if valid.count(".") == min_depth]
    if closest := closest or get_close_matches(key, valid_keys, n=1):
        return f"unknown key. Did you mean {' or '.join(closest)}?"
    return "unknown key. The config reference, docs/config.md, lists each task's keys."
