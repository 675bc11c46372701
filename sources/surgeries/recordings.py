"""Validation of video files before decoding, and matching of videos to surgeries."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.concurrency import map_with_progress
from ...core.errors import Problems, UserError
from ...core.limits import LENGTH_TOLERANCE_S, MAX_SURGERY_DURATION_S
from ...core.records import Part
from ..base import Request
from ..cache.blob_store import get_or_create_entry
from ..io.name_lookup import (
    NameMatcher,
    check_file_name,
    find_path_ignoring_case,
    map_names_to_paths,
    normalize_to_first_spelling,
)
from ..io.tables import find_table, read_table
from ..io.unrecognized_files import find_nested_videos, find_videos
from .times import TIME_ALIASES, read_times


def measure_video_durations_s(
    files: Iterable[Path], request: Request, errors: Problems
) -> dict[Path, float]:
    """Measure the duration of each valid video, and add an error to `errors` for each other."""
    if not (paths := sorted(set(files))):
        return {}
    from ..video.containers import build_packet_index, read_duration_s

    def measure_duration_s(path: Path) -> float:
        def write_metadata(metadata: dict[str, Any]) -> list[bytes]:
            metadata["duration_s"] = build_packet_index(path).duration_s
            return []

        if request.trusts_headers:
            return read_duration_s(path)
        if request.cache is None:
            return build_packet_index(path).duration_s
        entry = get_or_create_entry(request.cache, [path], ["video lengths"], write_metadata)
        return entry.metadata["duration_s"]

    durations_s = map_with_progress("Checking", "videos", measure_duration_s, paths, errors)
    return {
        path: duration_s
        for path, duration_s in zip(paths, durations_s, strict=True)
        if duration_s is not None
    }


def find_video_directory(root: Path) -> Path:
    """Return `root/videos` if it exists, or else `root`, for videos stored next to the labels."""
    video_directory = find_path_ignoring_case(root, "videos")
    return video_directory if video_directory.is_dir() else root


@dataclass(frozen=True)
class RecordingIndex:
    """A data set's videos, and the segments of them that `cases.csv` assigns to surgeries."""

    segments_by_surgery: dict[str, tuple[Part, ...]]
    videos: dict[str, Path]
    """Videos that `cases.csv` does not list, by name."""
    request: Request
    errors: Problems

    @staticmethod
    def _from_videos(videos: dict[str, Path], request: Request, errors: Problems) -> RecordingIndex:
        path = find_table(request.root, "cases")
        segments_by_surgery = (
            read_surgery_segments(path, videos, request, errors) if path.exists() else {}
        )
        listed_files = {part.file for parts in segments_by_surgery.values() for part in parts}
        unlisted_videos = {
            name: file
            for name, file in videos.items()
            if file not in listed_files and name not in segments_by_surgery
        }
        return RecordingIndex(segments_by_surgery, unlisted_videos, request, errors)

    @staticmethod
    def from_video_directory(
        request: Request, errors: Problems, require_videos: bool
    ) -> RecordingIndex:
        """Index the video directory. With `require_videos`, a skipped video is an error."""
        if request.root.is_file():
            return RecordingIndex({}, {}, request, errors)
        video_errors = errors if require_videos else Problems()
        directory = find_video_directory(request.root)
        index = RecordingIndex._from_videos(find_videos(directory, video_errors), request, errors)
        listed_files = {part.file for parts in index.segments_by_surgery.values() for part in parts}
        for video in find_nested_videos(directory, listed_files) if require_videos else ():
            errors.add(f"{video}: is in a subdirectory. List it in cases.csv, or move it.")
        return index

    @staticmethod
    def from_directory_tree(request: Request, errors: Problems) -> RecordingIndex:
        """Index the videos under `request.root` recursively, or next to it if it is a file."""
        root = request.root
        if root.is_file():
            return RecordingIndex({}, find_videos(root.parent, Problems()), request, errors)
        video_errors = errors if request.pictures else Problems()
        paths = [*find_videos(root, video_errors).values(), *find_nested_videos(root, ())]
        videos = {path.stem: path for path in paths}
        with video_errors.collect():
            map_names_to_paths(paths, (path.stem for path in paths))
        return RecordingIndex._from_videos(videos, request, errors)

    @cached_property
    def video_durations_s(self) -> dict[Path, float]:
        return measure_video_durations_s(self.videos.values(), self.request, self.errors)

    @cached_property
    def _name_matcher(self) -> NameMatcher:
        return NameMatcher(self.videos)

    def find_video(self, *names: str) -> Path | None:
        """Return the video for the first of `names` that matches one, or None."""
        matched_names = filter(None, map(self._name_matcher.match_name, names))
        return next((self.videos[name] for name in matched_names), None)

    def get_duration_s(self, name: str) -> float:
        """Return the duration of the recording of surgery `name`, or NaN if it has none."""
        if parts := self.segments_by_surgery.get(name):
            return sum(part.end_s - part.start_s for part in parts)
        return self.video_durations_s.get(self.find_video(name) or Path(), np.nan)

    def probe_frame_rate(self, name: str) -> float | None:
        from ..video.containers import get_frame_rate, open_video

        if (video := self.find_video(name)) is None:
            return None
        with open_video(video) as (_, stream):
            return get_frame_rate(stream)


