"""Prediction of a fold's images with `trainer.predict`, in batches."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ....core.batches import MaskBatch
from ....core.concurrency import count_usable_cores
from ....core.precision import AUTO, BFLOAT16
from ....core.progress import Progress
from ....datamodules.base import build_loader, resolve_worker_count
from ....datamodules.mask_sources import LabelStateMapper, OriginalFrameSource
from ....datamodules.samplers import ShardedBatchDataset
from ....inference.runtimes import Runtime
from ....lightning_modules import MaskPrediction, MultiDecoderSeg
from ....processing.mask_results import AnatomyResult
from ....sources.cache.masked_images import CachedSample
from ....sources.prepared.images import PreparedImages
from ...pipeline.stage import StageContext
from ...pipeline.trainer_factory import build_test_trainer, suppress_lightning_warnings

ResultHandler = Callable[[str, AnatomyResult, np.ndarray], None]
"""Takes an image's name, its result and its label map. It is called on several threads."""
MAX_BATCH_SIZE = 32
MAX_WRITER_THREADS = 4
"""More threads would only contend for the GIL."""


class _MaskWriter(BasePredictionWriter):
    """A prediction writer that calls `handle_result` in `pool`, while the next batch runs."""

    def __init__(self, handle_result: ResultHandler, pool: Executor, progress: Progress) -> None:
        super().__init__(write_interval="batch")
        self.handle_result = handle_result
        self.pool = pool
        self.progress = progress
        self._pending: list[Future[None]] = []

    def _wait_for_previous_batch(self) -> None:
        for future in self.progress.track_items(self._pending):
            future.result()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wait_for_previous_batch()

    def write_on_batch_end(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: MaskPrediction,
        batch_indices: Any,
        batch: MaskBatch,
        *args: Any,
    ) -> None:
        label_maps = [target.labels for target in batch.targets or ()]
        items = zip(prediction.names, prediction.results, label_maps, strict=True)
        futures = [self.pool.submit(self.handle_result, *item) for item in items]
        self._wait_for_previous_batch()
        self._pending = futures


def predict_images(
    context: StageContext,
    data: PreparedImages,
    samples: Sequence[CachedSample],
    score_at: str,
    handle_result: ResultHandler,
    stage_name: str,
) -> None:
    """Segment `samples` with the fold's model, on this rank's device alone.

    Args:
        context: That of the running stage.
        data: The data set.
        samples: The images.
        score_at: The size of the masks and the label maps: `native` or `input`.
        handle_result: Is called for each image.
        stage_name: Names the progress bar.
    """
    if not samples:
        return
    model, ranks = context.model, context.ranks
    runtime = Runtime.from_options(model, ranks.device, AUTO, optimize_throughput=True)
    # Each thread that reads or counts needs an image of the batch.
    batch_size = max(runtime.compute_batch_size(model, data.size), count_usable_cores())
    source = OriginalFrameSource(data, samples, LabelStateMapper(data.dataset, []), score_at)
    dataset = ShardedBatchDataset(source, min(batch_size, MAX_BATCH_SIZE), None, 0, 1)
    device_type = ranks.device.partition(":")[0]
    workers = resolve_worker_count(context.config.data.workers, device_type, ranks.local_world_size)
    loader = build_loader(dataset, min(workers, len(dataset) - 1), device_type == "cuda")
    precision = "bf16-mixed" if runtime.precision == BFLOAT16 else "32"
    title = context.format_title(stage_name)
    with (
        Progress(title, len(samples), "images") as progress,
        ThreadPoolExecutor(min(count_usable_cores(), MAX_WRITER_THREADS)) as pool,
        suppress_lightning_warnings(),
    ):
        writer = _MaskWriter(handle_result, pool, progress)
        trainer = build_test_trainer(ranks, precision, [writer], is_local=True)
        trainer.predict(MultiDecoderSeg.from_saved_model(model), loader, return_predictions=False)
