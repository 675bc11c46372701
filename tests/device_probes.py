"""Callbacks that record, on a CPU, what would block the host on a GPU."""

import json
import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
from lightning import Callback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lapsight.callbacks import preemption_checkpoint

BLOCKING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
HOST_COPIES = {"tolist", "numpy", "cpu", "__array__"}


def is_in_data_loader():
    return any("utils/data" in frame.filename for frame in traceback.extract_stack())


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self, probe):
        super().__init__()
        self.probe = probe

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        has_mask = name in ("index", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if name == "allreduce_" and args[0][0].is_floating_point() and args[0][0].numel() > 100:
            self.probe.counts["gradient buckets"] = 1
        elif function.namespace == "c10d":
            self.probe.counts[name] += 1
        elif has_mask or name in BLOCKING_OPERATORS:
            self.probe.record_blocking_call(name, args[0])
        return function(*args, **kwargs or {})


class _HostCopyRecorder(TorchFunctionMode):
    def __init__(self, probe):
        super().__init__()
        self.probe = probe

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in HOST_COPIES:
            self.probe.record_blocking_call(function.__name__, args[0])
        return function(*args, **kwargs or {})


class StepProbe(Callback):
    """Appends a JSON line of the blocking calls and the collectives of each step to `path`.

    A training step spans from one batch's start to the next, so it includes every callback and
    the augmentation. An epoch's first step, which checks the loss, and its last are left out.
    """

    def __init__(self, path):
        self.path = Path(path)
        self.exit_stack = None

    def setup(self, trainer, pl_module, stage):
        if trainer.world_size > 1:  # in a process of its own, where recording makes steps slow
            preemption_checkpoint.POLL_INTERVAL_S = 1e6
            StepProbe.__module__ = "lapsight.probe"  # a custom callback might freeze layers

    def record_blocking_call(self, name, tensor):
        if tensor is not self.host_counter and not is_in_data_loader():
            caller = next(
                f for f in traceback.extract_stack()[-4::-1] if "torch/" not in f.filename
            )
            self.counts[f"{name} at {caller.filename}:{caller.lineno}"] += 1

    def start_step(self, trainer):
        averages = [getattr(callback, "_average_model", None) for callback in trainer.callbacks]
        self.host_counter = next((average.n_averaged for average in averages if average), None)
        self.counts, self.exit_stack = Counter(), ExitStack()
        self.exit_stack.enter_context(_HostCopyRecorder(self))
        self.exit_stack.enter_context(_OperatorRecorder(self))

    def end_step(self, trainer, subset):
        if self.exit_stack:
            self.exit_stack.close()
            self.exit_stack = None
            row = {"module": type(trainer.lightning_module).__name__, "subset": subset}
            if trainer.is_global_zero:
                with self.path.open("a") as file:
                    print(json.dumps(row | {"counts": self.counts}), file=file)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.end_step(trainer, "train")
        if batch_idx > 0 and not trainer.is_last_batch:
            self.start_step(trainer)

    def on_validation_batch_start(self, trainer, *args):
        self.start_step(trainer)

    def on_validation_batch_end(self, trainer, *args):
        self.end_step(trainer, "val")