def match_full_video(
    name: str,
    videos: dict[str, Path],
    durations_s: dict[Path, float],
    labeled_duration_s: int,
    label_file: Path,
) -> tuple[Part, ...]:
    """Return one segment that spans the video `name`, or no segment if the video is corrupt.

    Args:
        name: Surgery name.
        videos: Video paths by name.
        durations_s: Duration of each valid video.
        labeled_duration_s: Duration of the labels.
        label_file: Path of the labels, for error messages.

    Raises:
        UserError: If the video is missing or its duration differs from `labeled_duration_s`.
    """
    matched_name = NameMatcher(videos).match_name(name)
    if matched_name is None:
        raise UserError(
            f"{label_file}: there is no video named '{name}'. Add it, or remove its labels."
        )
    video = videos[matched_name]
    if video not in durations_s:
        return ()
    if abs(int(durations_s[video]) - labeled_duration_s) > LENGTH_TOLERANCE_S:
        raise UserError(
            f"{video} lasts {durations_s[video]:.0f} s, but its labels in {label_file} last "
            f"{labeled_duration_s} s. Check that the labels belong to this video."
        )
    return (Part(video, 0.0, durations_s[video]),)


def read_surgery_segments(
    path: Path, videos: dict[str, Path], request: Request, errors: Problems
) -> dict[str, tuple[Part, ...]]:
    """Read each surgery's video segments from `cases.csv`, in row order."""
    table = read_table(path, ["video", "file"], ["start_s", "end_s"], TIME_ALIASES)
    matcher = NameMatcher(videos)

    def resolve_video_path(cell: str) -> Path:
        cell = cell.replace("\\", "/")
        candidates = [path.parent / "videos" / cell, path.parent / cell]
        matched_name = matcher.match_name(cell.removeprefix("videos/"))
        return next(
            (candidate for candidate in candidates if candidate.is_file()),
            videos[matched_name] if matched_name else candidates[1],
        )

    files = table.convert("file", resolve_video_path)

    def measure_row_durations_s() -> np.ndarray:
        durations_s = measure_video_durations_s(files, request, Problems())
        return np.array([durations_s.get(file, np.nan) for file in files])

    starts, ends = read_times(table, request.times, measure_row_durations_s, required=False)
    starts = np.nan_to_num(starts)
    files_to_measure = [
        file for file, end in zip(files, ends, strict=True) if request.pictures or np.isnan(end)
    ]
    durations_s = measure_video_durations_s(files_to_measure, request, errors)
    segments_by_surgery: dict[str, tuple[Part, ...]] = {}
    for row, name in enumerate(normalize_to_first_spelling(table.text("video"))):
        duration_s = durations_s.get(files[row], MAX_SURGERY_DURATION_S)
        part = Part(files[row], float(starts[row]), float(np.fmin(ends[row], duration_s)))
        if part.end_s <= part.start_s or ends[row] > duration_s + LENGTH_TOLERANCE_S:
            duration_note = f", which lasts {duration_s:.0f} s" if files[row] in durations_s else ""
            errors.add(
                f"{table.where(row)}: start_s and end_s must be a non-empty interval within "
                f"{files[row].name}{duration_note}."
            )
        segments_by_surgery[name] = (
            *segments_by_surgery.get(check_file_name(name, table.where(row)), ()),
            part,
        )
    return segments_by_surgery
