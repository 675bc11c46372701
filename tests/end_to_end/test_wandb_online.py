"""Tests of the real W&B client and agent in online mode, against a fake loopback server."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import (
    TINY_OVERRIDES,
    assert_exit_success,
    read_csv_rows,
    read_metrics,
    start_cli_process,
    wait_for_exit,
    write_text_file,
)

pytestmark = pytest.mark.slow

BIN_DIRECTORY = Path(sys.executable).parent
SHORT_TIMEOUT_LAUNCHER = (
    "import sys; from lapsight.experiments import cli; "
    "from lapsight.experiments.tracking import async_wandb_client as client; "
    "client.TIMEOUT_S = 4; sys.argv[1:] = sys.argv[5:]; cli.main()"
)
"""Launcher code that runs the command in its arguments with a 4 s W&B timeout."""
SWEEP_YAML = """
method: grid
metric: {name: val/time-lstm/mae_s, goal: minimize}
command: [lapsight, run, rsd-labels, "methods=[time-lstm]", "${args}"]
parameters:
  time_lstm.lr: {values: [1e-5, 0.01]}
"""


def build_training_command(timelines, run_directory, *settings):
    path_overrides = [f"data.root={timelines}", f"run.dir={run_directory}"]
    return ["run", "rsd-labels", *path_overrides, *TINY_OVERRIDES, "methods=[time-lstm]", *settings]


def build_baselines_command(timelines, run_directory):
    return [
        "run",
        "rsd-baselines",
        f"data.root={timelines}",
        f"run.dir={run_directory}",
        "split.folds=1",
    ]


def run_with_short_timeout(command, **environment):
    return assert_exit_success(
        start_cli_process(
            *command, launcher=[sys.executable, "-P", "-c", SHORT_TIMEOUT_LAUNCHER], **environment
        )
    )


def run_shell_command(shell_command, server, working_directory, **environment):
    variables = (
        os.environ | server.client_environment | {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}"}
    )
    variables = {key: value for key, value in (variables | environment).items() if value}
    process = subprocess.run(
        shell_command,
        shell=True,
        env=variables,
        cwd=working_directory,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr


def test_preempted_training_resumes_in_same_wandb_run(timelines, tmp_path, server):
    command = build_training_command(
        timelines, tmp_path, "trainer.max_epochs=4", "trainer.log_every_n_steps=1"
    )
    process = start_cli_process(*command, fault="SIGTERM 1 last.ckpt", **server.client_environment)
    assert wait_for_exit(process)[0] == 143
    (run,) = server.runs.values()
    assert run.was_preempted
    assert 0 < len(run.get_metric_values("train/time-lstm/loss")) < 4

    assert_exit_success(start_cli_process(*command, **server.client_environment))
    assert run is server.find_run_by_suffix("time-lstm fold0")
    assert run.exit_codes == [143, 0]
    history = read_csv_rows(tmp_path / "tables/history.csv")
    for key in ("train/time-lstm/loss", "val/time-lstm/loss", "val/time-lstm/mae_s"):
        assert run.get_metric_values(key) == pytest.approx([float(row[key]) for row in history])
    for key in ("step_loss", "lr", "items_per_s"):
        assert len(run.get_metric_values(f"train/time-lstm/{key}")) >= 4
        assert min(run.get_metric_values(f"train/time-lstm/{key}")) > 0
    assert run.get_metric_values("train/time-lstm/lr")[0] == 0.01
    summary = json.loads(server.find_run_by_suffix("summary").summary)
    assert summary["test/time-lstm/mae_s"] == read_metrics(tmp_path)["test/time-lstm/mae_s"]


@pytest.mark.parametrize(
    "outage_trigger", [b"train/time-lstm/step_loss", b"mutation CreateArtifact"]
)
def test_sync_recovers_metrics_after_outage(timelines, tmp_path, server, outage_trigger):
    """Start the outage at the first training metrics, or during the summary table upload."""
    server.outage_trigger = outage_trigger
    command = build_training_command(timelines, tmp_path, "trainer.max_epochs=5")
    output = run_with_short_timeout(command, **server.client_environment, WANDB_HTTP_TIMEOUT="1")
    assert server.error_status == 503
    assert (tmp_path / "models/fold0/time-lstm.pt").exists()
    assert "W&B has stopped responding" in output

    server.error_status = None
    run_shell_command(re.search("wandb sync .*", output)[0], server, tmp_path)
    run = server.find_run_by_suffix("time-lstm fold0")
    assert len(run.get_metric_values("train/time-lstm/loss")) == 5
    summary = json.loads(server.find_run_by_suffix("summary").summary)
    assert summary["test/time-lstm/mae_s"] == read_metrics(tmp_path)["test/time-lstm/mae_s"]


def test_training_does_not_block_on_unresponsive_server(timelines, tmp_path):
    """Use a loopback socket that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        url = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        environment = {"WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": None}
        output = run_with_short_timeout(build_training_command(timelines, tmp_path), **environment)
    assert output.index("Fold 0: test") < output.index("W&B cannot be reached")
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2


