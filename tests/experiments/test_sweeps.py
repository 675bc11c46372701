import json
import os
import signal

import optuna
import pytest
import yaml
from wandb.apis.public.sweeps import _validate_config_and_fill_distribution as parse_wandb_sweep

from helpers import (
    TINY_OVERRIDES,
    assert_exit_success,
    read_csv_rows,
    read_metrics,
    run_cli,
    start_cli_process,
    wait_for_exit,
    wait_until,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.experiments.config.recipe_files import list_builtin_files
from lapsight.experiments.loading import load_config
from lapsight.experiments.sweeps.hyperband import Hyperband
from lapsight.experiments.sweeps.spec import check_parameter_keys, read_search_space
from lapsight.experiments.sweeps.sweep import Sweep, affects_training
from lapsight.experiments.tasks.duration.config import DurationConfig

SWEEP_HEADER = """
method: {method}
metric: {{name: val/time-lstm/mae_s, goal: minimize}}
command: [lapsight, run, rsd-paper, "methods=[time-lstm]", "${{args}}"]
parameters:
"""


def write_sweep_file(directory, parameters, method="random"):
    return write_text_file(
        directory / "sweep.yaml", SWEEP_HEADER.format(method=method) + parameters
    )


@pytest.mark.parametrize("name", list_builtin_files("sweeps"))
def test_builtin_sweep_is_valid(name):
    assert read_search_space(list_builtin_files("sweeps")[name]).metric.startswith("val/")


@pytest.mark.parametrize(
    ("spec", "low", "high", "expected_type"),
    [
        ("{min: 1, max: 3}", 1, 3, int),
        ("{min: 1e-5, max: 1e-3, distribution: log_uniform_values}", 1e-5, 1e-3, float),
        ("{min: 0, max: 1, distribution: log_uniform}", 1, 2.72, float),
        ("{min: 0, max: 1, distribution: inv_log_uniform}", 0.36, 1, float),
        ("{min: 8, max: 64, q: 8, distribution: q_log_uniform_values}", 8, 64, int),
        ("{mu: 50, sigma: 1, distribution: q_normal}", 45, 55, int),
        ("{values: [1, 2, 3], probabilities: [0, 0.5, 0.5]}", 2, 3, int),
    ],
)
def test_distribution_samples_have_expected_range_and_type(
    tmp_path, spec, low, high, expected_type
):
    parameter = read_search_space(write_sweep_file(tmp_path, f"  cnn.lr: {spec}")).parameters[
        "cnn.lr"
    ]
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    samples = [parameter.sample_value(study.ask(), "x") for _ in range(40)]
    assert low <= min(samples) < max(samples) <= high
    assert {type(value) for value in samples} == {expected_type}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("{min: 0, max: 0.5}", {"distribution": "uniform", "min": 0.0, "max": 0.5}),
        ("{min: 1e-5, max: 1e-3}", {"distribution": "uniform", "min": 1e-5, "max": 1e-3}),
        ("{min: 1, max: 3}", {"distribution": "int_uniform", "min": 1, "max": 3}),
    ],
)
def test_wandb_config_matches_local_search_space(tmp_path, spec, expected):
    wandb_config = read_search_space(
        write_sweep_file(tmp_path, f"  cnn.lr: {spec}")
    ).to_wandb_config([])
    assert parse_wandb_sweep(wandb_config)["parameters"] == {"cnn.lr": expected}
    assert wandb_config["metric"]["name"] == "final/val/time-lstm/mae_s"


@pytest.mark.parametrize("name", list_builtin_files("sweeps"))
def test_wandb_accepts_builtin_sweep_unchanged(name):
    sweep_config = yaml.safe_load(list_builtin_files("sweeps")[name].read_text())
    assert parse_wandb_sweep(sweep_config)["metric"]["name"].startswith("final/val/")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [({"min_iter": 3}, Hyperband(3, 3, None)), ({"max_iter": 27, "s": 2}, Hyperband(3, 3, 27))],
)
def test_hyperband_brackets_match_wandb(spec, expected):
    assert Hyperband.from_spec({"type": "hyperband"} | spec) == expected


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_pruner_stops_underperforming_trial_at_bracket(goal, sign):
    hyperband = Hyperband(2, 2, None)
    study = optuna.create_study(direction=goal, pruner=hyperband.build_pruner())
    trials = [study.ask() for _ in range(3)]
    curves = [(0, [5, 4, 3]), (1, [9]), (1, [9, 8]), (2, [3, 9, 9])]
    stopped = [
        hyperband.should_prune(trials[trial_index], [sign * value for value in curve])
        for trial_index, curve in curves
    ]
    assert stopped == [False, False, True, False]


