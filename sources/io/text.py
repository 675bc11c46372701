"""Reading text, JSON and XML files of at most `MAX_TEXT_BYTES`."""

import io
import json
import zipfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from ...core.errors import UserError
from ...core.limits import MAX_TEXT_BYTES
from .read_log import log_opened_file

FILE_PREFIX_BYTES = 16_384


def check_text_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TEXT_BYTES:
        raise UserError(
            f"{path}: the size is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Check the path."
        )


def decode_text(data: bytes) -> str:
    """Decode UTF-16 with a byte order mark, UTF-8 or Windows-1252, and normalize newlines."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return io.StringIO(text or "", newline=None).read()


def read_text(path: Path) -> str:
    try:
        check_text_size(path, path.stat().st_size)
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if "\0" in text:
        raise UserError(f"{path}: is not text. Save it as UTF-8, or a table also as .xlsx.")
    log_opened_file(path)
    return text


def read_file_prefix(path: Path) -> str:
    """Read the start of a file for format detection. Return "" if the file is unreadable."""
    try:
        with path.open("rb") as file:
            return decode_text(file.read(FILE_PREFIX_BYTES))
    except OSError:
        return ""


def parse_xml(text: str) -> Element:
    """Parse XML, rejecting entities because they can exhaust memory or reference other files."""
    from defusedxml.ElementTree import fromstring

    return fromstring(text.lstrip())


def read_xml(path: Path) -> Element:
    return parse_xml(read_text(path))


def read_json(path: Path) -> Any:
    return json.loads(read_text(path))


@contextmanager
def wrap_read_errors(path: Path, hint: str) -> Generator[None]:
    """Convert I/O and parsing errors in the block to a `UserError` with `path` and `hint`."""
    try:
        yield
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
        ParseError,
        zipfile.BadZipFile,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(f"{path}: cannot be read ({cause}). {hint}") from None
