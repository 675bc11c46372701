"""Time spans of phases, the intermediate representation of most label readers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...core.limits import MAX_SURGERY_DURATION_S
from ...core.records import find_phase_boundaries_s, to_whole_seconds
from ...core.setting_names import format_setting
from ...processing.timelines import UNLABELLED
from ..io.name_lookup import find_name_indices
from ..io.read_log import log_detection
from ..io.tables import Table


class Span(NamedTuple):
    """A time interval of one phase. `end_s` is exclusive, and an empty `phase` is unlabelled."""

    start_s: float
    end_s: float
    phase: str
    source_location: str
    """Source file and, for a table, line number."""


@dataclass(frozen=True)
class Track:
    """One surgery's spans, on one tier of its file."""

    surgery: str
    spans: list[Span] = field(default_factory=list)
    tier: str = ""
    video: str = ""
    """Name of the video that the label file refers to, if any."""
    fps: float | None = None
    """Frame rate of the frame numbers in the label file, if it has any."""


def build_spans_from_labels(phases: Sequence[str], source_location: str) -> list[Span]:
    """Merge per-second phase names into spans."""
    boundaries_s = find_phase_boundaries_s(np.unique(phases, return_inverse=True)[1])
    return [
        Span(start_s, end_s, phases[start_s], source_location)
        for start_s, end_s in pairwise(boundaries_s)
    ]


def build_spans_from_table(
    table: Table, times_s: Iterable[np.ndarray], phases: list[str]
) -> list[Span]:
    """Build one span per row of `table`. `times_s` is the start column and the end column."""
    rows = enumerate(zip(*times_s, phases, strict=True))
    return [Span(start, end, phase, table.where(row)) for row, (start, end, phase) in rows]


def group_spans_into_tracks(spans: Iterable[tuple[str, str, str, Span]]) -> list[Track]:
    """Group `(surgery, tier, video, span)` tuples by surgery and tier."""
    tracks: dict[tuple[str, str], Track] = {}
    for surgery, tier, video, span in spans:
        tracks.setdefault((surgery, tier), Track(surgery, [], tier, video)).spans.append(span)
    return list(tracks.values())


def select_tier_tracks(tracks: Sequence[Track], requested_tier: str | None) -> dict[str, Track]:
    """Select each surgery's track. `requested_tier` may be None if each has only one tier."""
    tracks_by_surgery: dict[str, list[Track]] = {}
    for track in tracks:
        if track.spans:
            tracks_by_surgery.setdefault(track.surgery, []).append(track)
    tiers = list(
        dict.fromkeys(
            track.tier for surgery_tracks in tracks_by_surgery.values() for track in surgery_tracks
        )
    )
    if requested_tier is not None:
        (tier_index,) = find_name_indices([requested_tier], tiers)
        if tier_index is None:
            hint = (
                suggest_closest_name(requested_tier, tiers)
                if any(tiers)
                else "These files have no tiers."
            )
            raise UserError.from_setting(
                "data.tier", requested_tier, f"no such tier has any labels. {hint}"
            )
        tiers = [tiers[tier_index]]
    selected_tracks = {}
    for surgery, surgery_tracks in tracks_by_surgery.items():
        source_location = surgery_tracks[0].spans[0].source_location
        surgery_tracks = [track for track in surgery_tracks if track.tier in tiers]
        if not surgery_tracks:
            raise UserError(
                f"{source_location}: has no labels on the tier '{requested_tier}'. "
                "Add them, or remove the file."
            )
        if len({track.tier for track in surgery_tracks}) > 1:
            tier_list = format_truncated_list((track.tier for track in surgery_tracks), 20)
            example = format_setting("data.tier", repr(surgery_tracks[0].tier))
            raise UserError(
                f"{source_location}: has several tiers: {tier_list}. Select the one with the "
                f"phases, as in {example}.",
                key="data.tier",
            )
        if len(surgery_tracks) > 1:
            raise UserError(
                f"{source_location} and {surgery_tracks[1].spans[0].source_location} both label "
                f"'{surgery}'. Remove one."
            )
        selected_tracks[surgery] = surgery_tracks[0]
        if surgery_tracks[0].tier:
            log_detection("Tier", surgery_tracks[0].tier)
    return selected_tracks


def compute_labeled_duration_s(track: Track) -> int:
    """Validate the span times, and return the end of the last labeled span in whole seconds."""
    for span in track.spans:
        if not 0 <= span.start_s <= span.end_s <= MAX_SURGERY_DURATION_S:
            raise UserError(
                f"{span.source_location}: '{span.phase}' runs from {span.start_s:g} to "
                f"{span.end_s:g} s. Expected start <= end, within 0 to {MAX_SURGERY_DURATION_S} s."
            )
    labeled_spans = [span for span in track.spans if span.phase] or track.spans
    return to_whole_seconds(max(span.end_s for span in labeled_spans))


def rasterize_track(
    track: Track, duration_s: int, phase_indices: dict[str, int], max_overlap_s: float
) -> np.ndarray:
    """Convert spans to per-second phase indices. In an overlap, the later start takes precedence.

    Args:
        track: Spans to convert.
        duration_s: Length of the result.
        phase_indices: Index of each phase name.
        max_overlap_s: Longest overlap that raises no `UserError`.

    Returns:
        Phase indices, shape [duration_s], with `UNLABELLED` in gaps.
    """
    labels = np.full(duration_s, UNLABELLED)
    last_ending = None
    for span in sorted(span for span in track.spans if span.phase):
        if last_ending and min(last_ending.end_s, span.end_s) - span.start_s > max_overlap_s:
            other_location = last_ending.source_location
            other_span = (
                other_location.rpartition(", ")[2]
                if ", line " in other_location
                else "another span"
            )
            raise UserError(
                f"{span.source_location}: overlaps {other_span}: '{span.phase}' starts at "
                f"{span.start_s:g} s, but '{last_ending.phase}' ends at {last_ending.end_s:g} s."
            )
        start, stop = (int(np.ceil(time_s - 1e-6)) for time_s in (span.start_s, span.end_s))
        labels[start:stop] = phase_indices[span.phase]
        last_ending = max(span, last_ending or span, key=lambda candidate: candidate.end_s)
    return labels
