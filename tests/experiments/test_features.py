"""Feature caching, frame subsampling and progress reporting."""

import math
import re

import pytest
import timm
from safetensors.torch import save_file

from helpers import TINY_OVERRIDES, read_directory_contents, read_metrics, train_recipe
from lapsight.core import progress
from lapsight.experiments.tasks.networks import features as feature_stage
from lapsight.sources.base import Request
from lapsight.sources.formats import read_surgery_dataset


def read_durations_s(root):
    return {
        name: surgery.duration_s
        for name, surgery in read_surgery_dataset(Request(root)).surgeries.items()
    }


@pytest.fixture
def encoded_batch_sizes(monkeypatch):
    """Record the size of each batch passed to `compute_frame_features`."""
    sizes, encode = [], feature_stage.compute_frame_features

    def record_and_encode(cnn, frames):
        sizes.append(len(frames))
        return encode(cnn, frames)

    monkeypatch.setattr(feature_stage, "compute_frame_features", record_and_encode)
    return sizes


@pytest.mark.slow
def test_frozen_encoder_encodes_each_frame_once_across_folds_and_runs(
    videos, tmp_path, encoded_batch_sizes
):
    for name in ("a", "b"):
        save_file(timm.create_model("test_resnet").state_dict(), tmp_path / f"{name}.safetensors")

    def train_frozen(name, weights_name, *settings):
        encoded_batch_sizes.clear()
        frozen_settings = ["cnn.target=none", "model.pretrained=true", "split.folds=3"]
        path_settings = [
            f"model.weights={tmp_path / weights_name}.safetensors",
            f"data.cache={tmp_path}/cache",
        ]
        return train_recipe(
            "rsd",
            videos,
            tmp_path / name,
            *TINY_OVERRIDES,
            *frozen_settings,
            *path_settings,
            *settings,
        )

    frame_count = sum(read_durations_s(videos).values())
    first_run = train_frozen("first", "a")
    assert sum(encoded_batch_sizes) == frame_count
    assert read_directory_contents(
        train_frozen("again", "a") / "predictions"
    ) == read_directory_contents(first_run / "predictions")
    assert sum(encoded_batch_sizes) == 0
    train_frozen("other-seed", "a", "seed=1", "run.folds=[0]")
    assert sum(encoded_batch_sizes) == 0
    train_frozen("other-weights", "b", "run.folds=[0]")
    assert sum(encoded_batch_sizes) == frame_count
    train_frozen("other-size", "a", "data.size=[32,48]", "run.folds=[0]")
    assert sum(encoded_batch_sizes) == frame_count


def test_run_logs_device_and_frame_counts(videos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    settings = [
        *TINY_OVERRIDES,
        "cnn.every_s=5",
        "trainer.accelerator=cpu",
        f"data.cache={tmp_path}/c",
    ]
    run = train_recipe(
        "rsd", videos, tmp_path / "run", *settings, "cnn.trainer.precision=bf16-mixed"
    )
    log = capsys.readouterr().err
    assert re.match(
        r"Device: cpu with \d+ thread\(s\)\. "
        r"Precision: bf16-mixed to train cnn, 32 to train forecast\.\n",
        log,
    )
    durations_s = read_durations_s(videos)
    split_rows = [line.split(",")[1:] for line in (run / "splits.csv").read_text().split()[1:]]
    cnn_frames_per_epoch = sum(
        math.ceil(durations_s[name] / 5) for name, subset in split_rows if subset == "train-cnn"
    )
    totals = {
        "Decoding": sum(durations_s.values()),
        "Fold 0: phase-cnn": 2 * cnn_frames_per_epoch,
        "Fold 0: features": sum(
            durations_s[name] for name, subset in split_rows if subset != "test"
        ),
        "Fold 0: test-features": sum(
            durations_s[name] for name, subset in split_rows if subset == "test"
        ),
    }
    for title, total in totals.items():
        assert re.search(rf"^{title}( \(.*\))?: {total} of {total} frames, 0 s left$", log, re.M)
    assert "val/phase-cnn/accuracy" in read_metrics(run)


def test_progress_subtracts_cached_work_from_total(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    with progress.Progress("Work", 3000, "frames") as reporter:
        with reporter.track_subtask(1000):
            pass
        with reporter.track_subtask(2000) as advance:
            advance(500)
    assert capsys.readouterr().err == "Work: 500 of 2,000 frames\n"
