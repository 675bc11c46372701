"""A run's report: header, results, task-specific sections, learning curves and provenance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.records import Fold
from ..evaluation.results import Results, Rows
from ..evaluation.seed_scores import SeedScores
from ..evaluation.significance import TWO_SEEDS_CAVEAT
from .caveats import RunCaveats
from .charts import get_palette_color, render_chart
from .page import (
    PageSummary,
    ReportFigure,
    Section,
    move_images_to_separate_page,
    save_figures,
    write_page,
)
from .summary import build_summary_section, format_result_table
from .tables import format_heading, format_table

IMAGES_PAGE_FILENAME = "images.html"
FIGURES_DIRECTORY = "figures"


@dataclass(frozen=True)
class RunMetadata:
    """The description of a run that a report shows in addition to the results."""

    settings: Mapping[str, Any]
    caveats: RunCaveats
    protocol: str
    folds: Sequence[Fold]
    monitored_metrics: Mapping[str, str | None]
    """For each training stage, the validation metric that selected its checkpoint."""
    source_versions: Rows
    """One row for each source version: `code` (hash, commit, versions) and the `stages` it ran."""
    source_hash: str | None
    """The hash of the source that is running."""
    read_summary: Mapping[str, str]
    """How the data was read, by topic."""
    header: Mapping[str, str]
    """The data, split, model, seeds, hardware and commit, by label."""
    is_evaluation: bool = False

    def list_caveat_messages(self) -> list[str]:
        messages = list(self.caveats.iter_messages())
        if any(row["code"]["source"] != self.source_hash for row in self.source_versions):
            messages.append(
                "Some results come from another source version than the one that wrote this page. "
                "See Source versions, below."
            )
        return messages


def _plot_learning_curves(
    history: Rows, monitored_metrics: Mapping[str, str | None]
) -> list[ReportFigure]:
    """Plot the loss and the monitored metric of each training stage, with one line per fit."""
    figures = []
    group_key = "seed" if history and "seed" in history[0] else "fold"
    groups = list(dict.fromkeys(row[group_key] for row in history))
    for stage in dict.fromkeys(row["fit"] for row in history):
        rows_by_fit: dict[tuple[int, int], Rows] = {}
        for row in history:
            if row["fit"] == stage:
                rows_by_fit.setdefault((row[group_key], row["fold"]), []).append(row)
        first_row = next(iter(rows_by_fit.values()))[0]
        loss_keys = [key for key in first_row if key.startswith("train") and key.endswith("loss")]
        for key in filter(None, (*loss_keys[:1], monitored_metrics[stage])):

            def draw_curves(axes: Any, fits: dict = rows_by_fit, key: str = key) -> None:
                labels = {group: f"{group_key} {group}" for group in groups}
                for (group, _), rows in fits.items():
                    points = [(row["epoch"] + 1, row[key]) for row in rows if key in row]
                    axes.plot(
                        *zip(*points, strict=True),
                        ".-",
                        markersize=2,
                        color=get_palette_color(groups.index(group)),
                        label=labels.pop(group, None),
                    )
                axes.xaxis.get_major_locator().set_params(integer=True)

            y_label = format_heading(key.rpartition("/")[2])
            figures.append(render_chart(f"{stage}: {key}", draw_curves, "Epoch", y_label, 2.3))
    return figures


def _build_protocol_section(metadata: RunMetadata) -> Section:
    """Build the section that describes the split design and the evaluation protocol."""
    if not metadata.folds[0].test:
        return Section("Protocol", [metadata.protocol])
    if metadata.is_evaluation:
        split_text = "A stored model is evaluated on surgeries that it has not seen."
    else:
        design = (
            f"{len(metadata.folds)}-fold cross-validation"
            if len(metadata.folds) > 1
            else "one split"
        )
        split_text = (
            f"The design is {design} by surgery. Weights and normalization statistics come from "
            "training surgeries. Epochs and thresholds are chosen on validation surgeries. Test "
            "surgeries are used only for the scores on this page."
        )
    if any(fold.val_borrowed for fold in metadata.folds):
        split_text += (
            " The given split had no validation set, so one was taken from its training set; the "
            "baselines and the forecast's ensemble use those surgeries as training data too."
        )
    return Section("Protocol", [split_text, metadata.protocol])


def _build_source_version_section(metadata: RunMetadata) -> Section:
    rows = [
        {
            "source": row["code"]["source"] or "not recorded",
            "commit": row["code"]["commit"] or "not known",
            "stages": ", ".join(row["stages"]),
            "versions": ", ".join(
                f"{package} {version}" for package, version in row["code"]["versions"].items()
            ),
        }
        for row in metadata.source_versions
    ]
    text = (
        f"The version that produced each stage. Source {metadata.source_hash} wrote this page. "
        "run.overwrite=true repeats the stages of any other source."
    )
    return Section("Source versions", [text], [format_table(rows)], is_collapsed=True)


def _build_appendix_sections(metadata: RunMetadata) -> list[Section]:
    """Build the sections on data reading, split, settings and source versions."""
    split_rows = [
        {"fold": index, "subset": subset, "count": len(names), "surgeries": ", ".join(names)}
        for index, fold in enumerate(metadata.folds)
        for subset, names in fold.get_subsets().items()
        if names
    ]
    read_summary_rows = [
        {"topic": topic, "detected": statement}
        for topic, statement in metadata.read_summary.items()
    ]
    setting_rows = [
        {"key": key, "value": str(value)}
        for key, value in metadata.settings.items()
        if value is not None
    ]
    sections = [
        Section(
            "How the data was read", tables=[format_table(read_summary_rows)], is_collapsed=True
        ),
        Section("Split", tables=[format_table(split_rows)], is_collapsed=len(split_rows) > 4),
        Section("Settings", tables=[format_table(setting_rows)], is_collapsed=True),
        _build_source_version_section(metadata),
    ]
    return [section for section in sections if section.tables[0].rows]


def write_run_page(
    path: Path,
    metadata: RunMetadata,
    results: Results,
    scores: SeedScores,
    sections: Sequence[Section],
) -> None:
    """Write a run's report, and save its charts to `FIGURES_DIRECTORY` in the same directory.

    Args:
        path: Output HTML file.
        metadata: The run's settings, split and provenance.
        results: The run's metrics and tables.
        scores: The scores by surgery, of one or more seeds.
        sections: The task-specific sections.
    """
    name, seed_count = metadata.settings["name"], len(scores.totals_by_seed)
    curves = _plot_learning_curves(results.tables.get("history", []), metadata.monitored_metrics)
    has_headline = bool(scores.primary_keys)
    all_sections = [
        *([build_summary_section(results, seed_count)] if has_headline else []),
        *move_images_to_separate_page(path.with_name(IMAGES_PAGE_FILENAME), name, sections),
        *([Section("Learning curves", figures=curves)] if curves else []),
        _build_protocol_section(metadata),
        *_build_appendix_sections(metadata),
    ]
    caveats = metadata.list_caveat_messages()
    caveats += [TWO_SEEDS_CAVEAT] if has_headline and seed_count == 2 else []
    summary = PageSummary(metadata.header, table=format_result_table(scores))
    write_page(path, name, "", caveats, all_sections, summary)
    save_figures(path.with_name(FIGURES_DIRECTORY), all_sections)
