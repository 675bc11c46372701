"""Parsing and validation of W&B-format sweep files, and conversion to a W&B sweep config."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from ...core.errors import Problems, UserError, suggest_closest_name
from ...sources.io.text import read_text
from ..config.fields import describe_unknown_key
from ..config.keys import find_key, list_keys
from ..config.schema import TaskConfig
from ..config.yaml_io import parse_yaml
from ..tracking.runs import FINAL_METRIC_PREFIX
from .distributions import Parameter, read_parameter
from .hyperband import Hyperband

SUPPORTED_KEYS = (
    "method",
    "metric",
    "parameters",
    "command",
    "run_cap",
    "early_terminate",
    "name",
    "description",
    "project",
    "entity",
)
ARGUMENT_MACROS = ("${args}", "${args_no_hyphens}")


@dataclass(frozen=True)
class SearchSpace:
    """A validated sweep file."""

    tree: dict[str, Any]
    """The parsed YAML, unmodified."""
    recipe: str
    fixed: list[str]
    """The `key=value` settings in the file's `command`."""
    parameters: dict[str, Parameter]
    hyperband: Hyperband | None

    @property
    def metric(self) -> str:
        return self.tree["metric"]["name"].removeprefix(FINAL_METRIC_PREFIX)

    @property
    def goal(self) -> Literal["minimize", "maximize"]:
        return self.tree["metric"].get("goal", "minimize")

    def select_best(self, values: Collection[float]) -> float:
        return min(values) if self.goal == "minimize" else max(values)

    def to_wandb_config(self, overrides: Collection[str]) -> dict[str, Any]:
        """Build the W&B sweep config that is equivalent to the local search.

        W&B optimizes a run's best value of the metric, so the config names the `final/` key,
        which is logged once. Hyperband needs the key that is logged after each epoch instead.

        Args:
            overrides: `key=value` settings that are passed to the trials separately. Their keys
                are removed from `command`.
        """
        overridden_keys = set(map(_parse_key, overrides))
        fixed = [setting for setting in self.fixed if _parse_key(setting) not in overridden_keys]
        command_prefix = self.tree["command"][: self.tree["command"].index("run") + 1]
        is_grid = self.tree["method"] == "grid"
        return self.tree | {
            "metric": {
                "name": self.metric if self.hyperband else FINAL_METRIC_PREFIX + self.metric,
                "goal": self.goal,
            },
            "command": [*command_prefix, self.recipe, *fixed, self.tree["command"][-1]],
            "parameters": {
                name: parameter.to_wandb_config(is_grid)
                for name, parameter in self.parameters.items()
            },
        }


def _parse_key(setting: str) -> str:
    return setting.removeprefix("--").partition("=")[0]


def _flatten_parameters(
    parameters: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, spec in parameters.items():
        if isinstance(spec, Mapping) and "parameters" in spec:
            yield from _flatten_parameters(spec["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", spec


def _iter_schema_errors(tree: dict[str, Any]) -> Iterator[str]:
    for key in tree.keys() - set(SUPPORTED_KEYS):
        yield f"the key '{key}' is not supported. {suggest_closest_name(str(key), SUPPORTED_KEYS)}"
    method = tree.get("method")
    if method not in ("grid", "random", "bayes"):
        yield f"method must be grid, random or bayes, got {method!r}."
    metric = tree["metric"] if isinstance(tree.get("metric"), dict) else {}
    has_valid_goal = metric.get("goal", "minimize") in ("minimize", "maximize")
    if not str(metric.get("name")).removeprefix(FINAL_METRIC_PREFIX).startswith("val"):
        yield (
            f"metric.name must be a validation metric (val/...), got {metric.get('name')!r}. "
            "Trials never see test data."
        )
    elif metric.keys() - {"name", "goal"} or not has_valid_goal:
        yield f"metric accepts only name and goal (minimize or maximize), got {metric}."
    run_cap = tree.get("run_cap", 1)
    if not isinstance(run_cap, int) or run_cap < 1:
        yield f"run_cap must be a positive integer, got {run_cap!r}."
    command = tree.get("command")
    if (
        not isinstance(command, list)
        or "run" not in command[:-1]
        or command[-1] not in ARGUMENT_MACROS
    ):
        example = '[lapsight, run, <recipe>, "${args_no_hyphens}"]'
        yield f"command must be like {example}, got {command!r}."
    parameters = tree.get("parameters")
    if not isinstance(parameters, dict) or not parameters:
        yield f"parameters must be a mapping with at least one setting, got {parameters!r}."


def read_search_space(path: Path) -> SearchSpace:
    """Read a sweep file, and raise one `UserError` that lists its errors."""
    tree = parse_yaml(read_text(path), path, yaml.SafeLoader)
    if messages := list(_iter_schema_errors(tree if isinstance(tree, dict) else {})):
        raise UserError(*(f"{path}: {message}" for message in messages))
    recipe, *fixed = map(str, tree["command"][tree["command"].index("run") + 1 : -1] or [""])
    parameters = {}
    hyperband = None
    with Problems() as errors:
        try:
            if "early_terminate" in tree:
                hyperband = Hyperband.from_spec(tree["early_terminate"])
        except ValueError as error:
            errors.add(f"{path}: early_terminate: {error}", key="early_terminate")
        for name, spec in _flatten_parameters(tree["parameters"]):
            try:
                if name.startswith(("split.", "run.")):
                    raise ValueError(
                        "trials must share one split, or the validation set of one trial overlaps "
                        "the test set of another. Remove this parameter."
                    )
                parameters[name] = read_parameter(spec)
                if tree["method"] == "grid" and parameters[name].values is None:
                    raise ValueError("method: grid requires values, int_uniform or q_uniform.")
            except (ValueError, TypeError) as error:
                errors.add(f"{path}: parameters.{name}: {error}", key=name)
    return SearchSpace(tree, recipe, fixed, parameters, hyperband)


def check_parameter_keys(space: SearchSpace, config_class: type[TaskConfig], path: Path) -> None:
    """Check that the sweep file at `path` names only settings of the task, and no path."""
    with Problems() as errors:
        for name in (*space.parameters, *map(_parse_key, space.fixed)):
            key = find_key(config_class, name)
            if key is None:
                reason = describe_unknown_key(name, list_keys(config_class))
                errors.add(f"{path}: parameters.{name}: {reason}", key=name)
            elif key.flags.is_path:
                errors.add(
                    f"{path}: {name} is a path, and this file is uploaded to W&B. "
                    "Set it on the command line.",
                    key=name,
                )