def test_rejected_api_key_is_reported(timelines, tmp_path, server):
    server.error_status = 401
    output = assert_exit_success(
        start_cli_process(
            *build_baselines_command(timelines, tmp_path), **server.client_environment
        )
    )
    assert "W&B rejected the API key" in output
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def test_deleted_run_is_reported_and_replaced(timelines, tmp_path, server):
    command = [*build_baselines_command(timelines, tmp_path), "split.folds=2"]
    assert_exit_success(start_cli_process(*command, "run.folds=[0]", **server.client_environment))
    server.deleted_run_ids = set(server.runs)
    assert "was deleted on the server" in assert_exit_success(
        start_cli_process(*command, **server.client_environment)
    )
    (new_run_id,) = server.runs.keys() - server.deleted_run_ids
    assert server.runs[new_run_id].get_metric_values("test/naive-mean/mae_s")


def test_stop_request_ends_training_without_requeue(timelines, tmp_path, server):
    server.is_stop_requested = True
    long_training_overrides = ["trainer.max_epochs=3000", "time_lstm.patience=null"]
    command = build_training_command(timelines, tmp_path, *long_training_overrides)
    process = start_cli_process(*command, **server.client_environment)
    assert wait_for_exit(process)[0] == 130
    (run,) = server.runs.values()
    assert not run.was_preempted
    assert list(tmp_path.glob("stages/*/last.ckpt"))


def assert_two_trials_logged_ranking_metric(server, output_directory):
    assert [run.sweep for run in server.runs.values()] == ["sweep1"] * 2
    for name, run in server.runs.items():
        expected_mae_s = read_metrics(output_directory / "trials" / name)["val/time-lstm/mae_s"]
        assert run.get_metric_values("final/val/time-lstm/mae_s") == [expected_mae_s]
        assert not [key for row in run.history for key in row if key.startswith("test/")]
    assert output_directory.name not in b"".join(server.received_requests).decode(errors="replace")


def test_wandb_agent_runs_two_trials(timelines, tmp_path, server):
    write_text_file(tmp_path / "sweep.yaml", SWEEP_YAML.replace("name: val/", "name: final/val/"))
    output_directory = tmp_path / "private-folder"
    local_overrides = " ".join(
        [f"data.root={timelines}", f"run.dir={output_directory}", *TINY_OVERRIDES]
    )
    shell_command = "wandb sweep sweep.yaml && wandb agent team/lapsight/sweep1"
    run_shell_command(shell_command, server, tmp_path, LAPSIGHT_SET=local_overrides)
    assert_two_trials_logged_ranking_metric(server, output_directory)


def test_printed_agent_command_runs_next_trial(timelines, tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text_file(tmp_path / "sweep.yaml", SWEEP_YAML)
    command = [
        "sweep",
        "sweep.yaml",
        "run.dir=private-folder",
        *TINY_OVERRIDES,
        "--wandb",
        "--trials=1",
    ]
    output = assert_exit_success(
        start_cli_process(
            *command, LAPSIGHT_SET=f"data.root={timelines}", **server.client_environment
        )
    )
    assert len(server.runs) == 1
    assert server.sweep["metric"]["name"] == "final/val/time-lstm/mae_s"
    run_shell_command(re.search("For more agents: (.*)", output)[1], server, timelines)
    output_directory = tmp_path / "private-folder"
    assert_two_trials_logged_ranking_metric(server, output_directory)
    assert {row["time_lstm.lr"] for row in read_csv_rows(output_directory / "trials.csv")} == {
        "1e-05",
        "0.01",
    }


def test_summary_has_labels_charts_and_model(videos, tmp_path, server):
    settings = ["methods=[phase,time-lstm]", "wandb.log_model=true", "data.name=Pilot", "name=exp"]
    command = ["run", "rsd", f"data.root={videos}", f"run.dir={tmp_path}", *TINY_OVERRIDES]
    assert_exit_success(start_cli_process(*command, *settings, **server.client_environment))
    summary_run = server.find_run_by_suffix("exp Pilot summary")
    (group,) = {run.group for run in server.runs.values()}
    data_hash = re.fullmatch(r"exp Pilot@(\w{8}) holdout test_resnet \w{8}", group)[1]
    assert f"content hash {data_hash}" in (tmp_path / "report.html").read_text()
    labels = {
        "dataset:Pilot",
        f"data_hash:{data_hash}",
        "split_name:holdout",
        "encoder:test_resnet",
    }
    for run in server.runs.values():
        assert labels < set(run.tags)
        assert any(re.fullmatch("commit:.{5,}", tag) for tag in run.tags)
    requests = b"\n".join(server.received_requests)
    for chart, vega_name in {
        "confusion_matrix": "confusion_matrix/v1",
        "jaccard_by_class": "bar/v0",
        "mae_s_by_method": "bar/v0",
        "mae_by_duration_range": "bar/v0",
    }.items():
        assert f"charts/{chart}_table" in json.loads(summary_run.summary)
        assert f"wandb/{vega_name}".encode() in requests
    assert b'"artifactTypeName":"model"' in requests
    for private_text in ("video0", tmp_path.name, "data [2023]", socket.gethostname() + '"'):
        assert private_text.encode() not in requests
