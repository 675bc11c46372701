"""Exception types, an error collector, and formatting functions for error messages."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from difflib import get_close_matches
from types import TracebackType

from .setting_names import format_setting

MAX_LISTED_ERRORS = 50


class UserError(Exception):
    """An error in the user's input.

    Args:
        *messages: One for each error. It names the file or setting, the value that was given,
            what is expected, and the fix.
        key: The setting or parameter to change, such as `data.fps`, if there is exactly one.
    """

    def __init__(self, *messages: str, key: str | None = None) -> None:
        super().__init__(*messages)
        self.messages = messages
        self.key = key

    @classmethod
    def from_setting(cls, key: str, value: object, reason: str) -> UserError:
        """Create the error `key=value: reason`, with `key` spelled as the user sets it."""
        return cls(f"{format_setting(key, value)}: {reason}", key=key)

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return self.messages[0]
        lines = [f"- {message}" for message in self.messages[:MAX_LISTED_ERRORS]]
        if len(self.messages) > MAX_LISTED_ERRORS:
            lines.append(f"- and {len(self.messages) - MAX_LISTED_ERRORS} more")
        return "\n".join([f"{len(self.messages)} problems:", *lines])


class RunError(Exception):
    """A failure during work on valid input, such as a loss that is not finite."""


class SignalInterrupt(BaseException):
    """An interruption by SIGTERM or SIGINT (Ctrl-C)."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


class Problems:
    """An error collector, which raises all its errors as one `UserError` when its block exits.

    The messages are deduplicated and sorted. The raised error has a `key` only if all the
    collected errors have the same one. Any other exception propagates unchanged.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._keys: set[str | None] = set()

    def add(self, message: str, key: str | None = None) -> None:
        """Record an error.

        Args:
            message: Names the file or setting, the value that was given, and what is expected.
            key: The setting or parameter to change, such as `data.fps`. None by default.
        """
        self.messages.append(message)
        self._keys.add(key)

    @contextmanager
    def collect(self) -> Generator[None]:
        """Record and suppress a `UserError` that is raised in the block."""
        try:
            yield
        except UserError as error:
            self.messages += error.messages
            self._keys.add(error.key)

    def __enter__(self) -> Problems:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, UserError):
            self.messages += error.messages
            self._keys.add(error.key)
        elif error is not None:
            return
        if self.messages:
            key = next(iter(self._keys)) if len(self._keys) == 1 else None
            raise UserError(*sorted(set(self.messages)), key=key) from None


def format_exception(error: BaseException) -> str:
    """Format an exception's type and message as one line, truncating the message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def format_truncated_list(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and append the count of the omitted ones."""
    labels = [str(name) for name in names]
    suffix = f" and {len(labels) - max_count} more" if len(labels) > max_count else ""
    return ", ".join(labels[:max_count]) + suffix


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Format a hint for an unknown `name`: the closest valid name, or else a list of them."""
    valid_names = list(valid_names)
    matches = get_close_matches(name, valid_names, n=1)
    if matches:
        return f"Did you mean {matches[0]}?"
    return f"Use one of: {format_truncated_list(valid_names, 30)}."
