"""Propagation of a run's settings to its training stages."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import (
    TINY_OVERRIDES,
    load_weights,
    read_csv_rows,
    read_metrics,
    train_recipe,
    write_text_file,
)
from lapsight.core.manifest import Manifest
from lapsight.inference.estimator_stream import EstimatorStream
from lapsight.lightning_modules import MultiDecoderSeg, PhaseCNN


@pytest.mark.parametrize(("clip_value", "expected_norm"), [("null", 1), ("0.01", 0.01)])
@pytest.mark.usefixtures("kept_checkpoints")
def test_run_clips_gradients(masks, tmp_path, clip_value, expected_norm):
    """After one step, Adam's first moments are a tenth of the gradients."""
    settings = [
        *TINY_OVERRIDES,
        "trainer.max_steps=1",
        "seg.dice=9",
        f"trainer.gradient_clip_val={clip_value}",
    ]
    run = train_recipe("anatomy", masks, tmp_path, *settings)
    checkpoint = torch.load(next(run.glob("stages/*/last.ckpt")), weights_only=True)
    moments = [
        state["exp_avg"].flatten() for state in checkpoint["optimizer_states"][0]["state"].values()
    ]
    assert float(read_csv_rows(run / "tables/history.csv")[0]["train/seg/grad_norm"]) > 1.1
    assert 10 * torch.cat(moments).norm().item() == pytest.approx(expected_norm, rel=1e-3)


@pytest.mark.usefixtures("kept_checkpoints")
def test_run_applies_optimizer_settings(masks, tmp_path):
    settings = [
        "seg.lr=0.01",
        "seg.encoder_lr_scale=0.25",
        "seg.weight_decay=0.3",
        "seg.schedule=step",
    ]
    run = train_recipe(
        "anatomy",
        masks,
        tmp_path,
        *TINY_OVERRIDES,
        *settings,
        "trainer.max_epochs=10",
        "seg.batch_size=9",
    )
    checkpoint = torch.load(next(run.glob("stages/*/last.ckpt")), weights_only=True)
    param_groups = checkpoint["optimizer_states"][0]["param_groups"]
    assert [group["lr"] for group in param_groups] == pytest.approx([0.00225, 0.009])
    assert {group["weight_decay"] for group in param_groups} == {0.3}


def test_single_validation_surgery_falls_in_one_duration_range(trained):
    metrics = read_metrics(trained("rsd-paper"))
    mae_by_range = [
        metrics.get(f"val/time-lstm/mae_{name}_s") for name in ("short", "medium", "long")
    ]
    assert [value for value in mae_by_range if value is not None] == [
        pytest.approx(metrics["val/time-lstm/mae_s"])
    ]


def test_time_lstm_smooths_over_last_15_seconds(trained):
    manifest = Manifest.load(trained("rsd-paper") / "models/fold0")
    spec = replace(manifest.networks["time-lstm"], unit_s=300)
    manifest = replace(manifest, networks={"time-lstm": spec})
    stream = EstimatorStream(
        manifest, ["time-lstm"], {"time-lstm": lambda x, state: [x, state]}, {}
    )
    logits = np.array([[50.0]] * 20 + [[-50.0]] * 20, np.float32)  # 300 s remaining, then 0 s
    expected = [300] * 20 + list(range(280, 0, -20)) + [0] * 6
    assert stream.predict_chunk(logits)["time-lstm"]["rsd_s"] == pytest.approx(expected, abs=1e-6)


def record_trained_modules(monkeypatch, module_type):
    """Return a list to which each `module_type` instance is appended when its training starts."""
    modules = []
    monkeypatch.setattr(module_type, "on_fit_start", lambda self: modules.append(self))
    return modules


def test_run_weights_phases_by_inverse_training_frequency(videos, tmp_path, monkeypatch):
    modules = record_trained_modules(monkeypatch, PhaseCNN)
    split_path = write_text_file(
        tmp_path / "s.csv", "video,split\nvideo01,train\nvideo02,val\nvideo03,test\n"
    )
    settings = [
        *TINY_OVERRIDES,
        f"split.file={split_path}",
        "cnn.class_weighting=0.5",
        "trainer.max_steps=1",
    ]
    run = train_recipe("phase-cnn", videos, tmp_path / "run", *settings)
    labels = (videos / "phase_annotations/video01-phase.txt").read_text()
    phase_durations_s = np.array(
        [labels.count(name) / 25 for name in Manifest.load(run / "models/fold0").classes]
    )
    expected = (
        phase_durations_s.clip(1) ** -0.5
        * phase_durations_s.sum()
        / np.sqrt(phase_durations_s).sum()
    )
    assert modules[0].criterion.class_weights.tolist() == pytest.approx(expected)


def test_run_weights_structures_by_pixel_odds(masks, tmp_path, monkeypatch):
    """`rare` is annotated in one image, where it covers 14 x 14 of 40 x 48 pixels."""
    modules = record_trained_modules(monkeypatch, MultiDecoderSeg)
    train_recipe(
        "anatomy",
        masks,
        tmp_path,
        *TINY_OVERRIDES,
        "seg.class_weighting=0.5",
        "trainer.max_steps=1",
    )
    assert modules[0].positive_weight[2].item() == pytest.approx(math.sqrt((1920 - 196) / 196))


def test_init_from_matches_decoders_by_class(trained, masks, tmp_path):
    source_run = trained("anatomy")
    settings = [*TINY_OVERRIDES, "seg.lr=1e-30", "seg.per_class=true", "data.classes=[tool]"]
    actual = load_weights(
        train_recipe("anatomy", masks, tmp_path, *settings, f"model.init_from={source_run}")
    )
    expected = {
        key.replace("seg ", "seg-01 ").replace("decoders.1", "decoders.0"): value
        for key, value in load_weights(source_run).items()
        if "decoders.0" not in key and "presence" not in key
    }
    assert len(actual) == len(expected) + 3  # the presence head is new, as its classes differ
    torch.testing.assert_close({key: actual[key] for key in expected}, expected)


def test_finished_run_deletes_optimizer_state(trained):
    assert list(trained("anatomy").rglob("*.ckpt")) == []
