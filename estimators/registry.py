"""The estimator registry, which defines the config's `methods`, its sections and the stages."""

from collections.abc import Iterable

from . import elapsed_time_baselines, forecast, frame_phase, phase, phase_inferred, time_lstm
from .base import Estimator, EstimatorNetworkSpec

ESTIMATORS: dict[str, type[Estimator]] = {
    estimator.name: estimator
    for estimator in (
        elapsed_time_baselines.NaiveMean,
        elapsed_time_baselines.NaiveMedian,
        elapsed_time_baselines.ElapsedMedian,
        elapsed_time_baselines.SurgeonMedian,
        phase_inferred.GroundTruthPhaseMedian,
        phase_inferred.GroundTruthPhaseMean,
        frame_phase.FramePhaseEstimator,
        phase_inferred.PhaseLSTMMean,
        phase_inferred.PhaseLSTMMedian,
        phase.TemporalPhaseEstimator,
        time_lstm.TimeLSTM,
        forecast.ForecastWithoutCovariates,
        forecast.ForecastEstimator,
    )
}
"""The estimators by name, from the simplest to the one that `predict` prefers."""
COVARIATE_BASELINE_NAMES = (
    elapsed_time_baselines.SurgeonMedian.name,
    forecast.ForecastWithoutCovariates.name,
)
"""Baselines that cannot be selected. A run adds them when `data.facts` provides their inputs."""
SELECTABLE_ESTIMATOR_NAMES = tuple(
    name for name in ESTIMATORS if name not in COVARIATE_BASELINE_NAMES
)


def get_temporal_networks(estimator_names: Iterable[str]) -> list[EstimatorNetworkSpec]:
    """Return the distinct temporal networks of the named estimators, in registry order."""
    requested_names = set(estimator_names)
    networks = (
        estimator.network for name, estimator in ESTIMATORS.items() if name in requested_names
    )
    return list(dict.fromkeys(network for network in networks if network and network.head))


def requires_training(estimator_names: Iterable[str]) -> bool:
    """Return whether any of the named estimators has a network."""
    return any(ESTIMATORS[name].network for name in estimator_names)
