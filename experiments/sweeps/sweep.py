"""A sweep's setup and results. Its trials are subprocesses that share one stage cache."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from ...core.config_escaping import escape_interpolation
from ...core.errors import RunError, UserError, format_truncated_list, suggest_closest_name
from ...core.files import PARTIAL_PREFIX, hash_value, read_json, write_csv_rows
from ...evaluation.results import Results, Rows
from ...reports.terminal import print_results
from ..config.keys import find_key, flatten_settings
from ..config.recipe_files import resolve_yaml_path
from ..config.schema import TaskConfig
from ..config.serialization import save_config, to_nested_settings
from ..config.yaml_io import parse_overrides, read_local_settings
from ..loading import load_config, load_stored_config
from ..pipeline.output_writer import OutputTransaction
from ..pipeline.stage_cache import CURVES_DIRECTORY
from ..planning import check_settings, prepare_run
from .spec import SearchSpace, check_parameter_keys, read_search_space

OUTPUT_LIST_FILE = ".sweep-outputs.json"
"""The sweep's output list. A run has a separate one, as `best.yaml` runs in the same directory."""


def affects_training(config: TaskConfig, name: str) -> bool:
    """Return whether a trial's validation score can depend on the setting `name`."""
    key = find_key(type(config), name)
    if key is None or not (key.flags.affects_results and key.flags.affects_training):
        return False
    name = key.component_key or name
    return config.is_active(name) and name not in config.get_unused_keys()


def _get_setting(config: TaskConfig, key: str) -> Any:
    """Return the value of `key`. For a component's key, return the component's name."""
    settings = dict(flatten_settings(type(config), to_nested_settings(config)))
    candidates = (key, f"{key}.name", key.removesuffix(".name"))
    return next((settings[candidate] for candidate in candidates if candidate in settings), None)


