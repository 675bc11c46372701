"""The sections of a report on multi-label classification."""

from typing import Any

from ..evaluation.results import Results
from .charts import PALETTE, get_palette_color, render_chart
from .page import ReportFigure, Section
from .tables import format_table, move_last_row_to_footer


def _plot_precision_recall(results: Results, labels: list[str]) -> ReportFigure:
    def draw_curves(axes: Any) -> None:
        for index, label in enumerate(labels):
            rows = [row for row in results.tables["precision_recall"] if row["label"] == label]
            axes.step(
                [0, *(row["recall"] for row in rows)],
                [rows[0]["precision"], *(row["precision"] for row in rows)],
                color=get_palette_color(index),
                label=f"{label} ({results.metrics[f'test/ap/{label}']:.2f})".lstrip("_"),
            )
        axes.set(xlim=(0, 1), ylim=(0, 1.02))

    caption = "Precision and recall, with each label's average precision."
    return render_chart(caption, draw_curves, "Recall", "Precision", 4)


def build_classification_sections(results: Results) -> list[Section]:
    """Build the scores by label, with their intervals, the curves, and the scores by surgery."""
    labels = list(dict.fromkeys(row["label"] for row in results.tables.get("precision_recall", [])))
    figures = [
        _plot_precision_recall(results, labels[start : start + len(PALETTE)])
        for start in range(0, len(labels), len(PALETTE))
    ]
    text = "Scores are over the pooled test frames. A label without a positive one has no score."
    by_surgery = format_table(results.tables["per_video"])
    return [
        Section(
            "By label",
            [text],
            [move_last_row_to_footer(format_table(results.tables["labels"]))],
            figures,
        ),
        Section("By surgery", tables=[by_surgery], is_collapsed=True),
    ]
