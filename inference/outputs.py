"""Incremental outputs of `predict`: masks, streaming CSV files and the overlay video."""

import csv
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ..core.files import to_csv_cell, write_bytes, write_file_atomically
from ..sources.io.images import encode_mask
from ..sources.io.name_lookup import to_class_directory_name
from .anatomy import AnatomyResult

Row = dict[str, Any]
"""One second's predictions, by column."""
MILLISECOND_TIME_BASE = Fraction(1, 1000)


def write_masks(output_directory: Path, name: str, result: AnatomyResult) -> None:
    """Write each mask of `result` to `<output_directory>/<class>/<name>.png`."""
    for structure, mask in result.masks.items():
        write_bytes(
            output_directory / to_class_directory_name(structure) / f"{name}.png", encode_mask(mask)
        )


@contextmanager
def open_streaming_csv(path: Path) -> Generator[Callable[..., None]]:
    """Yield a function that appends and flushes rows. The first row creates the file."""
    file = None

    def append_rows(*rows: Row) -> None:
        nonlocal file
        if not rows:
            return
        lines = [row.values() for row in rows]
        if file is None:
            lines = [rows[0].keys(), *lines]
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("w", newline="", encoding="utf-8")
        csv.writer(file, lineterminator="\n").writerows(map(to_csv_cell, cells) for cells in lines)
        file.flush()

    try:
        yield append_rows
    finally:
        if file:
            file.close()


@contextmanager
def open_phase_segment_csv(path: Path) -> Generator[Callable[[Row], None]]:
    """Yield a function that merges consecutive rows of one phase into a segment.

    A segment is written when its phase ends, and the last one when the context exits.
    """
    with open_streaming_csv(path) as append_row:
        segment: dict[str, Any] = {}

        def add_row(row: Row) -> None:
            if segment and segment["phase"] != row.get("phase"):
                append_row(segment)
                segment.clear()
            if "phase" in row:
                segment.setdefault("start_s", row["second"])
                segment.update(end_s=row["second"] + 1, phase=row["phase"])

        try:
            yield add_row
        finally:
            if segment:
                append_row(segment)


def format_minutes_seconds(seconds: float) -> str:
    return f"{round(seconds) // 60}:{round(seconds) % 60:02}"


def format_duration_caption(row: Row) -> list[str]:
    """Format the phase and the remaining time, as far as `row` has them."""
    lines = [str(row["phase"])] if "phase" in row else []
    if "rsd_s" in row:
        lines.append(f"{format_minutes_seconds(row['rsd_s'])} left")
    if "rsd_low_s" in row and "rsd_high_s" in row:
        low = format_minutes_seconds(row["rsd_low_s"])
        high = format_minutes_seconds(row["rsd_high_s"])
        lines[-1] += f" (80%: {low} to {high})"
    return lines


class OverlayVideoWriter:
    """An H.264 writer that keeps the source's timestamps.

    `close` saves the frames written so far, even after an error.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.exit_stack = ExitStack()
        self.container: Any = None
        self.last_pts = -1

    def _open_container(self, first_frame: av.VideoFrame, sample_aspect_ratio: Fraction) -> Any:
        temporary_path = self.exit_stack.enter_context(
            write_file_atomically(self.path, is_private=True)
        )
        container: Any = self.exit_stack.enter_context(av.open(str(temporary_path), "w"))
        self.stream = container.add_stream("libx264", options={"preset": "ultrafast"})
        codec = self.stream.codec_context
        codec.width = first_frame.width
        codec.height = first_frame.height
        codec.colorspace = first_frame.colorspace
        codec.color_range = first_frame.color_range
        codec.color_primaries = first_frame.color_primaries
        codec.color_trc = first_frame.color_trc
        codec.sample_aspect_ratio = sample_aspect_ratio
        codec.time_base = MILLISECOND_TIME_BASE
        return container

    def write_frame(
        self, frame: av.VideoFrame, time_s: float, sample_aspect_ratio: Fraction
    ) -> None:
        if self.container is None:
            self.container = self._open_container(frame, sample_aspect_ratio)
        self.last_pts = max(self.last_pts + 1, round(1000 * time_s))
        frame.pts = self.last_pts
        frame.time_base = MILLISECOND_TIME_BASE
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        with self.exit_stack:
            if self.container is not None:
                self.container.mux(self.stream.encode(None))
