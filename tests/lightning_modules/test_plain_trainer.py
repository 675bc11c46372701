"""Modules and DataModules under a plain Trainer."""

import shutil
import subprocess
import sys

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, TensorDataset

from constant_gradient_module import create_quiet_trainer
from helpers import TINY_OVERRIDES, read_csv_rows, read_metrics, train_recipe, write_text_file
from lapsight.callbacks import MAEByRange
from lapsight.core.errors import UserError
from lapsight.datamodules import AnatomyDataModule, FrameDataModule, SequenceDataModule
from lapsight.lightning_modules import ImageIoU, MultiDecoderSeg, PhaseCNN, SequenceLSTM
from lapsight.sources.splits.files import read_split

UNTRAINED = {"encoder": "test_resnet", "pretrained": False}
SIZE = (32, 32)


@pytest.fixture(params=["rsd", "phase", "quantiles", "frames", "masks"])
def module_and_data(request, videos, masks):
    if request.param == "frames":
        data = FrameDataModule(videos, size=SIZE)
        return PhaseCNN.for_data(data, **UNTRAINED), data
    if request.param == "masks":
        data = AnatomyDataModule(masks, size=SIZE)
        return MultiDecoderSeg.for_data(data, **UNTRAINED), data
    data = SequenceDataModule(videos, steps=5)
    return SequenceLSTM.for_data(data, head=request.param, hidden=4), data


def compute_test_metrics(module, data, **options):
    return create_quiet_trainer(**options).test(module, data, verbose=False)[0]


def test_checkpoint_round_trip_preserves_hparams_and_metrics(module_and_data, tmp_path):
    module, data = module_and_data
    trainer = create_quiet_trainer(max_epochs=1, callbacks=[MAEByRange()])
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = type(module).load_from_checkpoint(tmp_path / "a.ckpt")
    assert loaded.hparams == module.hparams
    assert compute_test_metrics(loaded, data) == pytest.approx(
        compute_test_metrics(module, data), nan_ok=True
    )
    assert f"test/{module.metric_name}" in compute_test_metrics(loaded, data)


def test_predict_covers_test_surgeries(module_and_data):
    module, data = module_and_data
    batches = create_quiet_trainer().predict(module, data)
    if isinstance(module, SequenceLSTM):
        predictions = [prediction for batch in batches for prediction in batch]
        assert tuple(prediction.name for prediction in predictions) == data.fold.test
        values = (
            predictions[0].phase_logits
            if predictions[0].remaining_s is None
            else predictions[0].remaining_s
        )
        assert len(values) == len(data.test_source.timelines[0].phases)
    else:
        assert sum(len(batch.names) for batch in batches) == len(data.test_source)


def load_run_weights(run_directory, name, module):
    module.net.load_state_dict(
        torch.load(run_directory / f"models/fold0/{name}.pt", weights_only=True)
    )
    return module


def test_split_and_duration_metrics_match_pipeline(timelines, tmp_path):
    """The network steps several seconds at a time, and its output is smoothed."""
    settings = [
        *TINY_OVERRIDES,
        "forecast.members=2",
        "forecast.steps=100",
        "forecast.in_turn=false",
    ]
    run_directory = train_recipe("rsd-labels", timelines, tmp_path, *settings)
    for name, head, members in (("time-lstm", "rsd", 1), ("forecast", "quantiles", 2)):
        data = SequenceDataModule(timelines, members=members)
        assert [data.fold] == read_split(run_directory / "splits.csv")
        assert data.info.input_spec.stride_s > 1
        module = SequenceLSTM.for_data(data, head, hidden=32 * members, name=name)
        metrics = compute_test_metrics(
            load_run_weights(run_directory, name, module), data, callbacks=[MAEByRange()]
        )
        assert len(metrics) > 1
        assert metrics == pytest.approx(
            {key: read_metrics(run_directory)[key] for key in metrics}, abs=0.01
        )


