"""The paper's Time-LSTM."""

import numpy as np

from ..core.manifest import Manifest
from ..processing.covariates import CovariateValues
from ..processing.trailing_mean import TrailingMean
from .base import Estimator, EstimatorNetworkSpec, PredictionColumns
from .quantiles import sigmoid


class TimeLSTM(Estimator):
    """The smoothed remaining time, regressed as a fraction of the longest training duration."""

    name = "time-lstm"
    network = EstimatorNetworkSpec("time-lstm", "time_lstm", head="rsd")
    uses_external_phase = True

    def __init__(self, manifest: Manifest, covariates: CovariateValues) -> None:
        super().__init__(manifest, covariates)
        self.trailing_mean = TrailingMean(self.network_spec.smoothing_s)

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        remaining_s = sigmoid(outputs[:, 0]) * self.network_spec.unit_s
        return {"rsd_s": self.trailing_mean.smooth_rows(remaining_s)}
