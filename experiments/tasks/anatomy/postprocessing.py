"""Mask post-processing: candidates from the training masks, selected by validation IoU."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ....core.concurrency import count_usable_cores, imap_ordered, map_with_progress
from ....core.errors import Problems
from ....core.files import read_json, write_json
from ....core.manifest import Manifest, SavedModel
from ....core.network_specs import get_non_default_fields
from ....core.precision import AUTO
from ....evaluation.masks import PixelCounts, score_masks
from ....inference.anatomy import AnatomyPredictor, AnatomyResult
from ....inference.runtimes import Runtime
from ....processing.mask_postprocessing import MaskPostprocessor
from ....processing.run_length_encoding import RunLengthLabels
from ....sources.cache.masked_images import CachedSample
from ....sources.prepared.images import PreparedImages
from ...pipeline.stage import Stage, StageContext
from ...scoring.mask_counts import compute_sample_counts
from .threshold_tuning import get_mask_tuning_key

logger = logging.getLogger(__name__)

STAGE_NAME = "postprocessing"
RESULT_FILE = "postprocessing.json"
COMPONENT_AREA_FRACTION = 0.1
"""Fraction of a class's alarm area, which is the area of its smallest target masks."""
MIN_COMPONENT_AREA = 0.0005
"""Fraction of the image. A lower bound, so one tiny mask cannot disable the filter."""
AREA_PRIOR_SCALE = 2.0
"""The logit offset added per factor of e by which a class's median area is smaller.

A network is less confident about small structures, so large ones would otherwise win overlaps.
"""
AREA_SCALES = (1.0, 0.25, 0.0)
"""The fractions of a class's candidate area that are tried, in this order."""
IOU_TOLERANCE = 0.005
"""The maximum decrease in a class's validation IoU, over all post-processing steps."""
MAX_IMAGES_PER_CLASS = 60

type _Prediction = tuple[CachedSample, np.ndarray, tuple[int, int], RunLengthLabels]
"""An image, its logits, and the shape and the runs of its label map."""
type ComputeIoUs = Callable[[MaskPostprocessor], np.ndarray]
"""A function from a postprocessor to per-class validation IoU; NaN for a class in no image."""


def _compute_logit_offset(areas: Sequence[float]) -> float:
    positive_areas = [area for area in areas if area > 0]
    return round(-AREA_PRIOR_SCALE * math.log(statistics.median(positive_areas or [1])), 3)


def propose_postprocessing(
    data: PreparedImages,
    training_surgeries: Sequence[str],
    class_indices: Sequence[int],
    manifest: Manifest,
) -> MaskPostprocessor:
    """Derive a candidate postprocessor from the training masks.

    Args:
        data: The prepared data set.
        training_surgeries: Names of the surgeries whose masks are used.
        class_indices: The data set's index of each model class.
        manifest: The model's manifest, whose alarm areas set the minimum component areas.
    """
    areas = (COMPONENT_AREA_FRACTION * area for area in manifest.statistics.alarm_areas or ())
    return MaskPostprocessor(
        rivals=data.find_mutually_exclusive_classes(training_surgeries, class_indices),
        head_starts=[
            _compute_logit_offset(data.get_area_fractions(training_surgeries, index))
            for index in class_indices
        ],
        speck_areas=[round(max(area, MIN_COMPONENT_AREA), 6) for area in areas],
    )


@dataclass(frozen=True)
class _Selector:
    """A search that reduces post-processing until every class's IoU reaches `min_ious`."""

    compute_ious: ComputeIoUs
    min_ious: np.ndarray

    def _compute_deficits(self, postprocessor: MaskPostprocessor) -> np.ndarray:
        return np.nan_to_num(self.min_ious - self.compute_ious(postprocessor))

    def select_exclusive_classes(self, proposed: MaskPostprocessor) -> MaskPostprocessor:
        """Drop the exclusions of the class with the largest IoU deficit until none has one."""
        overlapping = set(np.flatnonzero(np.isnan(self.min_ious)).tolist())
        while True:
            exclusive = [
                [] if index in overlapping else sorted(set(others) - overlapping)
                for index, others in enumerate(proposed.rivals or ())
            ]
            postprocessor = MaskPostprocessor(rivals=exclusive, head_starts=proposed.head_starts)
            deficits = self._compute_deficits(postprocessor)
            if deficits.max() <= 0:
                return postprocessor
            overlapping.add(int(deficits.argmax()))

    def select_areas(
        self, base: MaskPostprocessor, field: str, areas: Sequence[float]
    ) -> MaskPostprocessor:
        """Set `field` to the largest fractions of `areas` within tolerance, or return `base`."""
        scales = np.where(np.isnan(self.min_ious), 0.0, AREA_SCALES[0])
        for next_scale in (*AREA_SCALES[1:], 0.0):
            postprocessor = replace(base, **{field: (scales * areas).round(6).tolist()})
            exceeds_tolerance = self._compute_deficits(postprocessor) > 0
            if not exceeds_tolerance.any():
                return postprocessor
            scales[exceeds_tolerance] = np.minimum(scales[exceeds_tolerance], next_scale)
        return base


