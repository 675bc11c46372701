"""Detection of files that no reader recognizes, but that may be videos or labels."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ...core.errors import Problems, UserError
from ...core.manifest import RUN_FILE
from .name_lookup import (
    IMAGE_SUFFIXES,
    TABLE_SUFFIXES,
    VIDEO_SUFFIXES,
    list_files,
    list_files_by_stem,
    list_files_recursively,
    list_subdirectories,
)

LABEL_SUFFIXES = (
    {*TABLE_SUFFIXES}
    | {".xls", ".ods", ".numbers", ".json", ".jsonl"}
    | {".xml", ".eaf", ".anvil", ".boris", ".pkl", ".pickle", ".mat", ".srt", ".vtt"}
)
NON_VIDEO_SUFFIXES = (
    LABEL_SUFFIXES | IMAGE_SUFFIXES | {".zip", ".gz", ".tar", ".pdf", ".docx", ".html"}
)
DICOM_SUFFIXES = (".dcm", ".dicom")
MIN_VIDEO_BYTES = 2**20
_NON_LABEL_STEM_PATTERN = re.compile(
    r"^(cases|facts|generated)$|readme|licen[cs]e|split|fold|sums$", re.IGNORECASE
)


def check_not_dicom(path: Path) -> None:
    """Raise `UserError`, with the conversion command, if `path` is a DICOM file."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(132)[128:] == b"DICM":
            raise UserError(
                f"{path} is a DICOM file, which lapsight does not read. To convert a DICOM video "
                "without loss, extract its stream with GDCM and remux it: `gdcmraw -i IN.dcm -o "
                "stream.bin && ffmpeg -i stream.bin -c copy OUT.mp4`. Then move the original away."
            )


def find_unrecognized_videos(directory: Path) -> list[Path]:
    """Find DICOM files, and files of at least `MIN_VIDEO_BYTES` with an unknown suffix."""
    return [
        path
        for path in list_files(directory)
        if path.suffix.lower() not in VIDEO_SUFFIXES | NON_VIDEO_SUFFIXES
        and (path.stat().st_size >= MIN_VIDEO_BYTES or path.suffix.lower() in DICOM_SUFFIXES)
    ]


def find_videos(directory: Path, errors: Problems) -> dict[str, Path]:
    """Map each stem to its video in `directory`, and add unrecognized videos to `errors`."""
    for path in find_unrecognized_videos(directory) if directory.is_dir() else ():
        with errors.collect():
            check_not_dicom(path)
            errors.add(
                f"{path}: may be a video, but the suffix '{path.suffix}' is not supported. Convert "
                "it to .mp4, or move it."
            )
    return list_files_by_stem(directory, VIDEO_SUFFIXES)


def _list_data_subdirectories(directory: Path) -> list[Path]:
    """List subdirectories, except runs, their parents, and unreadable ones like lost+found."""
    readable_directories = (
        subdirectory
        for subdirectory in list_subdirectories(directory)
        if os.access(subdirectory, os.R_OK | os.X_OK)
    )
    return [
        subdirectory
        for subdirectory in readable_directories
        if not (subdirectory / RUN_FILE).exists() and not any(subdirectory.glob(f"*/{RUN_FILE}"))
    ]


def iter_files_to_depth(directory: Path, depth: int) -> Iterator[Path]:
    """Yield the files in `directory`, then those up to `depth` levels below it."""
    yield from list_files(directory)
    for subdirectory in _list_data_subdirectories(directory) if depth else ():
        yield from iter_files_to_depth(subdirectory, depth - 1)


def find_nested_videos(directory: Path, used_paths: Collection[Path]) -> list[Path]:
    """Find the videos in subdirectories of `directory` that are not in `used_paths`."""
    paths = (
        path
        for subdirectory in _list_data_subdirectories(directory)
        for path in list_files_recursively(subdirectory, VIDEO_SUFFIXES)
    )
    return [path for path in paths if path not in used_paths]


def find_label_file_candidates(directory: Path) -> list[Path]:
    """Find files with a label suffix in `directory` and its immediate subdirectories."""
    directories = (directory, *_list_data_subdirectories(directory))
    paths = (path for parent in directories for path in list_files(parent, LABEL_SUFFIXES))
    return [path for path in paths if not _NON_LABEL_STEM_PATTERN.search(path.stem)]
