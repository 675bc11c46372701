"""Tables with one phase per frame or second: Cholec80's labels, and predictions."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...core.errors import UserError, suggest_closest_name
from ...core.limits import LENGTH_TOLERANCE_S, MAX_SURGERY_DURATION_S
from ...core.setting_names import format_setting
from ...processing.timelines import UNLABELLED
from ..io.excel import EXCEL_SUFFIXES
from ..io.name_lookup import TABLE_SUFFIXES, find_name_indices, list_files, map_names_to_paths
from ..io.tables import Table, find_table, parse_integer, read_header_candidates, read_table
from ..io.text import read_file_prefix, read_text

DEFAULT_LABEL_FPS = 25
MAX_ROWS_AT_1_FPS = 15_000
"""A table with more consecutive frames is read as 10+ minutes at 25 fps, not 4+ hours at 1 fps."""
ACTION_SEGMENTATION_HEADER = "###"
"""Prefix of action segmentation result files, which have no file extension."""
_NUMBER_PATTERN = re.compile(r"\d[\d.,eE+]*")


def parse_surgery_name(path: Path) -> str:
    """Strip label affixes from a file name.

    `video01-phase.txt` and `video01_pred.csv` give `video01`, and `label_01.txt` gives `01`.
    """
    name = path.stem if path.suffix.lower() in TABLE_SUFFIXES else path.name
    affix_pattern = r"^label_(?=\d+(_pred)?$)|([-_](annotation_phase|phase|tool|pred|rsd))+$"
    return re.sub(affix_pattern, "", name, flags=re.IGNORECASE)


def find_label_tables(directory: Path) -> dict[str, Path]:
    """Map surgery names to label tables, preferring a text file to a workbook of the same name."""

    def is_table(path: Path) -> bool:
        if path.suffix.lower() in EXCEL_SUFFIXES:
            return find_table(directory, path.stem.lower()) == path
        if path.suffix.lower() in TABLE_SUFFIXES:
            return path.stem.lower() != "readme"
        return not path.suffix and read_file_prefix(path).startswith(ACTION_SEGMENTATION_HEADER)

    paths = list(filter(is_table, list_files(directory)))
    return map_names_to_paths(paths, map(parse_surgery_name, paths))


def _read_headerless_phase_names(path: Path) -> list[str] | None:
    """Read a file of phase names only: one per row, or all on one line. Return None otherwise.

    The first two rows must be equal, because the first could otherwise be a header.
    """
    first_lines = read_header_candidates(path)
    if first_lines and first_lines[0].startswith(ACTION_SEGMENTATION_HEADER):
        return read_text(path).partition("\n")[2].split()
    is_one_column = (
        len(first_lines) > 1 and first_lines[0] == first_lines[1] and first_lines[0].strip()
    )
    if is_one_column and path.suffix.lower() not in EXCEL_SUFFIXES:
        return [line.strip('" \t,;') for line in read_text(path).rstrip().split("\n")]
    return None


def read_phase_table(path: Path) -> Table:
    """Read a table with `phase`, and with `frame` or `second` unless it has one row per second."""
    if names := _read_headerless_phase_names(path):
        return Table(path, {"phase": names}, range(1, len(names) + 1), ",", {})

    def infer_columns(cells: list[str]) -> list[str] | None:
        column_count = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
        cells = cells[:column_count]
        if not cells or not _NUMBER_PATTERN.fullmatch(cells[0]):
            return None
        return {1: ["phase"], 2: ["frame", "phase"]}.get(len(cells))

    aliases = {"frame no": "frame", "frames": "frame", "seconds": "second", "time_s": "second"}
    table = read_table(path, ["phase"], ["frame", "second"], aliases, infer_columns)
    if len(table.columns) > 1 and "frame" not in table and "second" not in table:
        raise UserError(f"{path}: no column 'Frame' or 'second'. Rename the time column.")
    return table


def parse_phase_id(cell: str) -> int | None:
    """Return the integer id in `cell`, or None if it contains a phase name."""
    try:
        return parse_integer(cell) if _NUMBER_PATTERN.fullmatch(cell) else None
    except ValueError:
        return None


def parse_phase_column(
    table: Table, phases: Sequence[str], ids: Mapping[int, str], hint: str = ""
) -> np.ndarray:
    """Parse the column `phase`, whose cells are names or ids.

    Args:
        table: Table to parse.
        phases: Phase names.
        ids: Phase name of each numeric id.
        hint: Text appended to the error for an unknown id.

    Returns:
        Indices into `phases`, shape [rows], with `UNLABELLED` for empty cells.
    """

    def parse_cell(cell: str) -> int:
        if not cell:
            return UNLABELLED
        if (phase_id := parse_phase_id(cell)) is not None:
            if phase_id not in ids:
                id_range = f"The ids are {min(ids)} to {max(ids)}. " if ids else ""
                raise ValueError(f"is an unknown phase id. {id_range}{hint}".strip())
            return phases.index(ids[phase_id])
        (phase_index,) = (
            find_name_indices([cell], phases) if not re.fullmatch(r"-\d+", cell) else [None]
        )
        if phase_index is None:
            raise ValueError(f"is an unknown phase. {suggest_closest_name(cell, phases)}")
        return phase_index

    return np.array(table.convert("phase", parse_cell, required=False))


def find_matching_fps(
    table: Table, duration_s: float, candidate_rates: Sequence[float]
) -> float | None:
    """Return the rate at which `table` lasts `duration_s`, or None. The first rate wins a tie."""
    if "frame" not in table:
        return candidate_rates[0]
    last_frame = table.integers("frame").max()
    duration_errors_s = {fps: max(1, abs(last_frame / fps - duration_s)) for fps in candidate_rates}
    best_fps = min(duration_errors_s, key=duration_errors_s.__getitem__)
    return best_fps if duration_errors_s[best_fps] <= LENGTH_TOLERANCE_S + 1 else None


def infer_table_fps(table: Table) -> float:
    """Return 25 if the table is evidently at 25 fps, and raise `UserError` if it is ambiguous."""
    if "frame" not in table:
        return DEFAULT_LABEL_FPS
    frames = table.integers("frame")
    step = int(np.gcd.reduce(frames))
    if step in (5, DEFAULT_LABEL_FPS) or (step == 1 and frames.max() > MAX_ROWS_AT_1_FPS):
        return DEFAULT_LABEL_FPS
    order = np.argsort(frames)
    phases = np.array(table.text("phase", required=False))[order]
    transition_frames = frames[order][1:][phases[1:] != phases[:-1]]
    if (
        step == 1
        and len(transition_frames) > 1
        and not (transition_frames % DEFAULT_LABEL_FPS).any()
    ):
        return DEFAULT_LABEL_FPS
    raise UserError(
        f"{table.path}: cannot infer the frame rate from frame numbers in steps of {step} up to "
        f"{frames.max()}. Set {format_setting('data.fps', max(step, 1))} if there is one row per "
        "second, or else the video's frame rate.",
        key="data.fps",
    )


def select_row_per_second(table: Table, fps: float) -> np.ndarray:
    """Return the index of the row that applies at each whole second, shape [seconds].

    Rows are located by their `second` or `frame` value, and by position only without either.
    """
    if "second" in table:
        times_s = table.seconds("second")
    else:
        times_s = table.integers("frame") / fps if "frame" in table else np.arange(len(table))
    table.refuse(
        (times_s < 0) | (times_s > MAX_SURGERY_DURATION_S),
        f"the frame is outside 0 to {MAX_SURGERY_DURATION_S} s at {fps:g} fps. Check the numbers.",
    )
    table.refuse(
        (times_s == times_s.min()) & (times_s >= 1),
        "the rows start after the first second. Count frames and seconds from 0.",
    )
    order = np.argsort(times_s, kind="stable")
    steps = np.diff(times_s[order])
    table.refuse(
        np.isin(np.arange(len(table)), order[1:][steps == 0]), "this time has two rows. Remove one."
    )
    step_s = min(1.0, float(np.median(steps))) if len(steps) else 1.0
    seconds = np.arange(int(times_s.max() + step_s + 1e-6))
    if not len(seconds):
        raise UserError(f"{table.path}: lasts under a second at {fps:g} fps. Check the frame rate.")
    return order[np.maximum(np.searchsorted(times_s[order], seconds + 1e-6) - 1, 0)]
