"""Public phase data sets in their original layouts."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError
from ...core.records import SurgeryDataset, compute_row_index_per_second
from ...core.setting_names import format_setting
from ..base import Request
from ..io.name_lookup import IMAGE_SUFFIXES, find_path_ignoring_case, list_files
from ..io.read_log import log_detection
from ..io.tables import Table, find_table, read_table
from ..io.text import read_file_prefix, read_json, read_text
from ..splits.published import build_numbered_splits
from . import cholec80
from .phase_files import (
    DEFAULT_LABEL_FPS,
    parse_phase_column,
    parse_surgery_name,
    read_phase_table,
    select_row_per_second,
)
from .span_format import SpanFormat
from .spans import Span, Track, build_spans_from_labels, build_spans_from_table

TABLE_SUFFIX_PATTERN = r"\.(txt|csv|tsv|xlsx)"


def _parse_last_number(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])


def _build_track_from_frame_table(
    surgery: str, table: Table, fps: float, phases: tuple[str, ...], first_id: int = 0
) -> Track:
    """Build a track from a table with one row per frame, or per fixed number of frames."""
    indices = parse_phase_column(table, phases, dict(enumerate(phases, first_id)))
    names = np.array([*phases, ""])[indices[select_row_per_second(table, fps)]].tolist()
    return Track(surgery, build_spans_from_labels(names, str(table.path)), fps=fps)


class M2CAI16(SpanFormat):
    """M2CAI16, whose test videos have names such as `test_workflow_video_01`."""

    title = "M2CAI16"
    layout = "`train_dataset/workflow_video_01.txt`"
    own_split = "27 / 14"
    met_real_files = "predictions only"
    file_name_pattern = rf"(test_)?workflow_video_\d+{TABLE_SUFFIX_PATTERN}"
    phases = cholec80.M2CAI16_PHASES

    def read_tracks(self, path: Path) -> Iterable[Track]:
        fps = self.request.fps or DEFAULT_LABEL_FPS
        log_detection("Rate", f"labels count frames at {fps:g} fps")
        yield _build_track_from_frame_table(path.stem, read_phase_table(path), fps, self.phases)

    def get_official_subset(self, surgery: str) -> str | None:
        return "test" if surgery.lower().startswith("test") else "train"


class HeiChole(SpanFormat):
    """HeiChole, whose label files each count frames at their video's frame rate."""

    title = "HeiChole"
    layout = "`Phase/Hei-Chole1_Annotation_Phase.csv`"
    file_name_pattern = rf"Hei-?Chole\d+_Annotation_Phase{TABLE_SUFFIX_PATTERN}"
    phases = cholec80.PHASES

    def read_tracks(self, path: Path) -> Iterable[Track]:
        name = parse_surgery_name(path)
        fps = self.request.fps or self.recordings.probe_frame_rate(name)
        if fps is None:
            raise UserError(
                f"{path}: counts frames at its video's rate, and there is no video {name}. Add the "
                f"videos, or set {format_setting('data.fps', 25)} if they all have that rate.",
                key="data.fps",
            )
        log_detection("Rate", f"labels count frames at {fps:g} fps")
        yield _build_track_from_frame_table(name, read_phase_table(path), fps, self.phases)


class AutoLaparo(SpanFormat):
    """AutoLaparo: one row per second, numbered from 1. Phase ids start at 0 or 1, by copy."""

    title = "AutoLaparo"
    layout = "`labels/label_01.txt`"
    own_split = "01-10 / 11-14 / 15-21"
    file_name_pattern = rf"label_\d+{TABLE_SUFFIX_PATTERN}"
    phases = (
        "Preparation",
        "Dividing Ligament and Peritoneum",
        "Dividing Uterine Vessels and Ligament",
        "Transecting the Vagina",
        "Specimen Removal",
        "Suturing",
        "Washing",
    )

    @cached_property
    def _tables(self) -> dict[Path, Table]:
        return {path: read_phase_table(path) for path in self.find_label_files(self.request.root)}

    def read_tracks(self, path: Path) -> Iterable[Track]:
        is_zero_based = any("0" in table.columns["phase"] for table in self._tables.values())
        first_id = 0 if is_zero_based else 1
        self.phase_names_by_id.update(enumerate(self.phases, first_id))
        log_detection("Rate", "a row a second")
        table = self._tables[path]
        if "frame" in table:
            frames = table.integers("frame")
            table.refuse(frames - frames.min() >= len(table), "expected one row per second.")
            table = replace(table, columns=table.columns | {"frame": frames - min(1, frames.min())})
        yield _build_track_from_frame_table(
            parse_surgery_name(path), table, 1, self.phases, first_id
        )

    def get_official_subset(self, surgery: str) -> str | None:
        number = _parse_last_number(surgery)
        return "train" if number <= 10 else "val" if number <= 14 else "test"