@pytest.mark.slow
def test_hyperband_prunes_non_converging_trial(timelines, tmp_path):
    search_yaml = (
        "  time_lstm.lr: {values: [0.01, 1e-9]}\nearly_terminate: {type: hyperband, min_iter: 8}"
    )
    output_directory = tmp_path / "out"
    settings = [
        f"data.root={timelines}",
        f"run.dir={output_directory}",
        *TINY_OVERRIDES,
        "data.inputs=phases",
    ]
    settings += ["trainer.max_epochs=60", "time_lstm.patience=null", "time_lstm.hidden=8"]
    run_cli("sweep", write_sweep_file(tmp_path, search_yaml, "grid"), *settings)
    trials = [
        (row["time_lstm.lr"], row["finished"])
        for row in read_csv_rows(output_directory / "trials.csv")
    ]
    assert trials == [("0.01", "yes"), ("1e-09", "no")]
    assert (
        8
        <= len(json.loads((output_directory / "trials/001/curves/time-lstm.json").read_text()))
        < 60
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "  cnn.lr: {value: 1}\nearly_terminate: {type: hyperband}",
            "either min_iter, or max_iter and s",
        ),
        ("  cnn.lr: {distribution: beta}", "'beta' is not supported"),
        ("  cnn.rl: {value: 1}", "unknown key"),
        ("  cnn.lr: {min: 1}", "check 'max'"),
        ("  data.root: {value: /data}", "is a path"),
        ("  split.seed: {values: [1, 2]}", "share one split"),
        ("  cnn.lr: {value: 1}\nmetric: {name: test/iou}", "never see test data"),
    ],
)
def test_search_space_rejects_unsupported_spec(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        path = write_sweep_file(tmp_path, text)
        check_parameter_keys(read_search_space(path), DurationConfig, path)


@pytest.mark.slow
def test_killed_sweep_resumes_tolerates_failed_trial_and_reuses_cnn(videos, tmp_path):
    search_yaml = "  time_lstm.lr: {values: [0.01, 1.0e+38, 0.001]}"
    sweep_path = write_sweep_file(tmp_path, search_yaml, "grid")
    output_directory = tmp_path / "out"
    command = [
        "sweep",
        sweep_path,
        f"data.root={videos}",
        f"run.dir={output_directory}",
        *TINY_OVERRIDES,
        "split.folds=2",
    ]
    process = start_cli_process(*command)
    wait_until(lambda: (output_directory / "logs/001.log").exists() or process.poll() is not None)
    os.kill(process.pid, signal.SIGKILL)
    wait_for_exit(process)
    output = assert_exit_success(start_cli_process(*command, "--parallel=2"))
    assert ("Trial 1 " in output, "Trial 2 of 3: failed" in output) == (False, True), output
    trials = read_csv_rows(output_directory / "trials.csv")
    assert sorted(row["time_lstm.lr"] for row in trials) == ["0.001", "0.01"]
    assert (
        len(list(output_directory.glob("stages/phase-cnn-*"))),
        list(output_directory.glob("stages/test*")),
    ) == (1, [])
    lstm_stages = set(output_directory.glob("stages/time-lstm-*"))
    run_cli("run", output_directory / "best.yaml")
    assert set(output_directory.glob("stages/time-lstm-*")) == lstm_stages
    assert read_metrics(output_directory)["val/time-lstm/mae_s"] == min(
        float(row["val/time-lstm/mae_s"]) for row in trials
    )
    assert "not free of test data" not in (output_directory / "report.html").read_text()
    run_cli("run", output_directory / "best.yaml", "run.folds=[]")
    assert "not free of test data" in (output_directory / "report.html").read_text()


@pytest.mark.slow
def test_bayesian_sweep_samples_distinct_values(videos, tmp_path):
    sweep_path = write_sweep_file(
        tmp_path, "  time_lstm: {parameters: {dropout: {min: 0.0, max: 0.5}}}", "bayes"
    )
    run_cli(
        "sweep",
        sweep_path,
        f"data.root={videos}",
        f"run.dir={tmp_path / 'out'}",
        *TINY_OVERRIDES,
        "data.inputs=phases",
        "--trials=2",
    )
    assert (
        len({row["time_lstm.dropout"] for row in read_csv_rows(tmp_path / "out/trials.csv")}) == 2
    )


@pytest.mark.parametrize(
    ("recipe", "settings", "key", "expected"),
    [
        ("anatomy", {}, "seg.tidy", False),
        ("anatomy", {}, "seg.false_alarm_rate", False),
        ("anatomy", {}, "seg.unlabelled_ratio", False),
        ("anatomy", {"seg.teacher": "run"}, "seg.unlabelled_ratio", True),
        ("anatomy", {"seg.teacher": "run"}, "seg.unlabelled_every_s", False),
        ("anatomy", {}, "data.crop", True),
        ("rsd-labels", {}, "data.crop", False),
    ],
)
def test_affects_training_detects_effective_settings(recipe, settings, key, expected):
    assert affects_training(load_config(recipe, settings), key) == expected


@pytest.mark.parametrize("key", ["phase.lr", "forecast.horizon_s", "data.workers"])
def test_sweep_rejects_parameter_without_effect(videos, tmp_path, key):
    sweep_path = write_sweep_file(tmp_path, f"  {key}: {{min: 1, max: 2}}\n")
    with pytest.raises(UserError, match=f"{key}.* would (change nothing|have no effect)"):
        run_cli(
            "sweep",
            sweep_path,
            f"data.root={videos}",
            f"run.dir={tmp_path / 'out'}",
            *TINY_OVERRIDES,
        )


@pytest.mark.slow
def test_sweep_of_format_2_continues_with_its_trials(timelines, tmp_path):
    sweep_path = write_sweep_file(tmp_path, "  time_lstm.dropout: {min: 0.0, max: 0.5}")
    directory = tmp_path / "out"
    settings = [f"data.root={timelines}", f"run.dir={directory}", "data.inputs=phases"]
    settings += TINY_OVERRIDES
    values = {"time_lstm.dropout": 0.125}
    trials = [{"values": values, "drawn": values, "objective": None}]
    identity = Sweep.from_file(str(sweep_path), settings).identity
    directory.mkdir(exist_ok=True)
    stored = {"format_version": 2, "identity": identity, "trials": trials}
    write_text_file(directory / "sweep.json", json.dumps(stored))
    run_cli("sweep", sweep_path, *settings, "--trials=2")
    dropouts = [row["time_lstm.dropout"] for row in read_csv_rows(directory / "trials.csv")]
    assert (len(dropouts), dropouts.count("0.125")) == (2, 1)
