"""The selection of each class's presence threshold on validation images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....core.files import read_json, write_json
from ....core.manifest import SavedModel
from ....core.network_specs import SegmentationSpec
from ....core.precision import FLOAT32
from ....evaluation.masks import compute_iou
from ....processing.mask_results import AnatomyResult
from ....processing.run_length_encoding import RunLengthLabels
from ....sources.cache.masked_images import CachedSample
from ....sources.prepared.images import PreparedImages
from ...pipeline.stage import Stage, StageContext
from ...scoring.mask_counts import compute_sample_counts
from ..networks.precision import get_tuning_key
from .postprocessing import sample_images

STAGE_NAME = "gate"
RESULT_FILE = "thresholds.json"
MAX_IOU_LOSS = 0.2
"""The largest fraction of a class's validation IoU that its gate may remove."""


def select_gate_threshold(scores: np.ndarray, ious: np.ndarray, max_threshold: float) -> float:
    """Lower `max_threshold` until it removes at most `MAX_IOU_LOSS` of a class's IoU.

    A network that was trained briefly has low scores even where its mask is correct.

    Args:
        scores: The presence score in each validation image that contains the class.
        ious: The IoU in those images, without the gate.
        max_threshold: The threshold of a well-trained network.

    Returns:
        The threshold. It is at most 0 if no image shows what it would cost.
    """
    if not ious.any():
        return min(0.0, max_threshold)
    order = np.argsort(scores)
    first_kept = np.searchsorted(ious[order].cumsum(), MAX_IOU_LOSS * ious.sum(), side="right")
    return min(max_threshold, float(np.floor(100 * scores[order][first_kept]) / 100))


def _tune_network(
    context: StageContext, data: PreparedImages, name: str, max_threshold: float
) -> dict[str, float]:
    """Return the threshold of each class of the network `name`."""
    from ....inference.torch_runtime import create_torch_forward
    from ....models.factory import load_network
    from ....models.segmentation.network import UngatedSegmentationNet

    model = context.model
    spec = model.manifest.networks[name]
    assert isinstance(spec, SegmentationSpec)
    classes = spec.structures
    indices = [data.dataset.classes.index(structure) for structure in classes]
    network = UngatedSegmentationNet(load_network(spec, model.files[name], model.allow_import))
    forward = create_torch_forward(network, context.ranks.device, FLOAT32)

    def score_image(image: CachedSample) -> np.ndarray:
        """Return each class's presence score and IoU, which is NaN where it is absent."""
        pixels, labels = image.load()
        (logits,), (scores,) = forward(pixels[None])
        edges = AnatomyResult(classes, logits, labels.shape).mask_edges
        masks = {c: (edges[c], index, 0.0) for c, index in zip(classes, indices, strict=True)}
        runs, ious = RunLengthLabels.from_pixels(labels), np.full(len(classes), np.nan)
        for row in compute_sample_counts(data.dataset, image.sample, runs, masks):
            ious[classes.index(row.structure)] = compute_iou(*np.array(row.counts[:3]))
        return np.stack([scores, ious], axis=1)

    images = sample_images(data, context.fold.val_or_train, indices)
    rows = context.ranks.map_shards(lambda shard: [*map(score_image, shard)], images)
    by_class = np.reshape(rows, (-1, len(classes), 2)).transpose(1, 2, 0)
    return {
        structure: select_gate_threshold(scores, np.nan_to_num(ious), max_threshold)
        for structure, (scores, ious) in zip(classes, by_class, strict=True)
    }


def build_gate_stage(
    data: PreparedImages, max_threshold: float, training_stages: Sequence[Stage]
) -> Stage:
    """Build the stage that sets the manifest's `gate_thresholds`, each at most `max_threshold`."""

    def run(context: StageContext) -> None:
        thresholds: dict[str, float] = {}
        for name in context.model.manifest.networks:
            thresholds |= _tune_network(context, data, name, max_threshold)
        path = context.directory / RESULT_FILE
        context.ranks.run_on_rank_zero(lambda: write_json(path, thresholds))

    def update_model(model: SavedModel, directory: Path) -> SavedModel:
        return model.update_manifest(gate_thresholds=read_json(directory / RESULT_FILE))

    return Stage(
        STAGE_NAME,
        run,
        dependencies=training_stages,
        role="tune",
        is_distributed=True,
        compute_key=lambda context: (
            get_tuning_key(context, training_stages) | {"threshold": max_threshold}
        ),
        update_model=update_model,
    )
