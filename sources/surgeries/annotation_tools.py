"""Exports of annotation tools. `data.tier` selects one tier if an export has several."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...core.errors import Problems, UserError, format_truncated_list
from ...core.limits import MAX_SURGERY_DURATION_S
from ...core.records import SurgeryDataset
from ...core.setting_names import format_setting
from ..base import Request
from ..io.name_lookup import (
    IMAGE_SUFFIXES,
    UPLOAD_PREFIX_PATTERN,
    VIDEO_SUFFIXES,
    parse_exported_path,
)
from ..io.read_log import log_detection
from ..io.tables import Table, parse_number, read_header_candidates, read_table, split_line
from ..io.text import read_file_prefix, read_json, read_xml
from ..io.unrecognized_files import find_label_file_candidates
from .public_datasets import TABLE_SUFFIX_PATTERN
from .span_format import SpanFormat
from .spans import Span, Track, build_spans_from_table, group_spans_into_tracks

logger = logging.getLogger(__name__)

MAX_UNAMBIGUOUS_SECONDS = 10_000
"""If no integer time exceeds this, the unit is seconds: milliseconds would be too short."""


def _parse_video_name(address: str) -> str:
    """Return the file stem of a URL, or of a POSIX or Windows path."""
    return Path(unquote(parse_exported_path(address))).stem


class _AnnotationToolFormat(SpanFormat):
    max_search_depth = 1
    max_overlap_s = 1.0
    """Annotators often start a phase just before they end the previous one."""

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        """Read the exports, and warn about other label files, which may contain more surgeries."""
        label_files = set(self.find_label_files(request.root))
        candidates = find_label_file_candidates(request.root) if request.root.is_dir() else []
        if skipped_names := [path.name for path in candidates if path not in label_files]:
            logger.warning(
                f"Skipped files that are not {self.title} exports: "
                f"{format_truncated_list(skipped_names)}"
            )
        return super().read(request, problems)


class Elan(_AnnotationToolFormat):
    """ELAN's native files. A reference annotation has the times of the annotation it refers to."""

    title = "ELAN"
    layout = "`<video>.eaf`"
    met_real_files = "yes"
    file_name_pattern = r".*\.eaf"

    def read_tracks(self, path: Path) -> Iterable[Track]:
        root = read_xml(path)
        media = next((element.attrib for element in root.iter("MEDIA_DESCRIPTOR")), {})
        origin_ms = float(media.get("TIME_ORIGIN", 0))
        slot_times_s = {
            time_slot.attrib["TIME_SLOT_ID"]: (
                origin_ms + float(time_slot.get("TIME_VALUE", "nan"))
            )
            / 1000
            for time_slot in root.iter("TIME_SLOT")
        }
        annotations_by_id = {
            element.get("ANNOTATION_ID"): element for element in root.iterfind("TIER/ANNOTATION/*")
        }

        def resolve_times_s(annotation_id: str) -> tuple[float, float]:
            attributes = annotations_by_id[annotation_id].attrib
            if "ANNOTATION_REF" in attributes:
                return resolve_times_s(attributes["ANNOTATION_REF"])
            return slot_times_s[attributes["TIME_SLOT_REF1"]], slot_times_s[
                attributes["TIME_SLOT_REF2"]
            ]

        for tier in root.iter("TIER"):
            spans = [
                Span(*resolve_times_s(element.attrib["ANNOTATION_ID"]), value, str(path))
                for element in tier.iterfind("ANNOTATION/*")
                if (value := element.findtext("ANNOTATION_VALUE", "").strip())
            ]
            video = _parse_video_name(media.get("MEDIA_URL", ""))
            yield Track(path.stem, spans, tier.attrib["TIER_ID"], video)


def _infer_elan_columns(cells: list[str]) -> list[str] | None:
    """Infer column names from consecutive start, end and duration cells that are consistent.

    Each of the three values may appear in up to three notations, of which the first is read.
    """
    numbers = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        with suppress(ValueError):
            numbers[index] = parse_number(cell, "," if "," in cell else ".")
    for notation_count in (3, 2, 1):
        for start_column in (2, 1):
            column_indices = [start_column + notation_count * step for step in range(4)]
            if (
                column_indices[-1] < len(cells)
                and np.isfinite(numbers[start_column : column_indices[-1]]).all()
            ):
                start, end, duration = numbers[column_indices[:3]]
                if duration > 0 and abs(start + duration - end) < 0.002:
                    names = dict(
                        zip(column_indices, ("start", "end", "duration", "phase"), strict=True)
                    )
                    return [
                        "tier",
                        *(names.get(index, f"column {index}") for index in range(1, len(cells))),
                    ]
    return None