class MultiBypass140(SpanFormat):
    """MultiBypass140. Its official folds are not read: they are pickles, which can execute code."""

    title = "MultiBypass140"
    layout = "`labels/bern/labels_by70/BBP01.mp4.json`, with the tiers `phases` and `steps`"
    met_real_files = "yes"
    file_name_pattern = r"[BS]BP\d+\.mp4\.json"
    max_search_depth = 3
    default_tier = "phases"
    FIRST_EVENT_ID = 12
    """Ids from this value upward denote events within a phase."""

    def read_tracks(self, path: Path) -> Iterable[Track]:
        for tier, rows in read_json(path).items():
            if tier == "phases":
                rows = [row for row in rows if row["label_id"] < self.FIRST_EVENT_ID]
            if tier == (self.request.tier or self.default_tier):
                self.phase_names_by_id.update({row["label_id"]: row["label_name"] for row in rows})
            spans = [
                Span(row["start"] / 1000, row["end"] / 1000, row["label_name"], str(path))
                for row in rows
            ]
            yield Track(path.name.partition(".")[0], spans, tier)


_CHOLECT50_VIDEOS = {
    *(1, 2, 4, 5, 6, 8, 10, 12, 13, 14, 15, 18, 22, 23, 25, 26, 27, 29, 31, 32, 35, 36, 40, 42, 43),
    *(47, 48, 49, 50, 51, 52, 56, 57, 60, 62, 65, 66, 68, 70, 73, 74, 75, 78, 79, 80),
    *(92, 96, 103, 110, 111),
}
_CHOLECT50_HELD_OUT_VIDEOS = {
    "rdv": ((8, 12, 29, 50, 78), (6, 10, 14, 32, 42, 51, 73, 74, 80, 111)),
    "challenge": ((5, 18, 36, 65, 74), (92, 96, 103, 110, 111)),
}
"""The validation and the test videos of each published split."""


class CholecT50(SpanFormat):
    """CholecT50: frames at 1 fps, each with label vectors whose 15th element is the phase id."""

    title = "CholecT50"
    layout = "`labels/VID01.json`, and frames as `videos/VID01/000000.png`"
    met_real_files = "yes"
    file_name_pattern = r"VID\d+\.json"
    own_split = "by name: `rdv`, `challenge`"
    PHASE_VECTOR_INDEX = 14

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        dataset = super().read(request, problems)
        splits = {
            name: {"train": _CHOLECT50_VIDEOS - {*val, *test}, "val": val, "test": test}
            for name, (val, test) in _CHOLECT50_HELD_OUT_VIDEOS.items()
        }
        named_splits = build_numbered_splits(splits, dataset.surgeries, "VID{:02}")
        return replace(dataset, named_splits=named_splits)

    def read_tracks(self, path: Path) -> Iterable[Track]:
        document = read_json(path)
        names = {int(phase_id): name for phase_id, name in document["categories"]["phase"].items()}
        self.phase_names_by_id.update(names)
        spans = []
        for frame, vectors in document["annotations"].items():
            phase_id = max((int(vector[self.PHASE_VECTOR_INDEX]) for vector in vectors), default=-1)
            spans.append(
                Span(
                    int(frame), int(frame) + 1, names[phase_id] if phase_id >= 0 else "", str(path)
                )
            )
        yield Track(path.stem, spans)

    def find_frame_files(self, surgery: str, duration_s: int) -> dict[int, Path]:
        directory = find_path_ignoring_case(self.request.root, "videos") / surgery
        paths = list_files(directory, IMAGE_SUFFIXES) if directory.is_dir() else []
        paths_by_second = {int(path.stem): path for path in paths if path.stem.isdecimal()}
        return {second: path for second, path in paths_by_second.items() if second < duration_s}