def test_accuracy_matches_pipeline(trained, videos):
    run_directory = trained("phase-cnn")
    data = FrameDataModule(videos, size=SIZE)
    module = load_run_weights(
        run_directory, "phase-cnn", PhaseCNN.for_data(data, **UNTRAINED, norm="batch")
    )
    assert compute_test_metrics(module, data)["test/accuracy"] == pytest.approx(
        read_metrics(run_directory)["test/phase/accuracy"]
    )


def test_iou_matches_pipeline(trained, masks, tmp_path):
    source_run = trained("anatomy")
    settings = ["data.classes=[liver,tool]", "seg.tidy=false", "seg.lr=1e-30", "seg.presence=0"]
    run_directory = train_recipe(
        "anatomy", masks, tmp_path, *TINY_OVERRIDES, *settings, f"model.init_from={source_run}"
    )
    data = AnatomyDataModule(masks, size=SIZE, classes=["liver", "tool"])
    module = load_run_weights(run_directory, "seg", MultiDecoderSeg.for_data(data, **UNTRAINED))
    assert compute_test_metrics(module, data)["test/iou"] == pytest.approx(
        read_metrics(run_directory)["test/iou"]
    )
    assert len(read_csv_rows(run_directory / "tables/per_image.csv")) == 2 * len(data.test_source)


def test_false_alarm_rate_counts_only_classes_known_to_be_absent():
    metric = ImageIoU(2)
    predicted = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1]])
    target = torch.tensor([[0] * 4, [0] * 4, [0] * 4, [-1] * 4, [1, 0, 0, 0]])
    metric.update(predicted.bool()[:, None], target[:, None], torch.tensor([0, 0, 1, 1, 1]))
    assert metric.compute_false_alarm_rate([0.3, 0.6]) == pytest.approx(1 / 3)


def test_iou_ignores_unknown_pixels_and_absent_classes():
    metric = ImageIoU(3)
    predicted = torch.tensor([[[1, 1, 1, 0]], [[1, 1, 1, 1]], [[1, 0, 0, 0]]]).bool()
    target = torch.tensor([[[1, 0, -1, 1]], [[0, 0, 0, 0]], [[1, 0, 0, 0]]])
    assert metric(predicted, target, torch.tensor([0, 0, 1])).item() == pytest.approx(2 / 3)
    assert metric.by_class() == pytest.approx([1 / 3, 1, float("nan")], nan_ok=True)


def test_modules_learn_from_custom_loader():
    torch.manual_seed(0)
    phases = torch.arange(8) % 2
    images = (200 * phases[:, None, None, None] + torch.randint(50, (8, *SIZE, 3))).byte()
    images[..., 0] = 255 - images[..., 0]
    labels = phases[:, None, None].expand(-1, *SIZE)
    for module, dataset, key in (
        (PhaseCNN("ab", size=SIZE, **UNTRAINED), TensorDataset(images, phases), "accuracy"),
        (MultiDecoderSeg("a", size=SIZE, **UNTRAINED), TensorDataset(images, labels), "iou"),
        (
            SequenceLSTM(1, "phase", classes="ab", hidden=4, lr=0.1),
            [{"inputs": phases[:, None] * 9.0, "phases": phases}],
            "accuracy",
        ),
    ):
        loader = DataLoader(dataset, batch_size=8)
        create_quiet_trainer(max_epochs=30, limit_val_batches=0).fit(module, loader)
        assert compute_test_metrics(module, loader)[f"test/{key}"] > 0.9


def test_phase_cnn_rejects_channels_first_images():
    with pytest.raises(UserError, match=r"\[2, 3, 32, 32\]. Give \[B, H, W, 3\]"):
        PhaseCNN("ab", **UNTRAINED)(torch.zeros(2, 3, 32, 32))


