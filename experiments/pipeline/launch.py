"""Launch and termination of a job's ranks, and detection of an external launcher."""

import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from ...core.concurrency import count_usable_cores
from ...core.errors import RunError, SignalInterrupt, UserError
from ..config.trainer import TrainerConfig
from .devices import count_visible_gpus, partition_gpus
from .slurm import SlurmStep, get_agent_index

SHUTDOWN_TIMEOUT_S = 7 * 24 * 3600
"""Time for ranks to save a checkpoint after a signal. torchrun's default is only 30 s."""


def resolve_device_count(trainer: TrainerConfig) -> int:
    """Resolve `trainer.devices` to the number of ranks per node. -1 selects all GPUs."""
    requested_count = trainer.devices or 1
    if requested_count == 1:
        return 1
    gpu_count = count_visible_gpus(trainer)
    if not gpu_count:
        return abs(requested_count)
    if requested_count > gpu_count:
        raise UserError.from_setting(
            "trainer.devices", requested_count, f"must be at most {gpu_count}, the GPU count."
        )
    return requested_count if requested_count > 0 else gpu_count


def select_agent_gpus(trainer: TrainerConfig) -> None:
    """Restrict a trial to its agent's GPUs, if `srun` started several W&B agents on this node.

    Call it before CUDA is initialized.
    """
    if (index := get_agent_index()) is None or "LOCAL_RANK" in os.environ:
        return
    group_size = trainer.devices or 1
    if group_size > 0 and (groups := partition_gpus(trainer, group_size)):
        os.environ["CUDA_VISIBLE_DEVICES"] = groups[index % len(groups)]


def is_launched() -> bool:
    """Return whether a launcher started this process as a rank.

    In an `srun` task, this also sets torchrun's environment variables.
    """
    if step := SlurmStep.from_environment():
        os.environ.update(step.to_torchrun_variables())
    return "RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ


def count_processes_to_start(trainer: TrainerConfig) -> int:
    """Count the ranks to launch. 1 means that this process runs the job itself."""
    step = SlurmStep.from_environment()
    is_only_task_on_node = step is not None and step.tasks_per_node == 1
    return resolve_device_count(trainer) if is_only_task_on_node or not is_launched() else 1


def build_cli_command(*arguments: str) -> list[str]:
    """Build the command that runs lapsight with `arguments` in the current interpreter."""
    # -P prevents the import of a directory named lapsight in the working directory.
    return [sys.executable, "-P", "-m", "lapsight.experiments", *arguments]


def launch_ranks(process_count: int, arguments: Sequence[str]) -> NoReturn:
    """Run `arguments` as `process_count` ranks under torchrun, and exit with their status."""
    import logging

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, count_usable_cores() // process_count)))
    step = SlurmStep.from_environment()
    options = step.to_torchrun_options() if step else ["--standalone", "--local-addr=127.0.0.1"]
    options += [
        f"--nproc-per-node={process_count}",
        f"--shutdown-timeout={SHUTDOWN_TIMEOUT_S}",
        "--no-python",
    ]
    try:
        run.main([*options, *build_cli_command(*arguments)])
    except SignalException as error:
        raise SignalInterrupt(error.sigval) from None
    except ChildFailedError as error:
        exit_codes = [failure.exitcode for failure in error.failures.values()]
        if signals := [-code for code in exit_codes if code < 0 and code != -signal.SIGTERM]:
            raise RunError(
                f"A rank was killed by signal {signals[0]}. Run the same command to resume. If "
                "the machine ran out of memory, first lower the stage's batch_size or data.workers."
            ) from None
        statuses = {128 - code if code < 0 else code for code in exit_codes}
        # A failure takes precedence over the signals that it causes on other ranks.
        sys.exit(2 if 2 in statuses else min(statuses))
    sys.exit(0)


def kill_loader_workers() -> None:
    """Kill this process's DataLoader workers, which ignore SIGTERM."""
    if "multiprocessing" in sys.modules:
        for child in sys.modules["multiprocessing"].active_children():
            child.kill()


def exit_immediately(status: int) -> NoReturn:
    """Exit without running destructors, which can block or abort in an open process group."""
    kill_loader_workers()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def exit_on_parent_death() -> None:
    """Exit when the parent process dies, as a launcher cannot stop its ranks after SIGKILL."""
    parent_pid = os.getppid()

    def poll_parent() -> None:
        while os.getppid() == parent_pid and parent_pid != 1:
            time.sleep(0.5)
        if os.getppid() != parent_pid:
            exit_immediately(1)

    threading.Thread(target=poll_parent, daemon=True).start()
