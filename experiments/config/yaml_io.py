"""Settings as YAML and as `key=value`.

OmegaConf's readers follow YAML 1.1, which turns the id `010` into 8 and `12:30` into 750. Here
scalars stay text until the type of their setting is known.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ...core.errors import UserError

LOCAL_SETTINGS = "LAPSIGHT_SET"
"""An environment variable of `key=value` settings that must stay out of a sweep file."""
NULLS = ("null", "Null", "NULL", "None", "~", "")
_INTEGER_PATTERN = re.compile(r"[+-]?(0|[1-9]\d*)")
_FLOAT_PATTERN = re.compile(r"[+-]?((\d+\.\d*|\.\d+)([eE][+-]?\d+)?|\d+[eE][+-]?\d+)")


class PlainScalar(str):
    """An unquoted scalar, which may stand for a number, a boolean or null."""


class ArgumentText(PlainScalar):
    """A value from the command line, which may also be a YAML list or mapping."""


def parse_scalars(value: Any) -> Any:
    """Convert each `PlainScalar` in `value` to the type that its text has."""
    if isinstance(value, dict):
        return {str(key): parse_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_scalars(item) for item in value]
    if not isinstance(value, PlainScalar):
        return value
    if value in NULLS:
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _INTEGER_PATTERN.fullmatch(value):
        return int(value)
    return float(value) if _FLOAT_PATTERN.fullmatch(value) else str(value)


class _TextLoader(yaml.BaseLoader):
    """A loader that leaves every scalar as text, and rejects repeated keys."""

    def construct_scalar(self, node: Any) -> str:
        return node.value if node.style else PlainScalar(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key '{repeated[0]}' is there twice")
        return super().construct_mapping(node, deep)


class _TextDumper(yaml.SafeDumper):
    """A dumper that quotes any text which would be read back as another type."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if isinstance(parse_scalars(PlainScalar(text)), str) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_TextDumper.add_representer(str, _TextDumper.represent_text)


def parse_yaml(text: str, source: object, loader: Any = _TextLoader) -> Any:
    """Parse `text`. `source` names its file or setting in an error message."""
    try:
        return yaml.load(str(text), loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UserError(f"{source}: not valid YAML ({cause}).") from None


def format_yaml(tree: Mapping[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_TextDumper, sort_keys=False, allow_unicode=True)


def read_local_settings() -> list[str]:
    try:
        return shlex.split(os.environ.get(LOCAL_SETTINGS, ""))
    except ValueError as error:
        raise UserError(f"{LOCAL_SETTINGS}: {error}. Quote it as in a shell.") from None


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Split each `key=value`, or `--key=value` as `wandb agent` writes it."""
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.removeprefix("--").partition("=")
        if not separator:
            raise UserError(f"'{argument}' is not a setting. Write key=value, with no spaces.")
        overrides.pop(key, None)  # the last occurrence also decides the order
        overrides[key] = ArgumentText(value)
    return overrides
