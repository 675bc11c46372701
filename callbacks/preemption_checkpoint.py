"""Checkpoints that survive preemption, and are never saved after a non-finite loss."""

import io
import math
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..core.errors import RunError, SignalInterrupt
from ..core.files import write_bytes
from ..core.lightning_internals import disable_sigterm_broadcast
from .module_access import get_step_loss

SAVE_INTERVAL_S = 600
MIN_SAVE_INTERVAL_S = 60
LOSS_CHECK_INTERVAL_BATCHES = 50
POLL_INTERVAL_S = 2.0
"""The approximate time between the collective operations in which ranks agree to save or stop."""


def _serialize(value: Any) -> bytes:
    """Serialize in memory, so that a full disk raises OSError rather than a torch error."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def save_tensors(value: Any, path: Path) -> None:
    write_bytes(path, _serialize(value))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Checkpoint I/O that writes next to the file and renames it.

    Lightning's default copies from the temporary directory, which is not atomic. With the storage
    option `background`, a thread writes the file, and the next save or `teardown` waits for it.
    """

    _pending_write: Future[None] | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        self.teardown()
        executor = ThreadPoolExecutor(1)
        self._pending_write = executor.submit(write_bytes, Path(path), _serialize(checkpoint))
        executor.shutdown(wait=False)
        if storage_options != "background":
            self.teardown()

    def teardown(self) -> None:
        """Wait for the pending write, and raise its error."""
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()


class Checkpoints(Checkpoint):
    """A checkpoint that is saved periodically, and on SIGTERM or SIGINT.

    It is saved after the first and the last epoch, after other epochs if it is a minute old, and
    within an epoch if it is ten minutes old. A signal only sets a flag, so that all ranks save
    after the same batch and then raise `SignalInterrupt`. A non-finite loss raises `RunError`, and
    that state is never saved.

    Args:
        path: The checkpoint file, which each save replaces.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.signal = 0
        self._stop_signal = 0
        self.saved_at = time.monotonic()
        self.handlers: dict[int, Any] = {}
        self._loss_sum: torch.Tensor | float = 0.0
        self.group: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def record_signal(signal_number: int, frame: object) -> None:
            self.signal = signal_number

        self.signal = 0
        self._stop_signal = 0
        self._loss_sum = 0.0
        self._polled_at, self._polled_step = time.monotonic(), trainer.global_step
        self._next_poll_step = 0
        self._first_epoch: int | None = None
        if threading.current_thread() is threading.main_thread():
            self.handlers = {
                signal_number: signal.signal(signal_number, record_signal)
                for signal_number in (signal.SIGTERM, signal.SIGINT)
            }
        if trainer.world_size > 1:  # on the CPU, so that a reduction never waits for a GPU
            self.group = dist.new_group(backend="gloo")
            disable_sigterm_broadcast(trainer)

    def _reduce_max_across_ranks(self, *numbers: int) -> list[int]:
        if self.group is None:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values.tolist()

    def _restore_signal_handlers(self) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.strategy.checkpoint_io.teardown()
        self._restore_signal_handlers()
        if signal_number := self._reduce_max_across_ranks(self.signal)[0]:
            raise SignalInterrupt(signal_number)
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._restore_signal_handlers()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._loss_sum = self._loss_sum + get_step_loss(outputs)
        if (
            trainer.is_last_batch
            or trainer.should_stop
            or batch_idx % LOSS_CHECK_INTERVAL_BATCHES == 0
        ):
            self._check_loss_is_finite(trainer)
        optimizer_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        should_poll = self.group is None or trainer.global_step >= self._next_poll_step
        if optimizer_stepped and should_poll and not (trainer.is_last_batch or trainer.should_stop):
            self._save_if_requested_or_interrupted(
                time.monotonic() - self.saved_at > SAVE_INTERVAL_S, trainer
            )
            self._raise_if_interrupted()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._first_epoch is None:  # after a resume, that is not epoch 0
            self._first_epoch = trainer.current_epoch
        is_first_or_last = trainer.current_epoch in (
            self._first_epoch,
            (trainer.max_epochs or 0) - 1,
        )
        is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        is_stale = time.monotonic() - self.saved_at >= MIN_SAVE_INTERVAL_S
        self._save_if_requested_or_interrupted(is_first_or_last or is_stopping or is_stale, trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._raise_if_interrupted()  # Lightning has now logged the previous epoch

    def _raise_if_interrupted(self) -> None:
        if self._stop_signal:
            raise SignalInterrupt(self._stop_signal)

    def _check_loss_is_finite(self, trainer: Trainer) -> None:
        """Check the running sum of losses. It is read rarely, as reading synchronizes the GPU."""
        if self._reduce_max_across_ranks(int(not torch.as_tensor(self._loss_sum).isfinite()))[0]:
            raise RunError(
                f"The loss is not finite (NaN) in epoch {trainer.current_epoch}. Lower the "
                "learning rate, or set trainer.precision=32."
            )

    def _save_if_requested_or_interrupted(self, is_requested: bool, trainer: Trainer) -> None:
        now, step = time.monotonic(), trainer.global_step
        step_time_ms = math.ceil(1000 * (now - self._polled_at) / max(1, step - self._polled_step))
        self._stop_signal, should_save, step_time_ms = self._reduce_max_across_ranks(
            self.signal, int(is_requested), step_time_ms
        )
        self._polled_at, self._polled_step = now, step
        self._next_poll_step = step + int(1000 * POLL_INTERVAL_S) // max(1, step_time_ms)
        if self._stop_signal or should_save:
            self._check_loss_is_finite(trainer)
            is_atomic = isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO)
            options = "background" if is_atomic and not self._stop_signal else None
            # Without `weights_only`, it includes the optimizer's state.
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=options)
            self.saved_at = time.monotonic()
