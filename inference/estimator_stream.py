"""Stateful estimators, fed a whole surgery in test prediction and one second in live use."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ..core.errors import UserError
from ..core.manifest import Manifest, SavedModel
from ..core.network_specs import PROBE_NETWORK_NAME, FrameSpec, SequenceSpec
from ..estimators.base import CNN_NETWORK, PredictionColumns
from ..estimators.registry import ESTIMATORS, get_temporal_networks
from ..processing.covariates import CovariateValues, encode_covariates
from ..processing.input_features import InputBuilder
from .ensembles import combine_columns, split_phases, split_rows
from .runtimes import ForwardFunction, Runtime, load_forward_function, run_stepwise


class TemporalNetworkStream:
    """A temporal network with its input builder and one state per second of its stride."""

    def __init__(
        self,
        spec: SequenceSpec,
        forward: ForwardFunction,
        probe: ForwardFunction | None,
        encoded_covariates: list[np.ndarray],
    ) -> None:
        self.forward = forward
        self.probe = probe
        self.input_builder = InputBuilder(spec.input_spec, encoded_covariates)
        self.states = np.zeros((spec.input_spec.stride_s, 1, spec.state_size), np.float32)

    def predict_chunk(self, rows: np.ndarray) -> np.ndarray:
        """Return the network's outputs for `rows`, followed by the probe's columns if any."""
        if self.probe is None:
            return self._run_network(rows)
        (probabilities,) = self.probe(rows)
        return np.hstack([self._run_network(probabilities), probabilities])

    def _run_network(self, rows: np.ndarray) -> np.ndarray:
        start_second = self.input_builder.elapsed_s
        stride = len(self.states)
        inputs = self.input_builder.build_inputs(rows)
        strided_outputs = []
        for offset in range(min(stride, len(rows))):
            state_index = (start_second + offset) % stride
            output, self.states[state_index] = self.forward(
                inputs[None, offset::stride], self.states[state_index]
            )
            strided_outputs.append(output[0])
        outputs = np.empty((len(rows), strided_outputs[0].shape[1]), np.float32)
        for offset, strided_output in enumerate(strided_outputs):
            outputs[offset::stride] = strided_output
        return outputs


def _load_temporal_networks(
    model: SavedModel, methods: Sequence[str], device: str
) -> dict[str, ForwardFunction]:
    """Load the networks that an `EstimatorStream` of `methods` needs, by name."""
    networks = {}
    for name in (network.name for network in get_temporal_networks(methods)):
        spec = model.manifest.networks[name]
        networks[name] = load_forward_function(model, name, Runtime(device))
        if model.is_bundle and not spec.is_offline:
            networks[name] = partial(run_stepwise, networks[name])
        if isinstance(spec, SequenceSpec) and spec.reads_probe:
            networks[PROBE_NETWORK_NAME] = load_forward_function(
                model, PROBE_NETWORK_NAME, Runtime(device)
            )
    return networks


class EstimatorStream:
    """The state of several estimators during one surgery.

    Args:
        manifest: The model's manifest.
        methods: Names of the estimators to run.
        networks: Forward functions by network name.
        covariates: The surgery's covariate values, by name.
    """

    def __init__(
        self,
        manifest: Manifest,
        methods: Sequence[str],
        networks: Mapping[str, ForwardFunction],
        covariates: CovariateValues,
    ) -> None:
        self.manifest = manifest
        self.next_second = 0
        self.estimators = {name: ESTIMATORS[name](manifest, covariates) for name in methods}
        encoded_covariates = encode_covariates(manifest.statistics.facts or [], covariates)
        network_names = {network.name for network in get_temporal_networks(methods)}
        self.network_streams = {
            name: TemporalNetworkStream(
                spec,
                networks[name],
                networks[PROBE_NETWORK_NAME] if spec.reads_probe else None,
                encoded_covariates,
            )
            for name, spec in manifest.networks.items()
            if name in network_names and isinstance(spec, SequenceSpec)
        }

    def predict_chunk(
        self, rows: np.ndarray, true_phases: np.ndarray | None = None
    ) -> dict[str, PredictionColumns]:
        """Predict the next `len(rows)` seconds.

        Args:
            rows: Annotations, precomputed features, or a CNN's features and logits, shape
                [seconds, columns].
            true_phases: Target phase indices, shape [seconds], for estimators without a network.

        Returns:
            The prediction columns by method name.
        """
        seconds = self.next_second + np.arange(len(rows))
        self.next_second += len(rows)
        outputs = {
            name: stream.predict_chunk(rows) for name, stream in self.network_streams.items()
        }
        cnn_spec = self.manifest.networks.get(CNN_NETWORK.name)
        if isinstance(cnn_spec, FrameSpec):
            outputs[CNN_NETWORK.name] = rows[:, cnn_spec.label_count - cnn_spec.outputs :]
        columns = {}
        for name, estimator in self.estimators.items():
            estimator_inputs = (
                outputs[estimator.network.name] if estimator.network else np.asarray(true_phases)
            )
            columns[name] = {"second": seconds} | estimator.predict_columns(
                seconds, estimator_inputs
            )
        return columns


class EnsembleStream:
    """The combination of an `EstimatorStream` for each member of `model`."""

    def __init__(self, model: SavedModel, streams: Sequence[EstimatorStream]) -> None:
        self.model = model
        self.streams = streams

    @property
    def next_second(self) -> int:
        return self.streams[0].next_second

    def predict_chunk(
        self, rows: np.ndarray, true_phases: np.ndarray | None = None
    ) -> dict[str, PredictionColumns]:
        """Predict the next seconds, as `EstimatorStream.predict_chunk` does."""
        inputs = (split_rows(self.model, rows), split_phases(self.model, true_phases))
        outputs = list(map(EstimatorStream.predict_chunk, self.streams, *inputs, strict=True))
        return {
            method: combine_columns(self.model, [output[method] for output in outputs])
            for method in outputs[0]
        }


def load_stream_factory(
    model: SavedModel, methods: Sequence[str], device: str = "cpu"
) -> Callable[[CovariateValues], EstimatorStream | EnsembleStream]:
    """Load the networks of `methods`, and return a function that starts a surgery's stream."""
    members = [
        (member.manifest, _load_temporal_networks(member, methods, device))
        for member in model.members or [model]
    ]

    def create_stream(covariates: CovariateValues) -> EstimatorStream | EnsembleStream:
        streams = [
            EstimatorStream(manifest, methods, networks, covariates)
            for manifest, networks in members
        ]
        return EnsembleStream(model, streams) if model.members else streams[0]

    return create_stream


