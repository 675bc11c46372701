"""`lapsight run` from Python. Imports are late, since the command line starts through here."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ..core.errors import RunError, SignalInterrupt, UserError

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..evaluation.results import Results
    from .config.schema import TaskConfig


@dataclass(frozen=True)
class RunResult:
    """The results of a run's finished folds."""

    dir: Path
    """The run directory."""
    metrics: dict[str, float]
    """As in `metrics.json`. A missing value is NaN. With `seeds`, they are means."""
    tables: dict[str, DataFrame]
    """As in `tables/`: `per_video` or `per_image`, `history`, and the report's."""

    def __repr__(self) -> str:
        return f"RunResult({self.dir}: {len(self.metrics)} metrics, tables {list(self.tables)})"


def run(
    recipe: str | os.PathLike[str] | type, settings: Mapping[str, Any] | None = None
) -> RunResult:
    """Run every stage of a recipe, resuming whatever is unfinished.

    Args:
        recipe: A recipe's name, a YAML file, or a `Task` subclass.
        settings: By dotted key, or nested. A component also takes the class itself.

    Raises:
        UserError: For an error in the settings or the data.
    """
    import pandas

    from ..core.components import to_primitives
    from ..core.logs import configure_logging
    from . import runner
    from .config.yaml_io import parse_overrides, read_local_settings
    from .loading import load_config
    from .pipeline import launch
    from .tracking.wandb_settings import get_agent_settings

    configure_logging()
    layers = parse_overrides(read_local_settings()), settings or {}, get_agent_settings()
    config = load_config(to_primitives(recipe), *layers)
    launch.select_agent_gpus(config.trainer)
    try:
        is_multi_process = launch.count_processes_to_start(config.trainer) > 1
        directory, results = (_run_in_subprocesses if is_multi_process else runner.run_job)(config)
    except SignalInterrupt:
        raise KeyboardInterrupt("Stopped. What was done is saved.") from None
    tables = {name: pandas.DataFrame(rows) for name, rows in results.tables.items()}
    return RunResult(directory, {key: float(v) for key, v in results.metrics.items()}, tables)


def _run_in_subprocesses(config: TaskConfig) -> tuple[Path, Results]:
    """Start the ranks as the command, so that neither a script nor a notebook is run again."""
    from ..core.components import Component
    from ..evaluation.seed_aggregation import aggregate_seed_results
    from .config.serialization import get_components, save_config
    from .pipeline.launch import build_cli_command
    from .planning import open_task, plan_run

    for key, component in ({"task": Component(config.task)} | get_components(config)).items():
        if component.module_name == "__main__":
            raise UserError.from_setting(
                key, component.name, "other processes cannot import it. Move it to a module."
            )
    task = open_task(config)  # the ranks fill the cache together
    with TemporaryDirectory() as temporary_directory:
        recipe = Path(temporary_directory, "settings.yaml")
        save_config(config, recipe)
        search_path = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
        with subprocess.Popen(
            build_cli_command("run", str(recipe)),
            env=os.environ | {"PYTHONPATH": search_path, "LAPSIGHT_SET": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as launcher:
            try:
                for line in launcher.stdout or ():
                    print(line, end="")  # a notebook shows only what this process prints
            except BaseException:
                launcher.terminate()
                launcher.communicate()
                raise
    if status := launcher.returncode:
        error_class = UserError if status == 2 else RunError
        raise error_class(f"The ranks ended with status {status}. Their output says why.")
    plan = plan_run(task)
    finished = plan.directory.find_finished_folds_by_seed(plan.folds)
    if not all(finished.values()):
        raise RunError("The ranks ran newer code or data than this process has. Restart it.")
    by_seed = {seed: folds.compute_results(task) for seed, folds in finished.items()}
    results = aggregate_seed_results(by_seed) if config.seeds else by_seed[config.seed]
    return plan.directory.path, results
