"""Atomic writes, JSON and CSV serialization, and checksums."""

import csv
import hashlib
import io
import json
import math
import shutil
import uuid
from collections.abc import Collection, Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UserError

FORMULA_PREFIXES = ("=", "+", "-", "@")
PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_file_atomically(path: Path, is_private: bool = False) -> Generator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        is_private: Whether only the file's owner may read it, as for patient images.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        if is_private:
            temporary_path.touch(0o600)
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(directory: Path) -> Generator[Path]:
    """Yield a temporary directory, which becomes `directory` if the block succeeds.

    Args:
        directory: The destination. It must be absent or empty.
    """
    temporary_path = directory.absolute().with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}")
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        if directory.exists():  # never replace it: it may be the working directory or a symlink
            for entry in temporary_path.iterdir():
                shutil.move(entry, directory)
        else:
            temporary_path.rename(directory)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def write_bytes(path: Path, data: bytes | memoryview, is_private: bool = False) -> None:
    with write_file_atomically(path, is_private) as temporary_path:
        temporary_path.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def copy_file(source: Path, path: Path) -> None:
    with write_file_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)


def to_json(value: Any) -> Any:
    """Convert `value` to JSON types. NaN marks a missing value; it and infinities become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(to_json(value), indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(
            f"{path}: is damaged (invalid JSON: {error}). Restore it from a copy."
        ) from None


def to_csv_cell(value: Any) -> Any:
    """Convert `value` to a CSV cell. NaN becomes an empty cell.

    A string that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    if isinstance(value, str):
        return f"'{value}" if value.startswith(FORMULA_PREFIXES) else value
    return value if value == value else ""


def _to_csv_cells(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        is_numeric_without_nan = column.dtype.kind in "iuf" and not np.isnan(column).any()
        column = column.tolist()
        if is_numeric_without_nan:
            return column
    return [to_csv_cell(value) for value in column]


def write_csv(path: Path, columns: Mapping[str, Any]) -> None:
    """Write a CSV file atomically, from a mapping of header to equally long columns."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_to_csv_cells(list(columns)))
    writer.writerows(zip(*map(_to_csv_cells, columns.values()), strict=True))
    write_text(path, buffer.getvalue())


def write_csv_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a CSV file atomically, from one dict per row. A missing key gives an empty cell."""
    names = dict.fromkeys(name for row in rows for name in row)
    write_csv(path, {name: [row.get(name, "") for row in rows] for name in names})


def hash_value(value: Any) -> str:
    """Return 16 hex digits of the SHA-256 of bytes, or of any value that `to_json` accepts."""
    if not isinstance(value, bytes):
        value = json.dumps(to_json(value), sort_keys=True).encode()
    return hashlib.sha256(value).hexdigest()[:16]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def compute_checksums(directory: Path, excluded_names: Collection[str] = ()) -> dict[str, str]:
    """Hash each file under `directory`, by its relative POSIX path, except `excluded_names`."""
    checksums = {}
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if name not in excluded_names and path.is_file():
            checksums[name] = hash_file(path)
    return checksums


def find_changed_files(directory: Path, expected: Mapping[str, str]) -> list[str]:
    """List the names in `expected` whose file is missing or has a different checksum."""
    return [
        name
        for name, checksum in expected.items()
        if not (directory / name).is_file() or hash_file(directory / name) != checksum
    ]
