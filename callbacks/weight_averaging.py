"""An exponential moving average of the weights, for validation and as the result of a fit."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..core.lightning_internals import discard_average_model, get_average_model


class WeightAveraging(callbacks.WeightAveraging):
    """Lightning's weight averaging, on the module's device, with a window that grows.

    List it after any `EarlyStopping`, which then stores the averaged weights.

    Args:
        share: The approximate averaging window, as a fraction of the steps so far. Default: 0.2.
    """

    def __init__(self, share: float = 0.2) -> None:
        super().__init__(use_buffers=False)
        self.share = share
        self._parameters: tuple[list[Any], ...] = ()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Move the average, which Lightning copied on the CPU. Its step count stays on the host."""
        average = get_average_model(self).module.to(pl_module.device)
        self._parameters = list(average.parameters()), list(pl_module.parameters())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Update the average in one fused call. Lightning makes several for each parameter."""
        is_new_step = trainer.global_step > self.state_dict()["latest_update_step"]
        if is_new_step and self.should_update(step_idx=trainer.global_step - 1):
            self.load_state_dict({"latest_update_step": trainer.global_step})
            step_count = get_average_model(self).n_averaged
            decay = 1 - 1 / (1 + self.share * int(step_count))
            averages, weights = self._parameters
            get_ema_multi_avg_fn(decay)(averages, weights, step_count)
            step_count += 1

    def _copy_buffers(self, pl_module: LightningModule) -> None:
        """Copy the buffers, such as BatchNorm statistics, before the average is read."""
        if self._parameters:
            buffers = get_average_model(self).module.buffers()
            for average, current in zip(buffers, pl_module.buffers(), strict=True):
                average.copy_(current)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copy_buffers(pl_module)
        super().on_validation_epoch_start(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._copy_buffers(pl_module)
        super().on_save_checkpoint(trainer, pl_module, checkpoint)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copy_buffers(pl_module)
        super().on_train_end(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the averaged weights in the module until `EarlyStopping` has stored them."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Discard the average, so that the module's weights are validated and saved after a fit."""
        discard_average_model(self)
        self._parameters = ()
