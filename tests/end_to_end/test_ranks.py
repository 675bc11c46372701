"""Tests of the CLI with two CPU ranks on the gloo backend."""

import json
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from helpers import (
    KEEP_CHECKPOINTS_FAULT,
    TINY_OVERRIDES,
    assert_exit_success,
    find_free_port,
    load_weights,
    read_csv_rows,
    read_directory_contents,
    read_metrics,
    run_cli,
    run_python_code,
    start_cli_process,
    train_recipe,
    wait_for_exit,
    write_text_file,
)

pytestmark = pytest.mark.slow

CPU_OVERRIDE = "trainer.accelerator=cpu"
ONE_STEP_OVERRIDES = [CPU_OVERRIDE, "trainer.max_steps=1", "trainer.gradient_clip_val=0"]


def load_gradients(run_directory):
    """Recover each stage's gradients: after one step, Adam's `exp_avg` is 0.1 * gradient."""
    gradients_by_stage = {}
    for path in run_directory.glob("stages/*/last.ckpt"):
        stage_name = path.parent.name[:-17]  # Strip the hash suffix.
        optimizer_state = torch.load(path, weights_only=True)["optimizer_states"][0]["state"]
        gradients_by_stage[stage_name] = {
            index: 10 * state["exp_avg"] for index, state in optimizer_state.items()
        }
    return gradients_by_stage


def train_on_one_and_two_ranks(recipe, root, output_directory, *settings):
    assert_exit_success(
        start_cli_process(
            "run",
            recipe,
            f"data.root={root}",
            f"run.dir={output_directory / 'two'}",
            *settings,
            "trainer.devices=2",
            fault=KEEP_CHECKPOINTS_FAULT,
        )
    )
    return train_recipe(recipe, root, output_directory / "one", *settings), output_directory / "two"


