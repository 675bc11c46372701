"""Tests that a failed rank terminates the job, and that container and multi-node jobs finish."""

import os
import subprocess
import sys
import time

import pytest

from helpers import (
    TINY_OVERRIDES,
    assert_exit_success,
    find_free_port,
    read_metrics,
    start_cli_process,
    wait_for_exit,
    write_text_file,
)

pytestmark = pytest.mark.slow

CALLBACK_TEMPLATE = """
import os, signal, time, torch, lightning
class Fail(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN if {blocks} else signal.getsignal(15))
        if trainer.global_rank == 1:
            open({marker!r}, "w").close()
            {action}
        elif {blocks}:
            time.sleep(300)  # as in an NCCL collective, which does not detect a terminated peer
"""
RAISE_OUT_OF_MEMORY = "raise torch.OutOfMemoryError('CUDA out of memory')"


def can_unshare():
    command = ["unshare", "--mount", "--net", "--uts", "ip", "link", "add", "type", "veth"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_namespaces = pytest.mark.skipif(not can_unshare(), reason="namespaces need root and iproute2")


def build_command(timelines, tmp_path):
    path_overrides = [f"data.root={timelines}", f"run.dir={tmp_path}/run"]
    return [
        "run",
        "rsd-labels",
        *path_overrides,
        *TINY_OVERRIDES,
        "methods=[time-lstm]",
        "trainer.accelerator=cpu",
    ]


def build_torchrun_command(node_rank, address, port):
    options = [f"--node-rank={node_rank}", f"--master-addr={address}", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *options, "--no-python"]


def start_failing_process(timelines, tmp_path, action, should_block, *settings, **options):
    marker = str(tmp_path / "failed")
    write_text_file(
        tmp_path / "fail.py",
        CALLBACK_TEMPLATE.format(action=action, blocks=should_block, marker=marker),
    )
    command = [*build_command(timelines, tmp_path), "callbacks.fail=fail:Fail", *settings]
    return start_cli_process(*command, PYTHONPATH=str(tmp_path), **options)


def measure_seconds_since_failure(tmp_path):
    return time.time() - (tmp_path / "failed").stat().st_mtime


def test_out_of_memory_terminates_blocked_rank_and_reports_batch_size(timelines, tmp_path):
    settings = ["trainer.devices=2", "time_lstm.batch_size=6"]
    status, output = wait_for_exit(
        start_failing_process(timelines, tmp_path, RAISE_OUT_OF_MEMORY, True, *settings)
    )
    assert (status, "time_lstm.batch_size=6" in output) == (1, True), output
    assert measure_seconds_since_failure(tmp_path) < 60


@pytest.mark.parametrize("action", ["raise KeyError('unexpected')", "os.kill(os.getpid(), 9)"])
def test_node_failure_terminates_blocked_rank_on_other_node(timelines, tmp_path, action):
    port = find_free_port()
    launchers = [build_torchrun_command(node_rank, "127.0.0.1", port) for node_rank in (0, 1)]
    nodes = [
        start_failing_process(timelines, tmp_path, action, True, launcher=launcher)
        for launcher in launchers
    ]
    (first_status, output), (second_status, _) = map(wait_for_exit, nodes)
    assert (first_status, second_status) == (1, 1)
    assert ("Rank 1 failed: KeyError" if "raise" in action else "has died") in output
    assert measure_seconds_since_failure(tmp_path) < 60


def test_sigterm_to_one_rank_exits_with_status_143(timelines, tmp_path):
    action = "os.kill(os.getpid(), signal.SIGTERM)"
    status, output = wait_for_exit(
        start_failing_process(timelines, tmp_path, action, False, "trainer.devices=2")
    )
    assert status == 143, output


@needs_namespaces
def test_loader_workers_train_with_limited_shared_memory(masks, tmp_path):
    script = 'mount -t tmpfs -o size=256k tmpfs /dev/shm && exec "$@"'
    launcher = ["unshare", "--mount", "timeout", "-s", "KILL", "120", "sh", "-c", script, "sh"]
    settings = [
        f"data.root={masks}",
        f"run.dir={tmp_path}",
        "data.size=[128,128]",
        "data.workers=2",
    ]
    assert_exit_success(
        start_cli_process("run", "anatomy", *TINY_OVERRIDES, *settings, launcher=launcher)
    )
    assert "test/iou" in read_metrics(tmp_path)


@pytest.fixture
def node_command_prefixes(tmp_path):
    """Yield command prefixes for two network namespaces whose hostnames resolve to 127.0.1.1."""
    names = [f"lapsight-{os.getpid()}-{index}" for index in (0, 1)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
    prefixes = []
    for index, name in enumerate(names):
        commands.append(f"-n {name} address add 10.77.0.{index + 1}/24 dev eth0")
        commands += [f"-n {name} link set {device} up" for device in ("eth0", "lo")]
        hosts_text = (
            f"127.0.0.1 localhost\n127.0.1.1 node{index}\n10.77.0.{2 - index} node{1 - index}\n"
        )
        hosts_path = write_text_file(tmp_path / f"hosts{index}", hosts_text)
        script = f'hostname node{index} && mount --bind "{hosts_path}" /etc/hosts && exec "$@"'
        unshare = ["unshare", "--mount", "--uts", "sh", "-c", script, "sh"]
        prefixes.append(["ip", "netns", "exec", name, *unshare, "timeout", "-k", "5", "120"])
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield prefixes
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@needs_namespaces
def test_two_nodes_train_when_hostnames_resolve_to_loopback(
    timelines, tmp_path, node_command_prefixes
):
    launchers = [
        [*prefix, *build_torchrun_command(node_rank, "node0", 29500)]
        for node_rank, prefix in enumerate(node_command_prefixes)
    ]
    command = build_command(timelines, tmp_path)
    nodes = [start_cli_process(*command, launcher=launcher) for launcher in launchers]
    for node in nodes:
        assert_exit_success(node)
    assert read_metrics(tmp_path / "run")["test/time-lstm/mae_s"] > 0
