"""The base class of estimators, and the specs of the networks that they require."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..core.manifest import Manifest, TrainingStatistics
from ..core.network_specs import SequenceSpec
from ..processing.covariates import CovariateValues

PredictionColumns = dict[str, np.ndarray]
"""One value per second, keyed by the column names of a prediction file.

`probabilities` has shape [n, phases], and is written as one column per phase.
"""


@dataclass(frozen=True)
class EstimatorNetworkSpec:
    """A network that a run trains once, for all the estimators that require it.

    Args:
        name: The network's name in the manifest.
        config_section: The config section that holds its settings.
        head: A key of `lapsight.models.temporal.heads.HEADS`. None (default) for the CNN.
        uses_covariates: Whether covariates are among its inputs. False by default.
        uses_label_only_data: Whether it also trains on surgeries that have only labels. False by
            default.
    """

    name: str
    config_section: str
    head: str | None = None
    uses_covariates: bool = False
    uses_label_only_data: bool = False


CNN_NETWORK = EstimatorNetworkSpec("phase-cnn", "cnn")


@dataclass(frozen=True)
class HeldOutPrediction:
    """A trained network's output on a surgery outside its training set."""

    outputs: np.ndarray
    """Shape [seconds, outputs]."""
    remaining_s: np.ndarray
    """The true remaining time, shape [seconds]."""


class Estimator:
    """The base class of estimators. An instance holds the state of one surgery.

    A subclass sets the class attributes and implements `predict_columns`. Evaluation passes a
    whole surgery in one call and live prediction one second per call, so both run the same code.

    Args:
        manifest: The model's manifest, with its network specs and training statistics.
        covariates: The surgery's covariate values, by name.
    """

    name: ClassVar[str]
    network: ClassVar[EstimatorNetworkSpec | None] = None
    input_type: ClassVar[str | None] = None
    """The estimator's input, if it differs from the run's input."""
    requires_phase_labels: ClassVar[bool] = False
    """Whether the data must have phase labels."""
    predicts_duration: ClassVar[bool] = True
    uses_external_phase: ClassVar[bool] = False
    """Whether `predict` shows another estimator's phase beside this one's duration."""

    def __init__(self, manifest: Manifest, covariates: CovariateValues) -> None:
        self.manifest = manifest
        self.covariates = covariates
        self.statistics = manifest.statistics

    @property
    def network_spec(self) -> SequenceSpec:
        """The manifest's spec of the estimator's temporal network."""
        assert self.network is not None
        spec = self.manifest.networks[self.network.name]
        assert isinstance(spec, SequenceSpec)
        return spec

    @classmethod
    def is_phase_recognizer(cls) -> bool:
        """Return whether the estimator has a network that is trained to predict phases."""
        return cls.requires_phase_labels and cls.network is not None

    @classmethod
    def calibrate_spec(
        cls,
        spec: SequenceSpec,
        statistics: TrainingStatistics,
        held_out: Iterable[HeldOutPrediction],
    ) -> SequenceSpec:
        """Fit the estimator's decoding settings after its network is trained.

        Args:
            spec: The spec of the trained network.
            statistics: The statistics of the training surgeries.
            held_out: The network's outputs on surgeries outside its training set.

        Returns:
            `spec` with the fitted settings. The default implementation changes nothing.
        """
        return spec

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        """Predict the next n seconds of the surgery.

        Args:
            seconds: The elapsed time in seconds, shape [n].
            outputs: The network's outputs, shape [n, outputs], followed by the probe's
                probabilities if the network reads the probe. For an estimator without a
                network, the ground-truth phases, shape [n].

        Returns:
            The prediction columns, each with n rows.
        """
        raise NotImplementedError
