"""The commands `score classification` and `score anticipation`."""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...core.manifest import ANTICIPATION_MODEL, CLASSIFICATION_MODEL
from ...core.records import SurgeryDataset
from ...core.setting_names import use_setting_aliases
from ...evaluation.anticipation import EventPrediction, add_anticipation_scores
from ...evaluation.builtin_metrics import CLASSIFICATION_METRICS, build_anticipation_metrics
from ...evaluation.classification import LabelPrediction, score_label_predictions
from ...evaluation.results import Results
from ...processing.anticipation import compute_time_to_event_s
from ...sources.base import Request
from ...sources.io.name_lookup import find_name_indices, find_unmatched_names
from ...sources.label_predictions import (
    read_event_minutes,
    read_label_scores,
    read_predicted_columns,
    select_label_columns,
)
from ...sources.prepared.base import ReaderOptions
from ...sources.prepared.presence import build_presence_labels, read_labelled_frames
from .scored_run import ScoredRun

logger = logging.getLogger(__name__)


def _resolve_prediction_path(path: Path, task: str) -> Path:
    run = ScoredRun.find_enclosing(path)
    if not (run and run.includes_all_methods):
        return path
    if run.load_manifest().task != task:
        raise UserError(f"{path}: is no run of {task}. Use another `lapsight score` command.")
    return run.directory / "predictions" / task


def score_label_files(truth: Request, path: Path, surgeries: Collection[str] = ()) -> Results:
    """Score the labels that the predictions at `path` have a column for.

    Args:
        truth: The data set, with a `labels.csv` or tool files, and its read options.
        path: A run, a prediction file, or a directory of them.
        surgeries: If not empty, predictions for other surgeries are ignored.
    """
    path = _resolve_prediction_path(path, CLASSIFICATION_MODEL)
    if not (labels := select_label_columns(read_predicted_columns(path))):
        raise UserError(f"{path}: has no column with the probabilities of a label.")
    options = ReaderOptions(fps=truth.fps, surgery_pattern=truth.surgery_pattern)
    with use_setting_aliases({"data.targets": f"The columns of {path}"}):
        data = read_labelled_frames(truth.root, "phases", (), False, options, "auto", labels)
    predictions, unpredicted_count = {}, 0
    for name, scores in read_label_scores(data.dataset, path, data.label_names, surgeries).items():
        targets, is_predicted = data.get_row_labels(name), ~np.isnan(scores[:, 0])
        unpredicted_count += int((~np.isnan(targets[~is_predicted])).any(1).sum())
        predictions[name] = LabelPrediction(targets[is_predicted], scores[is_predicted])
    if not predictions:
        raise UserError(f"{path}: has no rows of {format_truncated_list(sorted(surgeries))}.")
    if unpredicted_count:
        logger.warning(f"{unpredicted_count} annotated frames have no prediction, and no score.")
    results = score_label_predictions(predictions, data.label_names)
    coverage = {
        "videos": len(predictions),
        "videos_not_predicted": len(data.dataset.surgeries) - len(predictions),
        "frames_not_predicted": unpredicted_count,
    }
    results.metrics |= coverage
    results.add_row("scored", **coverage)
    results.catalog = CLASSIFICATION_METRICS
    return results


def score_anticipation_files(
    ground_truth: SurgeryDataset, path: Path, surgeries: Collection[str] = ()
) -> Results:
    """Score the events and horizons that the predictions at `path` have a column for.

    Args:
        ground_truth: The surgeries with their tool and phase labels.
        path: A run, a prediction file, or a directory of them.
        surgeries: If not empty, predictions for other surgeries are ignored.
    """
    path = _resolve_prediction_path(path, ANTICIPATION_MODEL)
    aligned, events_by_surgery, horizons_min = read_event_minutes(ground_truth, path, surgeries)
    names = [*ground_truth.tools, *ground_truth.phases]
    presence = build_presence_labels(ground_truth, names).values
    predictions = {}
    for surgery, events in events_by_surgery.items():
        if unknown := find_unmatched_names(events, names):
            hint = suggest_closest_name(unknown[0], names)
            raise UserError(f"{path}: the ground truth has no tool or phase '{unknown[0]}'. {hint}")
        indices = [index for index in find_name_indices(events, names) if index is not None]
        minutes = aligned.videos[surgery]["minutes"]
        targets = compute_time_to_event_s(presence[surgery][:, indices] == 1)[: len(minutes)]
        predictions[surgery] = EventPrediction([names[i] for i in indices], targets, minutes)
    coverage = aligned.compute_coverage(ground_truth)
    results = Results(dict(coverage), catalog=build_anticipation_metrics(horizons_min))
    add_anticipation_scores(results, "", predictions, horizons_min, ground_truth.tools)
    results.add_row("scored", **coverage)
    return results
