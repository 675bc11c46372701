"""Step-level training metrics for a dashboard."""

import time
from contextlib import suppress
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from .module_access import get_metric_key, get_step_loss


class StepMonitor(Callback):
    """A logger of the loss, the learning rate, the throughput, and GPU utilization and memory.

    It logs at a fit's first step, and then after `log_every_n_steps` steps or `every_s` seconds,
    whichever comes first. Reading a loss synchronizes the GPU, so it does not log at every step.
    The values go only to the loggers, and never into `callback_metrics`.

    Args:
        every_s: The seconds of training time after which to log. Default: 2.
    """

    def __init__(self, every_s: float = 2.0) -> None:
        self.every_s = every_s
        self._reset_accumulators()

    def _reset_accumulators(self) -> None:
        self._loss_sum: torch.Tensor | float = 0.0
        self._batch_count = 0
        self.training_s = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_first = True
        self._last_timestamp = time.monotonic()  # a resumed epoch has no on_train_epoch_start
        self._reset_accumulators()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_timestamp = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_timestamp = time.monotonic()  # data loading counts, and validation does not

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # By the end of the batch, the scheduler has already stepped.
        self.lr = max(group["lr"] for group in trainer.optimizers[0].param_groups)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.is_global_zero or not trainer.loggers:
            return
        # Lightning has divided the loss by the batches that it accumulates.
        self._loss_sum = self._loss_sum + get_step_loss(outputs) * trainer.accumulate_grad_batches
        self._batch_count += 1
        self._accumulate_training_time()
        step_interval = trainer.log_every_n_steps  # pyright: ignore[reportAttributeAccessIssue]
        if (
            self.is_first
            or self.training_s >= self.every_s
            or 0 < step_interval <= self._batch_count
        ):
            self._log_step_metrics(trainer, pl_module)
            self.is_first = False
            self._reset_accumulators()

    def _accumulate_training_time(self) -> None:
        now = time.monotonic()
        self.training_s += now - self._last_timestamp
        self._last_timestamp = now

    def _log_step_metrics(self, trainer: Trainer, module: LightningModule) -> None:
        loss = float(self._loss_sum) / self._batch_count
        self._accumulate_training_time()  # includes the wait for the GPU
        batch_size = getattr(getattr(trainer, "datamodule", None), "batch_size", 1)
        values = {
            "step_loss": loss,
            "lr": self.lr,
            "items_per_s": self._batch_count * batch_size / self.training_s,
        }
        metrics = {get_metric_key(module, "train", name): value for name, value in values.items()}
        if module.device.type == "cuda":
            metrics |= read_gpu_metrics(module.device)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)


def read_gpu_metrics(device: torch.device) -> dict[str, float]:
    import pynvml

    metrics = {"gpu/memory_gb": torch.cuda.max_memory_allocated(device) / 1e9}
    with suppress(pynvml.NVMLError, RuntimeError):  # a MIG slice does not report utilization
        metrics["gpu/use_percent"] = torch.cuda.utilization(device)
    return metrics
