"""The dotted keys of a config class, and what each one sets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from .fields import Section, SettingFlags, get_flags


@dataclass(frozen=True)
class Key:
    """A valid key."""

    flags: SettingFlags
    """Those of the setting that it is, or is a part of."""
    annotation: Any = Any
    """The declared type. It is `Any` for an argument of a component or of the Trainer."""
    component_key: str | None = None
    """The key of the component that it names or gives an argument to."""
    has_children: bool = False
    """Whether a mapping under this key stands for further keys."""


def get_section_class(annotation: Any) -> type[BaseModel] | None:
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_section else None


def list_keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    """List the declared keys of a config class."""
    keys = []
    for name, field in section.model_fields.items():
        inner = get_section_class(field.annotation)
        keys += list_keys(inner, f"{prefix}{name}.") if inner else [prefix + name]
    return keys


def find_key(section: type[BaseModel], key: str, prefix: str = "") -> Key | None:
    """Describe `key` in the config class `section`, or return None if it is not valid."""
    name, *rest = key.split(".")
    field = section.model_fields.get(name)
    if field is None:
        flags = section.get_extra_flags(name) if issubclass(section, Section) else None
        return Key(flags) if flags and not rest else None
    flags = get_flags(field)
    inner = get_section_class(field.annotation)
    if inner and rest:
        return find_key(inner, ".".join(rest), f"{prefix}{name}.")
    if not (flags.is_component or (flags.is_component_map and rest)):
        has_children = bool(inner) or flags.is_component_map
        return None if rest else Key(flags, field.annotation, has_children=has_children)
    component_key = f"{prefix}{name}.{rest.pop(0)}" if flags.is_component_map else prefix + name
    if rest in ([], ["name"]):
        return Key(flags, str | None, component_key, has_children=not rest)
    return Key(flags, Any, component_key, len(rest) == 1) if rest[0] == "args" else None


def flatten_settings(
    config_class: type[BaseModel], tree: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and values in `tree`. The value of an argument stays whole."""
    for name, value in tree.items():
        key = find_key(config_class, f"{prefix}{name}")
        if isinstance(value, Mapping) and (key is None or key.has_children):
            yield from flatten_settings(config_class, value, f"{prefix}{name}.")
        elif value != "" or key is None or not get_section_class(key.annotation):
            yield f"{prefix}{name}", value
