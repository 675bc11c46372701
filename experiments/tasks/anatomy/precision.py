"""The effect of a reduced precision on a model's IoU on validation images."""

from collections.abc import Collection, Sequence
from functools import partial

from ....core.concurrency import map_with_progress
from ....core.errors import Problems
from ....core.manifest import SavedModel
from ....core.precision import PrecisionCheck
from ....core.records import MaskDataset, Sample
from ....evaluation.masks import PixelCounts, score_masks
from ....inference.anatomy import AnatomyPredictor
from ....inference.runtimes import Runtime
from ....processing.run_length_encoding import RunLengthLabels
from ....sources.io.images import read_rgb, resize_labels
from ....sources.io.label_maps import read_label_map
from ....sources.io.name_lookup import find_name_indices
from ...pipeline.distributed import DistributedContext
from ...scoring.mask_counts import compute_sample_counts
from ..networks.precision import compare_precisions

MAX_IMAGE_COUNT = 300


def evaluate_reduced_precision(
    dataset: MaskDataset,
    surgeries: Collection[str],
    model: SavedModel,
    precision: str,
    ranks: DistributedContext,
) -> PrecisionCheck:
    """Score evenly spaced images of the validation `surgeries`, at the model's input size."""
    manifest = model.manifest
    samples = [sample for sample in dataset.samples if sample.surgery in surgeries]
    samples = samples[:: 1 + len(samples) // MAX_IMAGE_COUNT]
    pairs = zip(manifest.classes, find_name_indices(manifest.classes, dataset.classes), strict=True)
    classes = {name: index for name, index in pairs if index is not None}

    def count_sample_pixels(predictor: AnatomyPredictor, sample: Sample) -> list[PixelCounts]:
        labels = resize_labels(read_label_map(dataset, sample), manifest.size)
        masks = predictor.push(read_rgb(sample.image), labels.shape).mask_edges
        scored = {name: (masks[name], index, 0.0) for name, index in classes.items()}
        return compute_sample_counts(dataset, sample, RunLengthLabels.from_pixels(labels), scored)

    def compute_scores(precision: str) -> dict[str, float]:
        def count_shard(shard: Sequence[Sample]) -> list[list[PixelCounts] | None]:
            predictor = AnatomyPredictor(model, Runtime(ranks.device, precision, True))
            with Problems() as errors:
                title, count_image = (
                    f"Checking {precision}",
                    partial(count_sample_pixels, predictor),
                )
                return map_with_progress(title, "images", count_image, shard, errors)

        rows = [row for counts in ranks.map_shards(count_shard, samples) for row in counts or ()]
        return {"iou": score_masks(rows, list(classes)).metrics["test/iou"]} if rows else {}

    return compare_precisions(precision, compute_scores)
