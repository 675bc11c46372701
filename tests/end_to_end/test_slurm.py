"""Tests of `srun` task layouts, simulated by environment variables, and of train.sbatch."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    find_free_port,
    start_cli_process,
    wait_for_exit,
    wait_until,
    write_text_file,
)
from lapsight.core.errors import UserError
from lapsight.datamodules import SequenceDataModule
from lapsight.experiments.config.trainer import TrainerConfig
from lapsight.experiments.pipeline import launch
from lapsight.experiments.pipeline.distributed import DistributedContext
from lapsight.experiments.pipeline.slurm import SlurmStep

pytestmark = pytest.mark.slow


def build_srun_environments(node_count, tasks_per_node, **extra_variables):
    """Build the environment variables that `srun` sets for each task, in rank order."""
    task_count = node_count * tasks_per_node
    step_variables = {
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NAME": "job",
        "SLURM_STEP_ID": 0,
        "SLURM_NNODES": node_count,
        "SLURM_NTASKS": task_count,
        "SLURM_STEP_NUM_NODES": node_count,
        "SLURM_STEP_NUM_TASKS": task_count,
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{node_count})"
        if node_count > 1
        else tasks_per_node,
        "SLURM_STEP_NODELIST": "localhost",
    }
    task_variables = [
        {
            "SLURM_PROCID": rank,
            "SLURM_NODEID": rank // tasks_per_node,
            "SLURM_LOCALID": rank % tasks_per_node,
        }
        for rank in range(task_count)
    ]
    return [
        {key: str(value) for key, value in (step_variables | variables | extra_variables).items()}
        for variables in task_variables
    ]


@pytest.fixture
def simulate_task(monkeypatch):
    """Return a function that patches this process's environment variables and GPU count."""

    def patch_environment(variables, gpu_count=0):
        monkeypatch.setattr(os, "environ", dict(os.environ) | variables)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)

    return patch_environment


@pytest.mark.parametrize(
    ("node_count", "tasks_per_node", "extra_variables", "devices", "world_size"),
    [
        pytest.param(1, 2, {}, 1, 2, id="--ntasks=2"),
        pytest.param(2, 1, {"SLURM_NTASKS_PER_NODE": 1}, 2, 4, id="one task per node, devices=2"),
        pytest.param(1, 1, {}, 2, 2, id="one task, devices=2"),
    ],
)
def test_srun_trains_with_supported_task_layouts(
    timelines, tmp_path, node_count, tasks_per_node, extra_variables, devices, world_size
):
    command = [
        "run",
        "rsd-labels",
        f"data.root={timelines}",
        f"run.dir={tmp_path}",
        *TINY_OVERRIDES,
    ]
    command += ["methods=[time-lstm]", "trainer.accelerator=cpu", f"trainer.devices={devices}"]
    rendezvous = {"MASTER_PORT": find_free_port()}
    tasks = [
        start_cli_process(*command, **task_variables)
        for task_variables in build_srun_environments(
            node_count, tasks_per_node, **extra_variables, **rendezvous
        )
    ]
    rank_zero_output, *other_outputs = map(assert_exit_success, tasks)
    assert f"on each of {world_size} ranks" in rank_zero_output
    assert (
        "Report:" in rank_zero_output,
        any("Report:" in output for output in other_outputs),
    ) == (True, False)


def test_task_per_gpu_sets_rank_environment(simulate_task):
    simulate_task(build_srun_environments(2, 4, SLURM_STEP_NODELIST="gpu[07-08]")[6], gpu_count=4)
    assert launch.count_processes_to_start(TrainerConfig(devices=4)) == 1
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [os.environ[name] for name in names] == ["6", "8", "2", "4", "gpu07"]


def test_task_per_node_starts_one_rank_per_gpu(simulate_task):
    simulate_task(build_srun_environments(2, 1)[1], gpu_count=4)
    assert launch.count_processes_to_start(TrainerConfig(devices=4)) == 4
    assert SlurmStep.from_environment().to_torchrun_options()[:2] == ["--nnodes=2", "--node-rank=1"]


