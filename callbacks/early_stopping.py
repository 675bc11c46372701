"""Early stopping that also keeps the best weights, so that one checkpoint holds a whole fit."""

import math
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from torch import Tensor

from ..core.errors import RunError, UserError, format_truncated_list

UNLIMITED_PATIENCE = 2**62


class EarlyStopping(callbacks.EarlyStopping):
    """Lightning's early stopping, extended to restore the best weights at the end of a fit.

    Unlike Lightning's, it raises `RunError` on a non-finite metric, uses the new `patience` on
    resume, and does not continue a fit that had stopped.

    Args:
        monitor: The logged validation key. Default: the module's `monitor`.
        mode: `min` or `max`, whichever is better. Default: the module's `mode`, if `monitor` is
            the module's. Any other `monitor` requires it.
        patience: The number of validations without improvement after which to stop. None never
            stops. Default: 20.
        min_delta: The minimum change that is an improvement, in the metric's unit. Default: 0.
        keep_best: Whether to restore the best weights at the end. Default: True.

    Attributes:
        best_metrics: The epoch and the logged metrics of the best validation.
        best_weights: The state dict of that validation, on the CPU. Empty without `keep_best`.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: str | None = None,
        patience: int | None = 20,
        min_delta: float = 0.0,
        keep_best: bool = True,
    ) -> None:
        self._requested_monitor = monitor
        self._requested_mode = mode
        self._requested_min_delta = min_delta
        self.keep_best = keep_best
        self._initialize_state(
            monitor or "", mode or "min", UNLIMITED_PATIENCE if patience is None else patience
        )

    def _initialize_state(self, monitor: str, mode: str, patience: int) -> None:
        super().__init__(
            monitor, self._requested_min_delta, patience, mode=mode, check_on_train_epoch_end=False
        )
        self.best_metrics: dict[str, float] = {}
        self.best_weights: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        module_monitor = getattr(pl_module, "monitor", None)
        monitor = self._requested_monitor or module_monitor
        mode = self._requested_mode or (
            getattr(pl_module, "mode", None) if monitor == module_monitor else None
        )
        if not monitor or not mode:
            raise UserError(
                "EarlyStopping: give both monitor and mode (min or max), as the module has no "
                f"default for them. Got monitor={monitor} and mode={mode}.",
                key="mode" if monitor else "monitor",
            )
        self._initialize_state(monitor, mode, self.patience)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.wait_count >= self.patience:
            trainer.should_stop = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # which, unlike max_steps alone, validates once more

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
        if self.monitor not in metrics:
            raise UserError(
                f"The monitored metric {self.monitor} was not logged in validation, which gave "
                f"{format_truncated_list(metrics) or 'nothing'}.",
                key="monitor",
            )
        if not math.isfinite(metrics[self.monitor]):
            raise RunError(
                f"{self.monitor} is not finite in epoch {trainer.current_epoch}. Lower the "
                "learning rate, and check that the validation surgeries have labels."
            )
        super().on_validation_end(trainer, pl_module)
        if self.wait_count == 0:
            self.best_metrics = metrics | {"epoch": trainer.current_epoch}
            if self.keep_best:
                state = pl_module.state_dict()
                self.best_weights = {key: state[key].to("cpu", copy=True) for key in state}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_weights:
            pl_module.load_state_dict(self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "wait_count": self.wait_count,
            "best_metrics": self.best_metrics,
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.wait_count = state_dict["wait_count"]
        self.best_metrics = state_dict["best_metrics"]
        self.best_weights = state_dict["best_weights"]
        if self.monitor in self.best_metrics:
            self.best_score = torch.tensor(self.best_metrics[self.monitor])