def validate_features(rows: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Return `rows` as float32, if they are finite and have the width that the model expects."""
    rows = np.asarray(rows, np.float32)
    width = manifest.statistics.feature_width
    if width is not None and rows.shape[1:] != (width,):
        hint = (
            "They are transposed."
            if len(rows) == width
            else "Use the feature extractor that the model was trained with."
        )
        raise UserError(
            f"The features have shape {list(rows.shape)}, but the model expects "
            f"[seconds, {width}]. {hint}"
        )
    if not np.isfinite(rows).all():
        raise UserError("The features have NaN or infinite values. Extract them again.")
    return rows


def compute_frame_features(cnn: ForwardFunction, frames: np.ndarray) -> np.ndarray:
    """Convert `frames` [n, H, W, 3] to estimator input rows: CNN features, then logits."""
    return np.concatenate(cnn(frames), axis=1)


def format_prediction_columns(
    columns: PredictionColumns, classes: Sequence[str]
) -> PredictionColumns:
    """Format `columns` for writing and scoring: name the phases and round the numbers."""
    formatted = {}
    for name, values in columns.items():
        if name == "phase":
            formatted[name] = np.array(classes)[values]
        elif name == "probabilities":
            formatted |= zip(
                map(get_probability_column_name, classes), values.round(4).T, strict=True
            )
        else:
            formatted[name] = values.round(4 if name == "p_ends_soon" else 2)
    return formatted


def get_probability_column_name(phase: str) -> str:
    return f"p_{phase}"
