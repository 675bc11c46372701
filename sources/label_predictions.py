"""Reading of predicted frame labels and times to event, aligned with the ground truth."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..core.errors import Problems, UserError
from ..core.limits import LENGTH_TOLERANCE_S
from ..core.records import Surgery, SurgeryDataset
from ..processing.anticipation import find_horizon_error, format_horizon
from .io.name_lookup import NameMatcher, find_name_indices
from .io.tables import Table, mark_repeated_rows, read_table
from .predictions import (
    AlignedPredictions,
    find_per_video_files,
    match_prediction_files,
    sort_by_second,
)
from .surgeries.frame_labels import COLUMN_ALIASES

_KEY_COLUMNS = ("second", "frame", "video")
_EVENT_COLUMN = re.compile(r"(.+)_(\d+(?:\.\d+)?)min", re.IGNORECASE)
_OTHER_TASK_COLUMN = re.compile(r"phase|p_.+|rsd_.*s")


def _read_prediction_table(path: Path, key: str) -> Table:
    return read_table(path, [key], _KEY_COLUMNS, COLUMN_ALIASES)


def read_predicted_columns(path: Path) -> list[str]:
    """Read the headings of the first prediction file at `path`, except its keys."""
    file = next(iter(find_per_video_files(path).values()))
    try:
        table = _read_prediction_table(file, "second")
    except UserError:
        table = _read_prediction_table(file, "frame")
    return [name for name in table.columns if name not in _KEY_COLUMNS]


def select_label_columns(columns: list[str]) -> list[str]:
    """Omit the columns that `predict --also` adds for another task."""
    return [
        name
        for name in columns
        if not _EVENT_COLUMN.fullmatch(name)
        and not (_OTHER_TASK_COLUMN.fullmatch(name) and {"phase", "rsd_s"} & set(columns))
    ]


def parse_event_columns(columns: list[str]) -> dict[tuple[str, float], str]:
    """Select the columns `<event>_<h>min`, by event and horizon."""
    matches = filter(None, map(_EVENT_COLUMN.fullmatch, columns))
    return {(match[1], float(match[2])): match.string for match in matches}


def _read_bounded_columns(table: Table, names: list[str], maxima: list[float]) -> np.ndarray:
    headings = list(table.columns)
    columns = []
    for name, index, maximum in zip(names, find_name_indices(names, headings), maxima, strict=True):
        if index is None:
            raise UserError(f"{table.path}: has no column '{name}', which other files have.")
        columns.append(table.numbers(headings[index]))
        is_invalid = (columns[-1] < 0) | (columns[-1] > maximum)
        table.refuse(is_invalid, f"{name} is outside 0 to {maximum:g}. Check its unit, or clip it.")
    return np.stack(columns, axis=1)


def _read_image_scores(
    ground_truth: SurgeryDataset, path: Path, labels: list[str], errors: Problems
) -> dict[str, np.ndarray]:
    """Read every table at `path`. Image names identify the rows, so file names do not matter."""
    locations = {
        image: (surgery, index)
        for surgery in ground_truth.surgeries.values()
        for index, image in enumerate(surgery.image_names)
    }
    matcher, scores = NameMatcher(locations), {}
    for file in find_per_video_files(path).values():
        with errors.collect():
            table = _read_prediction_table(file, "frame")
            values = _read_bounded_columns(table, labels, [1] * len(labels))
            for row, frame in enumerate(table.text("frame")):
                if (image := matcher.match_name(frame.replace("\\", "/"))) is None:
                    raise UserError(f"{table.where(row)}: the ground truth has no '{frame}'.")
                surgery, index = locations[image]
                if surgery.name not in scores:
                    scores[surgery.name] = np.full((surgery.duration_s, len(labels)), np.nan)
                if not np.isnan(scores[surgery.name][index, 0]):
                    raise UserError(f"{table.where(row)}: is a second row of '{frame}'.")
                scores[surgery.name][index] = values[row]
    return scores


def _read_video_scores(surgery: Surgery, path: Path, labels: list[str]) -> np.ndarray:
    table = _read_prediction_table(path, "second")
    seconds = table.integers("second")
    table.refuse(mark_repeated_rows(seconds) | (seconds < 0), "second is repeated or negative.")
    if surgery.parts or surgery.fps:  # a table of labels alone does not show the duration
        table.refuse(
            seconds >= surgery.duration_s + LENGTH_TOLERANCE_S,
            f"second is past the end of {surgery.name}, which lasts {surgery.duration_s} s.",
        )
    scores = np.full((surgery.duration_s, len(labels)), np.nan)
    is_within = seconds < surgery.duration_s
    scores[seconds[is_within]] = _read_bounded_columns(table, labels, [1] * len(labels))[is_within]
    return scores


def read_label_scores(
    ground_truth: SurgeryDataset, path: Path, labels: list[str], surgeries: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Read probabilities [frames, labels] by surgery. A frame without a row has NaN.

    Args:
        ground_truth: The data set that the predictions are scored against.
        path: A prediction file, or a directory of them.
        labels: The columns to read.
        surgeries: If not empty, predictions for other surgeries are ignored.
    """
    scores = {}
    with Problems() as errors:
        if ground_truth.has_single_images:
            scores = _read_image_scores(ground_truth, path, labels, errors)
        else:
            for surgery, file in match_prediction_files(ground_truth, path, errors, surgeries):
                with errors.collect():
                    scores[surgery.name] = _read_video_scores(surgery, file, labels)
    return {name: scores[name] for name in sorted(scores) if name in (surgeries or scores)}


def read_event_minutes(
    ground_truth: SurgeryDataset, path: Path, surgeries: Collection[str] = ()
) -> tuple[AlignedPredictions, dict[str, list[str]], list[float]]:
    """Read anticipation files, which have the columns `second` and `<event>_<h>min`.

    Returns:
        The predictions, as the column `minutes` [seconds, events, horizons]; each surgery's
        events, which may differ between folds; and the horizons.
    """
    aligned, events_by_surgery = AlignedPredictions({}), {}
    columns = parse_event_columns(read_predicted_columns(path))
    horizons_min = sorted({horizon for _, horizon in columns})
    if error := find_horizon_error(horizons_min):
        raise UserError(f"{path}: the horizons in columns such as Clipper_5min {error}")
    with Problems() as errors:
        for surgery, file in match_prediction_files(ground_truth, path, errors, surgeries):
            with errors.collect():
                table = _read_prediction_table(file, "second")
                file_columns = parse_event_columns(list(table.columns)) or columns
                events = list(dict.fromkeys(event for event, _ in file_columns))
                keys = [(event, horizon) for event in events for horizon in horizons_min]
                names = [
                    file_columns.get(key, f"{key[0]}_{format_horizon(key[1])}") for key in keys
                ]
                values = _read_bounded_columns(table, names, [horizon for _, horizon in keys])
                minutes = values[sort_by_second(table)].reshape(len(table), len(events), -1)
                aligned.add_video(surgery, file, {"minutes": minutes})
                events_by_surgery[surgery.name] = events
    return aligned, events_by_surgery, horizons_min
