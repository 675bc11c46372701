"""Discovery of a command's input files."""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..core.errors import Problems, UserError, format_truncated_list
from ..core.records import Part, Surgery, to_whole_seconds
from ..processing.timelines import UNLABELLED
from ..sources.base import Request
from ..sources.formats import detect_format, filter_formats, read_surgery_dataset
from ..sources.io.feature_files import FEATURE_SUFFIXES
from ..sources.io.name_lookup import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    get_relative_stem,
    list_files_recursively,
    map_names_to_paths,
)
from ..sources.io.tables import find_table
from ..sources.io.unrecognized_files import check_not_dicom, find_unrecognized_videos
from ..sources.surgeries.recordings import (
    RecordingIndex,
    find_video_directory,
    measure_video_durations_s,
)
from ..sources.surgeries.span_format import SpanFormat

logger = logging.getLogger(__name__)


def find_input_files(path: Path, suffixes: Collection[str], description: str) -> dict[str, Path]:
    """Find input files, keyed by their relative path without the suffix.

    Args:
        path: A file, or a directory to search recursively.
        suffixes: Accepted suffixes. A single file is rejected only if its suffix belongs to
            another supported media type.
        description: The expected file type, for the error message.

    Raises:
        UserError: If `path` does not exist or has no matching file.
    """
    if not path.exists():
        raise UserError(f"{path}: no such file or directory.")
    other_media_suffixes = (IMAGE_SUFFIXES | VIDEO_SUFFIXES | FEATURE_SUFFIXES) - set(suffixes)
    if path.is_file() and path.suffix.lower() not in other_media_suffixes:
        return {path.stem: path}
    paths = list_files_recursively(path, suffixes) if path.is_dir() else []
    if not paths:
        for file in find_unrecognized_videos(path) if path.is_dir() else ():
            check_not_dicom(file)
        raise UserError(f"{path}: contains no {description}.")
    unrecognized = find_unrecognized_videos(path)
    skipped_names = [file.name for file in unrecognized if file.suffix not in FEATURE_SUFFIXES]
    if skipped_names:
        logger.warning(
            f"Skipped files with an unsupported suffix: {format_truncated_list(skipped_names)}"
        )
    return map_names_to_paths(paths, (get_relative_stem(file, path) for file in paths))


def _read_labeled_surgeries(root: Path) -> list[Surgery] | None:
    """Read a dataset whose labels can end before its videos do, or return None."""
    reader = filter_formats(SpanFormat).get(detect_format(root) or "")
    if reader is None or not reader.allows_longer_video:
        return None
    try:
        surgeries = read_surgery_dataset(Request(root, pictures=True)).surgeries.values()
    except UserError as error:
        logger.warning(f"Videos are not trimmed to their labels, which cannot be read: {error}")
        return None
    return list(surgeries) if all(surgery.parts for surgery in surgeries) else None


def find_surgery_videos(source: Path, errors: Problems) -> list[Surgery]:
    """Find the surgeries in a video, a directory or a dataset, trimmed as in a run.

    Unreadable videos are added to `errors`.
    """
    root = source.parent if source.is_dir() and source.name.lower() == "videos" else source
    if root.is_dir() and (surgeries := _read_labeled_surgeries(root)):
        return surgeries
    request = Request(root, pictures=True)
    has_cases_table = root.is_dir() and find_table(root, "cases").exists()
    segments = (
        RecordingIndex.from_directory_tree(request, errors).segments_by_surgery
        if has_cases_table
        else {}
    )
    indexed_files = {part.file.resolve() for parts in segments.values() for part in parts}
    files = find_input_files(find_video_directory(source), VIDEO_SUFFIXES, "videos")
    files = {
        name: file
        for name, file in files.items()
        if name not in segments and file.resolve() not in indexed_files
    }
    durations_s = measure_video_durations_s(files.values(), Request(root), errors)
    segments |= {
        name: (Part(file, 0.0, durations_s[file]),)
        for name, file in files.items()
        if file in durations_s
    }
    surgeries = []
    for name, parts in segments.items():
        if duration_s := to_whole_seconds(sum(part.end_s - part.start_s for part in parts)):
            surgeries.append(Surgery(name, np.full(duration_s, UNLABELLED), parts=parts))
        else:
            errors.add(f"{parts[0].file}: is shorter than 1 s. Remove it from the input.")
    return surgeries
