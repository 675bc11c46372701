"""Formats for custom procedures: `timelines`, and `videos`, which has no labels."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError
from ...core.limits import MAX_SURGERY_DURATION_S
from ...core.records import Part, Surgery, SurgeryDataset, to_whole_seconds
from ...core.setting_names import format_setting
from ...processing.timelines import UNLABELLED
from ..base import Request, SurgeryFormat
from ..io.name_lookup import VIDEO_SUFFIXES, NameMatcher, list_files, normalize_to_first_spelling
from ..io.tables import find_table, read_table
from .annotation_tools import Boris, ElanText
from .recordings import RecordingIndex
from .span_format import SpanFormat
from .spans import Track, build_spans_from_table, group_spans_into_tracks
from .times import TIME_ALIASES, read_times

MAX_FIRST_PHASE_START_S = 3600


def _check_first_phase_start(track: Track) -> None:
    """Reject a late first phase, which suggests times of day if no video gives the duration."""
    first_span = min(track.spans)
    end_s = max(span.end_s for span in track.spans)
    start_s = first_span.start_s
    if start_s >= MAX_FIRST_PHASE_START_S or start_s > max(600, end_s - start_s):
        raise UserError(
            f"{first_span.source_location}: the first phase starts {start_s / 60:.0f} minutes "
            f"in. Set {format_setting('data.times', 'clock')} if these are times of day, or "
            f"{format_setting('data.times', 'elapsed')} if they are times since the start.",
            key="data.times",
        )


def _shift_track_to_zero(track: Track) -> Track:
    offset_s = min(track.spans).start_s
    spans = [
        span._replace(start_s=span.start_s - offset_s, end_s=span.end_s - offset_s)
        for span in track.spans
    ]
    return Track(track.surgery, spans)


class Timelines(SpanFormat):
    """A table with one row per phase span, with or without videos."""

    title = "Your own table"
    layout = "`phases.csv`"
    max_overlap_s = 1e-6
    allows_longer_video = False

    @classmethod
    def find_label_files(cls, root: Path) -> Iterable[Path]:
        path = root if root.is_file() else find_table(root, "phases")
        return [path] if path.exists() and path.stem.lower() == "phases" else []

    @classmethod
    def detect(cls, root: Path) -> bool:
        """Detect a `phases` table, unless it is an annotation tool's export with that name."""
        paths = cls.find_label_files(root)
        return any(
            not (Boris.is_label_file(path) or ElanText.is_label_file(path)) for path in paths
        )

    @cached_property
    def recordings(self) -> RecordingIndex:
        return RecordingIndex.from_video_directory(self.request, self.errors, self.request.pictures)

    def read_tracks(self, path: Path) -> Iterable[Track]:
        table = read_table(path, ["video", "start_s", "end_s", "phase"], aliases=TIME_ALIASES)
        recordings = self.recordings
        matcher = NameMatcher(
            [*recordings.segments_by_surgery, *(recordings.videos if self.request.pictures else ())]
        )
        names = [
            matcher.match_name(name) or name
            for name in normalize_to_first_spelling(table.text("video"))
        ]
        starts, ends = read_times(
            table, self.request.times, lambda: np.array([*map(recordings.get_duration_s, names)])
        )
        table.refuse(ends < starts, "end_s is before start_s.")
        spans = build_spans_from_table(table, (starts, ends), table.text("phase"))
        tracks = group_spans_into_tracks(
            (name, "", "", span) for name, span in zip(names, spans, strict=True)
        )
        if self.request.times == "clock":
            return map(_shift_track_to_zero, tracks)
        if self.request.times is None:
            for track in tracks:
                if track.surgery not in matcher.known_names:
                    _check_first_phase_start(track)
        return tracks


class UnlabelledVideos(SurgeryFormat):
    """A directory of videos without labels."""

    title = "Videos without labels"
    layout = "a directory of recordings, one surgery each"
    met_real_files = "yes"
    signs = ("videos",)

    @classmethod
    def detect(cls, root: Path) -> bool:
        has_cases = find_table(root, "cases").exists()
        return super().detect(root) or has_cases or bool(list_files(root, VIDEO_SUFFIXES))

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        recordings = RecordingIndex.from_video_directory(request, problems, require_videos=True)
        full_video_segments = {
            path.stem: (Part(path, 0.0, video_duration_s),)
            for path, video_duration_s in recordings.video_durations_s.items()
        }
        surgeries = {}
        for name, parts in sorted((recordings.segments_by_surgery | full_video_segments).items()):
            duration_s = to_whole_seconds(sum(part.end_s - part.start_s for part in parts))
            if 1 <= duration_s <= MAX_SURGERY_DURATION_S:
                surgeries[name] = Surgery(name, np.full(duration_s, UNLABELLED), parts=parts)
            else:
                problems.add(
                    f"{parts[0].file}: '{name}' lasts {duration_s} s, outside 1 to "
                    f"{MAX_SURGERY_DURATION_S} s."
                )
        return SurgeryDataset(surgeries, (), ordered=True)
