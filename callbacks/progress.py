"""A fit's progress, in training items."""

from contextlib import ExitStack
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ..core.lightning_internals import get_processed_batch_count
from ..core.progress import Progress


class FitProgress(ProgressBar):
    """One progress bar for a whole fit, with the remaining time and the last validation metric.

    Lightning's bars show one epoch at a time, and nothing useful in a cluster's log, where this
    one prints a line periodically. It counts frames or surgeries with lapsight's DataModules, and
    otherwise batches.

    Args:
        title: The bar's label. Default: `Training`.
    """

    def __init__(self, title: str = "Training") -> None:
        super().__init__()
        self.title = title
        self.enabled = True
        self.progress: Progress | None = None
        self._exit_stack = ExitStack()

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def _count_items(self, batch_count: int) -> int:
        """Count the items in the first `batch_count` batches. An epoch's last may be smaller."""
        epoch_count, extra_batches = divmod(batch_count, self.epoch_batches)
        return epoch_count * self.epoch_items + extra_batches * self.batch_size

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.enabled:
            return
        datamodule = getattr(trainer, "datamodule", None)
        self.epoch_batches = int(trainer.num_training_batches)
        self.batch_size = (
            getattr(datamodule, "batch_size", 1) if hasattr(datamodule, "train_items") else 1
        )
        max_items = self.epoch_batches * self.batch_size
        self.epoch_items = min(max_items, getattr(datamodule, "train_items", max_items))
        batch_limits = [self.epoch_batches * (trainer.max_epochs or 0)]
        batch_limits.append(trainer.max_steps * trainer.accumulate_grad_batches)
        batch_count = min((limit for limit in batch_limits if limit > 0), default=0)
        processed_count = get_processed_batch_count(trainer)
        unit = getattr(datamodule, "item_unit", "batches")
        progress = Progress(
            self.title, self._count_items(batch_count), unit, self._count_items(processed_count)
        )
        self.progress = self._exit_stack.enter_context(progress)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.progress:
            remaining_items = self.epoch_items - batch_idx * self.batch_size
            self.progress.advance(min(self.batch_size, remaining_items))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self.progress:
            self.progress.set_title(f"{self.title} (validating)")
            self.progress.advance(0)  # so that a long validation is not silent in a log

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitor = getattr(pl_module, "monitor", None)
        if self.progress and monitor in trainer.callback_metrics:
            value = float(trainer.callback_metrics[monitor])
            summary = f"{monitor} {value:.4g} after epoch {trainer.current_epoch + 1}"
            self.progress.set_title(f"{self.title} ({summary})")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._exit_stack.close()
        self.progress = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)
