"""File discovery, and matching of names despite differences in spelling."""

import os
import re
import unicodedata
from base64 import urlsafe_b64decode
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np

from ...core.errors import UserError, format_truncated_list
from ...core.files import hash_value
from ...processing.timelines import UNLABELLED

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".mxf"}
    | {".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".m2t"}
)
IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"})
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
"""In order of precedence among files with the same stem."""

SYNTHETIC_MARKER_FILE = "GENERATED.txt"
"""Marks a data set that `synth` wrote, so that reports can say so."""

UPLOAD_PREFIX_PATTERN = r"^(?!20\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)"
"""The prefix that Label Studio adds to an uploaded file's name. Excludes dates like `20240115`."""

_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}


def is_synthetic_dataset(root: Path) -> bool:
    return (root / SYNTHETIC_MARKER_FILE).exists()


def is_ignored_name(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _IGNORED_NAMES


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            included_entries = [entry for entry in entries if not is_ignored_name(entry.name)]
            return sorted(included_entries, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(
            f"{directory}: cannot list this directory ({error.strerror}). Check the path."
        ) from None


def list_files(directory: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    paths = (directory / entry.name for entry in _scan_directory(directory) if not entry.is_dir())
    return [path for path in paths if suffixes is None or path.suffix.lower() in suffixes]


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in _scan_directory(directory) if entry.is_dir()]


def list_files_recursively(directory: Path, suffixes: Collection[str] | None) -> list[Path]:
    paths = list_files(directory, suffixes)
    for subdirectory in list_subdirectories(directory):
        if not (subdirectory.is_symlink() and _is_symlink_cycle(subdirectory)):
            paths += list_files_recursively(subdirectory, suffixes)
    return paths


def _is_symlink_cycle(link: Path) -> bool:
    return link.parent.resolve().is_relative_to(link.resolve())


def find_path_ignoring_case(directory: Path, name: str) -> Path:
    """Return `directory / name`, spelled in the letter case of an existing entry, if any."""
    if (directory / name).exists() or not directory.is_dir():
        return directory / name
    matches = (entry.name for entry in _scan_directory(directory) if entry.name.lower() == name)
    return directory / next(matches, name)


def map_names_to_paths(paths: Iterable[Path], names: Iterable[str]) -> dict[str, Path]:
    path_by_name: dict[str, Path] = {}
    for path, name in zip(paths, names, strict=True):
        if path_by_name.setdefault(name, path) != path:
            raise UserError(f"{path_by_name[name]} and {path} are both named '{name}'. Remove one.")
    return path_by_name


def list_files_by_stem(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Map each stem to its file in `directory`. A missing directory gives an empty dict."""
    paths = list_files(directory, suffixes) if directory.is_dir() else []
    return map_names_to_paths(paths, (path.stem for path in paths))


def get_relative_stem(path: Path, directory: Path) -> str:
    return path.relative_to(directory).with_suffix("").as_posix()


def find_images_recursively(directory: Path) -> dict[str, Path]:
    paths = list_files_recursively(directory, IMAGE_SUFFIXES)
    return map_names_to_paths(paths, (get_relative_stem(path, directory) for path in paths))


def parse_exported_path(address: str) -> str:
    """Extract the POSIX path from a path of any system, a signed URL or a Label Studio link."""
    address = address.replace("\\", "/")
    if "://" not in address and "?" not in address:
        return address
    url = urlsplit(address)
    query = dict(parse_qsl(url.query))
    if "fileuri" in query:  # Label Studio's proxy for cloud storage
        return parse_exported_path(urlsafe_b64decode(query["fileuri"]).decode())
    is_local_storage = "d" in query and "local-files" in url.path
    return (
        "/" + query["d"].replace("\\", "/").lstrip("/") if is_local_storage else unquote(url.path)
    )


@lru_cache(maxsize=4096)
def normalize_name(text: str) -> str:
    """Case-fold a column, phase or class name, and remove whitespace and separators."""
    return re.sub(r"[\s_\-.()\[\]/]+", "", unicodedata.normalize("NFKC", text).casefold())


def find_name_indices(names: Iterable[str], known_names: Sequence[str]) -> list[int | None]:
    """Find the index of each name in `known_names`, or None if it has no match.

    An exact match takes precedence over a match after `normalize_name`.
    """
    index_by_normalized_name = {
        normalize_name(name): index for index, name in enumerate(known_names)
    }
    return [
        known_names.index(name)
        if name in known_names
        else index_by_normalized_name.get(normalize_name(name))
        for name in names
    ]


def find_unmatched_names(names: Sequence[str], known_names: Sequence[str]) -> list[str]:
    indices = find_name_indices(names, known_names)
    return [name for name, index in zip(names, indices, strict=True) if index is None]


def build_phase_index_map(names: Sequence[str], known_names: Sequence[str]) -> np.ndarray:
    """Build a lookup table from indices into `names` to indices into `known_names`.

    The extra last element maps UNLABELLED to itself.
    """
    indices = [*find_name_indices(names, known_names), None]
    return np.array([UNLABELLED if index is None else index for index in indices])


def _normalize_id(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold()
    number = re.fullmatch(r"0*(\d+)(\.0)?", name)
    return number[1] if number else name


class NameMatcher:
    """A lookup of known names that tolerates unambiguous differences in spelling.

    Without an exact match, it ignores letter case, leading zeros (which spreadsheets drop) and a
    video or image suffix.
    """

    def __init__(self, known_names: Iterable[str]) -> None:
        self.known_names = set(known_names)
        self._by_normalized_id: dict[str, str | None] = {}
        for name in self.known_names:
            normalized_id = _normalize_id(name)
            is_ambiguous = normalized_id in self._by_normalized_id
            self._by_normalized_id[normalized_id] = None if is_ambiguous else name

    def match_name(self, query: str) -> str | None:
        if query in self.known_names:
            return query
        stem, _, suffix = query.rpartition(".")
        match = self._by_normalized_id.get(_normalize_id(query))
        if match is None and f".{suffix.lower()}" in VIDEO_SUFFIXES | IMAGE_SUFFIXES:
            return self.match_name(stem)
        return match

    def match_surgery(self, query: str) -> str | None:
        """Match a surgery name or a bare number, as Cataract-101's tables use for `case_269`."""
        return self.match_name(query) or self.match_name(f"case_{query}")


class ImageNameMatcher:
    """A lookup of known images by exported paths, which may have more or fewer directories.

    Args:
        names: The known images' relative paths.
        not_found_message: The text that follows the image's name in the error for an unknown image.
    """

    def __init__(self, names: Iterable[str], not_found_message: str) -> None:
        self.not_found_message = not_found_message
        self._name_by_parts: dict[tuple[str, ...], str] = {}
        self._names_by_path_suffix: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            parts = self._split_path(name)
            self._name_by_parts[parts] = name
            for start in range(len(parts)):
                self._names_by_path_suffix.setdefault(parts[start:], []).append(name)

    @staticmethod
    def _split_path(name: str) -> tuple[str, ...]:
        path = Path(name.replace("\\", "/").casefold())
        return (path.with_suffix("") if path.suffix in IMAGE_SUFFIXES else path).parts

    def _find_by_suffix(self, address: str) -> list[str]:
        """Match the longest suffix of a path on the annotation server."""
        path = parse_exported_path(address)
        parts = self._split_path(path)
        if not parts:
            return []
        is_external_path = re.match(r"/|\.\./|\w:/", path)
        names = (
            parts[-1],
            unquote(parts[-1]),
            re.sub(UPLOAD_PREFIX_PATTERN, "", unquote(parts[-1])),
        )
        start_indices = range(len(parts) if is_external_path else 1)
        path_suffixes = ((*parts[start:-1], name) for name in names for start in start_indices)
        for path_suffix in path_suffixes:
            if path_suffix in self._names_by_path_suffix:
                return self._names_by_path_suffix[path_suffix]
        return []

    def find_candidates(self, query: str, directory: str = "") -> list[str]:
        """Find the images that match `query`. One in `directory` or its `images` comes first."""
        paths = [self._split_path(f"./{directory}/{middle}{query}") for middle in ("", "images/")]
        path_suffixes = (parts[start:] for parts in paths for start in range(len(parts)))
        exact_matches = [
            self._name_by_parts[path_suffix]
            for path_suffix in path_suffixes
            if path_suffix in self._name_by_parts
        ]
        return (
            exact_matches[:1]
            or self._names_by_path_suffix.get(self._split_path(query))
            or self._find_by_suffix(query)
        )

    def match_image(self, query: str, source: Path, directory: str = "") -> str:
        """Return the only image that matches `query`, a name read from the file `source`.

        Raises:
            UserError: If no image or more than one image matches.
        """
        candidates = self.find_candidates(query, directory)
        if len(candidates) != 1:
            cause = (
                f"could be any of {format_truncated_list(candidates, 3)}"
                if candidates
                else self.not_found_message
            )
            raise UserError(
                f"{source}: the image '{query}' {cause}. Name it by its path in the data set."
            )
        return candidates[0]


@lru_cache(maxsize=4096)
def _normalize_case_and_whitespace(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def normalize_to_first_spelling(names: Iterable[str]) -> list[str]:
    """Replace each name with its first spelling, ignoring case and whitespace differences."""
    first_spellings: dict[str, str] = {}
    return [
        first_spellings.setdefault(_normalize_case_and_whitespace(name), name) for name in names
    ]


def check_file_name(name: str, location: str) -> str:
    """Return a surgery or image `name` if, as a file name, it stays in its directory.

    Raises:
        UserError: Otherwise. The message starts with `location`.
    """
    if re.search(r"[/\\\x00-\x1f]", name) or name.startswith(".") or len(name.encode()) > 200:
        raise UserError(
            f"{location}: '{name}' is not a valid file name. Use under 200 characters, no slash "
            "and no leading dot."
        )
    return name


def to_class_directory_name(name: str) -> str:
    """Convert a class name to its mask directory name, percent-encoding a slash as `%2F`."""
    escaped_name = re.sub(r"[/\\\x00-\x1f]|^\.", lambda match: f"%{ord(match[0]):02X}", name)
    return (
        escaped_name
        if len(escaped_name.encode()) <= 200
        else f"{escaped_name[:40]}-{hash_value(name)}"
    )
