"""A log of what the readers detected in a data set, and which files they opened or skipped.

Entries are recorded only inside `record_read_log`.
"""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class ReadLog:
    """The log entries from reading one data set."""

    detection_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """The number of times each statement was logged, by topic."""
    opened_files: set[Path] = field(default_factory=set)
    skipped_files: dict[Path, str] = field(default_factory=dict)
    """The reason for skipping each file."""

    def summarize_by_topic(self) -> dict[str, str]:
        """Join each topic's statements, with their counts if the topic has more than one."""
        return {
            topic: "; ".join(
                f"{statement} ({count} times)" if len(counts) > 1 else statement
                for statement, count in counts.items()
            )
            for topic, counts in self.detection_counts.items()
        }


_active_read_log: ContextVar[ReadLog | None] = ContextVar("read_log", default=None)


@contextmanager
def record_read_log() -> Generator[ReadLog]:
    read_log = ReadLog()
    with _active_read_log.set(read_log):
        yield read_log


def log_detection(topic: str, statement: str) -> None:
    if read_log := _active_read_log.get():
        counts = read_log.detection_counts.setdefault(topic, {})
        counts[statement] = counts.get(statement, 0) + 1


def log_opened_file(path: Path) -> None:
    if read_log := _active_read_log.get():
        read_log.opened_files.add(path)


def log_skipped_file(path: Path, reason: str) -> None:
    if read_log := _active_read_log.get():
        read_log.skipped_files[path] = reason
