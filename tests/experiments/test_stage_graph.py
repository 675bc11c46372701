"""Stages, on a task that trains no network."""

import re
from pathlib import Path

import pytest

from helpers import REPOSITORY_ROOT, read_metrics, run_cli
from lapsight.core.errors import UserError
from lapsight.evaluation.bootstrap import stack_sums_and_counts
from lapsight.experiments import MetricSpec, Results, Stage, Task, TaskConfig, run
from lapsight.experiments.pipeline.stage_graph import select_stages
from lapsight.experiments.task_registry import BUILTIN_TASKS
from lapsight.sources import PreparedSurgeries

CALLS = []


class MeanConfig(TaskConfig):
    scale: float = 1.0
    offset_s: float = 0.0
    offset_file: Path | None = None


class MeanTask(Task[MeanConfig]):
    """Predicts each surgery's duration as the training mean."""

    config_class = MeanConfig
    metrics = {"bias_s": MetricSpec(higher_is_better=None, unit="s")}  # noqa: RUF012

    def load_data(self):
        return PreparedSurgeries(self.config.data.root, "phases")

    def build_stages(self):
        def fit(context):
            CALLS.append("mean")
            durations_s = self.data.get_durations_s(context.fold.train)
            mean_s = self.config.scale * sum(durations_s) / len(durations_s)
            (context.directory / "mean").write_text(str(mean_s))

        def test(context):
            CALLS.append("test")
            value = float((context.outputs[mean] / "mean").read_text()) + self.config.offset_s
            (context.directory / "prediction").write_text(str(value))

        mean = Stage("mean", fit, {"scale": self.config.scale}, role="train")
        skipped = Stage("skipped", CALLS.append, dependencies=[mean], condition=lambda _: False)
        settings = {"offset_s": self.config.offset_s}
        return [mean, skipped, Stage("test", test, settings, [mean, skipped], "test")]

    def compute_results(self, outputs):
        biases_s = {
            name: float((output.directory / "prediction").read_text()) - duration_s
            for output in outputs
            for name in output.fold.test
            for duration_s in self.data.get_durations_s([name])
        }
        results = Results({"test/bias_s": sum(biases_s.values()) / len(biases_s)})
        results.add_totals(
            "test/", biases_s, {"bias_s": stack_sums_and_counts([*biases_s.values()])}
        )
        return results


@pytest.fixture
def run_task(timelines, tmp_path, monkeypatch):
    """Return a function that runs `MeanTask`, and gives the stages that it called."""
    monkeypatch.setattr("lapsight.experiments.planning.hash_component_source", lambda _: None)

    def run_and_list_calls(**settings):
        CALLS.clear()
        base = {
            "data.root": timelines,
            "run.dir": tmp_path,
            "split.folds": 1,
            "run.overwrite": True,
        }
        run_and_list_calls.result = run(MeanTask, base | settings)
        return CALLS

    return run_and_list_calls


def test_finished_stages_are_reused(run_task):
    assert run_task() == ["mean", "test"]
    assert run_task() == []


def test_changed_setting_reruns_only_its_stage_and_dependents(run_task):
    run_task()
    assert run_task(offset_s=5) == ["test"]
    assert run_task(scale=2) == ["mean", "test"]


def test_other_seed_or_split_reruns_stages(run_task):
    run_task()
    assert run_task(seed=1) == ["mean", "test"]
    assert run_task(**{"split.seed": 3}) == ["mean", "test"]


def test_trial_skips_test_stages(run_task):
    assert run_task(**{"run.trial": "a"}) == ["mean"]


def test_unbounded_metric_has_negative_interval(run_task, tmp_path):
    run_task(offset_s=-1000)
    (row,) = run_task.result.tables["headline"].to_dict("records")
    assert row["low"] < read_metrics(tmp_path)["test/bias_s"] < row["high"] < 0


def test_path_setting_is_not_shown(run_task, tmp_path):
    run_task(offset_file=tmp_path / "patient-name.txt")
    assert "patient-name" not in (tmp_path / "report.html").read_text()


def test_dry_run_lists_declared_stages_without_calling_them(run_task, timelines, tmp_path):
    CALLS.clear()
    task = f"{MeanTask.__module__}:MeanTask"
    output = run_cli("run", task, f"data.root={timelines}", "split.folds=1", "--dry-run")
    assert re.findall(r"Fold 0: (.*)", output) == [
        "mean: would run",
        "skipped: may run",
        "test: would run",
    ]
    assert CALLS == []


def test_dependency_must_be_listed_first():
    first = Stage("first", print)
    with pytest.raises(UserError, match="second depends on first"):
        select_stages([Stage("second", print, dependencies=[first]), first], False, False)


@pytest.mark.parametrize("package", ["pipeline", "config", "sweeps", "tracking"])
def test_shared_package_names_no_task(package):
    names = {*BUILTIN_TASKS, "rsd", "forecast", "seg"} - {"lightning"}  # also the library's name
    for path in (REPOSITORY_ROOT / "experiments" / package).glob("*.py"):
        assert names.isdisjoint(re.findall("[a-z]+", path.read_text().lower())), path
