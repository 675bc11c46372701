"""The run directory. Folds are recorded as they finish, and a job that ends publishes them all."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from ...core.errors import UserError, format_truncated_list
from ...core.files import PARTIAL_PREFIX, hash_value, read_json, write_json
from ...core.manifest import FORMAT_VERSION, RUN_FILE, get_seed_directory
from ...core.records import Fold
from ...evaluation.results import Results
from ..config.schema import TaskConfig
from ..config.serialization import save_config
from ..loading import CONFIG_FILE, get_result_settings, read_run_state
from ..migrations import list_unrecorded_outputs
from .fold_results import RECORD_FILE, FinishedFolds
from .output_writer import OutputTransaction
from .run_results import RunState

RESULT_NAMES = (
    *(CONFIG_FILE, "splits.csv", "metrics.json", "scores.json", "report.html"),
    *("predictions", "tables", "models"),
)


@dataclass(frozen=True)
class RunIdentity:
    """All that decides a run's results."""

    settings: dict[str, Any]
    inputs: list[Any]
    """The split, the data, and the files and classes that settings name."""
    file_hashes: dict[str, str | None]
    """Those files and classes by their setting, so that `compare` sees when they differ."""

    def compute_hash(self, seed: int | None) -> str:
        return hash_value([self.settings | {"seed": seed}, *self.inputs])


class RunDirectory:
    """Where a run keeps its stages and results.

    With `seeds`, it holds the results over seeds. Each `seed` then has a directory of its own
    inside it, and all share the stages.
    """

    def __init__(self, config: TaskConfig, identity: RunIdentity, seed: int | None = None) -> None:
        self.config = config if seed is None else config.model_copy(update={"seed": seed})
        self.run_identity = identity
        self.is_multi_seed = bool(config.seeds) and seed is None
        run_hash = identity.compute_hash(None if config.seeds else config.seed)
        self.identity = run_hash if seed is None else identity.compute_hash(seed)
        trial = config.run.trial
        self.run_id = "sweep" if trial else run_hash[:8]
        root = Path(config.run.dir or Path("runs", f"{config.name}-{self.run_id}")).absolute()
        self.stages = root / "stages"
        self.path = root / "trials" / trial if trial else root
        self.path = self.path if seed is None else get_seed_directory(root, seed)
        self.records = self.stages / f"folds-{self.identity}" / ("trial" if trial else "tested")

    def list_seed_directories(self) -> list[RunDirectory]:
        """List the directory of each seed, or only this one if the run has no `seeds`."""
        seeds = self.config.seeds if self.is_multi_seed else []
        return [RunDirectory(self.config, self.run_identity, seed) for seed in seeds] or [self]

    def _read_state(self) -> RunState:
        return read_run_state(self.path) if (self.path / RUN_FILE).exists() else {}

    def _write_state(self, directory: Path, **state: object) -> None:
        header = {"format_version": FORMAT_VERSION, "identity": self.identity}
        write_json(directory / RUN_FILE, header | state)

    def check_writable(self) -> None:
        """Raise `UserError` if this run would replace anything without `run.overwrite`."""
        for seed_directory in self.list_seed_directories() if self.is_multi_seed else ():
            seed_directory.check_writable()
        state = self._read_state()
        has_results = any((self.path / name).exists() for name in RESULT_NAMES)
        if self.path.is_file() or (has_results and not state):
            raise UserError(
                f"run.dir: {self.path} holds files that are not a run's. Choose a new directory.",
                key="run.dir",
            )
        if not state.get("folds") or self.config.run.overwrite:
            return
        hint = "Choose another run.dir, or set run.overwrite=true to replace them."
        if state["identity"] != self.identity:
            cause = "another config, split or data, or of another version of a class of yours"
            stored, current = state["settings"], get_result_settings(self.config)
            changed = [f"{k}={stored.get(k)}" for k in current if stored.get(k) != current[k]]
            if stored and changed:
                cause = f"another config, with {format_truncated_list(changed)}"
            raise UserError(
                f"run.dir: {self.path} holds the finished results of {cause}. {hint}", key="run.dir"
            )
        records = [self.records / str(index) / RECORD_FILE for index in state["folds"]]
        if not self.is_multi_seed and not all(record.exists() for record in records):
            raise UserError(
                f"run.dir: {self.path} holds finished results whose stages/ are gone, so they "
                f"would be computed again. {hint}",
                key="run.dir",
            )

    def _lock(self) -> FileLock:
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / ".lock")

    def _save_config(self, directory: Path) -> None:
        """Save the config without the settings that concern only this job."""
        run = self.config.run
        folds = run.folds if run.tuned_on_fold is not None else []
        run = run.model_copy(update={"overwrite": False, "allow_import": [], "folds": folds})
        save_config(self.config.model_copy(update={"run": run}), directory / CONFIG_FILE)

    def mark_started(self) -> None:
        """Store the config. Finished results stay as they are until the new ones are ready."""
        with self._lock():
            if not self._read_state().get("folds"):
                self._write_state(self.path)
                self._save_config(self.path)

    def find_finished_folds(
        self, folds: Sequence[Fold], indices: Iterable[int] | None = None
    ) -> FinishedFolds:
        return FinishedFolds(self.records, self.stages, folds, indices)

    def find_finished_folds_by_seed(self, folds: Sequence[Fold]) -> dict[int, FinishedFolds]:
        """Find the folds that every seed has finished. Other jobs may be at work on the rest."""
        seeds = self.list_seed_directories()
        common = set.intersection(*(set(seed.find_finished_folds(folds).stages) for seed in seeds))
        return {seed.config.seed: seed.find_finished_folds(folds, sorted(common)) for seed in seeds}

    def _commit_results(self, staging: Path, state: RunState, previous_state: RunState) -> None:
        transaction = OutputTransaction(self.path, staging)
        is_other_run = previous_state.get("identity") != self.identity
        has_manifest = OutputTransaction.has_manifest(self.path)
        outdated = list_unrecorded_outputs(self.path) if is_other_run and not has_manifest else []
        self._write_state(staging / "unfinished")
        self._write_state(staging, **state)
        self._save_config(staging)
        transaction.prepare()
        if read_json(staging / RUN_FILE) != previous_state:  # old and new results will be mixed
            (staging / "unfinished" / RUN_FILE).replace(self.path / RUN_FILE)
        transaction.commit(outdated)
        for name in (CONFIG_FILE, RUN_FILE):
            (staging / name).replace(self.path / name)
        transaction.finalize()

    def publish_results(
        self, write: Callable[[Path, RunState], tuple[Results, RunState]]
    ) -> tuple[Results, bool]:
        """Publish the files that `write` makes. No old file is touched until all new ones exist.

        Returns:
            The results, and whether they are of other folds, seeds or code than before.
        """
        with self._lock():
            self.check_writable()
            for partial_path in self.path.glob(f"{PARTIAL_PREFIX}*"):
                if partial_path.is_dir():
                    shutil.rmtree(partial_path)
                else:
                    partial_path.unlink()
            previous_state = self._read_state()
            with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.path) as staging:
                results, state = write(Path(staging), previous_state)
                state |= {"hashes": self.run_identity.file_hashes}
                self._commit_results(Path(staging), state, previous_state)
            return results, self._read_state() != previous_state
