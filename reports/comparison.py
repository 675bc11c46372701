"""The sections and summary sentences of the page that compares runs."""

from collections.abc import Sequence
from typing import Any

from ..evaluation.results import Results, Rows
from ..evaluation.significance import (
    INSUFFICIENT_DATA_PREFIX,
    MIN_SURGERY_COUNT,
    NOT_SIGNIFICANT,
)
from .charts import GRAY, PALETTE, render_chart
from .page import ReportFigure, Section
from .summary import format_metric_heading, format_metric_name, format_with_interval
from .tables import format_table

MAX_LEADING_SETTINGS = 6
SCORE_TABLE_CAPTION = "Scores on held-out surgeries, as the mean ± SD over seeds."
METHODOLOGY_TEXT = (
    "Each run minus the first, on the same surgeries. The 95% intervals come from resampling whole "
    "surgeries and, where runs have several seeds, from the variance between them. A verdict needs "
    f"{MIN_SURGERY_COUNT} surgeries, and at least two seeds of each trained method."
)


def _describe_difference(row: dict[str, Any], unit: str) -> str:
    run = row["run"]
    reference_run = row["against"]
    verdict = row["verdict"]
    metric = row["metric"]
    estimate_and_bounds = (row["difference"], row["low"], row["high"])
    if verdict == NOT_SIGNIFICANT or verdict.startswith(INSUFFICIENT_DATA_PREFIX):
        reason = (
            ""
            if verdict == NOT_SIGNIFICANT
            else f" with {verdict.removeprefix(INSUFFICIENT_DATA_PREFIX)}"
        )
        conclusion = f"Cannot tell{reason} whether {run} is better or worse than {reference_run}"
        difference_text = f"differs by {format_with_interval(unit, *estimate_and_bounds)}"
    else:
        conclusion = f"{run} is {verdict} than {reference_run}"
        sign = 1 if row["difference"] > 0 else -1
        value, *bounds = (sign * number for number in estimate_and_bounds)
        direction = "higher" if sign > 0 else "lower"
        difference_text = f"is {direction} by {format_with_interval(unit, value, *sorted(bounds))}"
    return (
        f"{conclusion}: its {format_metric_name(metric)} {difference_text} "
        f"on {row['surgeries']} surgeries; {row['what_differs']}."
    )


def describe_differences(results: Results) -> list[str]:
    """Return one sentence for each run, which compares it with the first run."""
    return [
        _describe_difference(row, results.catalog.get_spec(row["metric"]).unit)
        for row in results.tables.get("verdicts", [])
    ]


def _plot_difference_intervals(metric: str, rows: Rows) -> ReportFigure:
    def draw_intervals(axes: Any) -> None:
        axes.axvline(0, color=GRAY)
        for index, row in enumerate(rows):
            axes.plot([row["low"], row["high"]], [index, index], color=PALETTE[0])
            axes.plot(row["difference"], index, "o", color=PALETTE[0])
        axes.set_yticks(range(len(rows)), [row["run"][:32] for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)

    caption = (
        f"Difference in {format_metric_name(metric)} from {rows[0]['against']}, with 95% intervals."
    )
    x_label = format_metric_heading(metric)
    return render_chart(caption, draw_intervals, x_label, height=1 + 0.3 * len(rows))


def _build_settings_sections(rows: Rows) -> list[Section]:
    """Build a section of the first `MAX_LEADING_SETTINGS` of `rows`, and one of the others."""
    leading, others = rows[:MAX_LEADING_SETTINGS], rows[MAX_LEADING_SETTINGS:]
    if not rows:
        return [Section("Settings that differ", ["None."])]
    sections = [Section("Settings that differ", tables=[format_table(leading, raw_headings=True)])]
    if others:
        table = format_table(others, raw_headings=True)
        sections.append(Section(f"{len(others)} more that differ", [], [table], is_collapsed=True))
    return sections


def build_comparison_sections(
    results: Results, prediction_sections: Sequence[Section] = ()
) -> list[Section]:
    """Build the sections of a comparison page, with `prediction_sections` before the appendix."""
    tables = results.tables
    rows_by_metric: dict[str, Rows] = {}
    for row in tables.get("main_differences", []):
        rows_by_metric.setdefault(row["metric"], []).append(row)
    sections = [
        *_build_settings_sections(tables.get("settings", [])),
        Section("Side by side", [SCORE_TABLE_CAPTION], [format_table(tables["side_by_side"])]),
    ]
    if rows_by_metric:
        figures = [
            _plot_difference_intervals(metric, rows) for metric, rows in rows_by_metric.items()
        ]
        table = format_table(tables["main_differences"])
        sections.append(Section("Paired differences", [METHODOLOGY_TEXT], [table], figures))
    sections += prediction_sections
    sections.append(
        Section("Every metric", tables=[format_table(tables["runs"])], is_collapsed=True)
    )
    if "differences" in tables:
        text = (
            "These tests are not corrected for multiple comparisons, so about one in twenty is "
            "significant by chance. Choose the primary metric before you read this table."
        )
        table = format_table(tables["differences"])
        sections.append(Section("Every difference", [text], [table], is_collapsed=True))
    return sections
