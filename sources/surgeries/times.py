"""Parsing of manually entered times, in which 12:30 may be mm:ss or hh:mm."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...core.errors import UserError
from ...core.limits import LENGTH_TOLERANCE_S, MAX_SURGERY_DURATION_S
from ...core.setting_names import format_setting
from ..io.read_log import log_detection
from ..io.tables import Table

TIME_ALIASES = {"start": "start_s", "end": "end_s", "surgery": "video", "case": "video"}
TIME_COLUMNS = ("start_s", "end_s")
_TWO_FIELD_TIME_PATTERN = re.compile(r"(\d+):([0-5]\d)([.,]\d+)?")
_PADDED_TIME_PATTERN = re.compile(r"(\d+):([0-5]\d)():00")
"""A spreadsheet turns a typed 2:35 into 2:35:00."""


def _parse_time_columns(
    table: Table, pattern: re.Pattern[str], unit_s: int, required: bool
) -> np.ndarray:
    """Parse the times to seconds, [2, rows]. The first field of `pattern` counts `unit_s`."""

    def convert_to_hms(cell: str) -> str:
        if not (match := pattern.fullmatch(cell)):
            return cell
        minutes, seconds = divmod(unit_s * int(match[1]) + unit_s // 60 * int(match[2]), 60)
        return f"{minutes // 60}:{minutes % 60}:{seconds}{match[3] or ''}"

    columns = {name: list(map(convert_to_hms, table.text(name, required))) for name in TIME_COLUMNS}
    table = replace(table, columns=table.columns | columns)
    return np.array([table.seconds(name, required) for name in TIME_COLUMNS])


def _infer_unit_from_video_durations(
    times_if_minutes_s: np.ndarray, video_durations_s: np.ndarray
) -> int | None:
    """Return 60 if times as hours exceed a video's end, 3600 if they reach it, or else None."""
    overshoot_if_hours_s = 60 * np.fmax(*times_if_minutes_s) - video_durations_s
    if (overshoot_if_hours_s > 60 + LENGTH_TOLERANCE_S).any():
        return 60
    return 3600 if (overshoot_if_hours_s > -60).any() else None


def _infer_unit_from_hms_times(
    two_field_matches: list[re.Match[str]], time_cells: set[str]
) -> int | None:
    """Return 60 if a two-field time read as hours would exceed every h:mm:ss time, or else None.

    An example is 12:30 followed by 1:00:20. If all are 0:00, the unit is irrelevant: return 60.
    """
    max_two_field_time = max((int(match[1]), int(match[2])) for match in two_field_matches)
    hms_matches = (re.match(r"(\d+):(\d+):", cell) for cell in time_cells)
    max_hms_time = max(
        ((int(match[1]), int(match[2])) for match in hms_matches if match), default=(0, 0)
    )
    return 60 if max_two_field_time > max_hms_time or max_two_field_time == (0, 0) else None


def read_times(
    table: Table,
    times: str | None,
    get_video_durations_s: Callable[[], np.ndarray],
    required: bool = True,
) -> np.ndarray:
    """Parse the columns `start_s` and `end_s`.

    Args:
        table: Table to parse.
        times: Value of `data.times`. None infers the unit of ambiguous times.
        get_video_durations_s: Returns the duration of each row's video, or NaN. It is called only
            if the table alone does not determine the unit.
        required: Whether an empty cell is an error.

    Returns:
        Start and end times in seconds, shape [2, rows].

    Raises:
        UserError: If the unit cannot be inferred.
    """
    time_cells = {
        cell for name in TIME_COLUMNS for cell in table.text(name, required) if ":" in cell
    }
    is_padded = all(map(_PADDED_TIME_PATTERN.fullmatch, time_cells)) or times == "minutes"
    two_field_matches = [
        match for cell in time_cells if (match := _TWO_FIELD_TIME_PATTERN.fullmatch(cell))
    ]
    pattern = (
        _PADDED_TIME_PATTERN if is_padded and not two_field_matches else _TWO_FIELD_TIME_PATTERN
    )
    ambiguous_matches = [match for cell in time_cells if (match := pattern.fullmatch(cell))]
    max_first_field = max((int(match[1]) for match in ambiguous_matches), default=0)
    if (
        times == "minutes"
        or 3600 * max_first_field >= MAX_SURGERY_DURATION_S
        or any(match[3] for match in ambiguous_matches)
    ):
        unit_s = 60
    elif times or not (
        two_field_matches or max_first_field
    ):  # as minutes, 0:12:00 would be a surgery of seconds
        unit_s = 3600
    elif two_field_matches and len(two_field_matches) < len(time_cells):
        unit_s = _infer_unit_from_hms_times(two_field_matches, time_cells)
    else:
        unit_s = _infer_unit_from_video_durations(
            _parse_time_columns(table, pattern, 60, required), get_video_durations_s()
        )
    if unit_s is None:
        example = max(ambiguous_matches, key=lambda match: (int(match[1]), match[2]))[0]
        reason = "every time ends in :00, as when a spreadsheet turns 2:35 into 2:35:00, so "
        raise UserError(
            f"{table.path}: {'' if two_field_matches else reason}{example} may be hours or "
            "minutes. Set "
            f"{format_setting('data.times', 'minutes')}, {format_setting('data.times', 'elapsed')} "
            f"if they are hours since the start, or {format_setting('data.times', 'clock')} if "
            "they are times of day.",
            key="data.times",
        )
    if ambiguous_matches:
        log_detection(
            "Times", f"2:35 is {'minutes and seconds' if unit_s == 60 else 'hours and minutes'}"
        )
    return _parse_time_columns(table, pattern, unit_s, required)
