import threading

import pytest
import torch

from constant_gradient_module import ConstantGradientModule
from lapsight.callbacks import Checkpoints, preemption_checkpoint
from lapsight.callbacks.preemption_checkpoint import AtomicCheckpointIO


@pytest.mark.parametrize(("interval_s", "expected"), [(60, [0, 4]), (0, [0, 1, 2, 3, 4])])
def test_short_epochs_are_not_all_saved(tmp_path, monkeypatch, interval_s, expected):
    monkeypatch.setattr(preemption_checkpoint, "MIN_SAVE_INTERVAL_S", interval_s)
    module, saved_epochs = ConstantGradientModule(), []
    module.on_save_checkpoint = lambda checkpoint: saved_epochs.append(checkpoint["epoch"])
    module.fit(5, callbacks=[Checkpoints(tmp_path / "a.ckpt")], enable_checkpointing=True)
    assert saved_epochs == expected


def test_training_continues_during_write_and_fit_waits_for_it(tmp_path, monkeypatch):
    write_bytes, next_epoch_started = preemption_checkpoint.write_bytes, threading.Event()

    def write_in_next_epoch(*arguments):
        assert next_epoch_started.wait(20)
        write_bytes(*arguments)

    monkeypatch.setattr(preemption_checkpoint, "write_bytes", write_in_next_epoch)
    module, path = ConstantGradientModule(), tmp_path / "a.ckpt"
    module.on_train_epoch_start = lambda: module.current_epoch and next_epoch_started.set()
    options = {"plugins": [AtomicCheckpointIO()], "enable_checkpointing": True}
    module.fit(2, callbacks=[Checkpoints(path)], **options)
    assert torch.load(path)["epoch"] == 1


def test_failed_background_write_fails_fit(tmp_path):
    (tmp_path / "file").touch()
    options = {"plugins": [AtomicCheckpointIO()], "enable_checkpointing": True}
    with pytest.raises(OSError, match="file"):
        ConstantGradientModule().fit(1, callbacks=[Checkpoints(tmp_path / "file/a")], **options)
