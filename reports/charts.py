"""Charts in one style, drawn by matplotlib."""

import io
import warnings
from collections.abc import Callable
from typing import Any

from .page import ReportFigure

PALETTE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#6a3d9a",
    "#8c6d31",
    "#b2df8a",
    "#fb9a99",
    "#17becf",
    "#bcbd22",
    "#666666",
)
GRAY, FOREGROUND_COLOR = "#9aa3ad", "#1d2530"
_MATPLOTLIB_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "lapsight",
}


def get_palette_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def render_chart(
    caption: str,
    draw: Callable[[Any], object],
    x_label: str = "",
    y_label: str = "",
    height: float = 3.0,
) -> ReportFigure:
    """Render a matplotlib chart as SVG, with a PDF version on demand.

    Args:
        caption: Caption of the figure.
        draw: Called with the axes. Each artist that it labels gets a legend entry.
        x_label: Label of the x axis.
        y_label: Label of the y axis.
        height: Height of the figure in inches.
    """
    import matplotlib
    from matplotlib.figure import Figure

    def render_bytes(file_format: str, date_key: str) -> bytes:
        with matplotlib.rc_context(_MATPLOTLIB_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a browser draws text with its own fonts
            figure = Figure((5.4, height), layout="tight")
            axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
            draw(axes)
            if axes.get_legend_handles_labels()[0]:
                axes.legend()
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, metadata={date_key: None})
        return buffer.getvalue()

    return ReportFigure(
        render_bytes("svg", "Date"), "svg+xml", caption, lambda: render_bytes("pdf", "CreationDate")
    )