@pytest.mark.usefixtures("kept_checkpoints")
def test_duration_gradients_match_single_process(videos, tmp_path):
    """Cover odd batch sizes, unequal sequence lengths, and an empty rank (batch_size=1)."""
    settings = [
        *TINY_OVERRIDES,
        *ONE_STEP_OVERRIDES,
        "methods=[phase-lstm-mean,time-lstm,forecast]",
        "cnn.batch_size=5",
        "cnn.lr=1e-30",
    ]
    for stage, batch_size in (("phase_lstm", 3), ("time_lstm", 1), ("forecast", 5)):
        settings += [f"{stage}.dropout=0", f"{stage}.batch_size={batch_size}"]
    one_rank, two_ranks = map(
        load_gradients, train_on_one_and_two_ranks("rsd-paper", videos, tmp_path, *settings)
    )
    assert len(one_rank) == 4
    torch.testing.assert_close(two_ranks, one_rank, rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("kept_checkpoints")
def test_segmentation_gradients_match_with_class_on_one_rank(masks, tmp_path):
    settings = [*TINY_OVERRIDES, *ONE_STEP_OVERRIDES, "seg.batch_size=9", "seg.exclusion=false"]
    one_rank, two_ranks = map(
        load_gradients, train_on_one_and_two_ranks("anatomy-realtime", masks, tmp_path, *settings)
    )
    # The last bias of the decoder of `rare` precedes the presence head's three parameters.
    assert one_rank["seg"][max(one_rank["seg"]) - 3].any()
    torch.testing.assert_close(two_ranks, one_rank, rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("kept_checkpoints")
def test_gradients_match_with_distillation_and_weight_averaging(masks, tmp_path):
    settings = [
        *TINY_OVERRIDES,
        *ONE_STEP_OVERRIDES,
        "data.classes=[liver,tool]",
        "seg.batch_size=5",
    ]
    teacher = train_recipe("anatomy-realtime", masks, tmp_path / "teacher", *settings)
    settings += [f"seg.teacher={teacher}", "seg.averaging=0.2"]
    one_rank, two_ranks = map(
        load_gradients, train_on_one_and_two_ranks("anatomy-realtime", masks, tmp_path, *settings)
    )
    torch.testing.assert_close(two_ranks, one_rank, rtol=1e-3, atol=1e-5)


def test_decoder_trained_only_on_rank_1_is_saved(masks, tmp_path):
    def get_rare_image_rank(seed):
        order = np.arange(9)
        np.random.default_rng([seed, 0]).shuffle(order)
        return order.tolist().index(0) % 2

    settings = [
        *TINY_OVERRIDES,
        CPU_OVERRIDE,
        "trainer.max_epochs=1",
        f"seed={next(filter(get_rare_image_rank, range(99)))}",
    ]
    recipe = "anatomy-paper-combined"
    assert_exit_success(
        start_cli_process(
            "run",
            recipe,
            f"data.root={masks}",
            f"run.dir={tmp_path / 'two'}",
            *settings,
            "trainer.devices=2",
        )
    )
    run_directories = (
        tmp_path / "two",
        train_recipe(recipe, masks, tmp_path / "untrained", *settings, "seg.lr=1e-30"),
    )
    saved_weights, initial_weights = (
        torch.load(run_directory / "models/fold0/seg.pt", weights_only=True)
        for run_directory in run_directories
    )
    assert not any(
        "running_" in key for key in saved_weights
    )  # no running statistics to synchronize
    for key in ("decoders.2.logit.weight", "decoders.2.decoder.bn.bias"):
        assert (saved_weights[key] - initial_weights[key]).abs().max() > 5e-5


def test_evaluation_matches_on_one_and_two_ranks(trained, videos, masks, tmp_path):
    """Evaluate three validation and nine test images, then one validation and one test video."""
    settings = [
        *TINY_OVERRIDES,
        CPU_OVERRIDE,
        "data.classes=[liver,tool]",
        f"model.init_from={trained('anatomy')}",
        "seg.lr=1e-30",
    ]
    one_rank, two_ranks = train_on_one_and_two_ranks("anatomy", masks, tmp_path / "seg", *settings)
    assert read_metrics(two_ranks) == pytest.approx(read_metrics(one_rank))
    assert read_directory_contents(two_ranks / "predictions") == read_directory_contents(
        one_rank / "predictions"
    )

    source_directory = trained("rsd-paper")
    split_rows = read_csv_rows(source_directory / "splits.csv")[:-2]
    split = write_text_file(
        tmp_path / "split.csv",
        "video,split\n" + "".join(f"{row['case']},{row['split']}\n" for row in split_rows),
    )
    assert [row["split"] for row in split_rows[-3:]] == ["train", "val", "test"]
    frozen_overrides = [f"{stage}.lr=1e-30" for stage in ("cnn", "phase_lstm", "time_lstm")]
    frozen_overrides += ["phase_lstm.hidden=8", "time_lstm.hidden=8"]
    settings = [
        *TINY_OVERRIDES,
        CPU_OVERRIDE,
        *frozen_overrides,
        f"split.file={split}",
        f"model.init_from={source_directory}",
    ]
    one_rank, two_ranks = train_on_one_and_two_ranks(
        "rsd-paper", videos, tmp_path / "rsd", *settings
    )
    assert read_metrics(two_ranks) == pytest.approx(read_metrics(one_rank))
    assert read_directory_contents(two_ranks / "predictions") == read_directory_contents(
        one_rank / "predictions"
    )


def test_torchrun_trains_on_two_nodes(videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    command = [
        "run",
        "rsd-paper",
        f"data.root={videos}",
        *TINY_OVERRIDES,
        CPU_OVERRIDE,
        "trainer.num_nodes=2",
        "wandb.mode=offline",
    ]
    nodes = [
        start_cli_process(*command, launcher=[*torchrun, f"--node-rank={node_rank}", "--no-python"])
        for node_rank in (0, 1)
    ]
    for node in nodes:
        assert_exit_success(node)
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert read_metrics(run_directory)["test/time-lstm/mae_s"] > 0
    assert len(list(tmp_path.rglob("offline-run-*"))) == 4  # three training stages and the summary


def test_fold_array_jobs_share_run_directory(videos, tmp_path):
    settings = [*TINY_OVERRIDES, "split.folds=2", "methods=[time-lstm]"]
    command = [
        "run",
        "rsd-labels",
        f"data.root={videos}",
        f"run.dir={tmp_path / 'array'}",
        *settings,
    ]
    processes = [start_cli_process(*command, f"run.folds=[{fold}]") for fold in (0, 1, 1)]
    outputs = [assert_exit_success(process) for process in processes]
    assert sum(output.count("Fold 1: time-lstm\n") for output in outputs) == 1
    run_cli(*command)
    single_job_directory = train_recipe("rsd-labels", videos, tmp_path / "alone", *settings)
    assert read_directory_contents(tmp_path / "array/predictions") == read_directory_contents(
        single_job_directory / "predictions"
    )


def test_both_ranks_populate_cache(videos, tmp_path):
    write_text_file(
        tmp_path / "sitecustomize.py",
        "import os, sys\n"
        "def log_rename(event, arguments):\n"
        "    if event == 'os.rename' and str(arguments[1]).endswith('/pack'):\n"
        "        os.write(1, b'filled by ' + os.environb[b'RANK'])\n"
        "sys.addaudithook(log_rename)\n",
    )
    settings = [
        f"data.root={videos}",
        f"data.cache={tmp_path / 'cache'}",
        *TINY_OVERRIDES,
        *ONE_STEP_OVERRIDES,
    ]
    settings += [f"run.dir={tmp_path / 'run'}", "trainer.devices=2"]
    output = assert_exit_success(
        start_cli_process("run", "phase-cnn", *settings, PYTHONPATH=str(tmp_path))
    )
    entry_counts = [output.count(f"filled by {rank}") for rank in (0, 1)]
    assert min(entry_counts) > 0
    assert sum(entry_counts) == 23  # each video's packet index and frames, and one duplicate search


def test_user_error_on_two_ranks_is_printed_once(tmp_path):
    status, output = wait_for_exit(
        start_cli_process(
            "run", "rsd", f"data.root={tmp_path / 'no'}", CPU_OVERRIDE, "trainer.devices=2"
        )
    )
    assert (status, output.count("no such directory"), "Traceback" in output) == (2, 1, False), (
        output
    )


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_strategy_setting_controls_process_group(timelines, tmp_path, strategy):
    code = (
        "import sys, torch; from lapsight.experiments.cli.commands import app;"
        "app(sys.argv[1:], standalone_mode=False); print(torch.distributed.is_initialized())"
    )
    settings = [f"data.root={timelines}", f"run.dir={tmp_path}", f"trainer.strategy={strategy}"]
    output = run_python_code(code, "run", "rsd-labels", *TINY_OVERRIDES, CPU_OVERRIDE, *settings)
    assert output.split()[-1] == str(strategy == "ddp")


@pytest.mark.parametrize(
    ("recipe", "settings", "stages"),
    [
        (
            "anatomy-realtime",
            ["seg.lr=1e-30", "seg.false_alarm_rate=0.5", "trainer.precision=bf16-mixed"],
            ["precision", "postprocessing", "thresholds"],
        ),
        ("phase", ["cnn.target=none", "phase.lr=1e-30"], ["probe"]),
        (
            "rsd",
            ["cnn.lr=1e-30", "forecast.lr=1e-30", "cnn.trainer.precision=bf16-mixed"],
            ["precision"],
        ),
    ],
)
def test_sharded_tuning_matches_single_process(request, tmp_path, recipe, settings, stages):
    root = request.getfixturevalue("masks" if "anatomy" in recipe else "videos")
    settings = [*TINY_OVERRIDES, *ONE_STEP_OVERRIDES, *settings]
    runs = train_on_one_and_two_ranks(recipe, root, tmp_path, *settings)
    assert all(list(runs[1].glob(f"stages/{stage}-*/done.json")) for stage in stages)
    one_rank, two_ranks = (
        tree_leaves(json.loads((run / "models/fold0/manifest.json").read_text()) | {"files": {}})
        for run in runs
    )
    assert two_ranks == [pytest.approx(x, 1e-3) if isinstance(x, float) else x for x in one_rank]


@pytest.mark.usefixtures("kept_checkpoints")
def test_anticipation_gradients_match_single_process(videos, tmp_path):
    settings = [*TINY_OVERRIDES, *ONE_STEP_OVERRIDES, "cnn.batch_size=5", "cnn.lr=1e-30"]
    settings += [f"anticipation.{s}" for s in ("dropout=0", "batch_size=3", "horizons_min=[0.1]")]
    runs = train_on_one_and_two_ranks("anticipation", videos, tmp_path, *settings)
    expected, actual = map(load_gradients, runs)
    assert expected.keys() == {"cnn", "anticipation"}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-2)
    key = "test/phases/wmae_0.1min"
    assert read_metrics(runs[1])[key] == pytest.approx(read_metrics(runs[0])[key], abs=1e-3)


def test_end_to_end_fit_matches_single_process(videos, tmp_path):
    """Three streams of unequal length on two ranks, with a state that spans several steps."""
    settings = [*TINY_OVERRIDES, CPU_OVERRIDE, "cnn.optimiser=sgd", "cnn.lr=0.1", "phase.hidden=8"]
    settings += ["cnn.clip_length=8", "cnn.batch_size=3", "trainer.max_epochs=1"]
    runs = train_on_one_and_two_ranks("phase-end-to-end", videos, tmp_path, *settings)
    torch.testing.assert_close(*map(load_weights, runs), atol=1e-4, rtol=1e-3)
    key = "val/phase/accuracy"
    assert read_metrics(runs[0])[key] == pytest.approx(read_metrics(runs[1])[key])