def format_arguments(values: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


@dataclass
class Sweep:
    """A sweep file, validated against its recipe and its data."""

    space: SearchSpace
    settings: list[str]
    """The `key=value` settings that all trials share."""
    config: TaskConfig
    directory: Path
    identity: str

    @staticmethod
    def from_file(file: str, overrides: Sequence[str]) -> Sweep:
        """Load and validate a sweep.

        Args:
            file: The path of a sweep file, or the name of a built-in sweep.
            overrides: `key=value` settings for all trials.
        """
        path = resolve_yaml_path(file, "sweeps")
        space = read_search_space(path)
        settings = [*read_local_settings(), *space.fixed, *overrides]
        config = load_config(space.recipe, parse_overrides(settings))
        check_parameter_keys(space, type(config), path)
        variants = [config] + [
            load_config(space.recipe, parse_overrides([*settings, f"{name}={value}"]))
            for name, parameter in space.parameters.items()
            for value in parameter.values or ()
        ]
        inactive_keys = [
            key
            for key in space.parameters
            if not any(affects_training(variant, key) for variant in variants)
        ]
        if inactive_keys:
            raise UserError(
                f"{path}: {format_truncated_list(inactive_keys)} would have no effect on the "
                f"training of {space.recipe}, so trials would be identical. "
                "Remove it from parameters.",
                key=inactive_keys[0] if len(inactive_keys) == 1 else None,
            )
        keys = filter(None, (find_key(type(config), name) for name in space.parameters))
        if any(key.component_key for key in keys):
            for variant in variants[1:]:
                check_settings(variant)
        directory = Path(config.run.dir or Path("runs", f"{path.stem}-sweep")).absolute()
        settings += format_arguments(
            {"run.dir": escape_interpolation(str(directory)), "run.folds": config.run.folds or [0]}
        )
        config = load_config(space.recipe, parse_overrides(settings))
        trial_overrides = parse_overrides([*settings, "run.trial=unstarted"])
        plan = prepare_run(load_config(space.recipe, trial_overrides))
        search_keys = ("method", "metric", "parameters", "early_terminate")
        search_definition = {key: space.tree[key] for key in search_keys if key in space.tree}
        identity = hash_value([search_definition, config.run.folds, plan.directory.identity])
        return Sweep(space, settings, config, directory, identity)

    def read_curve(self, trial: str) -> list[float]:
        """Read the metric's value at each completed validation of `trial`."""
        files = sorted((self.directory / "trials" / trial / CURVES_DIRECTORY).glob("[!.]*.json"))
        values = (row.get(self.space.metric) for file in files for row in read_json(file))
        return [value for value in values if value is not None]

    def _read_final_metric(self, trial: str) -> list[float]:
        """Read the selected checkpoint's metric as a one-item list, empty if there is none yet."""
        path = self.directory / "trials" / trial / "metrics.json"
        if not path.exists():
            return []
        metrics = read_json(path)
        if self.space.metric not in metrics:
            raise UserError(
                f"metric.name: trials do not report '{self.space.metric}'. "
                f"{suggest_closest_name(self.space.metric, metrics)}",
                key="metric.name",
            )
        return [] if metrics[self.space.metric] is None else [metrics[self.space.metric]]

    def read_objective(self, trial: str) -> float | None:
        """Read the objective of `trial`. With Hyperband, it is the best value of any epoch."""
        values = self._read_final_metric(trial)
        if self.space.hyperband:
            curve = self.read_curve(trial)
            has_curves = any((self.directory / "trials" / trial / CURVES_DIRECTORY).glob("*.json"))
            if values and has_curves and not curve:
                raise UserError(
                    f"early_terminate: {self.space.metric} is computed only at the end of a "
                    "trial. Set metric.name to a per-epoch metric, or remove early_terminate.",
                    key="early_terminate",
                )
            values += curve
        return self.space.select_best(values) if values else None

    def _write_outputs(self, trials: Rows, best_config: TaskConfig) -> None:
        """Write `trials.csv` and `best.yaml`. Files that the user edited are preserved."""
        with (
            FileLock(self.directory / ".lock"),
            TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.directory) as staging_directory,
        ):
            write_csv_rows(Path(staging_directory, "trials.csv"), trials)
            save_config(best_config, Path(staging_directory, "best.yaml"))
            transaction = OutputTransaction(
                self.directory, Path(staging_directory), OUTPUT_LIST_FILE
            )
            transaction.prepare()
            transaction.commit()
            transaction.finalize()

    def report_results(self) -> None:
        """Write and print the trial ranking, with unfinished trials last; save the best config."""
        space = self.space
        names = [directory.name for directory in sorted((self.directory / "trials").glob("*"))]
        objectives = {name: self.read_objective(name) for name in names}
        values = {name: value for name, value in objectives.items() if value is not None}
        ranked_trials = sorted(values, key=values.__getitem__, reverse=space.goal == "maximize")
        ranked_trials.sort(key=lambda name: not self._read_final_metric(name))
        if not ranked_trials or not self._read_final_metric(ranked_trials[0]):
            raise RunError(f"No trial finished. Their logs are in {self.directory / 'logs'}.")
        configs = {
            name: load_stored_config(self.directory / "trials" / name) for name in ranked_trials
        }
        results = Results()
        for rank, name in enumerate(ranked_trials, start=1):
            row = {"rank": rank, "trial": name, space.metric: values[name]}
            row |= {key: str(_get_setting(configs[name], key)) for key in space.parameters}
            if space.hyperband:
                row["finished"] = "yes" if self._read_final_metric(name) else "no"
            results.add_row("trials", **row)
        best_config = configs[ranked_trials[0]]
        fold = self.config.run.folds[0]
        best_config.run = best_config.run.model_copy(
            update={"trial": None, "folds": [fold], "tuned_on_fold": fold}
        )
        self._write_outputs(results.tables["trials"], best_config)
        print_results(results)
        print(f"Test the best with: lapsight run {shlex.quote(str(self.directory / 'best.yaml'))}")
