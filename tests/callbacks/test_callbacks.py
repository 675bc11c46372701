"""Each callback under a plain Trainer."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from constant_gradient_module import ConstantGradientModule, create_quiet_trainer
from helpers import read_csv_rows
from lapsight.callbacks import (
    EarlyStopping,
    FitProgress,
    GradientClipping,
    History,
    MAEByRange,
    StepMonitor,
    WeightAveraging,
)
from lapsight.core import progress
from lapsight.core.errors import RunError, UserError
from lapsight.lightning_modules import SequenceLSTM

SGD = {"lr": 1, "optimiser": "sgd"}
"""`head` is then -3 times the number of steps."""


@pytest.mark.parametrize(
    ("callback", "gradient"),
    [
        (GradientClipping(), [0.6, 0.8]),
        (GradientClipping(10), [3, 4]),
        (GradientClipping(0), [3, 4]),
        (GradientClipping(3.5, "value"), [3, 3.5]),
    ],
)
def test_gradient_clipping_clips_and_logs_norm(callback, gradient):
    module = ConstantGradientModule()
    trainer = module.fit(1, callbacks=[callback])
    assert module.gradients == [pytest.approx(gradient, abs=1e-5)]
    assert trainer.callback_metrics["train/grad_norm"] == 5


def test_early_stopping_restores_best_weights_ignoring_sanity_check():
    module = ConstantGradientModule(errors=[0, 5, 3, 4, 4, 1], **SGD)
    trainer = module.fit(9, callbacks=[EarlyStopping(patience=2)], num_sanity_val_steps=1)
    assert trainer.global_step == 4
    assert module.head.item() == -3 * 2


@pytest.mark.parametrize(("errors", "expected"), [([9, 3, 2, 1], -6), ([9, 2, 1, 3], -4.5)])
def test_early_stopping_restores_averaged_weights(errors, expected, tmp_path):
    module = ConstantGradientModule(errors=errors, **SGD)
    trainer = module.fit(3, callbacks=[EarlyStopping(), WeightAveraging(1)], num_sanity_val_steps=0)
    trainer.save_checkpoint(tmp_path / "best.ckpt")
    saved_head = torch.load(tmp_path / "best.ckpt", weights_only=True)["state_dict"]["head"]
    assert module.head.item() == saved_head.item() == pytest.approx(expected)


def test_early_stopping_keeps_last_weights_without_validation():
    module = ConstantGradientModule(errors=[0, 5, 5], **SGD)
    module.fit(2, callbacks=[EarlyStopping()], num_sanity_val_steps=1, check_val_every_n_epoch=3)
    assert module.head.item() == -3 * 2


def test_early_stopping_resets_between_fits():
    early_stopping = EarlyStopping()
    ConstantGradientModule(errors=[0, 1, 2], **SGD).fit(2, callbacks=[early_stopping])
    second_module = ConstantGradientModule(errors=[0, 9, 8], **SGD)
    second_module.fit(2, callbacks=[early_stopping])
    assert second_module.head.item() == -3 * 2


@pytest.mark.parametrize(("patience", "step_count", "best_step"), [(1, 2, 1), (2, 3, 1), (3, 5, 4)])
def test_early_stopping_uses_new_patience_on_resume(tmp_path, patience, step_count, best_step):
    errors = [0, 3, 4, 4, 1, 2]
    first_trainer = ConstantGradientModule(errors, **SGD).fit(
        5, callbacks=[EarlyStopping(patience=1)]
    )
    first_trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    module = ConstantGradientModule(errors, **SGD)
    early_stopping = EarlyStopping(patience=patience)
    trainer = module.fit(5, ckpt_path=tmp_path / "stopped.ckpt", callbacks=[early_stopping])
    assert trainer.global_step == step_count
    assert early_stopping.best_metrics["val/mae_s"] == errors[best_step]


def test_early_stopping_rejects_non_finite_metric():
    with pytest.raises(RunError, match="val/mae_s is not finite in epoch 1"):
        ConstantGradientModule(errors=[0, 1, math.nan]).fit(2, callbacks=[EarlyStopping()])


def test_early_stopping_requires_mode_for_custom_monitor():
    with pytest.raises(UserError, match="give both monitor and mode") as raised:
        ConstantGradientModule(errors=[0, 1]).fit(1, callbacks=[EarlyStopping("val/other")])
    assert raised.value.key == "mode"


def test_history_omits_metrics_of_unvalidated_epochs():
    history = History()
    ConstantGradientModule(errors=[9, 8, 7, 6]).fit(
        3, callbacks=[history], check_val_every_n_epoch=2
    )
    assert [row.get("val/mae_s") for row in history.rows] == [None, 7, None]


def test_mae_by_range_logs_each_duration_range():
    """The module always predicts 0 s, so a surgery of T seconds has an MAE of (T + 1) / 2."""
    module = SequenceLSTM(1, unit_s=1e-9, hidden=1)
    surgeries = [
        (torch.zeros(duration_s, 1), torch.arange(duration_s, 0.0, -1))
        for duration_s in (3, 5, 7, 9, 11)
    ]
    trainer = create_quiet_trainer(callbacks=[MAEByRange((5, 9))])
    (metrics,) = trainer.test(module, DataLoader(surgeries), verbose=False)
    expected = {"mae_s": 4, "mae_short_s": 2.5, "mae_medium_s": 4.5, "mae_long_s": 6}
    assert metrics == pytest.approx({f"test/{key}": value for key, value in expected.items()})


def test_progress_counts_batches_of_any_loader(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    ConstantGradientModule(errors=[1] * 7).fit(
        2, 3, callbacks=[FitProgress("Mine")], enable_progress_bar=True
    )
    assert "Mine (val/mae_s 1 after epoch 1): 6 of 6 batches" in capsys.readouterr().err


def test_step_monitor_logs_after_mid_epoch_resume(tmp_path):
    model_checkpoint = ModelCheckpoint(tmp_path, "within", every_n_train_steps=2)
    ConstantGradientModule().fit(
        1, batch_count=3, callbacks=[model_checkpoint], enable_checkpointing=True
    )
    logger = CSVLogger(tmp_path, version=0)
    ConstantGradientModule().fit(
        1, 3, tmp_path / "within.ckpt", callbacks=[StepMonitor()], logger=logger
    )
    (row,) = read_csv_rows(tmp_path / "lightning_logs/version_0/metrics.csv")
    assert row["step"] == "3"
    assert float(row["train/items_per_s"]) > 0
