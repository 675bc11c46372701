"""The stages between a CNN and its test: features, the fits on them, and the precision check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from ....core.precision import FLOAT32, PrecisionCheck
from ....core.progress import Progress
from ....inference.estimator_stream import compute_frame_features
from ....inference.runtimes import Runtime, load_forward_function
from ....sources.cache.frames import CachedFrames
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import Stage, StageContext
from .features import build_feature_stage, get_feature_path
from .precision import build_precision_stage, compare_precisions, read_candidate_precision

MAX_FRAMES = 2000
MIN_STRIDE_S = 4


@dataclass(frozen=True)
class FeatureScorer:
    """How a fold's model is scored on features that are sampled every few seconds.

    Attributes:
        evaluate_surgery: Takes a surgery's name, its sampled rows and their stride.
        compute_scores: Turns the results of all validation surgeries into scores by name.
    """

    evaluate_surgery: Callable[[str, np.ndarray, int], Any]
    compute_scores: Callable[[list[Any]], Mapping[str, float]]


def _compute_sampled_features(
    context: StageContext, precision: str, surgeries: Sequence[CachedFrames], stride: int
) -> list[np.ndarray]:
    model, runtime = context.model, Runtime(context.ranks.device, precision, True)
    cnn = load_forward_function(model, str(model.manifest.frame_network), runtime)
    batch_size = runtime.compute_batch_size(model, model.manifest.size)
    indices = [range(0, len(frames), stride) for frames in surgeries]
    features = []
    with Progress(context.format_title("precision"), sum(map(len, indices)), "frames") as progress:
        for frames, surgery_indices in zip(surgeries, indices, strict=True):
            images = (frames[index] for index in progress.track_items(surgery_indices))
            batches = batched(images, batch_size, strict=False)
            features.append(
                np.concatenate([compute_frame_features(cnn, np.stack(batch)) for batch in batches])
            )
    return features


@dataclass(frozen=True)
class FeatureStageBuilder:
    """The builder of the stages that follow the stage `cnn`.

    Attributes:
        data: The data set.
        cnn: The stage that saves the CNN.
        create_scorer: Scores a context's model, for the precision check. None if the CNN never
            trains in a reduced precision.
    """

    data: PreparedSurgeries
    cnn: Stage
    create_scorer: Callable[[StageContext], FeatureScorer] | None

    def _check_precision(
        self, features: Stage | None, context: StageContext, precision: str
    ) -> PrecisionCheck:
        """Compare validation scores on sampled frames, because float32 is slow."""
        assert self.create_scorer is not None
        data, names, scorer = self.data, context.fold.val_or_train, self.create_scorer(context)
        min_stride = 1 if data.dataset.has_single_images else MIN_STRIDE_S
        stride = max(min_stride, 1 + sum(len(data.frames[name]) for name in names) // MAX_FRAMES)

        def evaluate_shard(requested: str, shard: Sequence[str]) -> list[Any]:
            if features and requested != FLOAT32:
                paths = (get_feature_path(data, context.outputs[features], name) for name in shard)
                rows = [np.load(path)[::stride] for path in paths]
            else:
                frames = [data.frames[name] for name in shard]
                rows = _compute_sampled_features(context, requested, frames, stride)
            return [
                scorer.evaluate_surgery(*pair, stride) for pair in zip(shard, rows, strict=True)
            ]

        def compute_scores(requested: str) -> Mapping[str, float]:
            evaluate = partial(evaluate_shard, requested)
            return scorer.compute_scores(context.ranks.map_shards(evaluate, names))

        return compare_precisions(precision, compute_scores)

    def build_check_stages(self) -> list[Stage]:
        """Build the precision check of a CNN whose own outputs are the predictions."""
        check = partial(self._check_precision, None)
        return [build_precision_stage([self.cnn], check)] if self.create_scorer else []

    def build_fit_stages(self, build_fits: Callable[[Stage], list[Stage]]) -> list[Stage]:
        """Build the features and the fits on them. If the check fails, they rerun in float32."""
        cnn = self.cnn
        features = build_feature_stage(
            self.data, [cnn], lambda context: read_candidate_precision(context.outputs[cnn])
        )
        training_stages = build_fits(features)
        if self.create_scorer is None:
            return [features, *training_stages]
        check_precision = partial(self._check_precision, features)
        check = build_precision_stage([cnn, *training_stages], check_precision, [features])
        float32_features = replace(
            build_feature_stage(self.data, [cnn, check], lambda _: FLOAT32),
            condition=_is_precision_rejected,
        )
        return [features, *training_stages, check, float32_features, *build_fits(float32_features)]


def _is_precision_rejected(context: StageContext) -> bool:
    check = context.model.manifest.precision_check
    return check is not None and not check.is_within_tolerance


def build_test_feature_stage(data: PreparedSurgeries, training: Sequence[Stage]) -> Stage | None:
    """Build the extraction of the test features, if `data` has video. `training[0]` is the CNN."""
    if not data.has_video:
        return None
    checks = (stage for stage in training if stage.name == "precision")
    return build_feature_stage(
        data, [training[0], *checks], lambda context: context.model.manifest.precision, "test"
    )
