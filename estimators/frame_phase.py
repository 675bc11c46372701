"""Phase recognition from single frames."""

import numpy as np

from .base import CNN_NETWORK, Estimator, PredictionColumns


class FramePhaseEstimator(Estimator):
    """The CNN's most likely phase."""

    name = "phase-cnn"
    network = CNN_NETWORK
    requires_phase_labels = True
    predicts_duration = False

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        return {"phase": outputs.argmax(1)}
