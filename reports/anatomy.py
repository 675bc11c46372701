"""The sections of an anatomy report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..evaluation.boundaries import DEFAULT_NSD_TOLERANCE_PX
from ..evaluation.results import Results, Rows
from .anatomy_errors import build_error_sections
from .charts import FOREGROUND_COLOR, get_palette_color, render_chart
from .confusion import build_confusion_sections
from .overlay import get_class_color, render_overlay_figure
from .page import ReportFigure, Section, SectionEntry
from .tables import format_class_table

SampleLoader = Callable[[dict[str, Any]], tuple[np.ndarray, ...]]
"""Maps a row of the per-image table to its image, ground-truth mask and predicted mask."""

FRAMES_PER_SURGERY = 4
BOUNDARY_TEXT = (
    f"The tolerance of the NSD is {DEFAULT_NSD_TOLERANCE_PX:g} px, unless the protocol names "
    "another. An empty prediction has an NSD of 0, and the image's diagonal as its HD95."
)
OVERLAY_LEGEND = {
    name: f"rgb{get_class_color(index)}"
    for index, name in enumerate(("Ground truth", "Prediction"))
}


@dataclass(frozen=True)
class ImageGallerySource:
    """The test images of a report's galleries, and the number of worst images to show."""

    load_sample: SampleLoader
    select_distinct_rows: Callable[[Rows, int], Rows]
    """Maps (rows, count) to the first `count` rows whose images are not near-duplicates."""
    worst_image_count: int


def _plot_score_violins(rows_by_class: dict[str, Rows], score_key: str, title: str) -> ReportFigure:
    def draw_violins(axes: Any) -> None:
        for index, rows in enumerate(rows_by_class.values()):
            values = np.array([row[score_key] for row in rows])
            if len(values) > 1 and np.ptp(values) > 1e-6:
                (body,) = axes.violinplot(
                    values, [index], orientation="horizontal", widths=0.85, showextrema=False
                )["bodies"]
                body.set(facecolor=get_palette_color(index), alpha=0.55)
            if len(values):
                low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
                axes.plot([low, high], [index, index], color=FOREGROUND_COLOR)
                axes.plot(median, index, "o", color=FOREGROUND_COLOR, markersize=4)
        axes.set_yticks(
            range(len(rows_by_class)),
            [f"{name[:30]} ({len(rows)})" for name, rows in rows_by_class.items()],
        )
        axes.set(xlim=(0, 1), ylim=(len(rows_by_class) - 0.5, -0.5))

    return render_chart(
        f"{title} of each image, with median and quartiles.",
        draw_violins,
        title,
        height=max(2.5, 0.8 + 0.34 * len(rows_by_class)),
    )


def _render_sample_overlay(
    row: dict[str, Any], description: str, load_sample: SampleLoader
) -> ReportFigure:
    image, target_mask, predicted_mask = load_sample(row)
    caption = f"{row['structure']}, {description}: IoU {row['iou']:.2f} ({row['image']})"
    return render_overlay_figure(
        image, {"truth": target_mask, "predicted": predicted_mask}, caption, show_labels=False
    )


def _build_per_surgery_section(
    results: Results, rows_by_iou: Rows, gallery: ImageGallerySource
) -> Section:
    entries = []
    for number, surgery in enumerate(results.tables["per_surgery"], start=1):
        name = surgery["surgery"]
        surgery_rows = [row for row in rows_by_iou if row["surgery"] == name]
        rows = gallery.select_distinct_rows(surgery_rows, FRAMES_PER_SURGERY)
        figures = [_render_sample_overlay(row, name, gallery.load_sample) for row in rows]
        score_text = f"IoU {surgery['iou']:.3f}, in {surgery['images']} image(s)"
        if rows:
            entries.append(SectionEntry(name, score_text, figures, f"surgery-{number}"))
    text = (
        f"From the lowest to the highest IoU, with the {FRAMES_PER_SURGERY} worst distinct frames."
    )
    return _build_gallery_section("Frames by surgery", text=[text], entries=entries)


def _build_gallery_section(title: str, **content: Any) -> Section:
    return Section(
        title, use_thumbnails=True, legend=OVERLAY_LEGEND, has_patient_images=True, **content
    )


def _build_image_sections(
    results: Results, rows_by_class: dict[str, Rows], gallery: ImageGallerySource
) -> list[Section]:
    present_rows = [row for rows in rows_by_class.values() for row in rows]
    rows_by_iou = sorted(present_rows, key=lambda row: (row["iou"], -row["fn"] - row["fp"]))
    worst_figures = [
        _render_sample_overlay(row, row["surgery"], gallery.load_sample)
        for row in gallery.select_distinct_rows(rows_by_iou, gallery.worst_image_count)
    ]
    extreme_figures = [
        _render_sample_overlay(
            select_row(rows, key=lambda row: row["iou"]), description, gallery.load_sample
        )
        for rows in rows_by_class.values()
        for description, select_row in (("best", max), ("worst", min))
        if rows
    ]
    text = "Each with its worst structure. Near-duplicate frames are omitted."
    sections = []
    if worst_figures:
        sections.append(
            _build_gallery_section("The worst frames", text=[text], figures=worst_figures)
        )
    return [
        *sections,
        _build_per_surgery_section(results, rows_by_iou, gallery),
        _build_gallery_section("Best and worst images", figures=extreme_figures),
    ]


def build_anatomy_sections(results: Results, gallery: ImageGallerySource | None) -> list[Section]:
    """Build the score, error analysis and image sections of an anatomy report.

    Args:
        results: The run's test metrics and tables.
        gallery: Source of the test images. None omits the image sections.
    """
    rows_by_class: dict[str, Rows] = {row["structure"]: [] for row in results.tables["structures"]}
    for row in results.tables["per_image"]:
        if row["false_alarm"] is None:
            rows_by_class[row["structure"]].append(row)
    metrics = results.metrics
    text = ["Mean ± SD over the test images that contain the structure."]
    overall = {key: metrics[f"test/{key}"] for key in ("false_alarm_rate", "iou_pooled")}
    structures = format_class_table(results.tables["structures"], overall)
    violins = [
        _plot_score_violins(rows_by_class, "iou", "IoU"),
        _plot_score_violins(rows_by_class, "dice", "Dice"),
    ]
    return [
        Section("Segmentation", text, [structures], violins),
        Section("Boundaries", [BOUNDARY_TEXT], [format_class_table(results.tables["boundaries"])]),
        *build_confusion_sections([results], "pixels"),
        *build_error_sections(results),
        *(_build_image_sections(results, rows_by_class, gallery) if gallery else []),
    ]
