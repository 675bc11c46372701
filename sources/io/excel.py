"""Conversion of Excel worksheets to tab-separated text for the table reader."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .read_log import log_opened_file
from .text import check_text_size, wrap_read_errors

EXCEL_SUFFIXES = frozenset({".xlsx", ".xlsm"})
MAX_EXCEL_ROWS = 2**20
"""The row limit of the .xlsx format."""
_EXCEL_EPOCH = datetime.datetime(1899, 12, 31)
_MERGED_RANGE = re.compile(rb'<(?:\w+:)?mergeCell\s+ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


def _format_hms(duration: datetime.timedelta) -> str:
    minutes, seconds = divmod(round(duration.total_seconds(), 3), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")


def _format_cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(int(value))
        case float() if value.is_integer():
            return f"{value:.0f}"
        case float():
            # Use 9 decimals, because 1.234 could be parsed as 1234 with a thousands separator.
            return f"{value:.9f}"
        case datetime.time():
            return _format_hms(datetime.datetime.combine(_EXCEL_EPOCH, value) - _EXCEL_EPOCH)
        case datetime.datetime() if value.year == 1900:  # a time of over 24 hours
            return _format_hms(value - _EXCEL_EPOCH)
        case datetime.timedelta():
            return _format_hms(value)
    return " ".join(str(value).split())


def _read_sheet_xml(sheet: Any) -> bytes:
    """Read the XML of a read-only worksheet through openpyxl's private `_get_source`.

    The public `merged_cells` exists only outside read-only mode, which loads every cell into
    memory. tests/sources/test_tables.py fails if openpyxl changes this method.
    """
    with sheet._get_source() as xml_file:
        return xml_file.read()


def _find_merged_ranges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Map each first row to its ranges' (first column, last row). Only rows are 1-based."""
    from openpyxl.utils import column_index_from_string

    ranges: dict[int, list[tuple[int, int]]] = {}
    for column_letters, first_row, last_row in _MERGED_RANGE.findall(_read_sheet_xml(sheet)):
        column = column_index_from_string(column_letters.decode()) - 1
        ranges.setdefault(int(first_row), []).append((column, int(last_row)))
    return ranges


def _iter_rows(sheet: Any) -> Iterator[list[str]]:
    """Yield each row's cells, repeating a vertically merged cell in its non-blank rows."""
    ranges = _find_merged_ranges(sheet)
    merged_cells: dict[int, tuple[str, int]] = {}
    for row_number, values in enumerate(sheet.values, 1):
        cells = [_format_cell(value) for value in values]
        if any(cells):
            merged_cells = {
                column: (text, last_row)
                for column, (text, last_row) in merged_cells.items()
                if last_row >= row_number
            }
            cells += [""] * (max(merged_cells, default=0) + 1 - len(cells))
            for column, (text, _) in merged_cells.items():
                cells[column] = text
        for column, last_row in ranges.get(row_number, ()):
            if column < len(cells):
                merged_cells[column] = (cells[column], last_row)
        yield cells


def read_sheets(path: Path, max_row_count: int = MAX_EXCEL_ROWS) -> dict[str, str]:
    """Read each visible sheet as tab-separated text. A formula is read as its cached result.

    Args:
        path: An .xlsx or .xlsm workbook.
        max_row_count: The maximum number of rows to read from each sheet.

    Returns:
        The text of each sheet, by title.
    """
    from openpyxl import load_workbook

    text_by_sheet = {}
    with (
        wrap_read_errors(path, "Save it again, as .xlsx."),
        warnings.catch_warnings(action="ignore"),
    ):
        with zipfile.ZipFile(path) as archive:
            check_text_size(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            workbook = load_workbook(file, read_only=True, data_only=True)
            for sheet in workbook.worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()  # pyright: ignore[reportAttributeAccessIssue]
                buffer = io.StringIO()
                writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
                for row in islice(_iter_rows(sheet), max_row_count):
                    writer.writerow([*row, ""])
                    check_text_size(path, buffer.tell())
                text_by_sheet[sheet.title] = buffer.getvalue()
    log_opened_file(path)
    return text_by_sheet
