"""A callback that times the epochs of any Trainer."""

import time

import torch
from lightning import Callback


class EpochTimer(Callback):
    """Appends the time and the peak GPU MiB to `path`, at each epoch's start and the fit's end."""

    def __init__(self, path):
        self.path = path

    def on_train_epoch_start(self, trainer, pl_module):
        peak_mib = 0
        if pl_module.on_gpu:
            torch.cuda.synchronize()
            peak_mib = torch.cuda.max_memory_reserved() / 2**20
        with open(self.path, "a") as file:  # noqa: PTH123
            print(time.perf_counter(), peak_mib, file=file)

    on_train_end = on_train_epoch_start
