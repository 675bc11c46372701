"""Data logged to W&B, verified by reading offline runs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from wandb.sdk.launch.sweeps import utils as agent

from helpers import (
    TINY_OVERRIDES,
    assert_exit_success,
    read_metrics,
    start_cli_process,
    train_recipe,
    wait_for_exit,
)
from lapsight.core.errors import UserError
from lapsight.core.files import copy_file
from lapsight.evaluation.builtin_metrics import DURATION_METRICS, MASK_METRICS, PHASE_METRICS
from lapsight.evaluation.metric_specs import MethodSpec, MetricCatalog, MetricSpec
from lapsight.evaluation.results import Results
from lapsight.experiments.config.recipe_files import list_builtin_files
from lapsight.experiments.tracking.dashboards import (
    STEP_PATTERNS,
    build_workspace,
    list_epoch_patterns,
    list_test_keys,
)
from lapsight.experiments.tracking.model_artifact import log_model_artifact
from lapsight.experiments.tracking.panels import ChartSpec, build_panels, iter_metric_charts
from lapsight.inference.loading import load, load_provenance
from lapsight.sources.deduplication.provenance import read_weights_provenance


def read_offline_runs(directory):
    """Return each offline run's summary, as parsed by the W&B CLI, keyed by its directory."""
    runs = {}
    for run in directory.glob("wandb/offline-run-*"):
        command = [Path(sys.executable).with_name("wandb"), "leet", "summary", "--keys=*", run]
        runs[run] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return runs


def assert_dashboard_has_data(catalog, logged_keys):
    for title, keys in list_test_keys(catalog).items():
        assert logged_keys.intersection(keys), title
    for title, pattern in (list_epoch_patterns(catalog) | STEP_PATTERNS).items():
        assert "GPU" in title or any(re.match(pattern, key) for key in logged_keys), title


def read_uploadable_files(directory):
    paths = [
        *directory.glob("wandb/offline-run-*/*.wandb"),
        *directory.glob("wandb/offline-run-*/files/**/*"),
    ]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.slow
def test_wandb_receives_metrics_and_tables_but_no_patient_data(videos, tmp_path):
    """The run has no W&B login and no WANDB_MODE, as on a new machine."""
    settings = [
        *TINY_OVERRIDES,
        "methods=[elapsed-median,phase-lstm-mean,phase,time-lstm,forecast]",
    ]
    assert_exit_success(
        start_cli_process(
            "run",
            "rsd-paper",
            f"data.root={videos}",
            f"run.dir={tmp_path}",
            *settings,
            WANDB_MODE=None,
        )
    )
    summaries = [run["summary"] for run in read_offline_runs(tmp_path).values()]
    (results_summary,) = [summary for summary in summaries if "test/time-lstm/mae_s" in summary]
    assert len(summaries) == 6
    for key, value in read_metrics(tmp_path).items():
        assert results_summary.get(key) == pytest.approx(value)
    training_summary = next(summary for summary in summaries if "train/time-lstm/loss" in summary)
    assert training_summary["val/time-lstm/mae_s"] == pytest.approx(
        results_summary["val/time-lstm/mae_s"]
    )
    logged_keys = {key for summary in summaries for key in summary}
    assert_dashboard_has_data(DURATION_METRICS | PHASE_METRICS, logged_keys)
    files = read_uploadable_files(tmp_path)
    assert any(
        b"time-lstm" in data for path, data in files.items() if path.name.startswith("mae_1_")
    )
    for private_bytes in (
        b"video0",
        b"video1",
        videos.name.encode(),
        tmp_path.name.encode(),
        b"\x89PNG",
    ):
        assert not [path for path, data in files.items() if private_bytes in data], private_bytes


@pytest.mark.parametrize("previews", [False, True])
@pytest.mark.slow
def test_image_logging_is_opt_in(masks, tmp_path, previews):
    train_recipe(
        "anatomy",
        masks,
        tmp_path,
        *TINY_OVERRIDES,
        "wandb.mode=offline",
        f"wandb.previews={previews}",
    )
    assert any(path.suffix == ".png" for path in read_uploadable_files(tmp_path)) == previews
    logged_keys = {key for run in read_offline_runs(tmp_path).values() for key in run["summary"]}
    assert_dashboard_has_data(
        MASK_METRICS, logged_keys | {"test/false_alarm_rate", "test/precision"}
    )


@pytest.mark.slow
def test_resumed_stage_continues_its_wandb_run(videos, tmp_path):
    command = [
        "run",
        "rsd-labels",
        f"data.root={videos}",
        f"run.dir={tmp_path}",
        *TINY_OVERRIDES,
        "methods=[time-lstm]",
        "wandb.mode=offline",
    ]
    assert wait_for_exit(start_cli_process(*command, fault="SIGTERM 1 last.ckpt"))[0] == 143
    assert_exit_success(start_cli_process(*command))
    run_ids = [run.name.rpartition("-")[2] for run in tmp_path.glob("wandb/offline-run-*")]
    assert (len(run_ids), len(set(run_ids))) == (3, 2)


