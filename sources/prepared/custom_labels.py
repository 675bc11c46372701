"""Custom labels, for each frame or each video, from arrays or from a table."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...core.files import hash_value
from ...core.setting_names import get_setting_name
from ..io.name_lookup import NameMatcher, find_name_indices, find_unmatched_names
from ..io.tables import NotANumberError, Table, mark_repeated_rows, parse_number, read_table
from ..surgeries.frame_labels import COLUMN_ALIASES

logger = logging.getLogger(__name__)

_KEY_COLUMNS = ("video", "frame", "second", "split")
_RESERVED_NAMES = ("phase", "rsd_s")
"""Columns by which prediction files of other tasks are recognized."""
_BINARY_WORDS = {
    **dict.fromkeys(("true", "yes"), 1.0),
    **dict.fromkeys(("false", "no"), 0.0),
    **dict.fromkeys(("na", "n/a", "#n/a", "nan"), np.nan),
}


@dataclass(frozen=True)
class LabelSet:
    """Numeric labels by surgery or image name. NaN marks a missing label."""

    values: dict[str, np.ndarray]
    columns: tuple[str, ...] = ()
    """The headings of the last axis, if the labels come from a table."""

    def compute_hash(self, names: Collection[str]) -> str:
        arrays = [self.values[name] for name in names]
        return hash_value(
            [self.columns, [(array.shape, hash_value(array.tobytes())) for array in arrays]]
        )


@dataclass(frozen=True)
class BinaryLabelTable:
    """A table whose labels are 0, 1, a fraction of raters, or empty. They are read as 0, 1 or NaN.

    Attributes:
        path: The file.
        targets: The label columns to read. All if empty.
    """

    path: Path
    targets: Sequence[str] = ()


LabelSource = str | PathLike[str] | Mapping[str, ArrayLike] | BinaryLabelTable
"""A table, or an array for each surgery or image name."""


def select_targets(targets: Sequence[str], names: Sequence[str], source: object) -> list[str]:
    """Resolve `data.targets` among the label `names` of `source`, in the order of `targets`."""
    if unknown := find_unmatched_names(targets, names):
        hint = suggest_closest_name(unknown[0], names)
        raise UserError(
            f"{get_setting_name('data.targets')}: {source} has no label '{unknown[0]}'. {hint}",
            key="data.targets",
        )
    indices = dict.fromkeys(find_name_indices(targets or names, names))
    return [names[index] for index in indices if index is not None]


def _parse_binary_label(cell: str) -> float:
    if cell.casefold() in _BINARY_WORDS:
        return _BINARY_WORDS[cell.casefold()]
    with suppress(NotANumberError):
        # No label has a thousands separator, so a comma is the decimal mark.
        value = parse_number(cell.replace(",", "."), ".")
        if np.isnan(value) or 0 <= value <= 1:
            return value if np.isnan(value) else float(value >= 0.5)
    raise ValueError(
        "is not 0, 1, a fraction between them, or empty. If this column is no label, list the "
        "labels in data.targets."
    )


def _check_complete(names: Collection[str], present: Collection[str], source: object) -> None:
    if missing := [name for name in names if name not in present]:
        raise UserError(
            f"{source}: has no labels for {format_truncated_list(missing)}. Add them; an empty "
            "cell, or NaN, marks a missing label."
        )


def _convert_arrays(
    arrays: Mapping[str, ArrayLike], names: Collection[str], parameter: str, item_axis: int
) -> LabelSet:
    """Convert to float32 or int64. All shapes must agree from `item_axis` on."""
    _check_complete(names, arrays, parameter)
    values = {name: np.asarray(arrays[name]) for name in names}
    if text_names := [name for name, array in values.items() if array.dtype.kind not in "biuf"]:
        raise UserError(
            f"{parameter}: must be numbers, but '{text_names[0]}' has {values[text_names[0]].dtype}"
            ". Encode classes as indices.",
            key=parameter,
        )
    if len(shapes := {array.shape[item_axis:] for array in values.values()}) > 1:
        raise UserError(
            f"{parameter}: every label must have the same shape, but got {sorted(shapes)}.",
            key=parameter,
        )
    has_floats = any(array.dtype.kind == "f" for array in values.values())
    dtype = np.float32 if has_floats else np.int64
    return LabelSet({name: array.astype(dtype) for name, array in values.items()})


def _read_label_table(
    source: str | PathLike[str] | BinaryLabelTable, key_columns: list[str], names: Collection[str]
) -> tuple[Table, LabelSet, dict[str, list[int]]]:
    """Read a table, its values as one array [rows, columns] under "", and each name's rows."""
    path = source.path if isinstance(source, BinaryLabelTable) else Path(source).expanduser()
    table = read_table(path, key_columns, _KEY_COLUMNS, COLUMN_ALIASES)
    if "second" in table and key_columns == ["video"]:
        raise UserError(
            f"{table.path}: has the column 'second', but these labels have one row for each "
            f"{key_columns[0]}."
        )
    columns = tuple(column for column in table.columns if column and column not in _KEY_COLUMNS)
    if not columns:
        raise UserError(f"{table.path}: has no label column beside {', '.join(key_columns)}.")
    if isinstance(source, BinaryLabelTable):
        columns = tuple(select_targets(source.targets, columns, path))
        if reserved := [name for name in columns if name.casefold() in _RESERVED_NAMES]:
            raise UserError(
                f"{path}: '{reserved[0]}' is reserved, and cannot name a label. Rename the column, "
                "or list the labels in data.targets."
            )
        values = np.array([table.convert(name, _parse_binary_label, False) for name in columns]).T
    else:
        values = np.stack([table.numbers(column, required=False) for column in columns], axis=1)
    matcher = NameMatcher(names)
    matches = table.convert(
        key_columns[0], lambda cell: matcher.match_surgery(cell.replace("\\", "/"))
    )
    rows_by_name: dict[str, list[int]] = {}
    for row, name in enumerate(matches):
        rows_by_name.setdefault(name or "", []).append(row)
    if unmatched_rows := rows_by_name.pop("", None):  # a table may cover more than the data set
        cells = table.text(key_columns[0])
        unknown = format_truncated_list(dict.fromkeys(cells[row] for row in unmatched_rows))
        logger.warning(f"{path}: the data has no {unknown}, so those rows are left out.")
    _check_complete(names, rows_by_name, table.path)
    return table, LabelSet({"": values.astype(np.float32)}, columns), rows_by_name


