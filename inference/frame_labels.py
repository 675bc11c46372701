"""The predictors of frame labels, and of the time until each tool and phase."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..core.errors import UserError, suggest_closest_name
from ..core.manifest import SavedModel
from ..core.network_specs import ANTICIPATION_NETWORK_NAME, PROBE_NETWORK_NAME, AnticipationSpec
from ..processing.anticipation import format_event_columns, format_horizon
from ..processing.input_features import encode_annotations
from ..sources.cache.frames import encode_single_image
from ..sources.io.images import decode_jpeg, validate_frame
from .ensembles import split_rows
from .estimator_stream import TemporalNetworkStream, compute_frame_features, validate_features
from .outputs import format_minutes_seconds
from .row_predictor import RowPredictor, RowResult
from .runtimes import Runtime, load_forward_function, run_stepwise

PROBABILITY_DECIMALS = 6
"""Fewer would tie the scores of confident frames, and so change the average precision."""


class FeaturePredictor(RowPredictor):
    """A predictor whose columns follow from a row of features: a CNN's, or precomputed ones.

    Args:
        model: A saved model, from a run, a bundle or a checkpoint.
        runtime: Device and precision of the networks. Defaults to float32 on the CPU.
        loads_cnn: Whether to load the model's CNN, without which it takes no frames.
    """

    def __init__(
        self,
        model: SavedModel,
        runtime: Runtime = Runtime(),  # noqa: B008
        loads_cnn: bool = True,
    ) -> None:
        cnn_name = model.manifest.frame_network
        self._cnn = (
            load_forward_function(model, cnn_name, runtime) if cnn_name and loads_cnn else None
        )
        has_probe = PROBE_NETWORK_NAME in model.files
        self._probe = (
            load_forward_function(model, PROBE_NETWORK_NAME, runtime) if has_probe else None
        )
        self._last_image: np.ndarray | None = None
        self._model = model
        self._members = [type(self)(member, runtime, False) for member in model.members]
        super().__init__(model)

    def reset(self) -> None:
        super().reset()
        for member in self._members:
            member.reset()

    def predict_chunk(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Predict the next seconds from `rows` [seconds, width], as an array for each column."""
        if not self._members:
            return self._run_networks(rows)
        pairs = zip(self._members, split_rows(self._model, rows), strict=True)
        outputs = [member.predict_chunk(member_rows) for member, member_rows in pairs]
        return {
            name: np.mean([output[name] for output in outputs], 0).round(PROBABILITY_DECIMALS)
            for name in outputs[0]
        }

    def _run_networks(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def _predict_rows(self, rows: np.ndarray) -> list[dict[str, float]]:
        columns = self.predict_chunk(validate_features(rows, self.manifest))
        by_second = np.stack(list(columns.values()), 1).tolist()
        return [dict(zip(columns, values, strict=True)) for values in by_second]

    def _extract_features(self, image: np.ndarray) -> np.ndarray:
        if self._cnn is None:
            raise UserError(
                f"The model has inputs={self.manifest.inputs!r}, so it takes no frames. Train it "
                "with data.inputs=video."
            )
        return compute_frame_features(self._cnn, image[None])

    def predict_columns(self, image: np.ndarray) -> Mapping[str, object]:
        if image is not self._last_image:  # skipped seconds repeat one image
            self._last_features, self._last_image = self._extract_features(image), image
        return self._predict_rows(self._last_features)[0]

    def push_features(self, row: np.ndarray) -> RowResult:
        """Predict the next second from its features.

        Args:
            row: Features, shape [width]. For a model with a CNN, they end with the CNN's logits.
        """
        result = RowResult(self._next_second, self._predict_rows(np.reshape(row, (1, -1)))[0])
        self._next_second += 1
        return result

    def whole_features(self, rows: np.ndarray) -> list[RowResult]:
        """Predict a complete surgery from its features, after `reset`.

        Args:
            rows: Features, shape [seconds, width].
        """
        self.reset()
        results = [RowResult(*numbered) for numbered in enumerate(self._predict_rows(rows))]
        self._next_second = len(results)
        return results


class ClassificationPredictor(FeaturePredictor):
    """A predictor of each label's probability. Its columns are the label names."""

    def _run_networks(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        labels = self.manifest.classes
        if self._probe:
            probabilities = self._probe(rows)[0].astype(float)
        else:
            probabilities = (1 + np.tanh(rows[:, -len(labels) :].astype(float) / 2)) / 2
        return dict(zip(labels, probabilities.round(PROBABILITY_DECIMALS).T, strict=True))

    def predict_image(self, image: np.ndarray) -> dict[str, float]:
        """Predict each label's probability for an image that belongs to no video.

        Args:
            image: RGB uint8 image of any size, shape [H, W, 3].
        """
        encoded = encode_single_image(validate_frame(image), self.manifest.size, self.manifest.crop)
        return self._predict_rows(self._extract_features(decode_jpeg(encoded)))[0]

    def format_caption(self, row: Mapping[str, Any]) -> list[str]:
        return [f"{name} {row[name]:.2f}" for name in self.manifest.classes if row[name] >= 0.5]


class AnticipationPredictor(FeaturePredictor):
    """A stateful predictor of the minutes until each event. Its columns are `<event>_<h>min`."""

    def __init__(
        self,
        model: SavedModel,
        runtime: Runtime = Runtime(),  # noqa: B008
        loads_cnn: bool = True,
    ) -> None:
        spec = model.manifest.networks[ANTICIPATION_NETWORK_NAME]
        assert isinstance(spec, AnticipationSpec)
        self.spec = spec
        forward = load_forward_function(model, ANTICIPATION_NETWORK_NAME, runtime)
        self._forward = partial(run_stepwise, forward) if model.is_bundle else forward
        super().__init__(model, runtime, loads_cnn)

    def reset(self) -> None:
        super().reset()
        self._stream = TemporalNetworkStream(self.spec, self._forward, None, [])

    def _run_networks(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self._stream.predict_chunk(self._probe(rows)[0] if self._probe else rows)
        minutes = outputs.reshape(len(rows), len(self.spec.events), -1)
        return format_event_columns(minutes, self.spec.events, self.spec.horizons_min)

    def push_annotations(self, phase: str, tools: Collection[str] = ()) -> RowResult:
        """Predict the next second with a model that was trained on annotations.

        Args:
            phase: The name of the current phase.
            tools: The names of the tools that are present.
        """
        phases, known_tools = self.manifest.classes, self.manifest.statistics.tools or []
        if not self.manifest.inputs.startswith("phases"):
            raise UserError(f"The model has inputs={self.manifest.inputs!r}, not annotations.")
        for name, valid_names in [(phase, phases), *((tool, known_tools) for tool in tools)]:
            if name not in valid_names:
                hint = suggest_closest_name(name, valid_names)
                raise UserError(f"The model has no input '{name}'. {hint}")
        presence = np.array([[tool in tools for tool in known_tools]])
        indices = np.array([phases.index(phase)])
        return self.push_features(encode_annotations(indices, len(phases), presence))

    def format_caption(self, row: Mapping[str, Any]) -> list[str]:
        """List the events that are expected within the longest horizon, the soonest first."""
        horizon = max(self.spec.horizons_min)
        minutes = {name: row[f"{name}_{format_horizon(horizon)}"] for name in self.spec.events}
        return [
            f"{name} in {format_minutes_seconds(60 * minutes[name])}"
            for name in sorted(minutes, key=minutes.__getitem__)
            if 0 < minutes[name] < horizon
        ]
