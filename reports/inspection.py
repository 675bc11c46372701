"""The page of `lapsight inspect`, and its summary for the terminal."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ..core.errors import format_truncated_list
from ..core.records import SurgeryDataset
from ..evaluation.results import Rows
from .charts import get_palette_color, render_chart
from .overlay import render_overlay_figure
from .page import (
    ReportFigure,
    Section,
    SectionEntry,
    check_page_replaceable,
    is_generated_page,
    write_page,
)
from .tables import format_table
from .timelines import plot_phase_timelines

SUBTITLE_MARKER = ", in the format "
SAMPLES_SUBTITLE = "With their labels."


@dataclass
class SampledImages:
    """The result of inspecting a sample of the images."""

    inspected_count: int = 0
    blank_names: list[str] = field(default_factory=list)
    figures: list[ReportFigure] = field(default_factory=list)

    def add_overlay_figure(
        self, image: np.ndarray, masks: Mapping[str, np.ndarray], caption: str
    ) -> None:
        self.figures.append(render_overlay_figure(image, masks, caption, show_labels=True))

    @staticmethod
    def merge_samples(samples: Iterable[SampledImages | None]) -> SampledImages:
        merged = SampledImages()
        for sample in filter(None, samples):
            merged.inspected_count += sample.inspected_count
            merged.blank_names += sample.blank_names
            merged.figures += sample.figures
        return merged


@dataclass(frozen=True)
class InspectionResult:
    """The result of inspecting a data directory."""

    read_summary: dict[str, str]
    statistics: dict[str, Any]
    """For `--json`."""
    size_rows: Rows
    class_balance_rows: Rows
    unused_file_rows: Rows
    samples: SampledImages
    errors: list[str]
    """Errors that would stop a run that reads the images."""
    surgery_dataset: SurgeryDataset | None = None
    subsets: Mapping[str, list[str]] = field(default_factory=dict)

    def format_dataset_size(self) -> str:
        """Format the total size, such as `50 surgeries, 418 images`."""
        units = [unit for unit in ("surgeries", "images") if unit in self.size_rows[0]]
        return ", ".join(f"{sum(row[unit] for row in self.size_rows)} {unit}" for unit in units)

    def to_json(self) -> dict[str, Any]:
        details = {
            "established": self.read_summary,
            "unused": self.unused_file_rows,
            "blank": self.samples.blank_names,
        }
        return (
            {"format": self.read_summary["Format"]}
            | self.statistics
            | details
            | {"problems": self.errors}
        )


def format_inspection_summary(
    read_summary: Mapping[str, str], unused_file_rows: Rows, blank_names: list[str]
) -> list[str]:
    """Format the terminal summary of an inspection, as a list of lines.

    Args:
        read_summary: How the data was read, by topic.
        unused_file_rows: Files that were not read, grouped by directory and reason.
        blank_names: Names of the blank images.
    """
    lines = [f"{topic}: {statement}" for topic, statement in read_summary.items()]
    paths_by_reason: dict[str, list[str]] = {}
    for row in unused_file_rows:
        paths = (Path(row["folder"], name).as_posix() for name in row["files"])
        paths_by_reason.setdefault(row["why"], []).extend(paths)
    lines += [
        f"Not used ({reason}): {format_truncated_list(paths, 3)}"
        for reason, paths in paths_by_reason.items()
    ]
    return [*lines, f"Blank: {format_truncated_list(blank_names)}"] if blank_names else lines


def _plot_durations(dataset: SurgeryDataset, subsets: Mapping[str, list[str]]) -> ReportFigure:
    def draw_durations(axes: Any) -> None:
        for row, names in enumerate(subsets.values()):
            minutes = sorted(dataset.surgeries[name].duration_s / 60 for name in names)
            heights = row + 0.07 * (np.arange(len(minutes)) % 5 - 2)
            axes.plot(minutes, heights, "o", color=get_palette_color(row), markersize=4, alpha=0.7)
        axes.set_yticks(range(len(subsets)), list(subsets))
        axes.set(xlim=(0, None), ylim=(len(subsets) - 0.5, -0.5))

    return render_chart(
        "Each surgery's duration.", draw_durations, "Minutes", height=1 + 0.5 * len(subsets)
    )


def _build_timeline_section(dataset: SurgeryDataset, subsets: Mapping[str, list[str]]) -> Section:
    figures = []
    for subset, names in subsets.items():
        subset_label = f" ({subset})" if len(subsets) > 1 else ""
        for name in names:
            surgery = dataset.surgeries[name]
            title = f"{name}{subset_label}"
            figures.append(plot_phase_timelines(title, {"": surgery.phases}, width_px=260))
    legend = {phase: get_palette_color(index) for index, phase in enumerate(dataset.phases)}
    text = "Unlabelled seconds are blank."
    return Section("Phase timelines", [text], figures=figures, use_thumbnails=True, legend=legend)


def _build_unused_files_section(rows: Rows) -> Section:
    entries = [
        SectionEntry(
            f"{row['folder']}/",
            f"{row['why']}: {row['count']} file(s)",
            text=", ".join(row["files"]),
        )
        for row in rows
    ]
    return Section("Files that were not used", [] if rows else ["There are none."], entries=entries)


def _build_blank_frames_section(sampled: SampledImages, is_video: bool) -> Section:
    sampling_text = (
        "frames, spread over each surgery," if is_video else "images, the smallest files first,"
    )
    blank_count = len(sampled.blank_names)
    text = f"Of {sampled.inspected_count} {sampling_text} {blank_count} show a single colour."
    if sampled.blank_names and not is_video:
        text += " Those without a mask are not scored."
    return Section("Blank frames", [text, ", ".join(sampled.blank_names)])


def write_inspection_page(
    path: Path, name: str, inspection: InspectionResult, with_images: bool
) -> None:
    """Write the inspection report as HTML.

    Args:
        path: Output file.
        name: Title of the page.
        inspection: The result to report.
        with_images: Whether to write sample images. They are patient images, so they go to a
            separate page, `<stem>-images`, in the same directory.
    """
    read_summary_rows = [
        {"topic": topic, "detected": text} for topic, text in inspection.read_summary.items()
    ]
    dataset = inspection.surgery_dataset
    duration_figures = [_plot_durations(dataset, inspection.subsets)] if dataset else []
    sections = [
        Section("How it was read", tables=[format_table(read_summary_rows)]),
        _build_unused_files_section(inspection.unused_file_rows),
        Section("Sizes", tables=[format_table(inspection.size_rows)], figures=duration_figures),
    ]
    if inspection.class_balance_rows:
        unit = "As fractions of each subset's seconds." if dataset else "As numbers of images."
        sections.append(
            Section("Class balance", [unit], [format_table(inspection.class_balance_rows)])
        )
    if dataset and dataset.phases:
        sections.append(_build_timeline_section(dataset, inspection.subsets))
    if inspection.samples.inspected_count:
        sections.append(_build_blank_frames_section(inspection.samples, dataset is not None))
    check_page_replaceable(path, SUBTITLE_MARKER)
    images_path = path.with_stem(f"{path.stem}-images")
    if is_generated_page(images_path, SAMPLES_SUBTITLE):
        images_path.unlink()
    if with_images and inspection.samples.figures:
        check_page_replaceable(images_path, SAMPLES_SUBTITLE)
        caveat = "This page holds patient images. --no-images leaves it unwritten."
        samples_section = Section(
            "Samples", figures=inspection.samples.figures, has_patient_images=True
        )
        write_page(images_path, name, SAMPLES_SUBTITLE, [caveat], [samples_section])
        text = "These are patient images, so they are on a separate page."
        sections.append(
            Section("Samples", [text], links={images_path.name: quote(images_path.name)})
        )
    subtitle = (
        f"{inspection.format_dataset_size()}{SUBTITLE_MARKER}{inspection.read_summary['Format']}."
    )
    write_page(path, name, subtitle, inspection.errors, sections)