class ElanText(_AnnotationToolFormat):
    """ELAN's tab-delimited text, which has no header."""

    title = "ELAN, as text"
    layout = "`<video>.txt`: tier, participant, start, end, duration, value"
    met_real_files = "yes"
    file_name_pattern = rf".*{TABLE_SUFFIX_PATTERN}"

    @classmethod
    def is_label_file(cls, path: Path) -> bool:
        """Check the first row for ELAN's columns. A file with a header is a custom table."""
        lines = read_header_candidates(path)
        first_row = next((line for line in lines if len(re.findall(r"[^\t;,]+", line)) > 4), "")
        rows = (split_line(first_row, delimiter) for delimiter in "\t;,")
        return any(_infer_elan_columns(cells) and not cells[0].isdecimal() for cells in rows)

    def read_tracks(self, path: Path) -> Iterable[Track]:
        table = read_table(path, ["tier", "start", "end", "phase"], headerless=_infer_elan_columns)
        times = np.array([table.numbers("start"), table.numbers("end")])
        are_integers = all(cell.isdecimal() for cell in table.text("start") + table.text("end"))
        if are_integers and MAX_UNAMBIGUOUS_SECONDS < times.max() <= MAX_SURGERY_DURATION_S:
            raise UserError(f"{path}: its times may be seconds or milliseconds. Export ss.msec.")
        if are_integers and times.max() > MAX_UNAMBIGUOUS_SECONDS:
            times /= 1000
        spans = build_spans_from_table(table, times, table.text("phase", required=False))
        rows = zip(table.text("tier"), spans, strict=True)
        return group_spans_into_tracks(
            (path.stem, tier, "", span) for tier, span in rows if span.phase
        )


class Boris(_AnnotationToolFormat):
    """BORIS's aggregated or tabular events. A tier is a subject and its behavioral category."""

    title = "BORIS"
    layout = "aggregated or tabular events, as any table"
    met_real_files = "yes"
    file_name_pattern = rf".*{TABLE_SUFFIX_PATTERN}"
    COLUMNS = ("Observation id", "Subject", "Behavioral category", "Media file", "Time offset (s)")
    ALIASES = {"Media file path": "Media file", "Media file name": "Media file"}  # noqa: RUF012

    @classmethod
    def is_label_file(cls, path: Path) -> bool:
        lines = [line.lower() for line in read_header_candidates(path)]
        return any("behavior" in line and "subject" in line for line in lines)

    def _iter_spans(
        self, table: Table, track_keys: list[tuple[str, str]]
    ) -> Iterator[tuple[int, Span]]:
        """Yield each span with the index of its start row. POINT events are skipped."""
        behaviors = table.text("Behavior")
        event_types = [
            event_type.upper()
            for event_type in table.text("Status" if "Status" in table else "Behavior type")
        ]
        if "Start (s)" in table:
            times = table.seconds("Start (s)"), table.seconds("Stop (s)", required=False)
            spans = enumerate(build_spans_from_table(table, times, behaviors))
            yield from ((row, span) for row, span in spans if event_types[row] != "POINT")
            return
        times_s = table.seconds("Time").tolist()
        open_start_rows: dict[tuple[object, str], int] = {}
        for row in np.argsort(times_s, kind="stable").tolist():
            key = track_keys[row], behaviors[row]
            if event_types[row] == "STOP" and key in open_start_rows:
                start_row = open_start_rows.pop(key)
                yield (
                    start_row,
                    Span(times_s[start_row], times_s[row], behaviors[row], table.where(start_row)),
                )
            elif event_types[row] == "START" and key not in open_start_rows:
                open_start_rows[key] = row
            elif event_types[row] != "POINT":
                raise UserError(
                    f"{table.where(row)}: unmatched {event_types[row]} event. Each START must be "
                    "followed by one STOP."
                )
        for row in open_start_rows.values():
            raise UserError(f"{table.where(row)}: this START has no STOP. Add one.")

    def read_tracks(self, path: Path) -> Iterable[Track]:
        optional = [*self.COLUMNS, "Time", "Status", "Behavior type", "Start (s)", "Stop (s)"]
        table = read_table(path, ["Behavior"], optional, self.ALIASES)
        if not {"Time", "Start (s)"} & table.columns.keys():
            raise UserError(
                f"{path}: has no column 'Time' or 'Start (s)'. Export aggregated or tabular events."
            )
        names, subjects, categories, media, offsets = (
            table.text(column, False) for column in self.COLUMNS
        )
        offsets += [table.preamble.get("Time offset (s)", "")]
        if any(re.search("[1-9]", offset) for offset in offsets):
            raise UserError(f"{path}: has a time offset. Set it to 0 in BORIS, and export again.")
        tiers = (
            ": ".join(filter(None, (subject or "No focal subject", category)))
            for subject, category in zip(subjects, categories, strict=True)
        )
        default_name = table.preamble.get("Observation id", path.stem)
        track_keys = list(zip((name or default_name for name in names), tiers, strict=True))
        spans = self._iter_spans(table, track_keys)
        return group_spans_into_tracks(
            (*track_keys[row], _parse_video_name(media[row]), span) for row, span in spans
        )


