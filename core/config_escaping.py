"""Escaping of strings against OmegaConf's `${...}` interpolation."""

import re
from typing import Any


def escape_interpolation(value: Any) -> Any:
    """Escape every string in `value`, recursively, so that OmegaConf reads it back unchanged."""
    if isinstance(value, dict):
        return {key: escape_interpolation(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolation(item) for item in value]
    if isinstance(value, str) and "${" in value:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
