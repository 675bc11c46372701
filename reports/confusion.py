"""The confusion matrix of phases or structures, as a heat map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..evaluation.confusion import ConfusionMatrix
from ..evaluation.results import Results
from .charts import FOREGROUND_COLOR, render_chart
from .page import Section


def build_confusion_sections(results_by_seed: Sequence[Results], unit: str) -> list[Section]:
    """Build the heat map of the table `confusion`, averaged over seeds, if there is one.

    Args:
        results_by_seed: The results of one or more seeds.
        unit: What the matrix counts, such as `seconds`.
    """
    rows = [row for results in results_by_seed for row in results.tables.get("confusion", [])]
    if not rows:
        return []
    matrix = ConfusionMatrix.from_rows(rows)
    row_count, column_count = matrix.fractions.shape

    def draw_heat_map(axes: Any) -> None:
        columns, rows = np.arange(column_count), np.arange(row_count)
        axes.pcolormesh(columns, rows, matrix.fractions, cmap="Blues", vmin=0, vmax=1)
        labels = [name[:28] for name in matrix.predicted_classes]
        axes.set_xticks(columns, labels, rotation=35, ha="right", rotation_mode="anchor")
        axes.set_yticks(rows, [name[:28] for name in matrix.target_classes])
        axes.invert_yaxis()
        for row, column in np.argwhere(matrix.fractions >= 0.005):
            fraction = matrix.fractions[row, column]
            color = "white" if fraction > 0.6 else FOREGROUND_COLOR
            axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", color=color)

    caption = f"Confusion matrix, in percent of each true class's {unit}"
    caption += f", as the mean of {len(results_by_seed)} seeds." if results_by_seed[1:] else "."
    height = max(3.6, 1.8 + 0.28 * row_count)
    figure = render_chart(caption, draw_heat_map, "Predicted", "True", height)
    return [Section("Confusion matrix", figures=[figure])]
