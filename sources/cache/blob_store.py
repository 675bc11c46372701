"""Cache entries: one file per surgery, keyed by its source files' signatures and the settings."""

import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...core.concurrency import cancel_event, map_threaded
from ...core.errors import Problems, UserError
from ...core.files import PARTIAL_PREFIX, hash_value, to_json, write_file_atomically
from .layout import create_cache_directory

CACHE_VERSION = 2
_FOOTER = struct.Struct("<Q")


class BlobStore:
    """A file of concatenated blobs followed by a JSON index.

    It keeps no open file handle, so it can be pickled for a worker process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            index_end = file.seek(-_FOOTER.size, 2)
            (index_start,) = _FOOTER.unpack(file.read())
            file.seek(index_start)
            index = json.loads(file.read(index_end - index_start))
        self.offsets: list[int] = index["offsets"]
        self.checksums: list[int] = index["checksums"]
        self.digest: str = index["digest"]
        """A hash of the content, which is unchanged if the data set is moved or copied."""
        self.metadata: dict[str, Any] = index["notes"]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offsets[index])
            blob = file.read(self.offsets[index + 1] - self.offsets[index])
        if zlib.crc32(blob) != self.checksums[index]:
            raise UserError(f"{self.path}: this cache file is damaged. Delete it, and start again.")
        return blob


def _get_file_signature(path: Path) -> list[object]:
    try:
        file_stat = path.stat()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    return [str(path.absolute()), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]


def get_blob_store_path(
    cache_directory: Path, sources: Iterable[Path], settings: Sequence[Any]
) -> Path:
    """Return the path of the entry for `sources` and `settings`. `settings[0]` is its type."""
    key = hash_value([CACHE_VERSION, [_get_file_signature(source) for source in sources], settings])
    return cache_directory / f"{settings[0]}-{key}" / "pack"


def is_cached(cache_directory: Path, sources: Iterable[Path], settings: Any) -> bool:
    return get_blob_store_path(cache_directory, sources, settings).exists()


def get_or_create_entry(
    cache_directory: Path,
    sources: Iterable[Path],
    settings: Any,
    generate_blobs: Callable[[dict[str, Any]], Iterable[bytes]],
    wait: bool = True,
) -> BlobStore:
    """Open the cache entry for `sources` and `settings`, and create it first if necessary.

    Args:
        cache_directory: The data set's cache directory.
        sources: The files whose paths, sizes and timestamps are part of the cache key.
        settings: The rest of the cache key. The first element is the entry type.
        generate_blobs: Yields the entry's blobs, and fills the metadata dict that it receives.
        wait: Whether to block while another process holds the entry's lock.

    Raises:
        Timeout: If another process holds the lock and `wait` is false.
    """
    path = get_blob_store_path(cache_directory, sources, settings)
    if (blob_store := _try_open_blob_store(path)) is not None:
        return blob_store
    create_cache_directory(cache_directory)
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name("lock"), blocking=wait):
        if (blob_store := _try_open_blob_store(path)) is not None:
            return blob_store
        for partial_path in path.parent.glob(f"{PARTIAL_PREFIX}*"):
            partial_path.unlink()
        _write_blob_store(path, generate_blobs)
    return BlobStore(path)


def populate_cache[Item, Result](
    load_entry: Callable[[Item, bool], Result], items: Sequence[Item]
) -> list[Result]:
    """Call `load_entry(item, wait)` for each item in threads, and return the results in order.

    Processes that use the same cache divide the work: each first skips the entries that another has
    locked, and waits for those only at the end.
    """
    results: dict[int, Result] = {}
    locked_indices: list[int] = []

    def try_load_entry(index: int, wait: bool = False) -> None:
        try:
            results[index] = load_entry(items[index], wait)
        except Timeout:
            locked_indices.append(index)

    with Problems() as errors:
        map_threaded(try_load_entry, range(len(items)), errors)
        map_threaded(lambda index: try_load_entry(index, wait=True), locked_indices, errors)
    return [results[index] for index in range(len(items))]


def _try_open_blob_store(path: Path) -> BlobStore | None:
    try:
        return BlobStore(path)
    except OSError, ValueError, OverflowError, KeyError:  # missing or corrupt
        return None


def _write_blob_store(
    path: Path, generate_blobs: Callable[[dict[str, Any]], Iterable[bytes]]
) -> None:
    offsets = [0]
    checksums = []
    content_hash = hashlib.sha256()
    metadata = {}
    with write_file_atomically(path) as partial_path, partial_path.open("wb") as file:
        for blob in generate_blobs(metadata):
            if cancel_event.is_set():
                raise KeyboardInterrupt
            offsets.append(offsets[-1] + file.write(blob))
            checksums.append(zlib.crc32(blob))
            content_hash.update(blob)
        index = {
            "offsets": offsets,
            "checksums": checksums,
            "digest": content_hash.hexdigest()[:16],
            "notes": to_json(metadata),
        }
        file.write(json.dumps(index).encode() + _FOOTER.pack(offsets[-1]))
