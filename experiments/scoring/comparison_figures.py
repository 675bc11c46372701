"""The compared runs' predictions side by side: timelines and masks, for each surgery."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...core.components import restrict_imports
from ...core.errors import UserError, format_exception
from ...core.manifest import SEGMENTATION_MODEL
from ...core.records import MaskDataset, Sample, SurgeryDataset
from ...estimators.registry import ESTIMATORS
from ...evaluation.results import compute_mean
from ...processing.timelines import compute_remaining_s
from ...reports.overlay import get_class_color, render_overlay_figure
from ...reports.page import ReportFigure, Section, SectionEntry
from ...reports.timelines import TARGET_LABEL, plot_phase_timelines, plot_remaining_time
from ...sources.base import Request
from ...sources.formats import read_mask_dataset
from ...sources.io.images import read_rgb
from ...sources.io.label_maps import build_label_state_table, read_label_map, read_mask
from ...sources.io.name_lookup import find_name_indices, to_class_directory_name
from ...sources.io.tables import read_table
from ...sources.predictions import (
    parse_phase_ids,
    read_ground_truth,
    read_phase_predictions,
    read_rsd_predictions,
)
from ..config.schema import DataConfig
from .comparison_inputs import ComparisonEntry
from .external_predictions import ExternalOptions
from .scored_run import ScoredRun

logger = logging.getLogger(__name__)

SEED_TEXT = "A run with several seeds shows its first."


def _find_prediction_directory(entry: ComparisonEntry, column: str) -> Path | None:
    """Find the predictions of `column` by the method whose scores are compared."""
    metric = {"phase": "accuracy", "rsd_s": "mae_s"}[column]
    methods = [key.method for key in entry.scores.primary_keys if key.quantity == metric]
    if not methods or entry.config is None:
        return entry.directory if methods else None
    directories = ScoredRun(entry.directory, True).list_method_directories(column)
    directories.sort(key=lambda directory: directory.name == methods[0])
    for directory in reversed(directories):
        # Phase scores are keyed by network, and those under `phase` are the last method's.
        network = ESTIMATORS[directory.name].network
        phase_names = ("phase", network and network.name) if column == "phase" else ()
        if methods[0] in (directory.name, *phase_names):
            return directory
    return None


def _build_phase_section(
    directories: Mapping[str, Path],
    truth: SurgeryDataset,
    surgeries: Sequence[str],
    options: ExternalOptions,
) -> Section:
    phases = list(truth.phases)
    timelines = {name: {TARGET_LABEL: truth.surgeries[name].phases} for name in surgeries}
    for label, directory in directories.items():
        request, ids = Request(directory), {}
        if ScoredRun.find_enclosing(directory) is None:
            request = replace(options.reader, root=directory)
            ids = parse_phase_ids(options.phase_ids) if options.phase_ids else {}
        aligned, names = read_phase_predictions(truth, request, ids, surgeries)
        phases += [name for name in names if name not in phases]
        index_map = np.array([phases.index(name) for name in names])
        for name in surgeries:
            timelines[name][label] = index_map[aligned.videos[name]["phase"]]
    entries = [
        SectionEntry(name, "", [plot_phase_timelines(name, timelines[name], phases)])
        for name in surgeries
    ]
    return Section("Phase timelines", [SEED_TEXT], entries=entries)


def _build_remaining_time_section(
    directories: Mapping[str, Path], truth: SurgeryDataset, surgeries: Sequence[str]
) -> Section:
    videos = {
        label: read_rsd_predictions(truth, directory, surgeries).videos
        for label, directory in directories.items()
    }
    entries = []
    for name in surgeries:
        lines = {label: columns[name]["rsd_s"] for label, columns in videos.items()}
        second_count = min(map(len, lines.values()))
        target_s = compute_remaining_s(truth.surgeries[name].duration_s)[:second_count]
        entries.append(SectionEntry(name, "", [plot_remaining_time(name, target_s, lines)]))
    return Section("Remaining time by surgery", [SEED_TEXT], entries=entries)


def _select_images(runs: Sequence[ComparisonEntry], surgeries: Sequence[str]) -> dict[str, str]:
    """Select each surgery's image on which the runs' IoU differs most."""
    ious: dict[tuple[str, str], list[float]] = {}
    for run in runs:
        table = read_table(run.directory / "tables/per_image.csv", ["surgery", "image", "iou"])
        by_image: dict[tuple[str, str], list[float]] = {}
        columns = (table.text("surgery"), table.text("image"), table.text("iou", False))
        for surgery, image, iou in zip(*columns, strict=True):
            by_image.setdefault((surgery, image), []).append(float(iou or "nan"))
        for key, values in by_image.items():
            ious.setdefault(key, []).append(compute_mean(values))
    shared = [key for key, values in ious.items() if len(values) == len(runs)]
    images = dict(sorted(shared, key=lambda key: np.nan_to_num(np.ptp(ious[key]), nan=-1)))
    return {name: images[name] for name in surgeries if name in images}


def _render_masks(
    runs: Sequence[ComparisonEntry], dataset: MaskDataset, sample: Sample
) -> Iterator[ReportFigure]:
    image, classes = read_rgb(sample.image), dataset.classes
    states = build_label_state_table(dataset, sample)[read_label_map(dataset, sample)]
    masks = {name: states[..., index] == 1 for index, name in enumerate(classes)}
    yield render_overlay_figure(image, masks, f"{TARGET_LABEL} ({sample.name})", False)
    for run in runs:
        names = ScoredRun(run.directory, True).load_manifest().classes
        masks = dict.fromkeys(classes, np.zeros((1, 1), bool))
        for name, index in zip(names, find_name_indices(names, classes), strict=True):
            directory = run.directory / "predictions" / to_class_directory_name(name)
            if index is not None:
                masks[classes[index]] = read_mask(directory / f"{sample.name}.png")
        yield render_overlay_figure(image, masks, run.title, False)


def _build_mask_section(
    runs: Sequence[ComparisonEntry], root: Path, data: DataConfig, surgeries: Sequence[str]
) -> Section:
    with restrict_imports(lambda module: False):
        dataset = read_mask_dataset(root, data.format, data.multilabel, data.surgery_pattern)
    samples = {sample.name: sample for sample in dataset.samples}
    entries = [
        SectionEntry(name, "", list(_render_masks(runs, dataset, samples[image])), f"surgery-{i}")
        for i, (name, image) in enumerate(_select_images(runs, surgeries).items(), 1)
        if image in samples
    ]
    return Section(
        "Masks by surgery",
        [f"The image on which the runs' IoU differs most. {SEED_TEXT}"],
        use_thumbnails=True,
        legend={name: f"rgb{get_class_color(index)}" for index, name in enumerate(dataset.classes)},
        has_patient_images=True,
        entries=entries,
    )


def _iter_sections(
    entries: Sequence[ComparisonEntry], truth: Request, options: ExternalOptions
) -> Iterator[Section]:
    shared = (set(entries[0].list_shared_surgeries(entry)) for entry in entries)
    surgeries = sorted(set.intersection(*shared))
    configs = [entry.config for entry in entries if entry.config]
    if configs and all(c.task == SEGMENTATION_MODEL and c.report.images for c in configs):
        runs = [entry for entry in entries if entry.config]
        yield _build_mask_section(runs, truth.root, configs[0].data, surgeries)
    read_labels = cache(lambda: read_ground_truth(truth))
    builders = {
        "rsd_s": _build_remaining_time_section,
        "phase": partial(_build_phase_section, options=options),
    }
    for column, build_section in builders.items():
        paths = {entry.title: _find_prediction_directory(entry, column) for entry in entries}
        directories = {label: path for label, path in paths.items() if path}
        if len(directories) > 1:
            names = [name for name in surgeries if name in read_labels().surgeries]
            yield from [build_section(directories, read_labels(), names)] if names else []


def build_prediction_sections(
    entries: Sequence[ComparisonEntry], options: ExternalOptions
) -> list[Section]:
    """Build the sections that show the predictions of `entries` beside the labels `options.truth`.

    The scores need no data set, so one that cannot be read gives a note instead of an error.
    """
    if options.truth is None:
        return []
    truth = replace(options.reader, root=options.truth)
    if config := entries[0].config:
        names = ("fps", "times", "tier")
        truth = replace(truth, **{n: getattr(config.data, n) or getattr(truth, n) for n in names})
    try:
        return list(_iter_sections(entries, truth, options))
    except UserError as error:
        logger.warning(f"The page shows no predictions: {format_exception(error)}")
        text = "They are omitted, as they or their labels cannot be read. --truth gives the labels."
        return [Section("Predictions", [text])]