def read_item_labels(
    source: LabelSource, names: Collection[str], key_column: str, parameter: str
) -> LabelSet:
    """Read one label for each of `names`, which are surgeries or images.

    Args:
        source: Arrays by name, or a table with `key_column` and a column for each label.
        names: The names that need a label.
        key_column: `video` or `frame`.
        parameter: Names `source` in error messages.
    """
    if isinstance(source, Mapping):
        return _convert_arrays(source, names, parameter, item_axis=0)
    table, labels, rows_by_name = _read_label_table(source, [key_column], names)
    for name, rows in rows_by_name.items():
        if len(rows) > 1:
            raise UserError(f"{table.where(rows[1])}: is a second row of '{name}'. Remove one.")
    values = {name: labels.values[""][rows[0]] for name, rows in rows_by_name.items()}
    return LabelSet(values, labels.columns)


def read_second_labels(source: LabelSource, durations_s: Mapping[str, int]) -> LabelSet:
    """Read a label for each second of each surgery.

    Args:
        source: Arrays of shape [seconds, ...] by surgery name, or a table with the columns `video`
            and `second` and a column for each label. A second without a row gets NaN.
        durations_s: The duration of each surgery.
    """
    if isinstance(source, Mapping):
        labels = _convert_arrays(source, durations_s, "frame_labels", item_axis=1)
        for name, array in labels.values.items():
            if array.shape[:1] != (durations_s[name],):
                raise UserError(
                    f"frame_labels: '{name}' has the shape {list(array.shape)}, but needs one row "
                    f"for each of its {durations_s[name]} seconds.",
                    key="frame_labels",
                )
        return labels
    table, labels, rows_by_name = _read_label_table(source, ["video", "second"], durations_s)
    seconds = table.integers("second")
    values = {}
    for name, rows in rows_by_name.items():
        duration_s = durations_s[name]
        # The last, incomplete second of a video is not part of the surgery.
        rows = np.array([row for row in rows if seconds[row] != duration_s], int)
        is_invalid = (seconds[rows] < 0) | (seconds[rows] > duration_s)
        if len(invalid_rows := rows[is_invalid | mark_repeated_rows(seconds[rows])]):
            raise UserError(
                f"{table.where(invalid_rows[0])}: second={seconds[invalid_rows[0]]} is repeated, "
                f"or is outside the {duration_s} s of '{name}'."
            )
        values[name] = np.full((duration_s, len(labels.columns)), np.nan, np.float32)
        values[name][seconds[rows]] = labels.values[""][rows]
    return LabelSet(values, labels.columns)