def test_module_requires_matching_datamodule_arguments(videos, timelines):
    data = SequenceDataModule(timelines)
    module = SequenceLSTM.for_data(data, hidden=4)
    with pytest.raises(UserError, match="made for inputs=14, and the DataModule gives"):
        compute_test_metrics(module, SequenceDataModule(videos))
    with pytest.raises(UserError, match="made for input_spec"):
        compute_test_metrics(module, SequenceDataModule(timelines, median_s=900))
    training_arguments = {
        "classes": module.hparams.classes,
        "median_s": module.hparams.input_spec["unit_s"],
    }
    assert (
        compute_test_metrics(module, SequenceDataModule(videos, **training_arguments))["test/mae_s"]
        > 0
    )


def test_datamodule_rejects_duplicate_across_subsets(videos, tmp_path):
    root = shutil.copytree(videos, tmp_path / "data")
    for path in root.glob("*/video01*"):
        shutil.copy(path, path.with_name(path.name.replace("01", "03")))
    split_file = write_text_file(
        tmp_path / "s.csv", "video,split\nvideo01,train\nvideo02,val\nvideo03,test\n"
    )
    with pytest.raises(UserError, match="would leak"):
        FrameDataModule(root, size=SIZE, split_file=split_file).setup("fit")


def test_datamodule_requires_fold_index_for_several_folds(videos, tmp_path):
    rows = "0,video01,train\n0,video02,val\n0,video03,test\n1,video03,train\n1,video02,val\n"
    split_file = write_text_file(tmp_path / "s.csv", f"fold,video,split\n{rows}1,video01,test\n")
    with pytest.raises(UserError, match="has the folds 0 to 1") as raised:
        SequenceDataModule(videos, split_file=split_file).setup("fit")
    assert raised.value.key == "fold"
    assert SequenceDataModule(videos, split_file=split_file, fold=1).fold.test == ("video01",)


def save_checkpoint(module, path):
    trainer = create_quiet_trainer()
    trainer.strategy.connect(module)
    trainer.save_checkpoint(path)
    return path


def test_load_from_checkpoint_skips_pretrained_weights(tmp_path):
    """The initial weights file no longer exists."""
    torch.save(PhaseCNN("ab", **UNTRAINED, norm="batch").state_dict(), tmp_path / "first.pth")
    module = PhaseCNN("ab", "test_resnet", weights=tmp_path / "first.pth")
    (tmp_path / "first.pth").unlink()
    loaded = PhaseCNN.load_from_checkpoint(save_checkpoint(module, tmp_path / "a.ckpt"))
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    assert (loaded.hparams.pretrained, loaded.hparams.norm) == (False, "frozen")


def test_load_from_checkpoint_requires_allow_import(tmp_path, monkeypatch):
    write_text_file(tmp_path / "elsewhere.py", "from custom_components import Stateless")
    monkeypatch.syspath_prepend(tmp_path)
    path = save_checkpoint(
        SequenceLSTM(1, unit_s=1, backbone="elsewhere:Stateless"), tmp_path / "a.ckpt"
    )
    del sys.modules["elsewhere"]
    with pytest.raises(UserError, match="allow_import"):
        SequenceLSTM.load_from_checkpoint(path)
    assert "elsewhere" not in sys.modules
    assert SequenceLSTM.load_from_checkpoint(path, allow_import=["elsewhere"]).net.state_size == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
@pytest.mark.slow
def test_loader_workers_do_not_rerun_script(timelines, tmp_path):
    code = f"""
from lapsight.datamodules import SequenceDataModule
print("started")
next(iter(SequenceDataModule({str(timelines)!r}, workers=1).train_dataloader()))
"""
    script = write_text_file(tmp_path / "script.py", code)
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (process.returncode, process.stdout.count("started")) == (0, 1), process.stderr


def test_checkpoint_loads_when_arguments_are_omegaconf_containers(masks, tmp_path):
    config = OmegaConf.create({"classes": ["liver"], "size": SIZE, "loss": {"name": "dice"}})
    data = AnatomyDataModule(masks, config.size, classes=config.classes)
    trainer = create_quiet_trainer(max_steps=1)
    trainer.fit(MultiDecoderSeg(**config, **UNTRAINED), data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert MultiDecoderSeg.load_from_checkpoint(tmp_path / "last.ckpt").classes == ["liver"]
