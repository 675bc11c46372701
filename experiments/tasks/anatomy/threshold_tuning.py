"""The selection of each class's threshold on validation images."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....core.files import read_json, write_json
from ....core.manifest import Manifest, SavedModel
from ....evaluation.masks import PixelCounts
from ....evaluation.segmentation_error_analysis import score_by_threshold, select_operating_point
from ....processing.mask_results import AnatomyResult
from ....sources.cache.masked_images import CachedSample
from ....sources.prepared.images import PreparedImages
from ...pipeline.stage import Stage, StageContext
from ..networks.precision import get_precision_key, get_tuning_key
from .scoring import ScoredClasses, count_result

logger = logging.getLogger(__name__)

STAGE_NAME = "thresholds"
RESULT_FILE = "thresholds.json"


def get_mask_tuning_key(context: StageContext, training_stages: Sequence[Stage]) -> dict[str, Any]:
    """Return the key of a stage that predicts the validation masks with the model so far."""
    manifest = context.model.manifest
    key = get_tuning_key(context, training_stages) | manifest.get_image_processing_settings()
    return key | get_precision_key(manifest.precision)


def _select_threshold(counts: Sequence[PixelCounts], name: str, rate: float) -> float:
    curve = score_by_threshold(counts, [name])
    if not curve or not curve[0]["absent_images"]:
        logger.info(f"{name}: no validation image is known to lack it, so it keeps 0.5")
        return 0.0
    point = select_operating_point(curve, rate)
    logger.info(
        f"{name}: at a threshold of {point['probability']:.3g}, validation has "
        f"{point['false_alarms']} false alarms in {point['absent_images']} chances"
    )
    return point["logit"]


def build_threshold_stage(
    data: PreparedImages,
    get_scored_classes: Callable[[Manifest], ScoredClasses],
    rate: float,
    training_stages: Sequence[Stage],
    dependencies: Sequence[Stage],
) -> Stage:
    """Build the stage that raises thresholds until validation has at most `rate` false alarms."""

    def run(context: StageContext) -> None:
        from .predict import predict_images

        manifest = context.model.manifest
        scored = get_scored_classes(manifest)

        def count_shard(shard: Sequence[CachedSample]) -> list[list[PixelCounts]]:
            samples = {cached.sample.name: cached.sample for cached in shard}
            counts: dict[str, list[PixelCounts]] = {}

            def record_counts(name: str, result: AnatomyResult, labels: np.ndarray) -> None:
                arguments = (data.dataset, samples[name], labels, scored, data.size)
                counts[name] = count_result(result, *arguments)

            predict_images(context, data, shard, "input", record_counts, STAGE_NAME)
            return [counts[name] for name in samples]

        by_image = context.ranks.map_shards(count_shard, data.get_samples(context.fold.val))
        rows = [row for counts in by_image for row in counts]
        thresholds = [_select_threshold(rows, name, rate) for name in manifest.classes]
        path = context.directory / RESULT_FILE
        context.ranks.run_on_rank_zero(lambda: write_json(path, thresholds))

    def update_model(model: SavedModel, directory: Path) -> SavedModel:
        masks = replace(model.manifest.masks, thresholds=read_json(directory / RESULT_FILE))
        return model.update_manifest(masks=masks)

    return Stage(
        STAGE_NAME,
        run,
        dependencies=dependencies,
        role="tune",
        is_distributed=True,
        compute_key=lambda context: get_mask_tuning_key(context, training_stages) | {"rate": rate},
        update_model=update_model,
    )
