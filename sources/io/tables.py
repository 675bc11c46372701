"""The reader for CSV, TSV, text and Excel tables, with layout and number format detection."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from ...core.errors import UserError, format_truncated_list
from ...core.files import FORMULA_PREFIXES
from ...core.limits import MAX_SURGERY_DURATION_S
from .excel import EXCEL_SUFFIXES, read_sheets
from .name_lookup import TABLE_SUFFIXES, find_path_ignoring_case, normalize_name
from .read_log import log_skipped_file, record_read_log
from .text import read_file_prefix, read_text

DELIMITERS = "\t;,| "
MAX_HEADER_SEARCH_LINES = 50

_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_HMS_PATTERN = re.compile(r"(\d+):([0-5]?\d):([0-5]?\d(?:[.,]\d+)?)")


def find_table(directory: Path, stem: str) -> Path:
    """Find the table named `stem` with any suffix, preferring a text export to its workbook.

    Returns:
        The path of the table, or a nonexistent `.csv` path if there is none.
    """
    paths = [find_path_ignoring_case(directory, stem + suffix) for suffix in TABLE_SUFFIXES]
    preferred_path, *other_paths = [path for path in paths if path.is_file()] or paths[:1]
    for other_path in other_paths:
        log_skipped_file(other_path, f"{preferred_path.name} is read instead")
    return preferred_path


def read_header_candidates(path: Path) -> list[str]:
    """Read the lines that may contain a header, or no lines if the file is unreadable."""
    if path.suffix.lower() not in EXCEL_SUFFIXES:
        return read_file_prefix(path).split("\n")[:MAX_HEADER_SEARCH_LINES]
    with suppress(UserError), record_read_log():
        return "".join(read_sheets(path, MAX_HEADER_SEARCH_LINES).values()).split("\n")
    return []


def split_line(line: str, delimiter: str) -> list[str]:
    with suppress(UserError):
        cells = next(iter(_parse_rows(Path(), line[:10_000], delimiter).values()), [])
        return [cell.strip() for cell in cells]
    return []


@dataclass(frozen=True)
class Table:
    """Text columns by name, with conversions that report the line of an invalid cell.

    Attributes:
        path: The source file.
        columns: The raw cells of each column, by name.
        lines: The 1-based line number at which each row starts.
        delimiter: The detected cell delimiter.
    """

    path: Path
    columns: dict[str, Sequence[str]]
    lines: Sequence[int]
    delimiter: str
    preamble: dict[str, str]
    """For each line above the header, its second cell, keyed by its first cell."""

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def where(self, row: int) -> str:
        """Format the file and line number of the 0-based `row`, as a prefix for error messages."""
        return f"{self.path}, line {self.lines[row]}"

    def text(self, column: str, required: bool = True) -> list[str]:
        """Return a column's cells without surrounding whitespace or formula escapes.

        Args:
            column: The column name.
            required: Whether a missing column or an empty cell raises `UserError`. If false, it is
                read as an empty string.
        """
        cells = self.columns.get(column, [""] * len(self))
        cleaned = {cell: _clean_cell(cell) for cell in set(cells)}
        values = [cleaned[cell] for cell in cells]
        if required and "" in cleaned.values():
            raise UserError(f"{self.where(values.index(''))}: '{column}' is empty. Fill it in.")
        return values

    def convert[Value](
        self, column: str, parse: Callable[[str], Value], required: bool = True
    ) -> list[Value]:
        """Convert a column by calling `parse` once for each distinct cell.

        Args:
            column: The column name.
            parse: Converts one cell. For an invalid cell it raises `ValueError` with the cause and
                the fix, which becomes a `UserError` that names the line.
            required: Whether an empty cell raises `UserError`. If false, `parse` receives it.
        """
        cells = self.text(column, required)
        values = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = parse(cell)
            except ValueError as error:
                raise UserError(
                    f"{self.where(cells.index(cell))}: {column} '{cell}' {error}"
                ) from None
        return [values[cell] for cell in cells]

    def integers(self, column: str) -> np.ndarray:
        """Parse `column` as int64 [rows], or raise `UserError` at an invalid cell."""
        try:
            return np.array(self.columns[column], dtype=np.int64)
        except ValueError, OverflowError:
            return np.array(self.convert(column, parse_integer), dtype=np.int64)

    def numbers(self, column: str, required: bool = True) -> np.ndarray:
        """Parse a column of numbers or h:mm:ss times (in seconds) as floats [rows].

        Args:
            column: The column name.
            required: Whether an empty cell raises `UserError`. If false, it is read as NaN.
        """
        if self.delimiter != ";" and column in self:
            try:
                values = np.array(self.columns[column], dtype=np.float64)
                if np.isfinite(values).all():
                    return values
            except ValueError:
                pass
        mark = self.decimal_mark()
        return np.array(self.convert(column, lambda cell: parse_number(cell, mark), required))

    def seconds(self, column: str, required: bool = True) -> np.ndarray:
        """Parse a column of times as seconds [rows], from 0 to `MAX_SURGERY_DURATION_S`.

        Args:
            column: The column name.
            required: Whether an empty cell raises `UserError`. If false, it is read as NaN.
        """
        values = self.numbers(column, required)
        self.refuse(
            (values < 0) | (values > MAX_SURGERY_DURATION_S),
            f"{column} is outside 0 to {MAX_SURGERY_DURATION_S} s. Use seconds, not milliseconds "
            "or frames.",
        )
        return values

    def refuse(self, wrong: np.ndarray, cause: str) -> None:
        """Raise `UserError` for the first invalid row, if there is one.

        Args:
            wrong: A boolean array [rows] that is true for invalid rows.
            cause: The message, which follows the file and line number.
        """
        if wrong.any():
            raise UserError(f"{self.where(int(wrong.argmax()))}: {cause}")

    def decimal_mark(self) -> str | None:
        """Infer the decimal mark from the unambiguous cells, in order to parse cells like 1,234.

        Returns:
            The only mark that those cells use. Otherwise None if the delimiter is `;`, or else `.`.
        """
        cells = {cell.strip() for column in self.columns.values() for cell in column}
        unambiguous_cells = (cell for cell in cells if not _THOUSANDS_PATTERN.fullmatch(cell))
        matches = (re.fullmatch(r"-?[\d.,:]*([.,])\d+", cell) for cell in unambiguous_cells)
        marks = {match[1] for match in matches if match}
        if len(marks) == 1:
            return marks.pop()
        return None if self.delimiter == ";" else "."


def mark_repeated_rows(values: np.ndarray) -> np.ndarray:
    """Return a boolean array [rows] that is true where an earlier row has the same value."""
    is_repeated = np.ones(len(values), bool)
    is_repeated[np.unique(values, return_index=True)[1]] = False
    return is_repeated


def _clean_cell(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_PREFIXES) else cell


def parse_integer(cell: str) -> int:
    value = parse_number(
        re.sub("[.,]", "", cell) if _THOUSANDS_PATTERN.fullmatch(cell) else cell, None
    )
    if re.fullmatch(r"[1-9]\d{0,2}\.000", cell):
        raise ValueError("is ambiguous. Save the numbers without separators or decimals.")
    if value != round(value) or abs(value) > 2**53:
        raise ValueError("is not a whole number.")
    return int(value)


class NotANumberError(ValueError):
    """The error for non-numeric text, as distinct from an ambiguous number."""


def parse_number(cell: str, decimal_mark: str | None) -> float:
    """Parse a number with optional thousands separators, or an h:mm:ss time as seconds.

    Args:
        cell: The text to parse. An empty string gives NaN.
        decimal_mark: `.` or `,`, or None if it is unknown.

    Raises:
        NotANumberError: If `cell` is not a finite number.
        ValueError: If `cell` is ambiguous.
    """
    if not cell:
        return np.nan
    if hms_match := _HMS_PATTERN.fullmatch(cell):
        return (
            3600 * int(hms_match[1])
            + 60 * int(hms_match[2])
            + float(hms_match[3].replace(",", "."))
        )
    if two_field_match := re.fullmatch(r"(\d+):(\d\d(?:[.,]\d+)?)", cell):
        if (
            3600 * int(two_field_match[1]) >= MAX_SURGERY_DURATION_S
            or not two_field_match[2].isdecimal()
        ):
            return 60 * int(two_field_match[1]) + float(two_field_match[2].replace(",", "."))
        raise ValueError("may be hours or minutes. Write h:mm:ss, or seconds.")
    cell = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", cell)
    if thousands_match := _THOUSANDS_PATTERN.fullmatch(cell):
        if decimal_mark is None and not thousands_match[2]:
            raise ValueError("is ambiguous. Save it without thousands separators, or as h:mm:ss.")
        if thousands_match[2] or thousands_match[1] != decimal_mark:
            cell = cell.replace(thousands_match[1], "")
    elif "," in cell and "." in cell:
        cell = cell.replace(min(",.", key=cell.index), "")
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        raise NotANumberError("is not a number.")
    return value


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    headerless: Callable[[list[str]], Sequence[str] | None] | None = None,
) -> Table:
    """Read a text or Excel table whose header has the `required` columns.

    The encoding and delimiter are detected, and the header may be on any of the first 50 lines.
    Headings are matched ignoring case, whitespace and separators. Unknown columns keep their
    headings.

    Args:
        path: A delimited text file, or an .xlsx or .xlsm workbook.
        required: The column names that the header must contain.
        optional: Further column names to match. Defaults to none.
        aliases: Maps alternative headings to column names. Defaults to none.
        headerless: If no header is found, it is called with the cells of each line until it returns
            column names instead of None; that line is the first row. By default a header is
            required.

    Returns:
        The non-blank rows, as text columns.

    Raises:
        UserError: If the file is unreadable or malformed, has no matching header or no rows, or has
            more than one matching sheet.
    """
    column_by_heading = {normalize_name(name): name for name in (*required, *optional)}
    column_by_heading |= {normalize_name(alias): name for alias, name in (aliases or {}).items()}

    def match_header(cells: list[str]) -> Sequence[str] | None:
        names = [column_by_heading.get(normalize_name(cell), _clean_cell(cell)) for cell in cells]
        return names if set(required) <= set(names) else None

    is_workbook = path.suffix.lower() in EXCEL_SUFFIXES
    text_by_sheet = read_sheets(path) if is_workbook else {"": read_text(path)}
    for get_column_names, header_line_count in ((match_header, 1), (headerless, 0)):
        delimiters = "\t" if is_workbook else DELIMITERS
        layouts = {
            sheet: layout
            for sheet, text in text_by_sheet.items()
            if get_column_names and (layout := _find_layout(text, delimiters, get_column_names))
        }
        if len(layouts) > 1:
            raise UserError(
                f"{path}: the sheets {format_truncated_list(layouts)} all match the expected "
                "columns. Keep only one."
            )
        for sheet, (line_index, delimiter, names) in layouts.items():
            skipped_line_count = line_index + header_line_count
            return _build_table(
                path, text_by_sheet[sheet], skipped_line_count, delimiter, names, len(required)
            )
    first_line = "".join(text_by_sheet.values()).strip().partition("\n")[0].strip()
    description = f"it starts with '{first_line[:80]}'" if first_line else "the file is empty"
    raise UserError(
        f"{path}: no header with the columns {', '.join(required)}; {description}. Add one."
    )


def _find_layout(
    text: str, delimiters: str, get_column_names: Callable[[list[str]], Sequence[str] | None]
) -> tuple[int, str, Sequence[str]] | None:
    """Return the index, delimiter and column names of the first line that has column names."""
    lines = text.split("\n", MAX_HEADER_SEARCH_LINES)[:MAX_HEADER_SEARCH_LINES]
    for index, line in enumerate(lines):
        for delimiter in [candidate for candidate in delimiters if candidate in line] or ",":
            if names := get_column_names(split_line(line, delimiter)):
                return index, delimiter, names
    return None


def _parse_rows(
    path: Path, text: str, delimiter: str, skipped_line_count: int = 0
) -> dict[int, list[str]]:
    """Parse `text` into rows, keyed by first line number plus `skipped_line_count`."""
    lines = (
        [f"{line.strip()}\n" for line in io.StringIO(text)]
        if delimiter == " "
        else io.StringIO(text)
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    line = skipped_line_count + 1
    try:
        for row in reader:
            rows[line] = row
            line = skipped_line_count + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: not a table ({error}). Look for an unclosed quote."
        ) from None
    return rows


def _parse_columns(
    path: Path, body: str, skipped_line_count: int, delimiter: str, min_cell_count: int
) -> tuple[list[Sequence[str]], Sequence[int]]:
    """Return the columns and the line numbers of the non-blank rows."""
    body_lines = body.rstrip("\n").split("\n")
    column_counts = {line.count(delimiter) + 1 for line in body_lines}
    if len(column_counts) == 1 and delimiter != " " and '"' not in body:
        # Labels at 25 fps reach a million rows, where one list per row would dominate the run time.
        flat_cells = delimiter.join(body_lines).split(delimiter)
        column_count = column_counts.pop()
        if all(map(str.strip, flat_cells[::column_count])):
            return [
                flat_cells[column_index::column_count] for column_index in range(column_count)
            ], range(skipped_line_count + 1, skipped_line_count + 1 + len(body_lines))
    numbered_rows = _parse_rows(path, body, delimiter, skipped_line_count).items()
    rows = {line: row for line, row in numbered_rows if "".join(row).strip()}
    for line, row in rows.items() if '"' in body else ():
        # A quoted cell may span several lines, unless one of them has enough cells to be a row.
        continuation_lines = (text for cell in row for text in cell.split("\n")[1:] if text.strip())
        if any(text.count(delimiter) + 1 >= min_cell_count for text in continuation_lines):
            raise UserError(
                f"{path}, line {line}: a quote opens here and encloses the following rows. Close "
                "or remove it."
            )
    return list(zip_longest(*rows.values(), fillvalue="")), list(rows)


def _build_table(
    path: Path,
    text: str,
    skipped_line_count: int,
    delimiter: str,
    names: Sequence[str],
    min_cell_count: int,
) -> Table:
    columns, lines = _parse_columns(
        path,
        "".join(text.split("\n", skipped_line_count)[skipped_line_count:]),
        skipped_line_count,
        delimiter,
        min_cell_count,
    )
    if not lines:
        raise UserError(f"{path}: the table has no rows. Check that it is the right file.")
    columns += [("",) * len(lines)] * (len(names) - len(columns))
    named_columns = [(name, column) for name, column in zip(names, columns, strict=False) if name]
    preamble_rows = (
        split_line(line, delimiter)
        for line in text.split("\n", skipped_line_count)[:skipped_line_count]
    )
    preamble = {row[0]: row[1] for row in preamble_rows if len(row) > 1}
    table = Table(path, dict(named_columns), lines, delimiter, preamble)
    if len(table.columns) < len(named_columns):
        raise UserError(
            f"{path}, line {skipped_line_count}: two columns have the same meaning. Remove one."
        )
    for extra_column in columns[len(names) :]:
        table.refuse(
            np.array([bool(cell.strip()) for cell in extra_column]),
            f"more cells than the table has columns. Put quotes around any '{delimiter}' in a "
            "cell.",
        )
    return table
