"""The error analysis sections of an anatomy report."""

from typing import Any

from ..evaluation.results import Results, Rows
from .charts import get_palette_color, render_chart
from .page import Section
from .tables import TextTable, format_table


def _group_by_class(rows: Rows) -> dict[str, Rows]:
    rows_by_class: dict[str, Rows] = {}
    for row in rows:
        rows_by_class.setdefault(row["structure"], []).append(row)
    return rows_by_class


def _format_without_prefix(rows: Rows, prefix: str) -> TextTable:
    """Format `rows`, removing `prefix` from the headings of the `<prefix><class>` columns."""
    table = format_table(rows)
    table.headings[:] = [heading.removeprefix(prefix) for heading in table.headings]
    return table


def _build_threshold_section(rows: Rows) -> Section:
    curves = {
        name: class_rows
        for name, class_rows in _group_by_class(rows).items()
        if class_rows[0]["absent_images"]
    }

    def draw_curves(axes: Any) -> None:
        for index, (name, class_rows) in enumerate(curves.items()):
            rates = [row["false_alarm_rate"] for row in class_rows]
            ious = [row["iou"] for row in class_rows]
            label = f"{name[:30]} ({class_rows[0]['absent_images']})"
            axes.plot(rates, ious, ".-", color=get_palette_color(index), label=label)
            default_index = [row["logit"] for row in class_rows].index(0)
            axes.plot(
                rates[default_index],
                ious[default_index],
                "o",
                color=get_palette_color(index),
                markersize=7,
            )
        axes.set(xlim=(-0.02, 1.02), ylim=(0, 1))

    text = (
        "A higher threshold gives fewer false alarms, and smaller masks. These are test images, at "
        "the model's own size, so do not choose from them: seg.false_alarm_rate fits thresholds on "
        "the validation surgeries. tables/thresholds.csv has every point."
    )
    caption = (
        "IoU against false alarms. The large marker is the threshold 0.5. The legend counts "
        "the negative images."
    )
    figures = [render_chart(caption, draw_curves, "False alarm rate", "IoU")] if curves else []
    return Section("Operating points", [text], figures=figures)


def _build_size_section(rows: Rows) -> Section:
    def draw_curves(axes: Any) -> None:
        for index, (name, class_rows) in enumerate(_group_by_class(rows).items()):
            areas = [100 * row["median_area"] for row in class_rows]
            axes.plot(
                areas,
                [row["iou"] for row in class_rows],
                "o-",
                color=get_palette_color(index),
                label=name[:30],
            )
        axes.set(xscale="log", ylim=(0, 1))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")

    caption = "IoU by size, for the tertiles of the area of each class's true masks."
    return Section(
        "By size",
        figures=[render_chart(caption, draw_curves, "Median area, % of the image", "IoU")],
    )


def build_error_sections(results: Results) -> list[Section]:
    """Build a section for each error analysis table in `results`.

    A test stage that an earlier release stored has no `thresholds` table.
    """
    tables = results.tables
    sections = []
    if surgeries := tables.get("per_surgery"):
        text = "From the lowest to the highest IoU, which is the mean over the classes present."
        sections.append(Section("By surgery", [text], [_format_without_prefix(surgeries, "iou/")]))
    if sizes := tables.get("sizes"):
        sections.append(_build_size_section(sizes))
    if thresholds := tables.get("thresholds"):
        sections.append(_build_threshold_section(thresholds))
    return sections