@pytest.mark.parametrize(("style", "devices"), [("args", 1), ("args_no_hyphens", 2)])
@pytest.mark.slow
def test_wandb_agent_command_runs_as_trial(videos, tmp_path, style, devices):
    values = {
        "time_lstm.steps": None,
        "time_lstm.clock": False,
        "data.size": [32, 48],
        "time_lstm.lr": 1e-05,
        "methods": ["time-lstm"],
    }
    flags = agent.create_sweep_command_args(
        {"args": {key: {"value": value} for key, value in values.items()}}
    )[style]
    template = agent.create_sweep_command(
        yaml.safe_load(list_builtin_files("sweeps")["rsd-labels"].read_text())["command"]
    )
    local_overrides = (
        f"'data.root={videos}' run.dir={tmp_path} trainer.max_epochs=2 trainer.devices={devices} "
        "trainer.accelerator=cpu"
    )
    environment = {
        "WANDB_SWEEP_ID": "sweep1",
        "WANDB_RUN_ID": "run1",
        "WANDB_MODE": "offline",
        "LAPSIGHT_SET": local_overrides,
    }
    assert_exit_success(start_cli_process(*template[1:-1], *flags, **environment))
    trial_directory = tmp_path / "trials/run1"
    config = yaml.safe_load((trial_directory / "config.yaml").read_text())
    assert [config["time_lstm"][key] for key in ("steps", "clock", "lr")] == [None, False, 1e-05]
    assert config["data"]["size"] == [32, 48]
    ((directory, run),) = read_offline_runs(trial_directory).items()
    assert directory.name.endswith("-run1")
    assert run["summary"]["val/time-lstm/mae_s"] == pytest.approx(
        read_metrics(trial_directory)["val/time-lstm/mae_s"]
    )
    assert not [key for key in read_metrics(trial_directory) if key.startswith("test")] + list(
        tmp_path.glob("stages/test*")
    )


@pytest.mark.parametrize("task", ["classification", "anticipation"])
def test_dashboard_keys_exist_in_runs(trained, task):
    run = trained(task)
    catalog = MetricCatalog.from_dict(json.loads((run / "run.json").read_text())["catalog"])
    bars, curves, _ = build_workspace(task, catalog, "team", "project").sections
    keys = read_metrics(run).keys()
    assert {key for panel in bars.panels for key in panel.metrics} <= keys
    assert any(re.match(curves.panels[0].metric_regex, key) for key in keys)


def test_dashboard_follows_declared_metrics():
    catalog = MetricCatalog({"map": MetricSpec(True), "loss": MetricSpec(False)})
    bars, curves, _ = build_workspace("tools", catalog, "team", "project").sections
    assert [panel.metrics for panel in bars.panels] == [["test/map"], ["test/loss"]]
    assert re.match(curves.panels[0].metric_regex, "val/map")


class ArtifactRecorder:
    def log_artifact(self, artifact):
        self.files = {name: entry.local_path for name, entry in artifact.manifest.entries.items()}


def test_model_artifact_predicts_and_names_no_surgery(trained, tmp_path):
    recorder, run = ArtifactRecorder(), trained("rsd")
    log_model_artifact(recorder, "model", run, {})
    for name, path in recorder.files.items():
        copy_file(Path(path), tmp_path / name)
        assert b"video0" not in Path(path).read_bytes()
    frame = np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8)
    assert load(tmp_path / "fold0").push(frame) == load(run).push(frame)
    seen = read_weights_provenance(tmp_path / "fold0/forecast.pt").surgeries
    assert len(seen) == len(load_provenance(run / "models/fold0").surgeries)


def test_model_artifact_rejects_path_argument(trained, tmp_path):
    run = shutil.copytree(trained("anatomy"), tmp_path / "run")
    manifest = json.loads((run / "models/fold0/manifest.json").read_text())
    encoder = {"name": "lab:Encoder", "args": {"file": str(run)}}
    manifest["networks"]["seg"]["arguments"]["encoder"] = encoder
    (run / "models/fold0/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="has the path"):
        log_model_artifact(ArtifactRecorder(), "model", run, {})


def test_charts_follow_declared_metrics_and_average_seeds():
    catalog = MetricCatalog({"skill": MetricSpec(True)}, {"mean": MethodSpec(("skill",), False)})
    metrics = {"test/skill": 0.7, "test/mean/skill": 0.5, "test/skill/suture": 0.6, "val/skill": 1}
    charts = {c.name: c.rows for c in iter_metric_charts(Results(metrics, catalog=catalog))}
    assert charts == {
        "skill_by_method": [{"method": "model", "value": 0.7}, {"method": "mean", "value": 0.5}],
        "skill_by_class": [{"class": "suture", "value": 0.6}],
    }
    rows = [{"seed": seed, "surgery": "private", "x": "a", "y": seed} for seed in (1, 2)]
    (chart,) = build_panels({}, [ChartSpec("bars", "Bars", rows, "x", "y")]).values()
    assert chart.table.data == [["a", 1.5]]
