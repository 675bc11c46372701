"""The `frame-labels` format: videos or single images, with a table `labels.csv`."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.errors import Problems, format_truncated_list
from ...core.records import Surgery, SurgeryDataset
from ...processing.timelines import UNLABELLED
from ..base import Request
from ..io.feature_files import FEATURE_SUFFIXES, read_features
from ..io.name_lookup import (
    NameMatcher,
    check_file_name,
    find_images_recursively,
    find_path_ignoring_case,
    list_files_by_stem,
    normalize_name,
    normalize_to_first_spelling,
)
from ..io.read_log import log_skipped_file
from ..io.surgery_ids import read_surgery_ids
from ..io.tables import (
    DELIMITERS,
    Table,
    find_table,
    read_header_candidates,
    read_table,
    split_line,
)
from ..io.unrecognized_files import find_videos
from ..splits.files import SURGERY_ALIASES, read_optional_subsets
from .recordings import find_video_directory
from .timelines import UnlabelledVideos

logger = logging.getLogger(__name__)

FORMAT_NAME = "frame-labels"
TABLE_STEM = "labels"
COLUMN_ALIASES = {
    **dict.fromkeys(("surgery", "case", "video id"), "video"),
    **{"seconds": "second", "image": "frame", "subset": "split"},
}


def read_table_headings(root: Path) -> set[str]:
    """Read the normalized cells of the lines of `labels.csv` that may be its header."""
    path = find_table(root, TABLE_STEM)
    return {
        normalize_name(cell)
        for line in (read_header_candidates(path) if path.is_file() else ())
        for delimiter in DELIMITERS
        for cell in split_line(line, delimiter)
    }


def _read_key_column(root: Path) -> str | None:
    """Return `second` if `labels.csv` labels videos, `frame` if it labels images, or else None."""
    headings = read_table_headings(root)
    has_images, has_videos = (
        find_path_ignoring_case(root, name).is_dir() for name in ("images", "videos")
    )
    has_seconds = bool(headings & {"second", "seconds"})
    if has_images and headings & {"frame", "image"} and not (has_seconds and has_videos):
        return "frame"
    return "second" if has_seconds else None


def has_image_labels(root: Path) -> bool:
    """Return whether `root` has single images and a `labels.csv` with a row for each."""
    return _read_key_column(root) == "frame"


def _read_images(request: Request, errors: Problems) -> SurgeryDataset:
    required = ["frame"] if request.surgery_pattern else ["frame", "surgery"]
    aliases = SURGERY_ALIASES | {"image": "frame"}
    table = read_table(find_table(request.root, TABLE_STEM), required, ["split"], aliases)
    directory = find_path_ignoring_case(request.root, "images")
    images = find_images_recursively(directory)
    frames = [cell.replace("\\", "/") for cell in table.text("frame")]
    surgeries = read_surgery_ids(table, request.surgery_pattern)
    matcher = NameMatcher(images)
    surgery_by_image: dict[str, str] = {}
    for row, frame in enumerate(frames):
        name = matcher.match_name(frame)
        if name is None:
            errors.add(f"{table.where(row)}: no image '{frame}' in {directory}. Add it.")
        elif name in surgery_by_image:
            errors.add(f"{table.where(row)}: frame '{name}' has two rows. Remove one.")
        else:
            surgery_by_image[name] = check_file_name(surgeries[row], table.where(row))
    if (unlisted := sorted(images.keys() - surgery_by_image.keys())) and not errors.messages:
        logger.warning(f"Not in {table.path}, and so left out: {format_truncated_list(unlisted)}")
        for name in unlisted:
            log_skipped_file(images[name], f"has no row in {table.path.name}")
    names_by_surgery: dict[str, list[str]] = {}
    for name, surgery in sorted(surgery_by_image.items()):
        names_by_surgery.setdefault(surgery, []).append(name)
    return SurgeryDataset(
        {
            surgery: Surgery(
                surgery,
                np.full(len(names), UNLABELLED),
                images={index: images[name] for index, name in enumerate(names)},
                image_names=tuple(names),
            )
            for surgery, names in sorted(names_by_surgery.items())
        },
        (),
        ordered=True,
        splits=_read_splits(table, surgeries, errors),
    )


def _read_splits(table: Table, surgeries: list[str], errors: Problems) -> list[dict[str, str]]:
    """Read the column `split`, given the surgery of each row."""
    if not (subsets := read_optional_subsets(table, surgeries, errors)):
        return []
    if "test" not in subsets.values():
        errors.add(f"{table.path}: the column split has no test surgery. Add one, or remove it.")
    return [subsets]


def _read_surgeries_without_videos(root: Path, table: Table) -> SurgeryDataset:
    """Read surgeries that end with their feature file, or else with their last labelled second."""
    durations_s: dict[str, int] = {}
    names = normalize_to_first_spelling(table.text("video"))
    for name, second in zip(names, table.seconds("second").tolist(), strict=True):
        durations_s[name] = max(durations_s.get(name, 0), int(second) + 1)
    matcher = NameMatcher(durations_s)
    feature_files = list_files_by_stem(find_path_ignoring_case(root, "features"), FEATURE_SUFFIXES)
    for stem, path in feature_files.items():
        if name := matcher.match_name(stem):
            durations_s[name] = max(durations_s[name], len(read_features(path)))
    surgeries = {
        name: Surgery(check_file_name(name, str(table.path)), np.full(duration_s, UNLABELLED))
        for name, duration_s in sorted(durations_s.items())
    }
    return SurgeryDataset(surgeries, (), ordered=True)


class FrameLabels(UnlabelledVideos):
    """The videos or images that `labels.csv` labels. A task reads the label columns itself."""

    title = "Your own frame labels"
    layout = "`labels.csv`, with `videos/` or `images/`"
    own_split = "the column `split`"

    @classmethod
    def detect(cls, root: Path) -> bool:
        return _read_key_column(root) is not None

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        if has_image_labels(request.root):
            return _read_images(request, problems)
        path = find_table(request.root, TABLE_STEM)
        table = read_table(path, ["video", "second"], ["split"], COLUMN_ALIASES)
        if request.pictures or find_videos(find_video_directory(request.root), Problems()):
            dataset = super().read(request, problems)
        else:
            dataset = _read_surgeries_without_videos(request.root, table)
        matcher = NameMatcher(dataset.surgeries)
        names = table.convert("video", lambda cell: matcher.match_name(cell) or cell)
        splits = [
            {name: subsets[name] for name in dataset.surgeries if name in subsets}
            for subsets in _read_splits(table, names, problems)
        ]
        return replace(dataset, splits=splits)
