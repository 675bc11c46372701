"""Overwrite protection, source versions and corruption checks in a run directory."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from helpers import (
    TINY_OVERRIDES,
    read_directory_contents,
    read_metrics,
    run_cli,
    start_cli_process,
    train_recipe,
    wait_for_exit,
    write_text_file,
    write_timelines,
)
from lapsight.core.errors import UserError
from lapsight.experiments.pipeline import run_results, source_version, stage_cache
from lapsight.inference import load
from lapsight.models.weights import read_tensors

FORECAST_SETTINGS = [
    "split.folds=1",
    "methods=[forecast]",
    "trainer.max_epochs=1",
    "forecast.members=2",
]


def read_run_outputs(run):
    return {
        name: data
        for name, data in read_directory_contents(run).items()
        if name.parts[0] != "stages"
    }


def corrupt_file(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 512] = bytes(512)
    path.write_bytes(data)


@pytest.fixture
def forecast_run(timelines, tmp_path):
    return train_recipe("rsd-labels", timelines, tmp_path / "run", *FORECAST_SETTINGS)


def rerun_config(run, *settings):
    run_cli("run", run / "config.yaml", *settings)


@pytest.mark.slow
def test_user_files_survive_rerun_and_overwrite(timelines, tmp_path):
    run = train_recipe("rsd-baselines", timelines, tmp_path)
    names = ("predictions/live.csv", "predictions/naive-mean/x.txt", "tables/a.xlsx", "models/b/c")
    user_files = [write_text_file(run / name, "mine") for name in names]
    rerun_config(run)
    rerun_config(run, "methods=[naive-median]", "split.folds=2", "run.overwrite=true")
    assert [path.read_text() for path in user_files] == ["mine"] * 4
    assert {path.name for path in (run / "models").iterdir()} == {"fold0", "fold1", "b"}
    assert {path.name for path in (run / "predictions").iterdir()} == {
        "live.csv",
        "naive-mean",
        "naive-median",
    }
    assert list((run / "predictions/naive-mean").iterdir()) == [user_files[1]]
    assert not (run / "kept").exists()


def test_rerun_backs_up_edited_output(timelines, tmp_path):
    run = train_recipe("rsd-baselines", timelines, tmp_path)
    original_table = (run / "tables/mae.csv").read_text()
    write_text_file(run / "tables/mae.csv", "my notes")
    rerun_config(run)
    assert (run / "tables/mae.csv").read_text() == original_table
    assert [path.read_text() for path in run.glob("kept/*/tables/mae.csv")] == ["my notes"]


@pytest.mark.parametrize("failing_file", ["op1.csv", "report.html", ".published.json"])
@pytest.mark.slow
def test_full_disk_leaves_existing_outputs_unchanged(timelines, tmp_path, failing_file):
    run = train_recipe("rsd-baselines", timelines, tmp_path)
    original_outputs = read_run_outputs(run)
    exit_code, output = wait_for_exit(
        start_cli_process("run", run / "config.yaml", fault=f"full 1 {failing_file}")
    )
    assert exit_code == 1, output
    assert read_run_outputs(run) == original_outputs


def test_rerun_preserves_outputs_when_stages_are_deleted(timelines, tmp_path):
    run = train_recipe("rsd-baselines", timelines, tmp_path)
    shutil.rmtree(run / "stages")
    original_outputs = read_run_outputs(run)
    with pytest.raises(UserError, match="stages/ are gone"):
        rerun_config(run, "run.folds=[0]")
    assert read_run_outputs(run) == original_outputs


def test_input_run_cannot_be_output_directory(forecast_run, tmp_path):
    original_outputs, other_root = (
        read_run_outputs(forecast_run),
        write_timelines(tmp_path / "other", "new", seed=1),
    )
    overwrite_settings = [
        f"data.root={other_root}",
        f"run.dir={forecast_run}",
        "run.overwrite=true",
    ]
    with pytest.raises(UserError, match="is a training run"):
        run_cli("evaluate", forecast_run, *overwrite_settings)
    with pytest.raises(UserError, match=r"is model\.init_from"):
        run_cli(
            "run",
            "rsd-labels",
            *FORECAST_SETTINGS,
            f"model.init_from={forecast_run}",
            *overwrite_settings,
        )
    assert read_run_outputs(forecast_run) == original_outputs


def test_predict_does_not_overwrite_existing_mask(trained, masks, tmp_path):
    existing_mask = write_text_file(tmp_path / "liver/3.png", "mine")
    with pytest.raises(UserError, match=r"3\.png: exists already"):
        run_cli("predict", trained("anatomy"), masks / "images", "--out", tmp_path)
    assert existing_mask.read_text() == "mine"


def test_source_hash_changes_only_with_relevant_files(tmp_path, monkeypatch):
    monkeypatch.setattr(source_version, "ROOT", tmp_path)
    hashes = []
    for name, text in (("models/a.py", "1"), ("reports/b.py", "1"), ("models/a.py", "2")):
        write_text_file(tmp_path / name, text)
        hashes.append(source_version.hash_source_files.__wrapped__())
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.slow
def test_outputs_keep_source_version_until_overwritten(forecast_run, monkeypatch, capsys):
    def patch_source_version(source_hash):
        version = replace(
            source_version.get_source_version(), source=source_hash, commit=f"commit-{source_hash}"
        )
        for module in (stage_cache, run_results):
            monkeypatch.setattr(module, "get_source_version", lambda: version)

    def read_run_metadata():
        return json.loads((forecast_run / "run.json").read_text())

    original_metadata, original_stages = read_run_metadata(), set(forecast_run.glob("stages/*"))
    patch_source_version("edited")
    rerun_config(forecast_run)
    assert read_run_metadata() == original_metadata
    assert "forecast: done before, by other code" in capsys.readouterr().err
    assert "from another source version" in (forecast_run / "report.html").read_text()

    rerun_config(forecast_run, "run.overwrite=true")
    recomputed_stages = set(forecast_run.glob("stages/*")) - original_stages
    assert sorted(directory.name.split("-")[0] for directory in recomputed_stages) == [
        "forecast",
        "test",
    ]
    assert read_run_metadata()["commit"] == "commit-edited"
    assert "from another source version" not in (forecast_run / "report.html").read_text()

    rerun_config(forecast_run, "run.overwrite=true")
    patch_source_version("edited again")
    rerun_config(forecast_run)
    assert set(forecast_run.glob("stages/*")) == original_stages | recomputed_stages
    assert read_run_metadata()["commit"] == "commit-edited"


@pytest.mark.slow
def test_retrained_stage_invalidates_test_stage(forecast_run, monkeypatch):
    original_mae, manual_seed = read_metrics(forecast_run)["test/forecast/mae_s"], torch.manual_seed
    shutil.rmtree(next(forecast_run.glob("stages/forecast-*")))
    monkeypatch.setattr(torch, "manual_seed", lambda seed: manual_seed(seed + 1))
    rerun_config(forecast_run)
    assert read_metrics(forecast_run)["test/forecast/mae_s"] != original_mae


@pytest.mark.parametrize("pattern", ["forecast-*/forecast.pt", "test-*/*.npz", "test-*/done.json"])
@pytest.mark.slow
def test_corrupt_stage_is_reported_and_recomputed_on_overwrite(forecast_run, pattern):
    original_metrics, damaged = (
        read_metrics(forecast_run),
        next((forecast_run / "stages").glob(pattern)),
    )
    corrupt_file(damaged)
    with pytest.raises(
        UserError, match=f"{damaged.name}: is missing or damaged.*run.overwrite=true"
    ):
        rerun_config(forecast_run)
    rerun_config(forecast_run, "run.overwrite=true")
    assert read_metrics(forecast_run) == pytest.approx(original_metrics, nan_ok=True)


@pytest.mark.parametrize("corrupt", [corrupt_file, lambda path: path.write_bytes(b"")])
@pytest.mark.slow
def test_corrupt_checkpoint_is_reported(kept_checkpoints, forecast_run, corrupt):
    stage_directory = next(forecast_run.glob("stages/forecast-*"))
    (stage_directory / "done.json").unlink()
    corrupt(stage_directory / "last.ckpt")
    with pytest.raises(UserError, match=r"last\.ckpt: is damaged.*Delete it"):
        rerun_config(forecast_run)


@pytest.mark.slow
def test_load_rejects_corrupt_weights(trained, tmp_path):
    run = shutil.copytree(trained("phase-cnn"), tmp_path / "run")
    run_cli("export", run, "--out", tmp_path / "bundle")
    for model, pattern in ((run, "models/*/*.pt"), (tmp_path / "bundle", "*.onnx")):
        corrupt_file(next(model.glob(pattern)))
        with pytest.raises(UserError, match=r"phase-cnn\.(pt|onnx): is damaged"):
            load(model)
    with pytest.raises(UserError, match="is damaged"):  # without checksums.json, as in release 0.1
        read_tensors(next(run.glob("models/*/*.pt")))


def test_corrupt_cache_is_reported(masks, tmp_path):
    settings = [*TINY_OVERRIDES, f"data.cache={tmp_path / 'cache'}"]
    run_cli("prepare", "anatomy", f"data.root={masks}", *settings)
    for blob_path in tmp_path.glob("cache/**/pack"):
        blob_path.write_bytes(
            blob_path.read_bytes()[:700] + bytes(100) + blob_path.read_bytes()[800:]
        )
    with pytest.raises(UserError, match="pack: this cache file is damaged"):
        train_recipe("anatomy", masks, tmp_path / "run", *settings)
