"""Base class of formats whose files contain time spans, and matching of spans to videos."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...core.errors import Problems, UserError, suggest_closest_name
from ...core.limits import LENGTH_TOLERANCE_S, MAX_CLASS_COUNT, MAX_SURGERY_DURATION_S
from ...core.records import Part, Surgery, SurgeryDataset, to_whole_seconds
from ..base import Request, SurgeryFormat
from ..io.name_lookup import (
    NameMatcher,
    check_file_name,
    find_name_indices,
    normalize_to_first_spelling,
)
from ..io.read_log import log_detection
from ..io.text import wrap_read_errors
from ..io.unrecognized_files import iter_files_to_depth
from .recordings import RecordingIndex
from .spans import Track, compute_labeled_duration_s, rasterize_track, select_tier_tracks

MIN_LABELED_FRACTION = 0.5
"""Minimum labeled fraction of a video. Less suggests a wrong video or a wrong time unit."""


class SpanFormat(SurgeryFormat):
    """Base class of span formats. A subclass identifies its label files and parses their tracks.

    Attributes:
        file_name_pattern: Regular expression for label file names, matched ignoring case.
        max_search_depth: Number of directory levels below the root to search. Defaults to 2.
        phases: Fixed phase names, in order. If empty (default), the names in the files are used.
        default_tier: Tier to read if `data.tier` is not set and the data set has several.
        max_overlap_s: Longest accepted overlap of two phases. Unlimited by default.
        allows_longer_video: Whether a video may be longer than its labels, in which case the
            surgery ends with its last label. Defaults to True.
    """

    file_name_pattern: ClassVar[str]
    max_search_depth: ClassVar[int] = 2
    phases: ClassVar[tuple[str, ...]] = ()
    default_tier: ClassVar[str | None] = None
    max_overlap_s: ClassVar[float] = np.inf
    allows_longer_video: ClassVar[bool] = True
    request: Request
    errors: Problems

    @classmethod
    def is_label_file(cls, path: Path) -> bool:
        """Return whether `path`, whose name matches `file_name_pattern`, is in this format."""
        return True

    @classmethod
    def find_label_files(cls, root: Path) -> Iterable[Path]:
        """Find the label files under `root`, which may itself be a label file."""
        paths = [root] if root.is_file() else iter_files_to_depth(root, cls.max_search_depth)
        matching_paths = (
            path for path in paths if re.fullmatch(cls.file_name_pattern, path.name, re.IGNORECASE)
        )
        return filter(cls.is_label_file, matching_paths)

    @classmethod
    def detect(cls, root: Path) -> bool:
        return any(cls.find_label_files(root))

    def read_tracks(self, path: Path) -> Iterable[Track]:
        """Parse the label file `path` into one track per surgery and tier."""
        raise NotImplementedError

    def get_official_subset(self, surgery: str) -> str | None:
        """Return the subset of `surgery` in the official split, or None if it has none."""
        return None

    def get_official_splits(self, surgeries: Collection[str]) -> list[dict[str, str]]:
        """Return a mapping from surgery name to subset for each official split."""
        return [{name: subset for name in surgeries if (subset := self.get_official_subset(name))}]

    def find_frame_files(self, surgery: str, duration_s: int) -> dict[int, Path]:
        """Map the seconds below `duration_s` to frame files, if `surgery` has no video."""
        return {}

    @cached_property
    def phase_names_by_id(self) -> dict[int, str]:
        """Phase name of each numeric id that the files define. Subclasses add to it."""
        return {}

    @cached_property
    def recordings(self) -> RecordingIndex:
        return RecordingIndex.from_directory_tree(self.request, self.errors)

    def _read_selected_tracks(self) -> dict[str, Track]:
        paths = list(self.find_label_files(self.request.root))
        if not paths:
            raise UserError(
                f"{self.request.root}: has no labels like {self.layout}. Check the path."
            )
        tracks: list[Track] = []
        for path in paths:
            with self.errors.collect(), wrap_read_errors(path, "Export or download it again."):
                file_tracks = list(self.read_tracks(path))
                if not any(track.spans for track in file_tracks):
                    raise UserError(f"{path}: contains no phase. Annotate it, or remove it.")
                tracks += file_tracks
        return select_tier_tracks(tracks, self.request.tier or self.default_tier) if tracks else {}

    def _build_phase_index(self, tracks: Iterable[Track]) -> tuple[tuple[str, ...], dict[str, int]]:
        """Return the phase names, and the phase index of each spelling in `tracks`."""
        locations = {
            span.phase: span.source_location
            for track in tracks
            for span in track.spans
            if span.phase
        }
        canonical_names = normalize_to_first_spelling(locations)
        phases = self.phases or tuple(sorted(set(canonical_names), key=str.casefold))
        if len(phases) > MAX_CLASS_COUNT:
            raise UserError(
                f"{self.request.root}: {len(phases)} phases, over {MAX_CLASS_COUNT}. Check the "
                "phase column or the tier."
            )
        phase_indices = {}
        for name, phase_index in zip(
            locations, find_name_indices(canonical_names, phases), strict=True
        ):
            if phase_index is None:
                raise UserError(
                    f"{locations[name]}: '{name}' is an unknown phase. "
                    f"{suggest_closest_name(name, phases)}"
                )
            phase_indices[name] = phase_index
        return phases, phase_indices

    def _match_video_segment(
        self, track: Track, labeled_duration_s: int, last_span_end_s: int
    ) -> tuple[Part, ...]:
        location = track.spans[0].source_location.partition(", line ")[0]
        video = self.recordings.find_video(track.surgery, track.video)
        if video is None:
            raise UserError(
                f"{location}: there is no video named '{track.surgery}'. "
                "Add it, or remove its labels."
            )
        if (video_duration_s := self.recordings.video_durations_s.get(video)) is None:
            return ()  # the video is corrupt, which is already reported
        if abs(int(video_duration_s) - labeled_duration_s) <= LENGTH_TOLERANCE_S:
            return (Part(video, 0.0, video_duration_s),)
        is_mostly_labeled = MIN_LABELED_FRACTION * video_duration_s <= last_span_end_s
        matches_label_file = abs(int(video_duration_s) - last_span_end_s) <= LENGTH_TOLERANCE_S
        can_truncate = (self.allows_longer_video and is_mostly_labeled) or matches_label_file
        if labeled_duration_s < video_duration_s and can_truncate:
            log_detection("Surgeries' ends", "where their labels end, even if the video is longer")
            return (Part(video, 0.0, labeled_duration_s),)
        raise UserError(
            f"{video} lasts {video_duration_s:.0f} s, but its labels in {location} last "
            f"{labeled_duration_s} s. Check that they belong together, give the surgery's end in "
            "cases.csv, or set the time unit with data.times or data.fps."
        )

    def _build_surgery(self, name: str, track: Track, phase_indices: dict[str, int]) -> Surgery:
        location = track.spans[-1].source_location
        check_file_name(name, location)
        labeled_duration_s = compute_labeled_duration_s(track)
        last_span_end_s = to_whole_seconds(max(span.end_s for span in track.spans))
        parts = self.recordings.segments_by_surgery.get(name, ())
        duration_s = (
            to_whole_seconds(sum(part.end_s - part.start_s for part in parts))
            if parts
            else labeled_duration_s
        )
        if not 1 <= duration_s <= MAX_SURGERY_DURATION_S:
            raise UserError(
                f"{location}: '{name}' lasts {duration_s} s, "
                f"outside 1 to {MAX_SURGERY_DURATION_S} s."
            )
        if labeled_duration_s > duration_s + LENGTH_TOLERANCE_S:
            raise UserError(
                f"{location}: past the end of '{name}' ({duration_s} s in cases.csv). Count phase "
                "times from the start of the trimmed surgery."
            )
        phases = rasterize_track(track, duration_s, phase_indices, self.max_overlap_s)
        images = self.find_frame_files(name, duration_s) if self.request.pictures else {}
        if self.request.pictures and not parts and not images:
            parts = self._match_video_segment(track, labeled_duration_s, last_span_end_s)
        recording_s = (
            last_span_end_s if last_span_end_s > duration_s == labeled_duration_s else None
        )
        return Surgery(
            name, phases, parts=parts, images=images, fps=track.fps, recording_s=recording_s
        )

    def _check_videos_have_labels(self, tracks: Sequence[Track], names: Collection[str]) -> None:
        recordings = self.recordings
        message = "has no rows or file of labels. Add them, or remove the surgery."
        for name in recordings.segments_by_surgery.keys() - names:
            self.errors.add(f"'{name}' in cases.csv: {message}")
        labeled_videos = {recordings.find_video(track.surgery, track.video) for track in tracks}
        for video in (
            set(recordings.videos.values()) - labeled_videos if self.request.pictures else ()
        ):
            self.errors.add(f"{video}: {message}")

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        self.request = request
        self.errors = problems
        matcher = NameMatcher(
            [
                *self.recordings.segments_by_surgery,
                *(self.recordings.videos if request.pictures else ()),
            ]
        )
        tracks = {
            matcher.match_name(name) or name: track
            for name, track in self._read_selected_tracks().items()
        }
        if not problems.messages:
            self._check_videos_have_labels(list(tracks.values()), tracks.keys())
        phases, phase_indices = self._build_phase_index(tracks.values())
        surgeries = {}
        for name in sorted(tracks):
            with problems.collect():
                surgeries[name] = self._build_surgery(name, tracks[name], phase_indices)
        splits = [
            split
            for split in self.get_official_splits(surgeries)
            if {"train", "test"} <= set(split.values())
        ]
        return SurgeryDataset(
            surgeries, phases, bool(self.phases), ids=self.phase_names_by_id, splits=splits
        )
