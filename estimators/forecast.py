"""The quantile forecast of the remaining duration."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..core.manifest import TrainingStatistics
from ..core.network_specs import SequenceSpec
from .base import Estimator, EstimatorNetworkSpec, HeldOutPrediction, PredictionColumns
from .quantiles import QUANTILE_LEVELS, decode_quantiles, fit_interval_calibration, scale_quantiles

FORECAST_NETWORK = EstimatorNetworkSpec(
    "forecast", "forecast", "quantiles", uses_covariates=True, uses_label_only_data=True
)


class ForecastEstimator(Estimator):
    """Calibrated quantiles of the remaining time and, from video, the phase."""

    name = "forecast"
    network = FORECAST_NETWORK

    @classmethod
    def calibrate_spec(
        cls,
        spec: SequenceSpec,
        statistics: TrainingStatistics,
        held_out: Iterable[HeldOutPrediction],
    ) -> SequenceSpec:
        """Scale the prediction interval so that its held-out coverage matches the nominal one."""
        outputs = [surgery.outputs[:, : len(QUANTILE_LEVELS)] for surgery in held_out]
        scale, slopes = fit_interval_calibration(outputs, spec.unit_s)
        return replace(
            spec,
            levels=list(QUANTILE_LEVELS),
            interval_scale=scale,
            interval_slopes=slopes,
            calibrated_on=len(outputs),
        )

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        spec = self.network_spec
        assert self.statistics.horizon_s is not None
        quantiles, logits = np.split(outputs, [len(QUANTILE_LEVELS)], axis=1)
        if spec.interval_scale:  # a checkpoint from the middle of a fit is not calibrated
            quantiles = scale_quantiles(
                quantiles, seconds / spec.unit_s, spec.interval_scale, spec.interval_slopes
            )
        columns = decode_quantiles(quantiles, spec.unit_s, self.statistics.horizon_s)
        if logits.size:
            columns["phase"] = logits.argmax(1)
        return columns


class ForecastWithoutCovariates(ForecastEstimator):
    """The forecast trained without covariates: an ablation that measures their benefit."""

    name = "forecast-no-facts"
    network = replace(FORECAST_NETWORK, name=name, uses_covariates=False)
