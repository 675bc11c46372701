"""Table formatting that HTML pages and the terminal have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..evaluation.results import Rows, compute_mean, format_sd_key

COLUMN_HEADINGS = {
    "fed": "Input",
    "mae": "MAE",
    "mae_s": "MAE (s)",
    "mae_fold_sd_s": "SD over folds",
    "mae_pooled_s": "Pooled MAE",
    **{
        f"mae_{duration_range}_s": f"MAE of {duration_range} surgeries (s)"
        for duration_range in ("short", "medium", "long")
    },
    **{
        f"mae_{minutes}min_before_end_s": f"MAE {minutes} min before end (s)"
        for minutes in (30, 20, 10, 5)
    },
    "call_early_s": "Calls early (s)",
    "call_late_s": "Calls late (s)",
    "range": "Surgeries",
    "coverage_low": "95% CI from",
    "coverage_high": "to",
    "low": "95% CI from",
    "high": "to",
    "width_s": "Width (s)",
    "interval_score_s": "Interval score (s)",
    "by": "Tertile of",
    "from_s": "From (s)",
    "to_s": "To (s)",
    "without_s": "MAE without (s)",
    "with_s": "MAE with (s)",
    "gain_s": "Gain (s)",
    "gain_low_s": "95% CI from",
    "gain_high_s": "to",
    "edit": "Edit score",
    "f1": "F1",
    **{f"f1_at_{percent}": f"F1@{percent}" for percent in (10, 25, 50)},
    "delay_s": "Delay (s)",
    "case": "Surgery",
    **{
        f"{statistic}_min": f"{statistic.capitalize()} (min)"
        for statistic in ("shortest", "median", "longest")
    },
    "ap": "AP",
    "map": "mAP",
    "horizon_min": "Horizon (min)",
    **{f"{region}mae": f"{region}MAE" for region in ("w", "in", "out", "p", "e")},
    "iou": "IoU",
    "nsd": "NSD",
    "hd95_px": "HD95 (px)",
    "iou_pooled": "Pooled IoU",
    "absent_images": "Negative images",
    "seed_sd": "SD over seeds",
    "dropped_s": "Seconds dropped",
}
MISSING_VALUE_TEXT = "\N{EN DASH}"


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are formatted."""

    headings: list[str]
    numeric: list[bool]
    rows: list[list[str]]
    footer: Sequence[str] = ()
    """A last row, which sorting leaves in its position."""


def format_number(value: Any, in_seconds: bool = False) -> str:
    if value is None or value != value:
        return MISSING_VALUE_TEXT
    if isinstance(value, float):
        return f"{value:z.1f}" if in_seconds or abs(value) >= 10 else f"{value:z.3f}"
    return str(value)


def format_heading(key: str) -> str:
    """Format a column heading. A `key` with `/` or `.` has a user-defined name and is kept."""
    if "/" in key or "." in key:
        return key
    return COLUMN_HEADINGS.get(key, key.replace("_", " ").capitalize())


def format_table(rows: Rows, raw_headings: bool = False) -> TextTable:
    """Format `rows` as text, merging SD columns as "mean ± SD" and omitting empty columns.

    Args:
        rows: One dictionary per row, keyed by column.
        raw_headings: Whether to use the keys as headings without formatting them.
    """
    keys = list(dict.fromkeys(key for row in rows for key in row))
    sd_keys = {format_sd_key(key) for key in keys}
    keys = [
        key
        for key in keys
        if key not in sd_keys
        and any(format_number(row.get(key)) not in (MISSING_VALUE_TEXT, "") for row in rows)
    ]

    def format_cell(row: dict[str, Any], key: str) -> str:
        in_seconds = key.endswith("_s") or str(row.get("metric")).endswith("_s")
        sd_text = format_number(row.get(format_sd_key(key)), in_seconds)
        text = format_number(row.get(key), in_seconds)
        return text if sd_text == MISSING_VALUE_TEXT else f"{text} ± {sd_text}"

    headings = keys if raw_headings else [format_heading(key) for key in keys]
    is_numeric = [not any(isinstance(row.get(key), str) for row in rows) for key in keys]
    return TextTable(
        headings, is_numeric, [[format_cell(row, key) for key in keys] for row in rows]
    )


def move_last_row_to_footer(table: TextTable) -> TextTable:
    *rows, (label, *cells) = table.rows
    return replace(table, rows=rows, footer=[label.capitalize(), *cells])


def format_class_table(rows: Rows, overall: Mapping[str, float] | None = None) -> TextTable:
    """Format a table with a row for each class, and add their mean, or for counts their sum.

    Args:
        rows: The first column names the class.
        overall: The last row's values in the columns that are not means of the rows.
    """
    class_key, *keys = dict.fromkeys(key for row in rows for key in row)
    sd_keys = set(map(format_sd_key, keys))
    mean_row: dict[str, Any] = {class_key: "mean"}
    for key in keys:
        values = [row[key] for row in rows if isinstance(row.get(key), int | float)]
        if values and key not in sd_keys:
            is_count = all(isinstance(value, int) for value in values)
            mean_row[key] = sum(values) if is_count else compute_mean(values)
    return move_last_row_to_footer(format_table([*rows, {**mean_row, **(overall or {})}]))
