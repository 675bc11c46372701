"""A custom callback: `callbacks.timer=epoch_timer:EpochTimer`."""

import time

from lightning import Callback


class EpochTimer(Callback):
    """Callback that logs each epoch's duration to W&B and `tables/history.csv`."""

    def on_train_start(self, trainer, pl_module):
        self.start_time = time.monotonic()

    def on_train_epoch_end(self, trainer, pl_module):
        now = time.monotonic()
        pl_module.log("train/epoch_s", now - self.start_time, sync_dist=True)
        self.start_time = now
