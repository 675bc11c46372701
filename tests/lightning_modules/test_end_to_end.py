"""`EndToEndLSTM` and `ClipDataModule`, alone and in their recipes."""

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer

from helpers import (
    TINY_OVERRIDES,
    assert_same_rows,
    read_csv_rows,
    read_metrics,
    run_cli,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.core.manifest import Manifest
from lapsight.core.records import Fold
from lapsight.datamodules import ClipDataModule
from lapsight.inference import load
from lapsight.lightning_modules import EndToEndLSTM

SIZE = (32, 32)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
SMALL = {"encoder": "test_resnet", "pretrained": False, "hidden": 8, "seed": 0}
TINT = np.array([10, 0, -10])
NO_AUGMENTATION = {"scale": 0, "shift": 0, "rotation_deg": 0, "brightness": 0}


def build_objects(videos, head="phase", data_options=None, **options):
    data = ClipDataModule(
        videos, SIZE, **{"clip_length": 8, "batch_size": 3} | (data_options or {})
    )
    torch.manual_seed(0)
    return EndToEndLSTM.for_data(data, head, **SMALL | options), data


def test_epoch_yields_every_second_once_in_order(videos):
    data = ClipDataModule(videos, SIZE, clip_length=8, batch_size=3)
    loader, orders = data.train_dataloader(), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        seconds, streams = {}, {}
        for batch in loader:
            for name, row, stream in zip(batch.names, batch.second, batch.stream, strict=True):
                if row[0] >= 0:
                    seconds.setdefault(name, []).extend(row[row >= 0].tolist())
                    assert streams.setdefault(name, stream) == stream
        durations_s = dict(zip(data.fold.train, data.info.train_durations_s, strict=True))
        assert seconds == {name: list(range(length)) for name, length in durations_s.items()}
        orders.append(tuple(seconds))
    assert len(set(orders)) > 1


def test_augmentation_is_constant_within_clip(videos):
    batch = next(iter(ClipDataModule(videos, SIZE, clip_length=8, batch_size=2).train_dataloader()))
    assert batch.transforms.equal(batch.transforms[:, :1].expand(-1, 8, -1, -1))
    assert not batch.transforms[0].equal(batch.transforms[1])


@pytest.mark.parametrize("backbone", ["lstm", "tcn"])
def test_clips_with_carried_state_equal_whole_surgery(videos, backbone):
    options = {"augment": NO_AUGMENTATION, "clock": True}
    module, data = build_objects(videos, "quantiles", options, backbone=backbone)
    outputs = {}
    for batch in data.train_dataloader():
        clips = module.outputs(batch)[0, -1]
        for name, clip, count in zip(batch.names, clips, batch.frame_counts, strict=True):
            outputs.setdefault(name, []).append(clip[:count].detach())
        clips.sum().backward()  # fails if the state still has the previous clip's graph
    whole = ClipDataModule(
        videos, SIZE, fold=Fold((), data.fold.val, data.fold.train, ()), **options
    )
    whole.info = data.info
    for batch in whole.val_dataloader():
        expected = module.outputs(batch)[0, -1, 0]
        torch.testing.assert_close(
            torch.cat(outputs.pop(*batch.names)), expected, atol=1e-4, rtol=0
        )
    assert not outputs


def test_training_outputs_are_causal(videos):
    module, data = build_objects(videos)
    batch = next(iter(data.train_dataloader()))
    expected = module.outputs(batch)
    batch.images[:, 4:] = 255 - batch.images[:, 4:]
    actual = module.outputs(batch)
    torch.testing.assert_close(actual[..., :4, :], expected[..., :4, :])
    assert not torch.allclose(actual[..., 4:, :], expected[..., 4:, :])


def test_trainable_batch_norm_is_rejected_only_online(videos, tmp_path):
    with pytest.raises(
        UserError, match=r"model\.norm=batch: the encoder has a trainable BatchNorm"
    ):
        train_recipe("phase-end-to-end", videos, tmp_path, *TINY_OVERRIDES, "model.norm=batch")
    build_objects(videos, norm="batch", backbone="bilstm")
    build_objects(videos, norm="batch", frozen_stages=4)


class SaveAtStep(Callback):
    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


def test_fit_resumed_in_mid_video_equals_uninterrupted_fit(videos, tmp_path):
    weights = []
    for path in (None, tmp_path / "step.ckpt"):
        module, data = build_objects(videos, lr=1e-2, dropout=0.2)
        callbacks = [] if path else [SaveAtStep(tmp_path / "step.ckpt", 2)]
        trainer = Trainer(max_epochs=2, accelerator="cpu", callbacks=callbacks, **QUIET)
        trainer.fit(module, data, ckpt_path=path)
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_checkpoint_is_model_that_predicts_as_trainer(videos, tmp_path):
    module, data = build_objects(videos, "quantiles", {"clock": True})
    trainer = Trainer(max_epochs=1, accelerator="cpu", **QUIET)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    restored = EndToEndLSTM.load_from_checkpoint(tmp_path / "model.ckpt")
    (expected,) = trainer.predict(restored, data)[0]
    run_cli(
        "predict",
        tmp_path / "model.ckpt",
        videos / f"videos/{expected.name}.mp4",
        "--out",
        tmp_path,
    )
    actual = [float(row["rsd_high_s"]) for row in read_csv_rows(tmp_path / f"{expected.name}.csv")]
    assert restored.spec.calibrated_on == len(data.fold.val)
    np.testing.assert_allclose(actual, expected.columns["rsd_high_s"], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "method"), [("phase-end-to-end", "phase"), ("rsd-end-to-end", "forecast")]
)
def test_recipe_is_calibrated_and_its_bundle_predicts_as_in_test(
    trained, videos, tmp_path, recipe, method
):
    run = trained(recipe)
    spec = Manifest.load(run / "models/fold0").networks[method]
    assert spec.phase_decoding or spec.interval_scale
    run_cli("export", run, "--out", tmp_path / "bundle")
    expected = next(run.glob(f"predictions/{method}/*.csv"))
    run_cli(
        "predict", tmp_path / "bundle", videos / f"videos/{expected.stem}.mp4", "--out", tmp_path
    )
    assert_same_rows(read_csv_rows(tmp_path / expected.name), read_csv_rows(expected))
    assert load(run).push(np.zeros((20, 30, 3), np.uint8)).phase