@pytest.mark.parametrize(
    ("variables", "gpu_count", "devices", "expected_hint"),
    [
        (
            build_srun_environments(1, 4, SLURM_GPUS_PER_TASK=1)[2],
            1,
            None,
            "--gpus-per-node=4",
        ),
        (
            build_srun_environments(2, 2, SLURM_STEP_TASKS_PER_NODE="3,1")[0],
            4,
            None,
            "--nodes and --ntasks-per-node",
        ),
        (build_srun_environments(1, 2)[0], 4, 4, "the launcher started 2 rank"),
    ],
)
def test_join_rejects_unsupported_task_layouts(
    simulate_task, monkeypatch, variables, gpu_count, devices, expected_hint
):
    simulate_task(variables, gpu_count)
    monkeypatch.setattr(
        "lapsight.experiments.pipeline.distributed.exit_on_parent_death", lambda: None
    )
    with pytest.raises(UserError, match=expected_hint):
        DistributedContext.from_environment(TrainerConfig(devices=devices))


def test_srun_agents_are_not_treated_as_ranks(simulate_task):
    simulate_task(build_srun_environments(1, 4, WANDB_SWEEP_ID="sweep1", SLURM_TASK_PID=1)[2])
    assert not launch.is_launched()


def test_unusable_gpu_raises_unless_cpu_is_requested(simulate_task, monkeypatch, tmp_path):
    simulate_task({"CUDA_VISIBLE_DEVICES": "0"})
    monkeypatch.setattr(
        "lapsight.core.devices._query_nvml_for_gpus", lambda: list(tmp_path.glob("nvidia0"))
    )
    assert DistributedContext(TrainerConfig()).device == "cpu"
    write_text_file(tmp_path / "nvidia0", "")
    with pytest.raises(UserError, match="There is an NVIDIA GPU, but PyTorch"):
        _ = DistributedContext(TrainerConfig()).device
    assert DistributedContext(TrainerConfig(accelerator="cpu")).device == "cpu"
    simulate_task({"CUDA_VISIBLE_DEVICES": ""})
    assert DistributedContext(TrainerConfig()).device == "cpu"


def test_sigterm_waits_for_slow_checkpoint_save(timelines, tmp_path):
    """Reduce torchrun's shutdown timeout from 30 s to 1 s, while each save takes 3 s."""
    write_text_file(
        tmp_path / "slow.py",
        "import time, lightning\n"
        "class Save(lightning.Callback):\n"
        "    def on_save_checkpoint(self, trainer, module, checkpoint):\n"
        f"        open('{tmp_path}/saving', 'w').close()\n"
        "        time.sleep(3)\n",
    )
    command = [
        "run",
        "rsd-labels",
        f"data.root={timelines}",
        f"run.dir={tmp_path / 'run'}",
        *TINY_OVERRIDES,
    ]
    command += ["methods=[time-lstm]", "trainer.accelerator=cpu", "trainer.devices=2"]
    environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1", "PYTHONPATH": str(tmp_path)}
    job = start_cli_process(*command, "callbacks.slow=slow:Save", **environment)
    wait_until(lambda: (tmp_path / "saving").exists() or job.poll() is not None)
    job.terminate()
    status, output = wait_for_exit(job)
    assert status == 143, output
    assert list(tmp_path.glob("run/stages/*/last.ckpt"))


FAKE_COMMANDS = {
    "srun": 'trap "sleep 0.5; echo saved >> calls; exit 143" TERM; echo $$ > step\n'
    'echo "srun $*" >> calls; for _ in $(seq $STEPS); do sleep 0.1; done; exit $STATUS',
    "scancel": 'echo "scancel $*" >> calls; kill -TERM $(cat step)',
    "scontrol": 'echo "scontrol $*" >> calls',
}
ARRAY_TASK_VARIABLES = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
SRUN_COMMAND = "srun --kill-on-bad-exit lapsight run rsd"


def start_batch_script(working_directory, subcommand="run", **variables):
    for program, text in FAKE_COMMANDS.items():
        write_text_file(working_directory / program, f"#!/bin/bash\n{text}\n").chmod(0o755)
    variables |= {"PATH": f"{working_directory}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", REPOSITORY_ROOT / "examples/train.sbatch", subcommand, "rsd"]
    return subprocess.Popen(command, cwd=working_directory, env=variables)