def select_postprocessing(
    proposed: MaskPostprocessor, compute_ious: ComputeIoUs
) -> MaskPostprocessor:
    """Keep the steps of `proposed` that lower no class's IoU by more than `IOU_TOLERANCE`.

    A class that is absent from all validation images gets no post-processing.
    """
    selector = _Selector(compute_ious, compute_ious(MaskPostprocessor()) - IOU_TOLERANCE)
    areas = proposed.speck_areas or []
    postprocessor = replace(
        selector.select_exclusive_classes(proposed), hole_areas=[0.0] * len(areas)
    )
    postprocessor = selector.select_areas(postprocessor, "speck_areas", areas)
    return selector.select_areas(postprocessor, "hole_areas", areas)


def sample_images(
    data: PreparedImages, surgeries: Sequence[str], class_indices: Sequence[int]
) -> list[CachedSample]:
    """Select evenly spaced images for each class, among those that contain it."""
    images = data.get_samples(surgeries)
    selected = {}
    for class_index in class_indices:
        positive_images = [image for image in images if image.area_fractions.get(class_index)]
        stride = 1 + len(positive_images) // (MAX_IMAGES_PER_CLASS + 1)
        selected |= {image.sample.name: image for image in positive_images[::stride]}
    return list(selected.values())


def _fit_postprocessing(
    context: StageContext, data: PreparedImages, class_indices: Sequence[int]
) -> MaskPostprocessor:
    model = context.model
    classes = model.manifest.classes
    predictor = AnatomyPredictor(
        model, Runtime.from_options(model, context.ranks.device, AUTO, True)
    )
    images = sample_images(data, context.fold.val_or_train, class_indices)

    def predict_image(image: CachedSample) -> _Prediction:
        pixels, labels = image.load()
        logits = predictor.raw_logits([pixels])[0].astype(np.float16)
        return image, logits, labels.shape, RunLengthLabels.from_pixels(labels)

    predictions = []

    def predict_shard() -> None:
        title, shard = context.format_title(STAGE_NAME), context.ranks.get_shard(images)
        with Problems() as errors:
            predictions.extend(map_with_progress(title, "images", predict_image, shard, errors))

    context.ranks.run_on_all_ranks(predict_shard)

    def compute_ious(postprocessor: MaskPostprocessor) -> np.ndarray:
        def count_pixels(prediction: _Prediction) -> list[PixelCounts]:
            image, logits, shape, runs = prediction
            masks = AnatomyResult(
                classes, logits.astype("f4"), shape, decoding=postprocessor
            ).mask_edges
            masks_by_class = {
                name: (masks[name], index, 0.0)
                for name, index in zip(classes, class_indices, strict=True)
            }
            return compute_sample_counts(data.dataset, image.sample, runs, masks_by_class)

        counts = context.ranks.map_shards(
            lambda _: list(imap_ordered(count_pixels, predictions, count_usable_cores())), images
        )
        metrics = score_masks([row for rows in counts for row in rows], classes).metrics
        return np.array([metrics[f"test/iou/{name}"] for name in classes])

    ious_by_candidate: dict[str, np.ndarray] = {}  # by `repr`, as candidates are unhashable

    def get_ious(candidate: MaskPostprocessor) -> np.ndarray:
        key = repr(candidate)
        if key not in ious_by_candidate:
            ious_by_candidate[key] = compute_ious(candidate)
        return ious_by_candidate[key]

    selected = select_postprocessing(model.manifest.masks, get_ious)
    baseline_iou = np.nanmean(get_ious(MaskPostprocessor()))
    selected_iou = np.nanmean(get_ious(selected))
    subset = "validation" if context.fold.val else "training"
    logger.info(
        f"Post-processing changes the {subset} IoU from {baseline_iou:.3f} to {selected_iou:.3f}."
    )
    return selected


def build_postprocessing_stage(
    data: PreparedImages,
    class_indices: Sequence[int],
    training_stages: Sequence[Stage],
    dependencies: Sequence[Stage],
) -> Stage:
    """Build the stage that selects the model's post-processing steps by validation IoU.

    Args:
        data: The prepared data set.
        class_indices: The data set's index of each model class.
        training_stages: The stages that train the model, for the cache key.
        dependencies: The stages that must run first.
    """

    def run_stage(context: StageContext) -> None:
        selected = _fit_postprocessing(context, data, class_indices)
        path, fields = context.directory / RESULT_FILE, get_non_default_fields(selected)
        context.ranks.run_on_rank_zero(lambda: write_json(path, fields))

    def update_model(model: SavedModel, directory: Path) -> SavedModel:
        return model.update_manifest(masks=MaskPostprocessor(**read_json(directory / RESULT_FILE)))

    return Stage(
        STAGE_NAME,
        run_stage,
        dependencies=dependencies,
        role="tune",
        is_distributed=True,
        compute_key=lambda context: get_mask_tuning_key(context, training_stages),
        update_model=update_model,
    )
