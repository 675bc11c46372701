"""Tests of signals and injected faults in CLI subprocesses.

`wait_for_exit` returns only after every child process has exited.
"""

import pytest
import torch

from helpers import (
    TINY_OVERRIDES,
    assert_exit_success,
    load_weights,
    read_directory_contents,
    read_metrics,
    start_cli_process,
    train_recipe,
    wait_for_exit,
)

pytestmark = pytest.mark.slow

CPU_OVERRIDE = "trainer.accelerator=cpu"


def read_global_step(run_directory):
    return torch.load(next(run_directory.glob("stages/*/last.ckpt")), weights_only=True)[
        "global_step"
    ]


@pytest.mark.parametrize("devices", [1, 2])
def test_resumed_run_matches_uninterrupted_weights(masks, tmp_path, devices):
    """Cover loader workers, augmentation and dropout, with three steps per epoch."""
    recipe = "anatomy-paper-combined" if devices == 1 else "anatomy-realtime"
    settings = [
        *TINY_OVERRIDES,
        CPU_OVERRIDE,
        "trainer.max_epochs=4",
        "seg.batch_size=3",
        "data.workers=1",
        f"trainer.devices={devices}",
    ]
    uninterrupted_directory, run_directory = tmp_path / "straight", tmp_path / "run"
    assert_exit_success(
        start_cli_process(
            "run", recipe, f"data.root={masks}", f"run.dir={uninterrupted_directory}", *settings
        )
    )
    command = ["run", recipe, f"data.root={masks}", f"run.dir={run_directory}", *settings]

    status, output = wait_for_exit(start_cli_process(*command, fault="SIGKILL 2 last.ckpt"))
    assert (status != 0, read_global_step(run_directory)) == (True, 3), output
    status, output = wait_for_exit(
        start_cli_process(
            *command, fault=f"SIGTERM:{'group' if devices == 1 else 'parent'} 1 last.ckpt"
        )
    )
    assert (status, "Traceback" in output) == (143, False), output
    assert 6 < read_global_step(run_directory) <= 12
    if devices == 1:
        status, output = wait_for_exit(
            start_cli_process(*command, fault="SIGINT:group 1 last.ckpt")
        )
        assert (status, read_global_step(run_directory), "Traceback" in output) == (
            130,
            10,
            False,
        ), output
    assert_exit_success(start_cli_process(*command))
    torch.testing.assert_close(
        load_weights(run_directory),
        load_weights(uninterrupted_directory),
        rtol=0,
        atol=0 if devices == 1 else 1e-6,
    )


def test_run_resumes_after_fault_in_each_stage(videos, tmp_path):
    run_directory, settings = (
        tmp_path / "run",
        [*TINY_OVERRIDES, CPU_OVERRIDE, "methods=[naive-mean,time-lstm]"],
    )
    command = [
        "run",
        "rsd-paper",
        f"data.root={videos}",
        f"run.dir={run_directory}",
        f"data.cache={tmp_path / 'cache'}",
        *settings,
    ]
    for fault in (
        "SIGKILL 15 pack",
        "SIGKILL 2 last.ckpt",
        "SIGKILL 3 features-*/*.npy",
        "full 2 time-lstm-*/last.ckpt",
        "SIGKILL 2 test-*/*.npz",
        "SIGKILL 2 run/predictions/*/*.csv",
        "full 1 report.html",
    ):
        status, output = wait_for_exit(start_cli_process(*command, fault=fault))
        expected_status = 1 if fault.startswith("full") else -9
        assert (status, "Traceback" in output) == (expected_status, False), output
    assert_exit_success(start_cli_process(*command))
    uninterrupted_directory = train_recipe("rsd-paper", videos, tmp_path / "clean", *settings)
    assert read_metrics(run_directory) == read_metrics(uninterrupted_directory)
    assert read_directory_contents(run_directory / "predictions") == read_directory_contents(
        uninterrupted_directory / "predictions"
    )
    assert not list(tmp_path.rglob(".partial-*"))


def test_job_exits_when_launcher_is_killed(masks, tmp_path):
    settings = [
        *TINY_OVERRIDES,
        CPU_OVERRIDE,
        "trainer.max_epochs=1000000",
        "seg.patience=null",
        "trainer.devices=2",
        "data.workers=1",
    ]
    process = start_cli_process(
        "run",
        "anatomy-realtime",
        f"data.root={masks}",
        f"run.dir={tmp_path}",
        *settings,
        fault="SIGKILL:parent 1 last.ckpt",
    )
    assert wait_for_exit(process)[0] == -9
