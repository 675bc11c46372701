"""A fit's metrics by epoch."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..core.files import write_json


class History(Callback):
    """A record of each epoch's metrics. It is checkpointed, so a resumed fit has all epochs.

    Args:
        file: A JSON file to which rank 0 writes `rows` after each epoch. Default: none.

    Attributes:
        rows: For each epoch, its index and its logged metrics. Only validated epochs have keys
            that start with `val`.
    """

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        self.rows: list[dict[str, float]] = []
        self.validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validated = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
        if not self.validated:  # Lightning still holds an earlier epoch's validation metrics
            metrics = {key: value for key, value in metrics.items() if not key.startswith("val")}
        self.rows.append({"epoch": trainer.current_epoch} | metrics)
        self.validated = False
        if self.file and trainer.is_global_zero:
            write_json(self.file, self.rows)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
