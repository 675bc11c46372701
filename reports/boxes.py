"""The page that ranks human annotators and models by bounding box IoU."""

from pathlib import Path
from typing import Any

from ..evaluation.results import Results, Rows
from .charts import FOREGROUND_COLOR, get_palette_color, render_chart
from .page import ReportFigure, Section, check_page_replaceable, write_page
from .tables import format_table

TITLE_PREFIX = "People and models: "


def _plot_ranking(rows: Rows, group_column: str) -> ReportFigure:
    groups = ["model" if row["kind"] == "model" else row[group_column] or "reader" for row in rows]

    def draw_bars(axes: Any) -> None:
        for index, group in enumerate(sorted(set(groups))):
            row_indices = [row_index for row_index, name in enumerate(groups) if name == group]
            color = FOREGROUND_COLOR if group == "model" else get_palette_color(index)
            axes.bar(
                [row_index + 1 for row_index in row_indices],
                [rows[row_index]["iou"] for row_index in row_indices],
                color=color,
                label=f" {group}",
            )
        axes.set_ylim(0, 1)
        axes.xaxis.get_major_locator().set_params(integer=True)

    return render_chart(
        f"Best to worst, colored by {group_column}.", draw_bars, "Rank", "Mean box IoU"
    )


def write_ranking_page(path: Path, results: Results) -> None:
    """Write the `ranking` table of `results` and its bar charts to the HTML file `path`."""
    rows = results.tables["ranking"]
    (summary,) = results.tables["scored"]
    reader_columns = [
        group_column
        for group_column in ("profession", "experience")
        if any(row[group_column] for row in rows)
    ]
    group_columns = reader_columns or ["kind"]
    text = (
        "Each image scores the IoU between the union of the drawn boxes and the union of the true "
        "ones. A false box or a missed structure scores 0. An image with no box on either side is "
        "left out, and counted as rightly empty. A model's boxes come from the fold that never saw "
        "that surgery."
    )
    figures = [_plot_ranking(rows, group_column) for group_column in group_columns]
    sections = [Section("Ranking", [text], [format_table(rows)], figures)]
    check_page_replaceable(path, TITLE_PREFIX)
    write_page(
        path,
        f"{TITLE_PREFIX}{summary['structure']}",
        f"{summary['images']} images.",
        [],
        sections,
    )