class Anvil(_AnnotationToolFormat):
    """Anvil's XML. A tier is a track, or one attribute of a track whose elements have several."""

    title = "Anvil"
    layout = "`<video>.anvil`"
    met_real_files = "yes"
    file_name_pattern = r".*\.(anvil|xml)"

    @classmethod
    def is_label_file(cls, path: Path) -> bool:
        return path.suffix.lower() == ".anvil" or bool(
            re.search(r"<annotation>\s*<head", read_file_prefix(path))
        )

    def read_tracks(self, path: Path) -> Iterable[Track]:
        root = read_xml(path)
        video = _parse_video_name(
            next((element.attrib["src"] for element in root.iter("video")), "")
        )
        for track in root.iter("track"):
            spans_by_attribute: dict[str, list[Span]] = {}
            for element in track.iterfind("el[@start][@end]"):
                times_s = float(element.attrib["start"]), float(element.attrib["end"])
                for attribute in element.iterfind("attribute"):
                    span = Span(*times_s, (attribute.text or "").strip(), str(path))
                    spans_by_attribute.setdefault(attribute.attrib["name"], []).append(span)
            for name, spans in spans_by_attribute.items():
                tier = track.attrib["name"] + (f": {name}" if len(spans_by_attribute) > 1 else "")
                yield Track(path.stem, spans, tier, video)


def _find_video_address(data: Mapping[str, Any], path: Path) -> str:
    """Find the video among a Label Studio task's `data`, whose keys the project chooses."""
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    suffixes = {key: Path(parse_exported_path(text)).suffix.lower() for key, text in texts.items()}
    video_keys = [key for key in texts if suffixes[key] in VIDEO_SUFFIXES]
    if "video" in texts and ("video" in video_keys or not video_keys):
        return texts["video"]
    if not video_keys and not IMAGE_SUFFIXES.isdisjoint(suffixes.values()):
        raise UserError(
            f"{path} is Label Studio's JSON for images. Export the project as COCO instead, and "
            "keep only that export."
        )
    if len({_parse_video_name(texts[key]) for key in video_keys or texts}) != 1:
        raise UserError(
            f"{path}: a task's data must name one video, but has the keys "
            f"{format_truncated_list(data)}. Rename the video's key to 'video'."
        )
    return texts[(video_keys or list(texts))[0]]


def _list_annotations(task: Mapping[str, Any]) -> list[list[tuple[str, Mapping[str, Any]]]]:
    """List each annotation of a task in JSON or JSON-MIN, as its controls' names and values."""
    if "data" not in task:
        controls = {name: values for name, values in task.items() if isinstance(values, list)}
        return [
            [
                (name, value)
                for name, values in controls.items()
                for value in values
                if isinstance(value, dict)
            ]
        ]
    return [
        [
            (result.get("from_name", "labels"), result.get("value", {}))
            for result in annotation["result"]
        ]
        for annotation in task["annotations"]
        if not annotation.get("was_cancelled")
    ]


class LabelStudio(_AnnotationToolFormat):
    """Label Studio's JSON. A tier is a control; a task's second annotation is its `#2`."""

    title = "Label Studio"
    layout = "a JSON export with `timelinelabels`, and `data.fps`"
    file_name_pattern = r".*\.json"

    @classmethod
    def is_label_file(cls, path: Path) -> bool:
        return bool(re.search(r'"timelinelabels"|"completed_by"', read_file_prefix(path)))

    def read_tracks(self, path: Path) -> Iterable[Track]:
        document = read_json(path)
        tasks = document if isinstance(document, list) else [document]
        videos = [
            _parse_video_name(_find_video_address(task.get("data", task), path)) for task in tasks
        ]
        if (fps := self.request.fps) is None:
            raise UserError(
                f"{path}: counts frames at the project's frameRate, which the export omits. Set "
                f"it, as in {format_setting('data.fps', 24)}, which is Label Studio's default.",
                key="data.fps",
            )
        log_detection("Rate", f"labels count frames at {fps:g} fps")
        spans = []
        for task, video in zip(tasks, videos, strict=True):
            name = re.sub(UPLOAD_PREFIX_PATTERN, "", video)
            for annotation_number, annotation in enumerate(_list_annotations(task), start=1):
                for control, value in annotation:
                    tier = control + (f" #{annotation_number}" if annotation_number > 1 else "")
                    for frame_range in value.get("ranges", ()):
                        times_s = max(0, frame_range["start"] - 1) / fps, frame_range["end"] / fps
                        for phase in value.get("timelinelabels", ()):
                            spans.append((name, tier, video, Span(*times_s, phase, str(path))))
        return group_spans_into_tracks(spans)
