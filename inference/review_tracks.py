"""The rows of a review page: each prediction over time, beside its labels."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..core.errors import UserError, format_exception
from ..core.records import SurgeryDataset
from ..processing.anticipation import compute_targets_min, compute_time_to_event_s, format_horizon
from ..processing.timelines import UNLABELLED, compute_remaining_s
from ..reports.review import BandTrack, CurveTrack, Track
from ..sources.base import Request, SurgeryFormat
from ..sources.formats import detect_format, filter_formats
from ..sources.io.name_lookup import NameMatcher, find_name_indices, normalize_name
from ..sources.predictions import read_ground_truth
from .duration import DurationPredictor
from .frame_labels import AnticipationPredictor, ClassificationPredictor, FeaturePredictor
from .outputs import Row
from .predictor_set import PredictorSet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SurgeryLabels:
    """The labels of one surgery. The default has none."""

    phase_names: Sequence[str] = ()
    phases: np.ndarray | None = None
    """An index into `phase_names` for each second."""
    presence: dict[str, np.ndarray] = field(default_factory=dict)
    """Whether each phase and tool is present at each second, by normalized name."""


class LabelFinder:
    """A lookup of each video's labels, by its name.

    Args:
        truth: The labels, which every video must have. None looks in the video's directory and in
            its parent, and continues without labels if they do not match.
    """

    def __init__(self, truth: Request | None) -> None:
        self._dataset = truth and read_ground_truth(truth)
        self._datasets_by_root: dict[Path, SurgeryDataset] = {}

    def _read_enclosing_dataset(self, video: Path) -> SurgeryDataset | None:
        directory = video.absolute().parent
        for root in [directory.parent, directory] if directory.name == "videos" else [directory]:
            if detect_format(root) in filter_formats(SurgeryFormat).keys() - {"videos"}:
                if root not in self._datasets_by_root:
                    self._datasets_by_root[root] = read_ground_truth(Request(root))
                return self._datasets_by_root[root]
        return None

    def find_labels(self, video: Path, duration_s: float) -> SurgeryLabels:
        if self._dataset:
            return _select_labels(self._dataset, video, duration_s)
        try:
            dataset = self._read_enclosing_dataset(video)
            return _select_labels(dataset, video, duration_s) if dataset else SurgeryLabels()
        except UserError as error:
            logger.warning(f"The page shows no labels: {format_exception(error)}")
            return SurgeryLabels()


def _select_labels(dataset: SurgeryDataset, video: Path, duration_s: float) -> SurgeryLabels:
    name = NameMatcher(dataset.surgeries).match_name(video.stem)
    if name is None:
        raise UserError(f"{video}: the labels have no surgery '{video.stem}'. Check --truth.")
    surgery = dataset.surgeries[name]
    if not surgery.matches_length(duration_s):
        raise UserError(
            f"{video}: lasts {duration_s:.0f} s, but its labels cover {surgery.duration_s} s, so "
            "they cannot be aligned. Trim the video to the surgery."
        )
    presence = {name: surgery.phases == index for index, name in enumerate(dataset.phases)}
    if surgery.tools is not None:
        presence |= dict(zip(dataset.tools, surgery.tools.T == 1, strict=True))
    presence = {normalize_name(name): values for name, values in presence.items()}
    return SurgeryLabels(dataset.phases, surgery.phases, presence)


def _find_error_starts_s(predicted: np.ndarray, target: np.ndarray) -> list[int]:
    """Find the first second of each run of labeled seconds in which the two differ."""
    predicted, target = predicted[: len(target)], target[: len(predicted)]
    is_error = (predicted != target) & (target != UNLABELLED)
    return np.flatnonzero(np.diff(is_error.astype(int), prepend=0) == 1).tolist()


def _iter_phase_tracks(
    group: str, values: Sequence[str], classes: Sequence[str], labels: SurgeryLabels
) -> Iterator[Track]:
    indices = find_name_indices(labels.phase_names, classes)
    unknown = [n for n, index in zip(labels.phase_names, indices, strict=True) if index is None]
    names = list(dict.fromkeys([*classes, *unknown, *values]))
    predicted = np.array([names.index(value) for value in values])
    if labels.phases is None or not labels.phase_names:
        yield BandTrack(group, "Prediction", names, predicted)
        return
    target = np.array([*find_name_indices(labels.phase_names, names), UNLABELLED])[labels.phases]
    yield BandTrack(group, "Prediction", names, predicted, _find_error_starts_s(predicted, target))
    yield BandTrack(group, "Ground truth", names, target)


def _iter_duration_tracks(
    columns: dict[str, np.ndarray], classes: Sequence[str], labels: SurgeryLabels
) -> Iterator[Track]:
    if "phase" in columns:
        yield from _iter_phase_tracks("Phase", columns["phase"].tolist(), classes, labels)
    if "rsd_s" in columns:
        bounds = [columns[key] / 60 for key in ("rsd_low_s", "rsd_high_s") if key in columns]
        target = None if labels.phases is None else compute_remaining_s(len(labels.phases)) / 60
        name = "Remaining time"
        yield CurveTrack(name, name, "min", columns["rsd_s"] / 60, target, bounds)


def _iter_custom_tracks(columns: dict[str, np.ndarray]) -> Iterator[Track]:
    """Yield a track for each column of a custom task, whose meaning is unknown."""
    for name, values in columns.items():
        if values.dtype.kind in "biuf":
            yield CurveTrack("Predictions", name, "", values)
        else:
            yield from _iter_phase_tracks(name, list(map(str, values)), [], SurgeryLabels())


def build_tracks(
    predictors: PredictorSet, rows: Sequence[Row], labels: SurgeryLabels
) -> list[Track]:
    """Build the tracks of `rows`, the predictions of `predictors` for each second."""
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0]} if rows else {}
    models = predictors.per_second if rows else []
    tracks: list[Track] = []
    if duration_models := [model for model in models if isinstance(model, DurationPredictor)]:
        tracks += _iter_duration_tracks(columns, duration_models[-1].manifest.classes, labels)
    for model in models:
        if isinstance(model, ClassificationPredictor):
            for name in model.manifest.classes:
                values, target = columns[name], labels.presence.get(normalize_name(name))
                errors = [] if target is None else _find_error_starts_s(values >= 0.5, target)
                tracks.append(
                    CurveTrack("Tools and labels", name, "", values, target, [], 1, errors)
                )
        elif isinstance(model, AnticipationPredictor):
            horizon_min = max(model.spec.horizons_min)
            for name in model.spec.events:
                values = columns[f"{name}_{format_horizon(horizon_min)}"]
                if (target := labels.presence.get(normalize_name(name))) is not None:
                    time_to_event_s = compute_time_to_event_s(target[:, None])
                    target = compute_targets_min(time_to_event_s, [horizon_min]).ravel()
                tracks.append(
                    CurveTrack("Time until", name, "min", values, target, [], horizon_min)
                )
    if not all(isinstance(model, DurationPredictor | FeaturePredictor) for model in models):
        drawn = ("second", "phase", "rsd_", "p_") if duration_models else ("second",)
        drawn += tuple(track.name for track in tracks)
        tracks += _iter_custom_tracks({k: v for k, v in columns.items() if not k.startswith(drawn)})
    return tracks
