"""MAE on short, medium and long surgeries."""

import math
from collections.abc import Sequence

from lightning import Callback, LightningModule, Trainer

from ..core.batches import SequenceInfo
from ..evaluation.duration import compute_mae_by_range, compute_quartiles_s
from .module_access import get_metric_key


class MAEByRange(Callback):
    """A logger of `mae_short_s`, `mae_medium_s` and `mae_long_s` after validation and the test.

    It does nothing for a module that predicts no duration.

    Args:
        quartiles_s: The two durations in seconds that separate the ranges. Default: the first and
            third quartiles of the training surgeries in validation, and of the whole data set in
            the test. With a custom DataLoader, those of the evaluated surgeries.
    """

    def __init__(self, quartiles_s: Sequence[float] | None = None) -> None:
        self.quartiles_s = quartiles_s

    def _log_range_metrics(self, trainer: Trainer, module: LightningModule, split: str) -> None:
        if getattr(module, "metric_name", None) != "mae_s":
            return
        mae_s, durations_s = module.get_submodule("metric").by_surgery()  # pyright: ignore
        reference_durations_s = durations_s
        info = getattr(getattr(trainer, "datamodule", None), "info", None)
        if isinstance(info, SequenceInfo):
            reference_durations_s = (
                info.train_durations_s if split == "val" else info.all_durations_s
            )
        mae_by_range = compute_mae_by_range(
            mae_s, durations_s, self.quartiles_s or compute_quartiles_s(reference_durations_s)
        )
        for name, value in mae_by_range.items():
            if not math.isnan(value):
                module.log(get_metric_key(module, split, name), value, sync_dist=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._log_range_metrics(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_range_metrics(trainer, pl_module, "test")
