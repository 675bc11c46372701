"""The sections of a report on anticipation."""

from typing import Any

from ..evaluation.results import Results, Rows
from .charts import GRAY, PALETTE, render_chart
from .page import ReportFigure, Section
from .tables import format_class_table, format_table


def _plot_predicted_times(event: str, rows: Rows) -> ReportFigure:
    true_min, low, median, high = (
        [row[key] for row in rows] for key in ("true_min", "low_min", "median_min", "high_min")
    )

    def draw_quartiles(axes: Any) -> None:
        axes.plot([0, true_min[-1]], [0, true_min[-1]], "--", color=GRAY)
        axes.fill_between(true_min, low, high, color=PALETTE[0], alpha=0.2, linewidth=0)
        axes.plot(true_min, median, ".-", color=PALETTE[0])

    caption = f"Time until {event}, predicted against true."
    return render_chart(caption, draw_quartiles, "True (min)", "Predicted (min)", 2.6)


def build_anticipation_sections(results: Results) -> list[Section]:
    """Build the errors of each method, the errors by class, and a chart for each class."""
    errors_text = "Errors are in minutes. Seconds at which the event is present count only in pMAE."
    rows_by_horizon: dict[str, Rows] = {}
    for row in results.tables["events"]:
        rows_by_horizon.setdefault(f"{row['group']} {row['horizon_min']}", []).append(row)
    class_tables = [
        format_class_table(rows, {key: rows[0][key] for key in ("group", "horizon_min")})
        for rows in rows_by_horizon.values()
    ]
    chart_text = (
        "The median prediction and its quartiles, at the longest horizon. The last point of a "
        "chart has all seconds whose event is later than that, or never."
    )
    rows_by_event: dict[str, Rows] = {}
    for row in results.tables.get("predicted_times", []):
        rows_by_event.setdefault(row["event"], []).append(row)
    figures = [_plot_predicted_times(event, rows) for event, rows in rows_by_event.items()]
    return [
        Section("Anticipation", [errors_text], [format_table(results.tables["anticipation"])]),
        Section("Predicted against true time", [chart_text], figures=figures),
        Section("By class", tables=class_tables, is_collapsed=True),
    ]
