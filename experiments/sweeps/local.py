"""A sweep's trials on this machine: one Optuna study chooses them, and each is a subprocess."""

import itertools
import logging
import os
import subprocess
import time
from typing import Any

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage

from ...core.concurrency import count_usable_cores
from ...core.errors import UserError
from ..config.schema import TaskConfig
from ..migrations import read_sweep_trials
from ..pipeline.devices import partition_gpus
from ..pipeline.launch import build_cli_command, resolve_device_count
from .sweep import Sweep, format_arguments

logger = logging.getLogger(__name__)

DEFAULT_TRIAL_COUNT = 20
JOURNAL_FILE = "study.log"


def _build_worker_environments(config: TaskConfig, parallel: int | None) -> list[dict[str, str]]:
    """Build the environment of each concurrent trial: its GPUs, and its number of threads."""
    device_count = resolve_device_count(config.trainer)
    groups = partition_gpus(config.trainer, device_count)
    parallel = parallel or len(groups) or 1
    threads = {"OMP_NUM_THREADS": str(max(1, count_usable_cores() // (parallel * device_count)))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": groups[index % len(groups)]} if groups else {})
        for index in range(parallel)
    ]


class _LocalSearch:
    """A study in the sweep's directory. A trial stays running in it until it has an objective."""

    def __init__(self, sweep: Sweep, trial_count: int | None) -> None:
        self.sweep = sweep
        space = sweep.space
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(sweep.directory / JOURNAL_FILE))),
            study_name="sweep",
            direction=space.goal,
            pruner=space.hyperband and space.hyperband.build_pruner(),
            load_if_exists=True,
        )
        stored_identity, stored_trials = read_sweep_trials(sweep.directory)
        if self.study.user_attrs.get("identity", stored_identity) not in (None, sweep.identity):
            raise UserError(
                f"run.dir: {sweep.directory} holds a sweep of other settings or data.",
                key="run.dir",
            )
        self.study.set_user_attr("identity", sweep.identity)
        self.pruned: set[int] = set()
        self.grid: list[tuple[Any, ...]] = []
        if space.tree["method"] == "grid":
            axes = [parameter.values or () for parameter in space.parameters.values()]
            self.grid = list(itertools.product(*axes))
        count = trial_count or space.tree.get("run_cap") or len(self.grid) or DEFAULT_TRIAL_COUNT
        self.trial_count = min(count, len(self.grid)) if self.grid else count
        for number, stored in list(enumerate(stored_trials))[len(self.study.trials) :]:
            self.study.enqueue_trial(stored.get("drawn", {}))
            self._get_values(number)
            if stored.get("objective") is not None:
                self._should_prune(number)
                self.study.tell(number, stored["objective"])

    def _get_trial(self, number: int) -> optuna.Trial:
        return optuna.Trial(self.study, number)  # the journal's only study, so ids are numbers

    def _get_values(self, number: int) -> dict[str, Any]:
        """Return a trial's settings. The next trial's are sampled, given all that have finished."""
        space, states = self.sweep.space, [trial.state for trial in self.study.get_trials(False)]
        is_bayes = space.tree["method"] == "bayes"
        sampler_class = optuna.samplers.TPESampler if is_bayes else optuna.samplers.RandomSampler
        self.study.sampler = sampler_class(seed=(self.sweep.config.seed * 10_007 + number) % 2**32)
        is_new = number == len(states) or states[number] == optuna.trial.TrialState.WAITING
        trial = self.study.ask() if is_new else self._get_trial(number)
        if self.grid:
            return dict(zip(space.parameters, self.grid[number], strict=True))
        return {name: p.sample_value(trial, name) for name, p in space.parameters.items()}

    def _start_trial(self, number: int, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        sweep = self.sweep
        arguments = format_arguments(self._get_values(number) | {"run.trial": f"{number:03}"})
        command = build_cli_command("run", sweep.space.recipe, *sweep.settings, *arguments)
        log_path = sweep.directory / "logs" / f"{number:03}.log"
        log_path.parent.mkdir(exist_ok=True)
        with log_path.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)

    def _should_prune(self, number: int) -> bool:
        hyperband = self.sweep.space.hyperband
        if hyperband is None or number in self.pruned:
            return False
        curve = self.sweep.read_curve(f"{number:03}")
        return hyperband.should_prune(self._get_trial(number), curve)

    def _finish_trial(self, number: int, status: int) -> None:
        sweep, name = self.sweep, f"{number:03}"
        self._should_prune(number)  # later trials are compared with all of its curve
        is_pruned = number in self.pruned and status != 0
        objective = sweep.read_objective(name) if status == 0 or is_pruned else None
        outcome = f"failed; see logs/{name}.log"
        if objective is not None:
            self.study.tell(number, objective)
            outcome = f"{sweep.space.metric} {objective:.4g}"
        if is_pruned:
            outcome += f", stopped early after {len(sweep.read_curve(name))} validations"
        logger.info(f"Trial {number + 1} of {self.trial_count}: {outcome}")

    def run_trials(self, environments: list[dict[str, str]]) -> None:
        """Run the trials. One that was interrupted or failed starts again with the same values."""
        finished = {trial.number for trial in self.study.trials if trial.state.is_finished()}
        queue = [number for number in range(self.trial_count) if number not in finished]
        running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        try:
            while queue or running:
                for worker, environment in enumerate(environments):
                    if worker in running and (status := running[worker][1].poll()) is not None:
                        self._finish_trial(running.pop(worker)[0], status)
                    if worker in running and self._should_prune(running[worker][0]):
                        self.pruned.add(running[worker][0])
                        running[worker][1].terminate()
                    if worker not in running and queue:
                        running[worker] = (queue[0], self._start_trial(queue.pop(0), environment))
                time.sleep(0.1)
        finally:
            for _, process in running.values():
                process.terminate()
            for _, process in running.values():
                process.wait()


def run_local_sweep(sweep: Sweep, trial_count: int | None, parallel: int | None) -> None:
    sweep.directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(sweep.directory / "sweep.lock", blocking=False):
            environments = _build_worker_environments(sweep.config, parallel)
            _LocalSearch(sweep, trial_count).run_trials(environments)
    except TimeoutError:
        raise UserError(
            f"{sweep.directory}: another sweep is running there. Wait, or choose another run.dir."
        ) from None
