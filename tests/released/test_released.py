"""Backward compatibility with each released format. `released/store.py` creates the archives."""

import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import (
    REPOSITORY_ROOT,
    assert_same_rows,
    load_weights,
    read_csv_rows,
    read_directory_contents,
    read_metrics,
    run_cli,
)
from lapsight.core.errors import UserError
from lapsight.experiments.pipeline.source_version import hash_source_files
from lapsight.experiments.scoring.compare import compare

ARCHIVES = sorted((REPOSITORY_ROOT / "tests/released").glob("format-*.tar.xz"))
DATA_DIRECTORIES = {"duration": "videos", "anatomy": "masks"}
parametrize_task = pytest.mark.parametrize("task", DATA_DIRECTORIES)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def archive_root(request, tmp_path, monkeypatch):
    """Extract the archive and make it the working directory, as its configs use relative paths."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_test_metrics(run):
    return {key: value for key, value in read_metrics(run).items() if key.startswith("test/")}


def assert_predictions_match_archive(model, task, archive_root):
    output_directory, predictions = archive_root / "predicted", archive_root / task / "predictions"
    if task == "anatomy":
        run_cli("predict", model, "masks/images", "--out", output_directory)
        names = list(read_directory_contents(predictions))
        actual = np.array([Image.open(output_directory / name) for name in names])
        expected = np.array([Image.open(predictions / name) for name in names])
        assert expected.any()
        assert (actual != expected).mean() <= 1e-4
        return
    methods = ["phase-cnn", "phase-lstm-median", "time-lstm", "forecast"]
    methods += ["phase"] if (predictions / "phase").exists() else []
    table_options = [f"--facts={path}" for path in archive_root.glob("videos/facts.csv")]
    for method in methods:
        expected = next((predictions / method).iterdir())
        video = f"videos/videos/{expected.stem}.mp4"
        covariate_options = table_options if method == "forecast" else []
        run_cli(
            "predict",
            model,
            video,
            "--out",
            output_directory / method,
            "--method",
            method,
            *covariate_options,
        )
        assert_same_rows(
            read_csv_rows(output_directory / method / expected.name), read_csv_rows(expected)
        )


@parametrize_task
@pytest.mark.parametrize("suffix", ["", "-bundle"])
@pytest.mark.slow
def test_released_model_reproduces_predictions(archive_root, task, suffix):
    assert_predictions_match_archive(task + suffix, task, archive_root)


@pytest.mark.parametrize("archive_root", ARCHIVES[2:], ids=lambda path: path.name, indirect=True)
@pytest.mark.parametrize("task", ["classification", "anticipation"])
@pytest.mark.slow
def test_released_label_model_reproduces_predictions(archive_root, task):
    """These tasks are in format 3 and later."""
    expected = next((archive_root / task / "predictions" / task).iterdir())
    for model in (task, f"{task}-bundle"):
        run_cli("predict", model, f"videos/videos/{expected.stem}.mp4", "--out", f"{model}-out")
        actual = np.loadtxt(f"{model}-out/{expected.name}", delimiter=",", skiprows=1)
        assert actual == pytest.approx(np.loadtxt(expected, delimiter=",", skiprows=1), abs=0.002)
    stages = set(archive_root.glob(f"{task}/stages/*"))
    run_cli("run", archive_root / task / "config.yaml")
    assert set(archive_root.glob(f"{task}/stages/*")) == stages


@parametrize_task
@pytest.mark.slow
def test_released_run_exports(archive_root, task):
    run_cli("export", task, "--out", "exported")
    assert_predictions_match_archive("exported", task, archive_root)


@parametrize_task
@pytest.mark.slow
def test_released_run_supports_evaluate_and_compare(archive_root, task):
    data = f"data.root={DATA_DIRECTORIES[task]}"
    run_cli("evaluate", task, data, f"split.file={task}/splits.csv", "run.dir=again")
    stored_metrics = read_test_metrics(archive_root / task)
    # This baseline needs the training labels, which `evaluate` does not read.
    stored_metrics.pop("test/commonest-phase/accuracy", None)
    assert {
        key: read_metrics(archive_root / "again")[key] for key in stored_metrics
    } == pytest.approx(stored_metrics, abs=0.02)
    results, caveats = compare([archive_root / task, archive_root / "again"])
    is_other_source_version = (
        hash_source_files() not in (archive_root / task / "run.json").read_text()
    )
    mismatch_caveats = [
        text for text in caveats if "All runs" not in text and "holds out" not in text
    ]
    assert ["different code" in text for text in mismatch_caveats] == [
        True
    ] * is_other_source_version
    assert max(abs(row["difference"]) for row in results.tables["differences"]) < 0.02


@parametrize_task
def test_released_run_detects_leaked_training_data(archive_root, task):
    with pytest.raises(UserError, match="trained or validated on"):
        run_cli("evaluate", task, f"data.root={DATA_DIRECTORIES[task]}", "run.dir=leak")


def test_released_run_detects_training_id_collision(archive_root):
    run_cli("synth", "cholec80", "other", "--videos=7", "--seconds=10", "--seed=1")
    if "generated" not in json.loads((archive_root / "duration/run.json").read_text()):
        (archive_root / "other/GENERATED.txt").unlink()  # Format 1 does not mark synthetic data.
    for covariate_table in archive_root.glob("videos/facts.csv"):
        covariate_table.copy_into(archive_root / "other")
    with pytest.raises(UserError, match="surgeries with the ids video01"):
        run_cli("evaluate", "duration", "data.root=other")


@parametrize_task
@pytest.mark.slow
def test_released_run_reuses_finished_stages(archive_root, task):
    run = archive_root / task
    stages, stored_metrics = set(run.glob("stages/*")), read_metrics(run)
    commit = json.loads((run / "run.json").read_text())["commit"]
    run_cli("run", run / "config.yaml")
    assert set(run.glob("stages/*")) == stages
    assert {key: read_metrics(run)[key] for key in stored_metrics} == pytest.approx(stored_metrics)
    assert json.loads((run / "run.json").read_text())["commit"] == commit


@parametrize_task
@pytest.mark.slow
def test_released_run_resumes_from_checkpoint(archive_root, task):
    run = archive_root / f"{task}-stopped"
    (checkpoint,) = run.glob("stages/*/last.ckpt")
    saved = torch.load(checkpoint, weights_only=True)
    saved["callbacks"]["History"]["rows"][0]["marker"] = 1.0
    torch.save(saved, checkpoint)
    run_cli("run", run / "config.yaml")
    assert json.loads(checkpoint.with_name("fit.json").read_text())["history"][0]["marker"] == 1
    assert load_weights(run).keys() == load_weights(archive_root / task).keys()
    key = "test/iou" if task == "anatomy" else "test/forecast/mae_s"
    assert read_metrics(run)[key] == pytest.approx(read_metrics(archive_root / task)[key], rel=0.25)
