"""Scoring of a directory of external predictions for `compare`, whichever task they are of."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.errors import UserError
from ...core.manifest import ANTICIPATION_MODEL, CLASSIFICATION_MODEL
from ...evaluation.builtin_metrics import DURATION_METRICS, MASK_METRICS, PHASE_METRICS
from ...evaluation.metric_specs import MetricKey
from ...evaluation.seed_scores import SeedScores
from ...sources.base import MaskFormat, Request
from ...sources.formats import detect_format, filter_formats
from ...sources.io.name_lookup import normalize_name
from ...sources.label_predictions import parse_event_columns, read_predicted_columns
from ...sources.predictions import has_rsd_predictions, read_ground_truth
from .duration import score_duration_files
from .frame_labels import score_anticipation_files, score_label_files
from .masks import score_mask_files
from .phases import score_phase_files

METHOD_NAME = "outside"


@dataclass(frozen=True)
class ExternalOptions:
    """The options of `score`, for predictions that are not a run's."""

    truth: Path | None = None
    reader: Request = Request(Path())  # noqa: RUF009
    """How labels and predictions are read. Its `root` is replaced for each."""
    phase_ids: str | None = None
    horizon_s: float | None = None
    surgeries: Collection[str] = ()
    """The test surgeries of the compared runs. If any, predictions for others are ignored."""
    nsd_tolerance_px: float | None = None


def _detect_label_task(path: Path) -> str | None:
    """Return the task of predictions that have only frame labels or only times to event."""
    with suppress(UserError):
        columns = read_predicted_columns(path)
        if parse_event_columns(columns):
            return ANTICIPATION_MODEL
        if columns and not {"phase", "rsds"} & set(map(normalize_name, columns)):
            return CLASSIFICATION_MODEL
    return None


def score_external_predictions(path: Path, options: ExternalOptions) -> SeedScores:
    truth, reader = options.truth, options.reader
    if truth is None or not truth.exists():
        raise UserError(
            f"{path}: is not a run, so it is scored as predictions. Give their labels with --truth."
        )
    task = _detect_label_task(path)
    if task == CLASSIFICATION_MODEL:
        results = score_label_files(replace(reader, root=truth), path, options.surgeries)
        return SeedScores([results.by_case], results.catalog, is_external=True)
    if truth.is_dir() and detect_format(truth) in filter_formats(MaskFormat):
        results = score_mask_files(
            truth, path, None, reader.surgery_pattern, options.surgeries, options.nsd_tolerance_px
        )
        return SeedScores([results.by_case], MASK_METRICS, is_external=True)
    labels = read_ground_truth(replace(reader, root=truth))
    surgeries = labels.surgeries.keys() & options.surgeries
    if task == ANTICIPATION_MODEL:
        results = score_anticipation_files(labels, path, surgeries)
        return SeedScores([results.by_case], results.catalog, is_external=True)
    if has_rsd_predictions(path):
        scores = score_duration_files(labels, path, options.horizon_s, surgeries).by_case
        # These keys are named after the directory, which could match a built-in method's name.
        prefix = f"test/{path.name}/"
        scores = {str(MetricKey(METHOD_NAME, k.removeprefix(prefix))): v for k, v in scores.items()}
    else:
        request = replace(reader, root=path)
        scores = score_phase_files(
            truth, labels, request, False, options.phase_ids, surgeries
        ).by_case
    return SeedScores([scores], DURATION_METRICS | PHASE_METRICS, is_external=True)
