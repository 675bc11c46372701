"""Locks that prevent `lapsight cache` from removing entries that a job reads or writes."""

import fcntl
import shutil
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...core.errors import UserError
from .layout import READERS_LOCK_FILE, CacheEntry, remove_empty_parents


@contextmanager
def lock_for_reading(directories: Iterable[Path]) -> Generator[None]:
    """Hold a shared lock on each data set's cache directory that exists and is writable."""
    with ExitStack() as stack:
        for directory in directories:
            with suppress(OSError):
                file = stack.enter_context((directory / READERS_LOCK_FILE).open("a+"))
                fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def _lock_dataset(entry: CacheEntry) -> Generator[None]:
    with (entry.directory.parent / READERS_LOCK_FILE).open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def remove_entry(entry: CacheEntry) -> None:
    """Remove an entry, unless it is in use.

    Raises:
        UserError: If a job is reading the entry's data set, or is writing the entry.
    """
    with ExitStack() as stack:
        try:
            if entry.data_root:
                stack.enter_context(_lock_dataset(entry))
            stack.enter_context(FileLock(entry.directory / "lock", blocking=False))
        except BlockingIOError, TimeoutError:
            raise UserError(
                f"The cache of {entry.data_root or entry.directory} is in use by a running job, so "
                "it was not removed. Run this command again when the job has ended."
            ) from None
        for path in entry.directory.iterdir():
            if path.name != "lock":
                path.unlink()
    shutil.rmtree(entry.directory)  # NFS requires the lock file to be closed first
    remove_empty_parents(entry)