class Cataract1K(SpanFormat):
    """Cataract-1K, in which the idle time between two phases is unlabelled."""

    title = "Cataract-1K"
    layout = "`annotations/case_1/case_1_annotations_phases.csv`"
    file_name_pattern = rf"case_\d+_annotations_phases{TABLE_SUFFIX_PATTERN}"
    max_search_depth = 3

    def read_tracks(self, path: Path) -> Iterable[Track]:
        table = read_table(path, ["comment", "sec", "endSec"])
        times_s = table.seconds("sec"), table.seconds("endSec")
        spans = build_spans_from_table(table, times_s, table.text("comment"))
        yield Track(f"case_{_parse_last_number(path.stem)}", spans)


class PitVis(SpanFormat):
    """PitVis: one row per second. Without `map_steps.csv`, steps are named by their ids."""

    title = "PitVis"
    layout = "`annotations_01.csv`, and `map_steps.csv`"
    file_name_pattern = rf"annotations_\d+{TABLE_SUFFIX_PATTERN}"
    max_search_depth = 1

    @classmethod
    def is_label_file(cls, path: Path) -> bool:
        return path.suffix == ".xlsx" or "int_step" in read_file_prefix(path)

    def read_tracks(self, path: Path) -> Iterable[Track]:
        candidates = [find_table(directory, "map_steps") for directory in path.parents[:2]]
        legends = [
            read_table(file, ["int_step", "str_step"]) for file in candidates if file.exists()
        ]
        if legends:
            legend = legends[0]
            rows = zip(legend.integers("int_step").tolist(), legend.text("str_step"), strict=True)
            self.phase_names_by_id.update({step_id: name for step_id, name in rows if step_id >= 0})
        table = read_table(path, ["second", "int_step"], aliases={"int_time": "second"})
        steps = table.integers("int_step")[select_row_per_second(table, 1)].tolist()
        names = [self.phase_names_by_id.get(step, str(step)) if step >= 0 else "" for step in steps]
        yield Track(
            path.stem.lower().replace("annotations", "video"),
            build_spans_from_labels(names, str(path)),
        )


class ActionSegmentation(SpanFormat):
    """The layout of MS-TCN and its successors: one row per second, unless `data.fps` is set."""

    title = "Action segmentation"
    layout = "`groundTruth/<video>.txt`, `mapping.txt`, `splits/`, and `features/` as [width, rows]"
    own_split = "its bundles"
    allows_longer_video = False

    @classmethod
    def find_label_files(cls, root: Path) -> Iterable[Path]:
        directory = find_path_ignoring_case(root, "groundtruth")
        return list_files(directory, {".txt"}) if directory.is_dir() else []

    def read_tracks(self, path: Path) -> Iterable[Track]:
        rows = [line.strip() for line in read_text(path).strip().split("\n")]
        fps = self.request.fps or 1
        log_detection("Rate", f"{fps:g} row(s) a second")
        names = [rows[row] for row in compute_row_index_per_second(len(rows), fps)]
        if not names or rows == [""]:
            raise UserError(f"{path}: lasts under a second. Check the file and data.fps.")
        yield Track(path.stem, build_spans_from_labels(names, str(path)), fps=fps)

    def get_official_splits(self, surgeries: Collection[str]) -> list[dict[str, str]]:
        directory = find_path_ignoring_case(self.request.root, "splits")
        splits: dict[int, dict[str, str]] = {}
        for path in list_files(directory, {".bundle"}) if directory.is_dir() else ():
            if match := re.fullmatch(r"(train|val|test)\.split(\d+)", path.stem):
                subset = match[1]
                split = splits.setdefault(int(match[2]), {})
                for name in (Path(line.strip()).stem for line in read_text(path).split("\n")):
                    if name in surgeries and split.setdefault(name, subset) != subset:
                        raise UserError(f"{path}: '{name}' is in {split[name]} too. Remove one.")
        return [splits[number] for number in sorted(splits)]

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        if (path := find_path_ignoring_case(request.root, "mapping.txt")).exists():
            rows = re.findall(r"^\s*(\d+)\s+(.*\S)", read_text(path), re.MULTILINE)
            self.phase_names_by_id.update({int(number): name for number, name in rows})
        return replace(super().read(request, problems), features_by_column=True)
