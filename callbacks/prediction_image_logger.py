"""Overlays of a few validation images in W&B. These are patient images, so it is opt-in."""

from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from ..core.batches import MaskBatch
from ..reports.overlay import draw_masks


class Previews(Callback):
    """A logger of validation images with a `MultiDecoderSeg`'s predicted masks drawn on them.

    It uploads them to W&B as `val/previews`, and does nothing without a `WandbLogger`.

    Args:
        images: The maximum number of images, from the first validation batch. Default: 4.
    """

    def __init__(self, images: int = 4) -> None:
        self.images = images

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loggers = [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
        if batch_idx or not loggers or trainer.sanity_checking:
            return
        images = MaskBatch.of(batch).images[: self.images]
        masks = (pl_module(images) > 0).cpu().numpy()
        overlays = [
            draw_masks(image, dict(zip(pl_module.hparams["classes"], class_masks, strict=True)))
            for image, class_masks in zip(images.byte().cpu().numpy(), masks, strict=True)
        ]
        loggers[0].log_image("val/previews", overlays)
