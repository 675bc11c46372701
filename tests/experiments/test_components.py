"""Custom components and Lightning Trainer arguments, from training to prediction."""

import importlib
import json
import sys

import numpy as np
import pytest

from helpers import (
    TINY_OVERRIDES,
    assert_same_rows,
    read_csv_rows,
    read_directory_contents,
    read_metrics,
    run_cli,
    train_recipe,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.inference import load

LSTM_SETTINGS = [*TINY_OVERRIDES, "methods=[time-lstm]", "time_lstm.hidden=4"]


@pytest.mark.parametrize(
    ("recipe", "setting", "message"),
    [
        ("rsd", "forecast.backbone=gru", "forecast.backbone=gru: unknown name.*module:Class"),
        ("rsd", "forecast.backbone=nowhere:GRU", "cannot be imported.*PYTHONPATH"),
        ("rsd", "forecast.backbone=torch.nn:GRU", "not a subclass of TemporalBackbone"),
        ("rsd", "forecast.backbone=custom_components:OneStepLookahead", "looks ahead"),
        ("rsd", "forecast.backbone.args.cells=2", "unexpected keyword argument 'cells'"),
        ("rsd", "forecast.schedule=cosin", "forecast.schedule=cosin.*Did you mean cosine"),
        (
            "rsd",
            "forecast.loss=custom_components:ConstantPhaseLoss",
            "not a subclass of DurationLoss",
        ),
        ("rsd", "forecast.backbone=tecno", "only recognizes phases"),
        ("rsd", "cnn.loss=dice", "cnn.loss=dice: unknown name"),
        ("rsd", "cnn.augment.transform=a:B", "cnn.augment.transform=a:B: cannot be imported"),
        ("rsd", "model.encoder=inception_v3", "Kernel size"),
        (
            "rsd",
            "callbacks.a=custom_components:Blackout",
            "callbacks.a=.*not a subclass of Callback",
        ),
        ("rsd", "loggers.a=lightning.pytorch.loggers:Logger", "loggers.a=.*cannot be built"),
        ("rsd", "trainer.val_check_interval=1.5", "Lightning rejects"),
        ("anatomy", "seg.loss=custom_components:ConstantMaskLoss", "missing a required argument"),
        ("anatomy", "seg.loss={name: focal, args: {gama: 2}}", "seg.loss=focal.*gama"),
        ("anatomy", "seg.decoder=unet3", "seg.decoder=unet3.*Did you mean unet"),
    ],
)
def test_invalid_component_is_rejected_before_data_is_read(tmp_path, recipe, setting, message):
    with pytest.raises(UserError, match=message):
        run_cli("prepare", recipe, f"data.root={tmp_path}", *TINY_OVERRIDES, setting)


def test_pretrained_rejects_encoder_without_weights(tmp_path):
    for encoder, message in (
        ("custom_components:SmallEncoder", "random"),
        ("resnet200", "has none"),
    ):
        with pytest.raises(UserError, match=message):
            run_cli("prepare", "rsd", f"data.root={tmp_path}", f"model.encoder={encoder}")


@pytest.mark.slow
def test_custom_image_components_train_and_export_standalone_bundle(masks, tmp_path):
    settings = [
        "data.format=custom_components:NumberedImages",
        "model.encoder={name: 'custom_components:SmallEncoder', args: {channels: 12}}",
        "seg.decoder=custom_components:FinestMapDecoder",
        "seg.loss={name: 'custom_components:ConstantMaskLoss', args: {value: 5}}",
        "seg.presence=0",
        "seg.augment={transform: 'custom_components:Blackout', colour: 0}",
        "callbacks.mine=custom_components:BrightnessLogger",
        "loggers.csv=lightning.pytorch.loggers:CSVLogger",
    ]
    run = train_recipe("anatomy", masks, tmp_path / "run", *TINY_OVERRIDES, *settings)
    first_epoch = read_csv_rows(run / "tables/history.csv")[0]
    assert (float(first_epoch["train/seg/loss"]), float(first_epoch["train/brightest"])) == (5, 0)
    assert "val/iou" in next(run.glob("logs/fold0/seg/**/metrics.csv")).read_text()
    with pytest.raises(UserError, match="--allow-import custom_components"):
        run_cli("export", run, "--out", tmp_path / "bundle")
    run_cli("export", run, "--out", tmp_path / "bundle", "--allow-import", "custom_components")
    assert "channels" not in (tmp_path / "bundle/manifest.json").read_text()
    frame = np.zeros((40, 48, 3), np.uint8)
    assert load(tmp_path / "bundle").push(frame).masks.keys() == {"liver", "tool"}


def test_custom_format_rejects_image_name_outside_run(masks, tmp_path):
    format_setting = "data.format={name: 'custom_components:NumberedImages', args: {prefix: ../}}"
    with pytest.raises(UserError, match="is not a valid file name"):
        train_recipe("anatomy", masks, tmp_path, *TINY_OVERRIDES, format_setting)


@pytest.mark.parametrize(
    ("decoder", "encoder", "loss"),
    [
        ("unet", "test_vit", "jaccard"),
        ("fpn", "pvt_v2_b0", "tversky"),
        ("upernet", "test_resnet", "lovasz"),
        ("segformer", "test_convnext", "focal"),
        ("deeplabv3plus", "test_resnet", "dice"),
    ],
)
@pytest.mark.slow
def test_smp_decoders_and_losses_train_and_export(masks, tmp_path, decoder, encoder, loss):
    component_settings = [f"seg.decoder={decoder}", f"model.encoder={encoder}", f"seg.loss={loss}"]
    base_settings = [
        *TINY_OVERRIDES,
        "data.size=[64,96]",
        "trainer.max_epochs=1",
        "report.images=false",
    ]
    run = train_recipe("anatomy", masks, tmp_path / "run", *base_settings, *component_settings)
    assert float(read_csv_rows(run / "tables/history.csv")[0]["train/seg/grad_norm"]) > 0
    assert "differs from PyTorch" in run_cli("export", run, "--out", tmp_path / "bundle")


@pytest.fixture
def user_package(tmp_path, monkeypatch):
    """Write the package `lab`, whose backbone imports a constant from a sibling module."""
    write_text_file(tmp_path / "lab/__init__.py", "")
    write_text_file(tmp_path / "lab/sizes.py", "GAIN = 1")
    write_text_file(tmp_path / "lab/notes.py", "")
    write_text_file(
        tmp_path / "lab/nets.py",
        "from custom_components import Stateless\nfrom .sizes import GAIN\n"
        "class Net(Stateless):\n    def mix(self, y):\n        return GAIN * y\n",
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "lab"
    unload_user_package()


def unload_user_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.mark.slow
def test_editing_component_or_its_imports_invalidates_stage(user_package, videos, tmp_path):
    def train_and_list_stages(*settings):
        unload_user_package()
        component_settings = [*LSTM_SETTINGS, "time_lstm.backbone=lab.nets:Net", *settings]
        run = train_recipe("rsd-paper", videos, tmp_path / "run", *component_settings)
        return {path.name for path in run.glob("stages/*") if not path.name.startswith("folds")}

    original_stages = train_and_list_stages()
    write_text_file(user_package / "notes.py", "UNUSED = 1")
    assert train_and_list_stages() == original_stages
    write_text_file(user_package / "sizes.py", "GAIN = 2")
    with pytest.raises(UserError, match="another version of a class of yours"):
        train_and_list_stages()
    recomputed_stages = train_and_list_stages("run.overwrite=true") - original_stages
    assert sorted(name.rpartition("-")[0] for name in recomputed_stages) == ["test", "time-lstm"]


@pytest.mark.slow
def test_stored_run_imports_components_only_with_allow_import(user_package, videos, tmp_path):
    component_settings = [
        *LSTM_SETTINGS,
        "time_lstm.backbone=lab.nets:Net",
        "run.allow_import=[lab]",
    ]
    run = train_recipe("rsd-paper", videos, tmp_path / "run", *component_settings)
    config_path = run / "config.yaml"
    write_text_file(
        config_path, config_path.read_text().replace("allow_import: []", "allow_import: [lab]")
    )
    unload_user_package()
    evaluate_settings = [
        f"data.root={videos}",
        f"split.file={run}/splits.csv",
        f"run.dir={tmp_path}/again",
    ]
    commands = [
        ["predict", run, videos / "videos/video01.mp4", "--out", tmp_path / "predicted"],
        ["evaluate", run, *evaluate_settings],
        ["export", run, "--out", tmp_path / "bundle"],
    ]
    for command in commands:
        for option in ([], ["--allow-import", "la"]):
            with pytest.raises(UserError, match=r"--allow-import lab\.nets"):
                run_cli(*command, *option)
    run_cli("compare", run, run, "--out", tmp_path / "page.html")
    with pytest.raises(UserError, match=r"has backbone=lab\.nets:Net, but this run has lstm"):
        train_recipe(
            "rsd-paper", videos, tmp_path / "next", *LSTM_SETTINGS, f"model.init_from={run}"
        )
    assert "lab" not in sys.modules
    for command in commands:
        run_cli(*command, "--allow-import", "lab")
    key = "test/time-lstm/mae_s"
    assert read_metrics(tmp_path / "again")[key] == read_metrics(run)[key]


@pytest.mark.slow
def test_non_causal_backbone_is_reported_offline_and_predicts_only_files(videos, tmp_path):
    component_settings = ["time_lstm.backbone=custom_components:Bidirectional", "time_lstm.steps=8"]
    run = train_recipe("rsd-paper", videos, tmp_path / "run", *LSTM_SETTINGS, *component_settings)
    report = (run / "report.html").read_text()
    assert "Offline: time-lstm" in report
    assert "online, at" not in report
    assert "offline" in json.loads((run / "run.json").read_text())["protocol"]
    bundle = tmp_path / "bundle"
    run_cli("export", run, "--out", bundle, "--allow-import", "custom_components")
    expected_path = next((run / "predictions/time-lstm").iterdir())
    video = videos / "videos" / f"{expected_path.stem}.mp4"
    for options in ([], ["--overlay", "--overwrite"]):
        run_cli("predict", bundle, video, "--out", tmp_path / "out", *options)
        assert_same_rows(
            read_csv_rows(tmp_path / "out" / expected_path.name), read_csv_rows(expected_path)
        )
    with pytest.raises(UserError, match="is non-causal, so it cannot predict a live surgery"):
        load(bundle).push(np.zeros((32, 32, 3), np.uint8))


@pytest.mark.parametrize(
    "setting",
    [
        "trainer.fast_dev_run=true",
        "trainer.overfit_batches=1",
        "trainer.val_check_interval=0.5",
        "trainer.check_val_every_n_epoch=2",
        "trainer.num_sanity_val_steps=2",
        "trainer.gradient_clip_algorithm=value",
        "trainer.reload_dataloaders_every_n_epochs=1",
        "callbacks.rate=lightning.pytorch.callbacks:LearningRateMonitor",
        "callbacks.bar=lightning.pytorch.callbacks:TQDMProgressBar",
        "callbacks.more=lightning.pytorch.callbacks:ModelCheckpoint",
    ],
)
@pytest.mark.parametrize("keep_best", ["true", "false"])
@pytest.mark.slow
def test_reported_validation_metric_matches_saved_weights(timelines, tmp_path, setting, keep_best):
    base_settings = [*LSTM_SETTINGS, "time_lstm.batch_size=2", "trainer.max_epochs=3"]
    training_settings = [f"time_lstm.keep_best={keep_best}", "time_lstm.lr=0.3", setting]
    run = train_recipe(
        "rsd-labels", timelines, tmp_path / "run", *base_settings, *training_settings
    )
    frozen_settings = [f"model.init_from={run}", "time_lstm.lr=1e-30", "trainer.max_epochs=1"]
    reloaded_run = train_recipe(
        "rsd-labels", timelines, tmp_path / "again", *base_settings, *frozen_settings
    )
    key = "val/time-lstm/mae_s"
    assert read_metrics(run)[key] == pytest.approx(read_metrics(reloaded_run)[key])


def test_trainer_arguments_are_forwarded_to_lightning(timelines, tmp_path):
    settings = ["trainer.max_epochs=4", "time_lstm.trainer.check_val_every_n_epoch=2"]
    run = train_recipe(
        "rsd-labels", timelines, tmp_path, *LSTM_SETTINGS, *settings, "trainer.profiler=simple"
    )
    validated_epochs = [
        bool(row["val/time-lstm/mae_s"]) for row in read_csv_rows(run / "tables/history.csv")
    ]
    assert validated_epochs == [False, True, False, True]
    original_predictions = read_directory_contents(run / "predictions")
    run_cli("run", run / "config.yaml")
    assert read_directory_contents(run / "predictions") == original_predictions
