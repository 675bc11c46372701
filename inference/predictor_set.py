"""The models of one `predict` command, which share a pass over the frames."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..core.errors import UserError
from ..core.manifest import RUN_FILE, FoldSelection, SavedModel, read_versioned_json
from ..estimators.registry import ESTIMATORS
from .anatomy import AnatomyPredictor
from .duration import DurationPredictor, DurationResult
from .frame_labels import ClassificationPredictor, FeaturePredictor
from .hub import download_if_hub_id
from .loading import Predictor, create_predictor, load_saved_model, resolve_model_path
from .outputs import Row, format_duration_caption
from .row_predictor import RowPredictor, RowResult
from .runtimes import Runtime

logger = logging.getLogger(__name__)


def _get_role(predictor: Predictor) -> str:
    """Return what a predictor gives. A command takes at most one predictor of each role."""
    if not isinstance(predictor, DurationPredictor):
        return predictor.manifest.task
    return "duration" if ESTIMATORS[predictor.method].predicts_duration else "phase"


def _merge_results(results: Iterable[Sequence[DurationResult | RowResult]]) -> list[Row]:
    """Merge several predictors' results into one row per second. A later predictor's value wins."""
    return [
        {column: value for result in same_second for column, value in result.as_row().items()}
        for same_second in zip(*results, strict=True)
    ]


@dataclass(frozen=True)
class PredictorSet:
    """Predictors that give a row per second, and one that segments every frame."""

    per_second: Sequence[DurationPredictor | RowPredictor] = ()
    anatomy: AnatomyPredictor | None = None
    models: Sequence[SavedModel] = ()
    """What the predictors were loaded from."""

    @staticmethod
    def load(
        paths: Sequence[Path],
        fold: FoldSelection,
        method: str | None,
        choose_runtime: Callable[[SavedModel], Runtime],
        allow_import: Sequence[str],
    ) -> PredictorSet:
        """Load the predictors, and log the fold, method and runtime of each.

        Args:
            paths: Runs, bundles, checkpoints, or bundles' ids on the Hugging Face hub.
            fold: Fold to load, `all`, or None for the first. With several `paths`, it applies only
                to runs that have several folds.
            method: Method of the first model that has it, or None for the preferred ones.
            choose_runtime: Returns the runtime for a model.
            allow_import: Modules from which custom classes may be imported.

        Raises:
            UserError: If two models predict the same thing, or need different inputs.
        """
        models = []
        for path in map(download_if_hub_id, paths):
            is_run = (path / RUN_FILE).is_file()
            folds = read_versioned_json(path / RUN_FILE).get("folds", []) if is_run else []
            path = resolve_model_path(path, fold if len(folds) > 1 or len(paths) == 1 else None)
            models.append((path, folds, load_saved_model(path, allow_import)))
        with_methods = [model for _, _, model in models if model.manifest.methods]
        if method and not with_methods:
            raise UserError(
                f"--method {method}: only a duration or phase model has methods.", key="--method"
            )
        with_methods.sort(key=lambda model: method not in model.manifest.methods)
        predictors = []
        for path, folds, model in models:
            runtime = choose_runtime(model)
            takes_method = any(model is first for first in with_methods[:1])
            predictor = create_predictor(model, runtime, method if takes_method else None)
            predictors.append(predictor)
            note = ""
            if isinstance(predictor, DurationPredictor):
                note = f", method {predictor.method}{' (offline)' if predictor.is_offline else ''}"
            if model.members:
                note += f" (an ensemble of {len(model.members)} folds)"
            elif len(folds) > 1:
                note += f" (the run has folds {folds}; choose with --fold)"
            logger.info(f"Using {path}{note}, on {runtime.device} in {runtime.precision}")
        return replace(PredictorSet.from_predictors(predictors), models=[m for *_, m in models])

    @staticmethod
    def from_predictors(predictors: Sequence[Predictor]) -> PredictorSet:
        roles = [_get_role(predictor) for predictor in predictors]
        if len(set(roles)) < len(roles):
            raise UserError(
                f"--also: two models are for the same task ({max(roles, key=roles.count)}). Pass "
                "models of different tasks.",
                key="--also",
            )
        for inputs in (predictor.manifest.inputs for predictor in predictors):
            if inputs.startswith("phases"):
                raise UserError(
                    f"The model has inputs={inputs!r}, so it cannot predict from frames. Train it "
                    "on video or features, or call push_annotations in Python."
                )
        if len({predictor.manifest.inputs == "features" for predictor in predictors}) > 1:
            raise UserError(
                "--also: one model takes features and the other frames, so they cannot share an "
                "input. Predict with each alone.",
                key="--also",
            )
        # A duration model may name the phase too, but a phase model does it better.
        ordered = sorted(predictors, key=lambda predictor: _get_role(predictor) == "phase")
        return PredictorSet(
            [predictor for predictor in ordered if not isinstance(predictor, AnatomyPredictor)],
            next((p for p in predictors if isinstance(p, AnatomyPredictor)), None),
        )

    @property
    def _duration_predictors(self) -> list[DurationPredictor]:
        return [p for p in self.per_second if isinstance(p, DurationPredictor)]

    @property
    def _feature_predictors(self) -> list[DurationPredictor | FeaturePredictor]:
        return [p for p in self.per_second if isinstance(p, DurationPredictor | FeaturePredictor)]

    @property
    def takes_features(self) -> bool:
        return any(p.manifest.inputs == "features" for p in self._feature_predictors)

    @property
    def classifier(self) -> ClassificationPredictor | None:
        """The predictor of frame labels, if any. It also takes single images."""
        return next((p for p in self.per_second if isinstance(p, ClassificationPredictor)), None)

    @property
    def covariate_predictor(self) -> DurationPredictor | None:
        """The predictor that takes covariates, if any."""
        return next((predictor for predictor in self._duration_predictors if predictor.facts), None)

    def describe(self) -> list[object]:
        """Return values that identify the models and their methods."""
        predictors = filter(None, (*self.per_second, self.anatomy))
        hashes = [predictor.manifest.compute_hash() for predictor in predictors]
        return [hashes, [predictor.method for predictor in self._duration_predictors]]

    def require_online(self) -> None:
        for predictor in self._duration_predictors:
            predictor.require_online()

    def reset(self, covariates: Mapping[str, object]) -> None:
        """Start a new surgery, which has these `covariates`."""
        for predictor in self.per_second:
            predictor.reset()
        if self.covariate_predictor:
            self.covariate_predictor.reset(covariates)

    def advance(self, frame: np.ndarray, second: int) -> list[Row]:
        """Predict every second up to and including `second`, the time of `frame`."""
        return _merge_results(predictor.advance(frame, second) for predictor in self.per_second)

    def predict_offline(self, iter_frames: Callable[[], Iterable[np.ndarray]]) -> list[Row]:
        """Predict a whole video if a model is non-causal, and otherwise return no rows.

        Args:
            iter_frames: Yields the frame of each second. It is called once for each predictor.
        """
        if not any(predictor.is_offline for predictor in self._duration_predictors):
            return []
        return _merge_results(
            predictor.whole(iter_frames())
            if isinstance(predictor, DurationPredictor)
            else [predictor.push(frame) for frame in iter_frames()]
            for predictor in self.per_second
        )

    def predict_features(self, features: np.ndarray) -> list[Row]:
        """Predict a whole surgery from its `features` [seconds, width]."""
        return _merge_results(p.whole_features(features) for p in self._feature_predictors)

    def format_caption(self, row: Row) -> list[str]:
        """Format the lines that an overlay shows for one second's `row`."""
        lines = format_duration_caption(row) if self._duration_predictors else []
        for predictor in self.per_second:
            lines += predictor.format_caption(row) if isinstance(predictor, RowPredictor) else []
        return lines
