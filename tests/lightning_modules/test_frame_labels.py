"""`FrameClassifier` and `AnticipationLSTM` under a plain Trainer."""

import numpy as np
import pytest
import torch
from lightning import Trainer

from lapsight.core.batches import FrameBatch
from lapsight.datamodules import AnticipationDataModule
from lapsight.inference import load
from lapsight.lightning_modules import AnticipationLSTM, FrameClassifier, PhaseCNN
from lapsight.models.temporal.anticipation import AnticipationNet

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
ENCODER = {"encoder": "test_resnet", "size": (32, 32), "pretrained": False}


@pytest.mark.parametrize("has_phases", [False, True])
def test_missing_label_gives_no_gradient(has_phases):
    module = FrameClassifier(["a", "b"], **ENCODER)
    if has_phases:
        module = PhaseCNN(["x", "y"], labels=["a", "b"], label_weight=1, **ENCODER)
    logits = torch.zeros(2, module.spec.outputs, requires_grad=True)
    labels = torch.tensor([[1, np.nan], [0, 1]])
    batch = FrameBatch(torch.zeros(2), torch.tensor([0, 1]), frame_labels=labels)
    module.loss_of(logits, batch).backward()
    expected = torch.tensor([[-1, 0, -1, 1], [1, -1, 1, -1]])[:, : module.spec.outputs]
    assert logits.grad.sign().equal(expected.float())


@pytest.mark.parametrize(("ratio", "expected_min"), [(1, 1), (3, 0.75), (9, 7 / 12)])
def test_decoded_time_minimizes_weighted_error(ratio, expected_min):
    """With a probability of 0.4 the event is within a minute, at a uniformly distributed time."""
    net = AnticipationNet(1, ["a"], [1], "lstm", 2, 1, 0, 1)
    net.set_region_ratios(torch.tensor([[float(ratio)]]))
    probabilities = torch.tensor([0, *[0.4 / 6] * 6, 0.6])
    logits = (probabilities * net.loss_weights[0]).log()  # the optimum of the weighted loss
    assert net.decode_minutes(logits).item() == pytest.approx(expected_min, abs=1e-5)


def test_augmented_targets_follow_augmented_inputs(timelines):
    data = AnticipationDataModule(timelines, steps=None, clock=False, stretch=0.5, refill=0.5)
    batch = next(iter(data.train_dataloader()))
    assert set(batch.duration_s.tolist()) - set(data.info.train_durations_s)
    for inputs, targets in zip(batch.inputs, batch.time_to_event_s, strict=True):
        start_s = int(inputs[:, 1].argmax())
        assert targets[: start_s + 1, 0].tolist() == list(range(start_s, -1, -1))


def test_checkpoint_predicts_as_trainer(timelines, tmp_path):
    data = AnticipationDataModule(timelines, horizons_min=[1], targets=["closure"])
    module = AnticipationLSTM.for_data(data, hidden=4)
    trainer = Trainer(max_epochs=2, accelerator="cpu", **QUIET)
    trainer.fit(module, data)
    (scores,) = trainer.test(module, data, verbose=False)
    assert scores["test/wmae"] == pytest.approx(scores["test/phases/wmae_1min"])
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    expected = trainer.predict(AnticipationLSTM.load_from_checkpoint(tmp_path / "model.ckpt"), data)
    rows = data.data.build_annotation_features(expected[0][0].name, data.info.classes)
    actual = [r.columns["closure_1min"] for r in load(tmp_path / "model.ckpt").whole_features(rows)]
    np.testing.assert_allclose(actual, expected[0][0].minutes.ravel(), atol=1e-3)