def test_two_step_run_initializes_encoder(videos, tmp_path, caplog):
    caplog.set_level("INFO", "lapsight")
    settings = [*TINY_OVERRIDES, "cnn.clip_length=8", "forecast.hidden=8", "trainer.max_steps=1"]
    source = train_recipe("rsd", videos, tmp_path / "a", *TINY_OVERRIDES, "cnn.target=none")
    train_recipe("rsd-end-to-end", videos, tmp_path / "b", *settings, f"model.init_from={source}")
    assert "phase-cnn: loaded" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("phase.lr=0.5", "phase.lr: has no effect"),
        ("methods=[phase,forecast]", "exactly one"),
        ("model.frozen_stages=all", "no encoder to train"),
    ],
)
def test_two_step_setting_is_rejected(videos, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        train_recipe("phase-end-to-end", videos, tmp_path, setting)


def write_tint_dataset(root):
    """Write frames with a faint tint, which rises in one phase and falls in the other.

    Single frames have the same distribution in both phases, and differ mostly in brightness.
    """
    rng = np.random.default_rng(0)
    for number in range(1, 13):
        lengths = rng.integers(4, 14, 12) + 12 * (np.arange(12) == number - 1)
        is_rising = np.repeat((np.arange(12) + number) % 2, lengths)
        ramps = np.concatenate([(np.arange(length) + 0.5) / length for length in lengths])
        rows = []
        for second, tint in enumerate((2 * ramps - 1) * (2 * is_rising - 1)):
            pixels = rng.uniform(70, 180, (2, 2, 1)).repeat(8, 0).repeat(8, 1) + tint * TINT
            path = root / f"frames/video{number:02}/video{number:02}_{second + 1:06}.png"
            write_image(path, pixels.astype(np.uint8))
            rows.append(f"{25 * second}\t{('Preparation', 'ClippingCutting')[is_rising[second]]}\n")
        path = root / f"phase_annotations/video{number:02}-phase.txt"
        write_text_file(path, "Frame\tPhase\n" + "".join(rows))
    return root


@pytest.mark.slow
def test_cue_between_frames_is_learned_only_end_to_end(tmp_path):
    root = write_tint_dataset(tmp_path / "data")
    settings = [
        *TINY_OVERRIDES,
        "data.size=[16,16]",
        "model.encoder=custom_components:PixelEncoder",
    ]
    settings += [f"cnn.augment.{name}=0" for name in (*NO_AUGMENTATION, "colour")]
    settings += [
        "cnn.lr=0.02",
        "cnn.encoder_lr_scale=1",
        "phase.hidden=16",
        "trainer.max_epochs=20",
        "trainer.check_val_every_n_epoch=10",
        "phase.steadiness=null",
    ]
    clips = ["model.frozen_stages=0", "cnn.clip_length=16", "cnn.batch_size=4"]
    steps = ["cnn.every_s=1", "phase.steps=null", "phase.members=1", "phase.windows=[]"]
    accuracies = [
        read_metrics(train_recipe(recipe, root, tmp_path / recipe, *settings, *options))[
            "test/phase/accuracy"
        ]
        for recipe, options in (("phase-end-to-end", clips), ("phase", steps))
    ]
    assert accuracies[0] > 0.75
    assert accuracies[1] < 0.65
