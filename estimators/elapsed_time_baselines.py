"""Baselines whose only inputs are the elapsed time and, optionally, the surgeon."""

import numpy as np

from ..processing.covariates import normalize_category
from .base import Estimator, PredictionColumns
from .duration_statistics import predict_from_elapsed_time, predict_naive_remaining_s

MIN_SURGERIES_PER_SURGEON = 3


class _ElapsedTimeEstimator(Estimator):
    input_type = "elapsed time"

    @property
    def durations_s(self) -> list[int]:
        assert self.statistics.durations_s is not None
        return self.statistics.durations_s


class NaiveMean(_ElapsedTimeEstimator):
    """The mean training duration minus the elapsed time."""

    name = "naive-mean"

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        return {"rsd_s": predict_naive_remaining_s(float(np.mean(self.durations_s)), seconds)}


class NaiveMedian(_ElapsedTimeEstimator):
    """The median training duration minus the elapsed time."""

    name = "naive-median"

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        return {"rsd_s": predict_naive_remaining_s(float(np.median(self.durations_s)), seconds)}


class ElapsedMedian(_ElapsedTimeEstimator):
    """The median remaining time of the training surgeries that outlast the elapsed time."""

    name = "elapsed-median"

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        assert self.statistics.horizon_s is not None
        return predict_from_elapsed_time(self.durations_s, seconds, self.statistics.horizon_s)


class SurgeonMedian(ElapsedMedian):
    """`ElapsedMedian` over the surgeon's training surgeries, or over all if there are too few."""

    name = "surgeon-median"
    input_type = "elapsed time and surgeon"

    def predict_columns(self, seconds: np.ndarray, outputs: np.ndarray) -> PredictionColumns:
        assert self.statistics.horizon_s is not None
        surgeon = self.covariates.get(self.statistics.surgeon_fact or "")
        durations_by_surgeon = self.statistics.surgeon_durations_s or {}
        surgeon_durations_s = (
            [] if surgeon is None else durations_by_surgeon.get(normalize_category(surgeon), [])
        )
        if len(surgeon_durations_s) < MIN_SURGERIES_PER_SURGEON:
            return super().predict_columns(seconds, outputs)
        return predict_from_elapsed_time(surgeon_durations_s, seconds, self.statistics.horizon_s)
