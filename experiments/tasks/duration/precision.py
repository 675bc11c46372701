"""The validation scores by which a reduced precision of the CNN is checked."""

from collections.abc import Mapping

import numpy as np

from ....estimators.registry import ESTIMATORS
from ....evaluation.duration import compute_absolute_errors_s
from ....evaluation.phases import compute_accuracy
from ....evaluation.results import compute_mean
from ....inference.duration import require_frame_methods
from ....inference.estimator_stream import load_stream_factory
from ....processing.covariates import CovariateValues
from ....processing.timelines import UNLABELLED, compute_remaining_s
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import StageContext
from ..networks.feature_stages import FeatureScorer


def create_feature_scorer(
    data: PreparedSurgeries, covariates: Mapping[str, CovariateValues], context: StageContext
) -> FeatureScorer:
    """Score `predict`'s default methods. Each sampled row is repeated until the next."""
    model = context.model
    frame_methods = require_frame_methods(model)
    duration_methods = [name for name in frame_methods if ESTIMATORS[name].predicts_duration][-1:]
    phase_methods = [name for name in frame_methods if ESTIMATORS[name].is_phase_recognizer()][-1:]
    methods = list(dict.fromkeys(duration_methods + phase_methods))
    create_stream = load_stream_factory(model, methods)

    def score_surgery(name: str, sampled: np.ndarray, stride_s: int) -> dict[str, float]:
        target = data.get_phase_indices(name, model.manifest.classes)
        rows = np.repeat(sampled, stride_s, axis=0)[: len(data.frames[name])]
        columns = create_stream(covariates[name]).predict_chunk(rows, target)
        scores = {}
        for method in duration_methods:
            scores["mae_s"] = compute_mean(
                compute_absolute_errors_s(columns[method]["rsd_s"], compute_remaining_s(len(rows)))
            )
        for method in phase_methods:
            is_correct = columns[method]["phase"] == target
            scores["accuracy"] = compute_accuracy(is_correct[target != UNLABELLED])
        return scores

    def average_scores(by_surgery: list[dict[str, float]]) -> dict[str, float]:
        return {key: compute_mean([row[key] for row in by_surgery]) for key in by_surgery[0]}

    return FeatureScorer(score_surgery, average_scores)
