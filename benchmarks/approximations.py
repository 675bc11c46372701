"""The effect of each inference approximation on the validation IoU of an anatomy run.

    LAPSIGHT_DATA=... python benchmarks/approximations.py DIRECTORY

DIRECTORY caches the models, and may be the one that `commands.py` filled.
"""

import av

from lapsight.core.manifest import SavedModel
from lapsight.core.precision import BFLOAT16, FLOAT32
from lapsight.evaluation.masks import score_masks
from lapsight.experiments.config.trainer import TrainerConfig
from lapsight.experiments.pipeline.distributed import DistributedContext
from lapsight.experiments.scoring.mask_counts import compute_sample_counts
from lapsight.experiments.tasks.anatomy.precision import evaluate_reduced_precision
from lapsight.inference import load
from lapsight.processing.run_length_encoding import RunLengthLabels
from lapsight.sources.formats import read_mask_dataset
from lapsight.sources.io.images import read_rgb
from lapsight.sources.io.label_maps import read_label_map
from lapsight.sources.splits.files import read_split
from lapsight.sources.video.color_conversion import to_rgb
from workspace import Workspace


def compute_video_frame_iou(run, dataset, surgeries, scales_in_decoder):
    """Compute the mean IoU after converting each image to a 1080p video frame."""
    predictor = load(run, precision=FLOAT32)
    size = predictor.manifest.size if scales_in_decoder else None
    counts = []
    for sample in dataset.samples:
        if sample.surgery in surgeries:
            frame = av.VideoFrame.from_ndarray(read_rgb(sample.image), "rgb24")
            image = to_rgb(frame.reformat(1920, 1080, "yuv420p"), size)
            labels = read_label_map(dataset, sample)
            masks = predictor.push(image, labels.shape).mask_edges
            predictions = {
                name: (masks[name], index, 0.0) for index, name in enumerate(dataset.classes)
            }
            runs = RunLengthLabels.from_pixels(labels)
            counts += compute_sample_counts(dataset, sample, runs, predictions)
    return score_masks(counts, dataset.classes).metrics["test/iou"]


if __name__ == "__main__":
    workspace = Workspace.from_command_line()
    dataset = read_mask_dataset(workspace.data_directory / "endoscapes")
    for run in (workspace.get_or_train_realtime_run(), workspace.get_or_train_anatomy_run()):
        val_surgeries = read_split(run / "splits.csv")[0].val
        reference_iou = compute_video_frame_iou(
            run, dataset, val_surgeries, scales_in_decoder=False
        )
        approximate_iou = compute_video_frame_iou(
            run, dataset, val_surgeries, scales_in_decoder=True
        )
        print(
            f"{run.name}: IoU {approximate_iou:.5g} scaled in the decoder, "
            f"and {reference_iou:.5g} as in training"
        )
        model = SavedModel.load(run / "models/fold0")
        ranks = DistributedContext(TrainerConfig(accelerator="cpu"))
        print(evaluate_reduced_precision(dataset, val_surgeries, model, BFLOAT16, ranks))
    bundle = workspace.get_or_export_bundle(workspace.get_or_train_anatomy_run())
    print(SavedModel.load(bundle).manifest.precision_check)
