"""Phase recognition with a temporal network."""

import numpy as np

from ..core.manifest import Manifest
from ..processing.covariates import CovariateValues
from ..processing.phase_smoothing import PhaseSmoother, PhaseSmoothingSpec
from .base import Estimator, EstimatorNetworkSpec, PredictionColumns

PHASE_NETWORK = EstimatorNetworkSpec("phase", "phase", head="phase")


class TemporalPhaseEstimator(Estimator):
    """A temporal network's phase probabilities, and the smoothed phase decoded from them."""

    name = "phase"
    network = PHASE_NETWORK
    requires_phase_labels = True
    predicts_duration = False

    def __init__(self, manifest: Manifest, covariates: CovariateValues) -> None:
        super().__init__(manifest, covariates)
        self.smoother = PhaseSmoother(
            self.network_spec.phase_decoding or PhaseSmoothingSpec(), self.network_spec.looks_ahead
        )

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        logits, frame_probabilities = np.split(outputs, [self.network_spec.phases], axis=1)
        probabilities = self.smoother.compute_probabilities(logits, frame_probabilities)
        return {"phase": self.smoother.decode_phases(probabilities), "probabilities": probabilities}