@pytest.mark.parametrize(
    ("array_variables", "job_id", "fold_override"),
    [({}, "7", ""), (ARRAY_TASK_VARIABLES, "7_3", " run.folds=[3]")],
)
def test_batch_script_requeues_task_after_checkpoint(
    tmp_path, array_variables, job_id, fold_override
):
    process = start_batch_script(tmp_path, STEPS="300", STATUS="0", **array_variables)
    wait_until((tmp_path / "calls").exists)
    time.sleep(0.2)
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 143
    assert (tmp_path / "calls").read_text().splitlines() == [
        SRUN_COMMAND + fold_override,
        f"scancel --signal=TERM {job_id}",
        "saved",
        f"scontrol requeue {job_id}",
    ]


@pytest.mark.parametrize("status", [0, 2])
def test_batch_script_does_not_requeue_finished_job(tmp_path, status):
    assert start_batch_script(tmp_path, STEPS="1", STATUS=str(status)).wait() == status
    assert (tmp_path / "calls").read_text() == SRUN_COMMAND + "\n"


@pytest.mark.parametrize("command", ["sweep", "predict", "extract"])
def test_batch_script_runs_non_distributed_command_once(tmp_path, command):
    assert (
        start_batch_script(tmp_path, command, STEPS="1", STATUS="0", **ARRAY_TASK_VARIABLES).wait()
        == 0
    )
    options = "--nodes=1 --ntasks=1 --ntasks-per-node=1"
    expected = f"srun --kill-on-bad-exit {options} lapsight {command} rsd\n"
    assert (tmp_path / "calls").read_text() == expected


@pytest.mark.parametrize(
    ("variables", "visible_cores", "expected"),
    [
        pytest.param(
            build_srun_environments(2, 4, SLURM_CPUS_PER_TASK=8)[0], 8, 7, id="task affinity"
        ),
        pytest.param(
            build_srun_environments(2, 4, SLURM_CPUS_PER_TASK=8)[0], 64, 7, id="no task affinity"
        ),
        pytest.param(
            build_srun_environments(2, 1, SLURM_CPUS_PER_TASK=32)[0], 32, 7, id="one task per node"
        ),
        pytest.param({}, 32, 7, id="torchrun"),
    ],
)
def test_loader_worker_count_follows_cores_per_gpu(
    simulate_task, monkeypatch, timelines, variables, visible_cores, expected
):
    data = SequenceDataModule(timelines)
    simulate_task(variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(visible_cores))
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    data.trainer = SimpleNamespace(strategy=strategy, num_devices=4, global_rank=0, world_size=4)
    assert data.train_dataloader().num_workers == expected


@pytest.mark.parametrize(("devices", "task_index", "expected"), [(None, 2, "6"), (2, 1, "6,7")])
def test_srun_agents_get_disjoint_gpus(simulate_task, devices, task_index, expected):
    agent_variables = {
        "WANDB_SWEEP_ID": "sweep1",
        "SLURM_TASK_PID": 1,
        "CUDA_VISIBLE_DEVICES": "4,5,6,7",
    }
    simulate_task(
        build_srun_environments(1, 4 // (devices or 1), **agent_variables)[task_index], gpu_count=4
    )
    launch.select_agent_gpus(TrainerConfig(devices=devices))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


def test_trial_on_nonzero_srun_task_logs_history(timelines, tmp_path, server):
    agent_variables = build_srun_environments(
        1, 4, WANDB_SWEEP_ID="sweep1", WANDB_RUN_ID="trial1", SLURM_TASK_PID=1
    )[2]
    command = [
        "run",
        "rsd-labels",
        f"data.root={timelines}",
        f"run.dir={tmp_path}",
        *TINY_OVERRIDES,
    ]
    assert_exit_success(
        start_cli_process(
            *command, "methods=[time-lstm]", **agent_variables, **server.client_environment
        )
    )
    assert len(server.runs["trial1"].get_metric_values("train/time-lstm/loss")) == 2
