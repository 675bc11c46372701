"""The paper's PhaseInferred estimators, which sum the reference durations of remaining phases."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ..core.manifest import Manifest, TrainingStatistics
from ..core.network_specs import SequenceSpec
from ..processing.covariates import CovariateValues
from .base import Estimator, EstimatorNetworkSpec, HeldOutPrediction, PredictionColumns
from .duration_statistics import PhaseInferred

DEBOUNCE_CANDIDATES_S = (1, 3, 5, 10, 20, 40, 80)


class _PhaseInferredEstimator(Estimator):
    requires_phase_labels = True
    uses_median: ClassVar[bool]

    @classmethod
    def get_reference_durations_s(cls, statistics: TrainingStatistics) -> list[float]:
        return (statistics.phase_median_s if cls.uses_median else statistics.phase_mean_s) or []


class _GroundTruthPhaseEstimator(_PhaseInferredEstimator):
    input_type = "phases"

    def __init__(self, manifest: Manifest, covariates: CovariateValues) -> None:
        super().__init__(manifest, covariates)
        self.duration_model = PhaseInferred(self.get_reference_durations_s(self.statistics))

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        return {"rsd_s": self.duration_model.predict_remaining_s(outputs)}


class _PredictedPhaseEstimator(_PhaseInferredEstimator):
    network = EstimatorNetworkSpec("phase-lstm", "phase_lstm", head="phase")

    def __init__(self, manifest: Manifest, covariates: CovariateValues) -> None:
        super().__init__(manifest, covariates)
        debounce_s = (self.network_spec.hold_s or {}).get(self.name, 1)
        self.duration_model = PhaseInferred(
            self.get_reference_durations_s(self.statistics), debounce_s
        )

    @classmethod
    def calibrate_spec(
        cls,
        spec: SequenceSpec,
        statistics: TrainingStatistics,
        held_out: Iterable[HeldOutPrediction],
    ) -> SequenceSpec:
        """Select the debounce time with the lowest mean absolute error on `held_out`."""
        surgeries = list(held_out)

        def compute_mae_s(debounce_s: int) -> float:
            errors_s = []
            for surgery in surgeries:
                model = PhaseInferred(cls.get_reference_durations_s(statistics), debounce_s)
                predicted_s = model.predict_remaining_s(surgery.outputs.argmax(1))
                errors_s.append(np.abs(predicted_s - surgery.remaining_s).mean())
            return float(np.mean(errors_s))

        best_mae_s, debounce_s = min(
            (compute_mae_s(debounce_s), debounce_s) for debounce_s in DEBOUNCE_CANDIDATES_S
        )
        return replace(
            spec,
            hold_s=(spec.hold_s or {}) | {cls.name: debounce_s},
            validation=(spec.validation or {}) | {f"val/{cls.name}/mae_s": best_mae_s},
        )

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        phases = outputs.argmax(1)
        return {"rsd_s": self.duration_model.predict_remaining_s(phases), "phase": phases}


class GroundTruthPhaseMean(_GroundTruthPhaseEstimator):
    """`PhaseInferred` with ground-truth phases and mean phase durations."""

    name = "phase-gt-mean"
    uses_median = False


class GroundTruthPhaseMedian(_GroundTruthPhaseEstimator):
    """`PhaseInferred` with ground-truth phases and median phase durations."""

    name = "phase-gt-median"
    uses_median = True


class PhaseLSTMMean(_PredictedPhaseEstimator):
    """`PhaseInferred` with an LSTM's predicted phases and mean phase durations."""

    name = "phase-lstm-mean"
    uses_median = False


class PhaseLSTMMedian(_PredictedPhaseEstimator):
    """`PhaseInferred` with an LSTM's predicted phases and median phase durations."""

    name = "phase-lstm-median"
    uses_median = True
