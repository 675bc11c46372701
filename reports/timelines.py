"""Plots of one surgery over time. They are plain SVG, as matplotlib is too slow for hundreds."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from .charts import FOREGROUND_COLOR, GRAY, PALETTE, get_palette_color
from .page import ReportFigure

TARGET_LABEL = "Ground truth"
WIDTH_PX = 440
CHARACTER_WIDTH_PX = 6
"""An estimate for the font size of 11 px."""
LINE_HEIGHT_PX = 15
MAX_LABEL_LENGTH = 24
_TICK_STEPS_MIN = (0.1, 0.25, 0.5, 1, 2, 5, 10, 15, 20, 30, 60, 120, 240, 480)


def _list_ticks_min(max_s: float, max_count: int) -> np.ndarray:
    steps = (step for step in _TICK_STEPS_MIN if max_s / 60 < step * max_count)
    step = next(steps, max_s / 60)
    return np.arange(int(max_s / 60 / step) + 1) * step


def _draw_text(text: str, x: float, y: float, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _draw_time_axis(duration_s: int, left: float, right: float, y: float) -> str:
    """Draw an axis of elapsed minutes. It is two lines high."""
    elements, path = [], f"M{left} {y}H{right}"
    for minutes in _list_ticks_min(duration_s, int(right - left) // 45):
        x = left + (right - left) * 60 * minutes / duration_s
        path += f"M{x:.1f} {y}v4"
        elements.append(_draw_text(f"{minutes:g}", x, y + LINE_HEIGHT_PX, "middle"))
    title = _draw_text("Elapsed time (min)", (left + right) / 2, y + 2 * LINE_HEIGHT_PX, "middle")
    return f'<path d="{path}" stroke="{GRAY}"/>{"".join(elements)}{title}'


def _build_figure(
    body: Sequence[str],
    size: tuple[int, int],
    legend: Mapping[str, str],
    caption: str,
    file_stem: str | None,
) -> ReportFigure:
    """Put `legend`, a color by label, below a `body` of `size` (width, height)."""
    (width, y), x, entries = size, size[0], []
    for label, color in legend.items():
        entry_width = 24 + CHARACTER_WIDTH_PX * len(label)
        if x + entry_width > width:
            x, y = 0, y + LINE_HEIGHT_PX
        entries += [
            f'<rect x="{x}" y="{y - 9}" width="10" height="10" fill="{color}"/>',
            _draw_text(label, x + 13, y),
        ]
        x += entry_width
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {y + 4}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="11" fill="{FOREGROUND_COLOR}">'
        f"{''.join([*body, *entries])}</svg>"
    )
    return ReportFigure(svg.encode(), "svg+xml", caption, file_stem=file_stem)


def _format_file_stem(directory: str, surgery: str) -> str:
    return f"{directory}/{surgery.replace('/', '_')}"


def plot_remaining_time(
    surgery: str,
    target_s: np.ndarray,
    predictions_s: Mapping[str, np.ndarray],
    interval_bounds_s: Sequence[np.ndarray] = (),
) -> ReportFigure:
    """Plot remaining time against elapsed time.

    Args:
        surgery: The surgery's name.
        target_s: True remaining time, shape [seconds].
        predictions_s: Predicted remaining time, shape [seconds], by label.
        interval_bounds_s: The first prediction's lower and upper bound, or empty for no band.
    """
    left, right, top, bottom = 44, WIDTH_PX - 10, 8, 158
    seconds = np.linspace(0, len(target_s) - 1, 200).astype(int)
    curves = (target_s, *predictions_s.values(), *interval_bounds_s)
    max_s = max(1, *(float(values.max()) for values in curves))
    x_coordinates = (left + (right - left) * seconds / len(target_s)).tolist()

    def format_points(values: np.ndarray) -> list[str]:
        y_coordinates = (bottom - (bottom - top) * values[seconds] / max_s).tolist()
        return [f"{x:.0f},{y:.1f}" for x, y in zip(x_coordinates, y_coordinates, strict=True)]

    body = []
    if interval_bounds_s:
        low, high = map(format_points, interval_bounds_s)
        outline = " ".join(low + high[::-1])
        body.append(f'<polygon points="{outline}" fill="{PALETTE[0]}" opacity=".18"/>')
    lines = {label: get_palette_color(index) for index, label in enumerate(predictions_s)}
    for color, values in zip((FOREGROUND_COLOR, *lines.values()), curves, strict=False):
        points = " ".join(format_points(values))
        body.append(f'<polyline points="{points}" fill="none" stroke="{color}"/>')
    path = f"M{left} {top}V{bottom}"
    for minutes in _list_ticks_min(max_s, 6):
        y = bottom - (bottom - top) * 60 * minutes / max_s
        path += f"M{left} {y:.1f}h-4"
        body.append(_draw_text(f"{minutes:g}", left - 6, y + 4, "end"))
    title = _draw_text("Remaining time (min)", -(top + bottom) / 2, 10, "middle")
    body += [
        f'<path d="{path}" stroke="{GRAY}"/><g transform="rotate(-90)">{title}</g>',
        _draw_time_axis(len(target_s), left, right, bottom),
    ]
    return _build_figure(
        body,
        (WIDTH_PX, bottom + 2 * LINE_HEIGHT_PX + 4),
        {TARGET_LABEL: FOREGROUND_COLOR} | lines,
        f"Remaining time of {surgery}",
        _format_file_stem("remaining-time", surgery),
    )


def _draw_phase_band(timeline: np.ndarray, left: int, px_per_s: float, y: int) -> list[str]:
    """Draw two samples of `timeline` per pixel, so that the size is bounded."""
    stride_s = max(1, int(0.5 / px_per_s))
    phases = timeline[::stride_s]
    starts = np.flatnonzero(np.diff(phases, prepend=-2))
    edges = left + px_per_s * np.append(starts * stride_s, len(timeline))
    return [
        f'<rect x="{x:.1f}" y="{y}" width="{end - x:.1f}" height="16" '
        f'fill="{get_palette_color(phase)}"/>'
        for phase, x, end in zip(phases[starts].tolist(), edges, edges[1:], strict=False)
        if phase >= 0
    ]


def plot_phase_timelines(
    surgery: str,
    timelines: Mapping[str, np.ndarray],
    phases: Sequence[str] = (),
    width_px: int = WIDTH_PX,
) -> ReportFigure:
    """Plot a colored band for each timeline. Unlabeled seconds stay blank.

    Args:
        surgery: The surgery's name.
        timelines: The phase index of each second, by the band's label.
        phases: The phase names for a legend. Default: no legend.
        width_px: The figure's nominal width.
    """
    # Run names usually differ at their end.
    labels = [label[-MAX_LABEL_LENGTH:] for label in timelines]
    left, right = 8 + CHARACTER_WIDTH_PX * max(map(len, labels)), width_px - 10
    duration_s, axis_y = max(map(len, timelines.values())), 19 * len(timelines)
    body = ['<g shape-rendering="crispEdges">']
    for row, (label, timeline) in enumerate(zip(labels, timelines.values(), strict=True)):
        body.append(_draw_text(label, left - 5, 19 * row + 12, "end"))
        body += _draw_phase_band(timeline, left, (right - left) / duration_s, 19 * row)
    body += ["</g>", _draw_time_axis(duration_s, left, right, axis_y)]
    return _build_figure(
        body,
        (width_px, axis_y + 2 * LINE_HEIGHT_PX + 4),
        {name: get_palette_color(index) for index, name in enumerate(phases)},
        f"Phases of {surgery}",
        _format_file_stem("timelines", surgery),
    )
