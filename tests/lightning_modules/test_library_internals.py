"""The private library APIs in core/lightning_internals.py still behave as lapsight assumes."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, ddp
from torchmetrics import SumMetric

from constant_gradient_module import ConstantGradientModule
from lapsight.core.lightning_internals import (
    discard_average_model,
    get_processed_batch_count,
    is_attached_to_trainer,
    is_metric_synced,
    set_ddp_defaults,
)


def test_processed_batch_count_spans_epochs_and_accumulation():
    counts = []
    recorder = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: counts.append(get_processed_batch_count(trainer))
    )
    ConstantGradientModule().fit(2, 3, callbacks=[recorder], accumulate_grad_batches=2)
    assert counts == [1, 2, 3, 4, 5, 6]


def test_processed_batch_count_is_restored_on_resume(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, "mid_epoch", every_n_train_steps=2)
    ConstantGradientModule().fit(1, 3, callbacks=[checkpoint], enable_checkpointing=True)
    counts = []
    recorder = LambdaCallback(
        on_train_start=lambda trainer, _: counts.append(get_processed_batch_count(trainer))
    )
    ConstantGradientModule().fit(1, 3, tmp_path / "mid_epoch.ckpt", callbacks=[recorder])
    assert counts == [2]


def test_trainer_attachment_is_detected():
    module = ConstantGradientModule()
    assert not is_attached_to_trainer(module)
    module.fit(1)
    assert is_attached_to_trainer(module)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"find_unused_parameters": False}, False)]
)
def test_unused_parameter_detection_is_passed_to_ddp_as_default(options, expected, monkeypatch):
    ddp_arguments = {}
    monkeypatch.setattr(
        ddp, "DistributedDataParallel", lambda **kwargs: ddp_arguments.update(kwargs)
    )
    strategy = DDPStrategy(parallel_devices=[torch.device("cpu")], **options)
    monkeypatch.setattr(strategy, "determine_ddp_device_ids", lambda: None)
    set_ddp_defaults(strategy, find_unused_parameters=True)
    strategy._setup_model(torch.nn.Linear(1, 1))
    assert ddp_arguments["find_unused_parameters"] is expected


def test_metric_is_synced_only_within_sync_context():
    metric = SumMetric(
        dist_sync_fn=lambda tensor, group: [tensor, tensor], distributed_available_fn=lambda: True
    )
    metric.update(1.0)
    assert not is_metric_synced(metric)
    with metric.sync_context(dist_sync_fn=metric.dist_sync_fn):
        assert is_metric_synced(metric)
    assert not is_metric_synced(metric)


def test_discarded_average_is_not_saved_in_checkpoint(tmp_path):
    module = ConstantGradientModule()
    averaging = WeightAveraging()
    trainer = module.fit(2, callbacks=[averaging])
    torch.nn.init.constant_(module.head, 7)

    def get_saved_head():
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]["head"].item()

    assert get_saved_head() != 7
    discard_average_model(averaging)
    assert get_saved_head() == 7
