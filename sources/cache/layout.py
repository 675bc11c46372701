"""The directory layout of the cache, and the listing and cleanup of its entries."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UserError

OWNER_ONLY_MODE = 0o700
"""The mode of a newly created cache root, because the cache contains patient images."""
_DATASETS_DIRECTORY = "@data"
"""Mirrors each data set's absolute path, which identifies the data set of an entry."""
_ENTRIES_DIRECTORY = "@entries"
READERS_LOCK_FILE = "@readers.lock"
_LEGACY_ENTRY_PATTERN = re.compile(r"[0-9a-f]{16}")
"""The entry names of release 0.1, which did not record the data set."""


def resolve_cache_root(configured_root: str | os.PathLike[str] | None) -> Path:
    """Return `configured_root` as an absolute path, or the user's default cache root if None."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lapsight"
    cache_root = Path(configured_root or default_root).expanduser().absolute()
    # Release 0.1 left the default directory world-readable. A shared cache is a symlink or is
    # group-writable, and keeps its mode.
    if cache_root == default_root and cache_root.is_dir() and not cache_root.is_symlink():
        directory_stat = cache_root.stat()
        if directory_stat.st_uid == os.getuid() and stat.S_IMODE(directory_stat.st_mode) == 0o755:
            cache_root.chmod(OWNER_ONLY_MODE)
    return cache_root


def resolve_cache_directory(
    configured_root: str | os.PathLike[str] | None, data_root: Path
) -> Path:
    """Return the directory for the entries of the data set at `data_root`."""
    cache_root = resolve_cache_root(configured_root)
    if cache_root.resolve().is_relative_to(data_root.resolve()):
        raise UserError(
            f"data.cache: {cache_root} lies inside data.root. Choose a directory outside it.",
            key="data.cache",
        )
    return cache_root.joinpath(
        _DATASETS_DIRECTORY, *data_root.resolve().parts[1:], _ENTRIES_DIRECTORY
    )


def find_cache_root(directory: Path) -> Path:
    """Return the cache root that contains a result of `resolve_cache_directory`."""
    return next(
        (parent.parent for parent in directory.parents if parent.name == _DATASETS_DIRECTORY),
        directory,
    )


def create_cache_directory(directory: Path) -> None:
    """Create `directory` within the cache. A new cache root gets `OWNER_ONLY_MODE`."""
    find_cache_root(directory).mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
    directory.mkdir(parents=True, exist_ok=True)


@dataclass(frozen=True)
class CacheEntry:
    """The directory of one cache entry."""

    directory: Path
    data_root: Path | None
    """The root of the source data set, or None for an entry of release 0.1."""

    @property
    def entry_type(self) -> str:
        return self.directory.name.rpartition("-")[0] or "frames or images"

    @property
    def file_stats(self) -> list[os.stat_result]:
        return [path.stat() for path in self.directory.iterdir()]


def iter_cache_entries(cache_root: Path) -> Iterator[CacheEntry]:
    """Yield the entries that lapsight created. Other files are never listed or removed."""
    for directory in sorted(cache_root.iterdir()) if cache_root.is_dir() else ():
        has_entry_files = (directory / "pack").exists() or (directory / "lock").exists()
        if _LEGACY_ENTRY_PATTERN.fullmatch(directory.name) and has_entry_files:
            yield CacheEntry(directory, None)
    for parent, subdirectory_names, _ in (cache_root / _DATASETS_DIRECTORY).walk():
        if parent.name == _ENTRIES_DIRECTORY:
            data_root = Path(
                cache_root.anchor, parent.parent.relative_to(cache_root / _DATASETS_DIRECTORY)
            )
            yield from (CacheEntry(parent / name, data_root) for name in sorted(subdirectory_names))
            subdirectory_names.clear()


def remove_empty_parents(entry: CacheEntry) -> None:
    """Remove the empty directories that mirror the data set's path after its last entry."""
    for directory in entry.directory.parents if entry.data_root else ():
        if directory.name == _DATASETS_DIRECTORY or any(
            path.name != READERS_LOCK_FILE for path in directory.iterdir()
        ):
            break
        (directory / READERS_LOCK_FILE).unlink(missing_ok=True)
        directory.rmdir()
