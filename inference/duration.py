"""Per-second prediction of remaining surgery duration and phase."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..core.errors import UserError, format_truncated_list, suggest_closest_name
from ..core.manifest import SavedModel
from ..core.network_specs import SequenceSpec
from ..estimators.base import CNN_NETWORK
from ..estimators.registry import ESTIMATORS, get_temporal_networks
from ..processing.black_borders import BlackBorderDetector
from ..processing.covariates import Z_SCORE_CLIP_LIMIT, normalize_category
from ..sources.cache.frames import resize_and_encode_frame
from ..sources.io.images import decode_jpeg, validate_frame
from ..sources.surgeries.covariates import validate_covariate_values
from .estimator_stream import (
    compute_frame_features,
    format_prediction_columns,
    get_probability_column_name,
    load_stream_factory,
    validate_features,
)
from .row_predictor import count_skipped_seconds
from .runtimes import Runtime, load_forward_function

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DurationResult:
    """The prediction for one second. Fields that the method does not predict are None.

    Args:
        second: Seconds since the start of the surgery.
        rsd_s: Remaining surgery duration, in seconds.
        phase: Name of the predicted phase.
        rsd_low_s: Lower bound of the 80% interval of `rsd_s`, in seconds.
        rsd_high_s: Upper bound of the 80% interval of `rsd_s`, in seconds.
        p_ends_soon: Probability that the surgery ends within `forecast.horizon_s`.
        probabilities: Probability by phase name.
    """

    second: int
    rsd_s: float | None = None
    phase: str | None = None
    rsd_low_s: float | None = None
    rsd_high_s: float | None = None
    p_ends_soon: float | None = None
    probabilities: dict[str, float] | None = None

    def as_row(self) -> dict[str, object]:
        """Return the fields that are not None, keyed by prediction file column name."""
        row = {key: value for key, value in vars(self).items() if value is not None}
        probabilities = row.pop("probabilities", {})
        return row | {
            get_probability_column_name(phase): value for phase, value in probabilities.items()
        }


def require_frame_methods(model: SavedModel) -> list[str]:
    """Return the model's methods that need no annotations, with the preferred one last.

    Raises:
        UserError: If the model's input type is neither video nor features.
    """
    manifest = model.manifest
    if manifest.inputs not in ("video", "features"):
        raise UserError(
            f"The model has inputs={manifest.inputs!r}, so it cannot predict from frames. "
            "Train it on video or features."
        )
    return [
        method for method in ESTIMATORS if method in manifest.methods and ESTIMATORS[method].network
    ]


class DurationPredictor:
    """A stateful predictor for one surgery at a time. Call `reset` between surgeries.

    Args:
        model: A saved duration model, from a run or a bundle.
        method: Name of one of the model's methods. Defaults to the preferred one.
        runtime: Device and precision of the networks. Defaults to float32 on the CPU.
        facts: Covariate values that apply to every surgery, by name. Defaults to none.

    Attributes:
        is_offline: Whether the method is non-causal. If so, only `whole` and `whole_features`
            can be used.
        takes_features: Whether the model was trained on precomputed features, and therefore
            accepts no frames.
        needed_facts: Names of the covariates that each surgery requires. None is a valid value
            and means unknown.

    Raises:
        UserError: If the model has no such `method`, or a value in `facts` is invalid.
    """

    def __init__(
        self,
        model: SavedModel,
        method: str | None = None,
        runtime: Runtime = Runtime(),  # noqa: B008
        facts: Mapping[str, object] | None = None,
    ) -> None:
        methods = require_frame_methods(model)
        if not methods:
            raise UserError(
                "The model has no network that predicts a phase or a duration. A CNN that learned "
                "the progress serves `lapsight extract` and model.init_from."
            )
        if method is not None and method not in methods:
            raise UserError(
                f"The model has no method '{method}' for video. "
                f"{suggest_closest_name(method, methods)}",
                key="method",
            )
        self.manifest = model.manifest
        self.runtime = runtime
        self.method = method or methods[-1]
        self.is_offline = self._is_noncausal(self.method)
        self.methods = [self.method]
        if ESTIMATORS[self.method].uses_external_phase:
            phase_methods = [name for name in methods if ESTIMATORS[name].is_phase_recognizer()]
            usable_methods = [
                name for name in phase_methods if self.is_offline or not self._is_noncausal(name)
            ]
            self.methods = [*usable_methods[-1:], self.method]
        self._create_stream = load_stream_factory(model, self.methods, runtime.device)
        for network in get_temporal_networks(self.methods):
            spec = self.manifest.networks[network.name]
            if isinstance(spec, SequenceSpec) and spec.head == "quantiles" and not spec.levels:
                logger.warning(
                    "The intervals are not calibrated, as the checkpoint was not saved after a fit "
                    "on a SequenceDataModule."
                )
        self.takes_features = self.manifest.inputs == "features"
        self.cnn = (
            None if self.takes_features else load_forward_function(model, CNN_NETWORK.name, runtime)
        )
        self.facts = self.manifest.statistics.facts or []
        uses_covariates = any(
            network.uses_covariates for network in get_temporal_networks(self.methods)
        )
        self.needed_facts = [covariate.name for covariate in self.facts] if uses_covariates else []
        self.common_values = validate_covariate_values(self.facts, facts or {})
        self.reset()

    def _is_noncausal(self, method: str) -> bool:
        return any(
            network.name in self.manifest.non_causal_networks
            for network in get_temporal_networks([method])
        )

    def reset(self, facts: Mapping[str, object] | None = None) -> None:
        """Clear the state to start a new surgery.

        Args:
            facts: Covariate values of this surgery, by name. They override those passed to the
                constructor, until the next `reset`.
        """
        self.values = self.common_values | validate_covariate_values(self.facts, facts or {})
        self.stream = self._create_stream(self.values)
        self.last_row: np.ndarray | None = None
        self._border_detector = BlackBorderDetector(self.manifest.crop)

    def require_facts(self, provided_names: Collection[str]) -> None:
        """Raise `UserError` if a covariate of `needed_facts` is missing.

        Args:
            provided_names: Names of the covariates that have a value, including None.
        """
        if missing := [name for name in self.needed_facts if name not in provided_names]:
            raise UserError(
                f"The model needs the fact(s) {', '.join(missing)}. Give --fact "
                f"{missing[0]}=VALUE, or in Python reset(facts={{'{missing[0]}': ...}}). An empty "
                "value, or None, means unknown.",
                key="facts",
            )

    def _warn_unusual_covariates(self) -> None:
        for covariate in self.facts:
            value = self.values.get(covariate.name)
            if value is not None and covariate.is_unseen_category(value):
                categories = format_truncated_list(covariate.categories or ())
                category_hint = "" if covariate.salt else f" Training categories: {categories}."
                logger.warning(
                    f"No training surgery had the {covariate.name} "
                    f"'{normalize_category(value)}', so it is treated "
                    f"as unknown.{category_hint}"
                )
            elif covariate.is_clipped(value):
                logger.warning(
                    f"{covariate.name}={value:g} is over {Z_SCORE_CLIP_LIMIT:g} SDs from the "
                    f"training mean of {covariate.mean:.4g} (SD {covariate.sd:.3g}), so it is "
                    "clipped to that distance."
                )

    def push(self, frame: np.ndarray, second: int | None = None) -> DurationResult:
        """Predict one second from its frame.

        Args:
            frame: RGB uint8 image, shape [H, W, 3].
            second: Time of `frame` since the start of the surgery. Defaults to the next second.
                Skipped seconds repeat the previous frame.

        Raises:
            UserError: If `frame` is invalid, `second` is out of order, a covariate is missing,
                or the model is non-causal or takes features.
        """
        return self.advance(frame, second)[-1]

    def advance(self, frame: np.ndarray, second: int | None = None) -> list[DurationResult]:
        """Predict every second up to and including that of `frame`.

        Args:
            frame: RGB uint8 image, shape [H, W, 3].
            second: Time of `frame` since the start of the surgery. Defaults to the next second.

        Returns:
            One result per skipped second, predicted from the previous frame (or from `frame` if
            it is the first), followed by the result for `frame`.
        """
        skipped_count = count_skipped_seconds(second, self.stream.next_second)
        row = self._extract_features(
            frame, self._border_detector, self.stream.next_second + skipped_count
        )
        repeated_row = row if self.last_row is None else self.last_row
        self.last_row = row
        rows = [repeated_row] * skipped_count + [row]
        return [self.push_features(features) for features in rows]

    def push_features(self, row: np.ndarray) -> DurationResult:
        """Predict the next second from its features.

        Args:
            row: Features, shape [width]. For a model with a CNN, they end with the CNN's logits.
        """
        self.require_online()
        return self._predict_from_features(np.reshape(row, (1, -1)))[0]

    def whole(self, frames: Iterable[np.ndarray]) -> list[DurationResult]:
        """Predict a complete surgery from its frames.

        Args:
            frames: One RGB uint8 image [H, W, 3] per second, starting at second 0.

        Returns:
            One result per second.
        """
        border_detector = BlackBorderDetector(self.manifest.crop)
        rows = [
            self._extract_features(frame, border_detector, second)
            for second, frame in enumerate(frames)
        ]
        return self.whole_features(np.concatenate(rows)) if rows else []

    def whole_features(self, rows: np.ndarray) -> list[DurationResult]:
        """Predict a complete surgery from its features, after `reset` if one is in progress.

        Args:
            rows: Features, shape [seconds, width].

        Returns:
            One result per second.
        """
        if self.stream.next_second:
            self.reset()
        return self._predict_from_features(rows)

    def require_online(self) -> None:
        """Raise `UserError` if the method is non-causal."""
        if self.is_offline:
            raise UserError(
                f"The method {self.method} is non-causal, so it cannot predict a live surgery. "
                "Pass a video file, or in Python call whole().",
                key="method",
            )

    def _extract_features(
        self, frame: np.ndarray, border_detector: BlackBorderDetector, second: int
    ) -> np.ndarray:
        if self.cnn is None:
            raise UserError(
                "The model has inputs='features', so it takes no frames. Pass features instead."
            )
        cropped = border_detector.remove_borders(validate_frame(frame), second)
        image = decode_jpeg(resize_and_encode_frame(cropped, self.manifest.size))
        return compute_frame_features(self.cnn, image[None])

    def _predict_from_features(self, rows: np.ndarray) -> list[DurationResult]:
        if not self.stream.next_second:
            self.require_facts(self.values)
            self._warn_unusual_covariates()
        columns_by_method = self.stream.predict_chunk(
            validate_features(rows, self.manifest)
        ).values()
        merged = {name: values for columns in columns_by_method for name, values in columns.items()}
        classes = self.manifest.classes
        formatted = {
            name: values.tolist()
            for name, values in format_prediction_columns(merged, classes).items()
        }
        if "probabilities" in merged:
            by_second = zip(
                *(formatted.pop(get_probability_column_name(phase)) for phase in classes),
                strict=True,
            )
            formatted["probabilities"] = [dict(zip(classes, row, strict=True)) for row in by_second]
        by_second = zip(*formatted.values(), strict=True)
        return [DurationResult(**dict(zip(formatted, row, strict=True))) for row in by_second]
