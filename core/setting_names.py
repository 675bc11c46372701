"""The spelling of settings in messages, which depends on the interface that the user called."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager

# Process-wide, not a ContextVar, because readers raise their errors in worker threads.
_aliases: list[Mapping[str, str]] = []


@contextmanager
def use_setting_aliases(aliases: Mapping[str, str]) -> Generator[None]:
    """Spell settings by other names in the messages that are created within the block.

    Args:
        aliases: For a key in library code, the command-line option or the config key that the
            user types, as in `{"data.fps": "--fps"}`. An alias also covers the keys under it.
    """
    _aliases.append(aliases)
    try:
        yield
    finally:
        _aliases.remove(aliases)


def get_setting_name(key: str) -> str:
    """Return the name by which the user sets `key`."""
    for aliases in reversed(_aliases):
        for prefix, alias in aliases.items():
            if key == prefix or key.startswith(f"{prefix}."):
                return alias + key.removeprefix(prefix)
    return key


def format_setting(key: str, value: object) -> str:
    """Format an assignment as the user would type it: `data.fps=25`, or `--fps 25`."""
    name = get_setting_name(key)
    return f"{name} {value}" if name.startswith("--") else f"{name}={value}"
