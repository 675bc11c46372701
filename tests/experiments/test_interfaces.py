"""`lapsight.experiments.run`, and the CLI's dry run, help and shell completion."""

import logging
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

import custom_components
from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    read_csv_rows,
    read_metrics,
    run_cli,
    start_cli_process,
    train_recipe,
)
from lapsight.core.errors import UserError
from lapsight.experiments import run

BASE_SETTINGS = {"split.folds": 1, "trainer": {"max_epochs": 2, "accelerator": "cpu"}}


def test_run_returns_saved_results_and_restores_process_state(timelines, tmp_path):
    """`run` is called in a worker thread, where signal handlers cannot be installed."""
    settings = BASE_SETTINGS | {"data.root": timelines, "run.dir": tmp_path, "forecast.members": 2}
    log_level = logging.getLogger("lightning.pytorch").level
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run, "rsd-labels", settings).result()
    assert result.dir == tmp_path
    assert result.metrics["test/forecast/mae_s"] == read_metrics(tmp_path)["test/forecast/mae_s"]
    mae_by_method = result.tables["per_video"].groupby("method")["mae_s"].mean()
    assert mae_by_method["forecast"] == pytest.approx(result.metrics["test/forecast/mae_s"])
    assert result.tables.keys() == {path.stem for path in tmp_path.glob("tables/*.csv")}
    assert logging.getLogger("lightning.pytorch").level == log_level
    assert not any(module and "lightning" in str(module) for _, _, _, module, _ in warnings.filters)


@pytest.mark.slow
def test_run_passes_import_path_to_ranks(timelines, tmp_path):
    settings = BASE_SETTINGS | {"data.root": timelines, "methods": ["time-lstm"]}
    settings |= {"time_lstm.backbone": custom_components.Stateless, "time_lstm.dropout": 0}
    single_rank = run("rsd-labels", settings | {"run.dir": tmp_path / "one"})
    two_ranks = run("rsd-labels", settings | {"run.dir": tmp_path / "two", "trainer.devices": 2})
    assert two_ranks.metrics == pytest.approx(single_rank.metrics, rel=1e-3, nan_ok=True)
    assert len(two_ranks.tables["per_video"]) == len(
        read_csv_rows(two_ranks.dir / "tables/per_video.csv")
    )


@pytest.mark.slow
def test_run_retrains_when_notebook_source_changes(timelines, tmp_path, monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.chdir(tmp_path)
    settings = BASE_SETTINGS | {"data.root": timelines, "methods": ["time-lstm"]}

    def execute_cell_and_train(cell, **overrides):
        exec(cell, vars(notebook))
        return run("rsd-labels", settings | {"time_lstm.backbone": notebook.Net} | overrides).dir

    class_source = (
        "from custom_components import Stateless\n"
        "class Net(Stateless):\n def mix(s, y): return gain(y)\n"
    )
    first_directory = execute_cell_and_train(f"{class_source}def gain(y): return 2 * y")
    assert execute_cell_and_train(class_source) == first_directory
    assert execute_cell_and_train("def gain(y): return 3 * y") != first_directory
    with pytest.raises(UserError, match="Move it to a module"):
        execute_cell_and_train("", **{"trainer.devices": 2})


@pytest.mark.slow
def test_dry_run_lists_stages_without_writing_run_directory(videos, tmp_path):
    settings = [*TINY_OVERRIDES, "methods=[time-lstm]", f"data.cache={tmp_path / 'cache'}"]
    command = ["run", "rsd-paper", f"data.root={videos}", f"run.dir={tmp_path / 'run'}", *settings]
    stages = ["phase-cnn", "features", "time-lstm", "test-features", "test"]

    def get_stage_statuses(*overrides):
        lines = [
            line.split(": ") for line in run_cli(*command, "--dry-run", *overrides).splitlines()
        ]
        return {line[1]: line[2] for line in lines if len(line) == 3}

    assert list(get_stage_statuses().items()) == [(stage, "would run") for stage in stages]
    assert "Filling the cache" in run_cli(*command, "--dry-run")
    run_cli("prepare", *command[1:])
    assert get_stage_statuses() == dict.fromkeys(stages, "would run")
    assert not (tmp_path / "run").exists()
    train_recipe("rsd-paper", videos, tmp_path / "run", *settings)
    assert get_stage_statuses() == dict.fromkeys(stages, "done before")
    statuses = get_stage_statuses("time_lstm.hidden=3", "run.overwrite=true")
    assert [statuses[stage] for stage in stages[:3]] == ["done before", "done before", "would run"]


def test_cli_prints_version():
    assert run_cli("--version") == f"lapsight {version('lapsight')}\n"


def test_cli_help_lists_options():
    assert "--dry-run" in run_cli("run", "-h")
    assert "--relaxed" in run_cli("score", "phases", "-h")


def test_recipes_command_lists_builtin_recipes():
    descriptions = dict(line.split(maxsplit=1) for line in run_cli("recipes").splitlines())
    assert descriptions.keys() == {
        path.stem for path in REPOSITORY_ROOT.glob("experiments/recipes/*.yaml")
    }
    assert descriptions["phase-cnn"] == "The phase of a single frame."


@pytest.mark.parametrize(
    ("partial_command", "expected"),
    [("eva", "evaluate"), ("run rsd-b", "rsd-baselines"), ("run rsd split.fi", "split.file=")],
)
def test_shell_completes_commands_recipes_and_settings(partial_command, expected):
    environment = {
        "COMP_WORDS": f"lapsight {partial_command}",
        "COMP_CWORD": str(len(partial_command.split())),
    }
    process = start_cli_process(_LAPSIGHT_COMPLETE="complete_bash", **environment)
    assert assert_exit_success(process).split() == [expected]
