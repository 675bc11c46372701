"""A run's tables and charts, as W&B shows them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.files import to_json
from ...evaluation.confusion import ConfusionMatrix
from ...evaluation.results import Results, Rows, compute_mean
from ...reports.summary import format_metric_heading
from .wandb_settings import import_wandb


@dataclass(frozen=True)
class ChartSpec:
    """A chart of the columns `x` and `y` of `rows`, which is logged as `charts/<name>`."""

    name: str
    title: str
    rows: Rows
    x: str
    y: str
    series: str | None = None
    """The column with a line for each value. None draws a bar with the mean `y` of each `x`."""


def iter_metric_charts(results: Results) -> Iterator[ChartSpec]:
    """Yield bar charts of each primary metric by method, and of any declared metric by class."""
    catalog = results.catalog
    test_keys = [key for key in results.metrics if key.startswith("test/")]
    methods = {key.method for key in catalog.select_primary_keys(test_keys)}
    rows_by_chart: dict[tuple[str, str], Rows] = {}
    for key in map(catalog.parse_key, test_keys):
        if key.class_name and key.method in methods:
            column, label = "class", key.class_name
        elif key.name in catalog.summaries:
            column, label = "method", key.method or "model"
        else:
            continue
        row = {column: label, "value": results.metrics[str(key)]}
        rows_by_chart.setdefault((key.quantity, column), []).append(row)
    for (quantity, column), rows in rows_by_chart.items():
        title = f"{format_metric_heading(quantity)} by {column}"
        yield ChartSpec(f"{quantity.replace('/', '_')}_by_{column}", title, rows, column, "value")


def _build_table(rows: Rows) -> Any:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    data = [[row.get(column) for column in columns] for row in rows]
    return import_wandb().Table(columns=columns, data=to_json(data))


def _build_chart(chart: ChartSpec) -> Any:
    """Build a chart from its own columns only, or return None if it has no finite point."""
    x, y, series, plot = chart.x, chart.y, chart.series, import_wandb().plot
    rows = [row for row in chart.rows if row[x] == row[x] and row[y] == row[y]]
    if not rows:
        return None
    if series:
        points = [
            {x: row[x], y: row[y], series: f"{row[series]}, seed {row['seed']}"}
            if "seed" in row
            else {key: row[key] for key in (x, y, series)}
            for row in rows
        ]
        return plot.line(_build_table(points), x, y, series, title=chart.title)
    values_by_bar: dict[Any, list[float]] = {}
    for row in rows:
        values_by_bar.setdefault(row[x], []).append(row[y])
    bars = [{x: label, y: compute_mean(values)} for label, values in values_by_bar.items()]
    return plot.bar(_build_table(bars), x, y, title=chart.title)


def _build_confusion_chart(rows: Rows) -> Any:
    """Build W&B's confusion matrix. `plot.confusion_matrix` would need every single prediction."""
    matrix = ConfusionMatrix.from_rows(rows)
    cells = [
        {
            "Actual": matrix.target_classes[row],
            "Predicted": matrix.predicted_classes[column],
            "nPredictions": round(100 * fraction, 2),
        }
        for (row, column), fraction in np.ndenumerate(np.nan_to_num(matrix.fractions))
    ]
    fields, title = {key: key for key in cells[0]}, "Confusion matrix (% of each true class)"
    return import_wandb().plot_table(
        "wandb/confusion_matrix/v1", _build_table(cells), fields, {"title": title}
    )


def build_panels(tables: Mapping[str, Rows], charts: Iterable[ChartSpec]) -> dict[str, Any]:
    """Build the W&B objects by key."""
    panels = {f"tables/{name}": _build_table(rows) for name, rows in tables.items()}
    panels |= {f"charts/{chart.name}": _build_chart(chart) for chart in charts}
    if ConfusionMatrix.is_table(confusion := tables.get("confusion", [])):
        panels["charts/confusion_matrix"] = _build_confusion_chart(confusion)
    return {key: panel for key, panel in panels.items() if panel is not None}
