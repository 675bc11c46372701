"""Loading of a config, from a recipe or from a run directory."""

import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.components import Component, ComponentFactory, to_primitives
from ..core.config_escaping import escape_interpolation
from ..core.errors import UserError, suggest_closest_name
from ..core.manifest import RUN_FILE, read_versioned_json
from ..sources.io.name_lookup import is_synthetic_dataset
from ..sources.io.text import read_text
from .config.keys import find_key
from .config.merging import build_config, flatten_layer
from .config.recipe_files import resolve_yaml_path
from .config.schema import TaskConfig
from .config.serialization import list_active_settings, select_result_settings
from .config.yaml_io import parse_yaml
from .migrations import drop_removed_settings, upgrade_config, upgrade_run_state
from .task_registry import BUILTIN_TASKS, DEFAULT_TASK

CONFIG_FILE = "config.yaml"
Settings = Mapping[str, Any]


def resolve_task_class(name: str) -> Any:
    """Import the `Task` subclass that a value of the setting `task` names."""
    if name in BUILTIN_TASKS:
        return pkgutil.resolve_name(BUILTIN_TASKS[name])
    if Component(name).module_name is None:
        hint = suggest_closest_name(name, BUILTIN_TASKS)
        raise UserError.from_setting("task", name, f"unknown task. {hint} Or write module:Class.")
    task_class = ComponentFactory("task", object).resolve_class(name)
    config_class = getattr(task_class, "config_class", None)
    if not (isinstance(config_class, type) and issubclass(config_class, TaskConfig)):
        raise UserError.from_setting(
            "task",
            name,
            "must be a subclass of Task or SupervisedTask, whose config_class is a subclass of "
            "TaskConfig. All three are in lapsight.experiments.",
        )
    return task_class


def _read_settings_file(path: Path) -> dict[str, Any]:
    """Read a recipe, or a run's config, which is upgraded to the current format."""
    tree = parse_yaml(read_text(path), path)
    if not isinstance(tree, dict):
        raise UserError(f"{path}: is not a recipe. Write 'key: value' lines.")
    if path.name == CONFIG_FILE and path.with_name(RUN_FILE).exists():
        tree = upgrade_config(tree, read_versioned_json(path.with_name(RUN_FILE))["format_version"])
    return drop_removed_settings(tree)


def _read_recipe_layers(path: Path, visited: tuple[Path, ...] = ()) -> list[Settings]:
    """Read a recipe, after the one that its key `base` names."""
    if path.resolve() in visited:
        raise UserError(f"{path}: is its own base. Change its key 'base'.")
    tree = _read_settings_file(path)
    layers = []
    if base := tree.pop("base", None):
        base_path = resolve_yaml_path(str(base), "recipes", path.parent)
        layers = _read_recipe_layers(base_path, (*visited, path.resolve()))
    return [*layers, {"name": escape_interpolation(path.stem)} | tree]


def merge_settings(layers: Sequence[Settings]) -> TaskConfig:
    """Build the config of the task that `layers` name. Later layers win."""
    tasks = [DEFAULT_TASK]
    for layer in layers:
        tasks.append(str(to_primitives(layer.get("task", tasks[-1]))))
    task = tasks[-1]
    config_class = resolve_task_class(task).config_class
    flat_layers = [flatten_layer(config_class, layer) for layer in layers]
    # A layer that changes the task drops the settings that only an earlier task has.
    for layer, layer_task in zip(flat_layers, tasks[1:], strict=True):
        for key in [key for key in layer if find_key(config_class, key) is None]:
            if find_key(resolve_task_class(layer_task).config_class, key):
                del layer[key]
    return build_config(config_class, [{"task": task}, *flat_layers])


def load_config(recipe: str, *overrides: Settings) -> Any:
    """Load the config of a recipe. This imports its task, but none of its components.

    Args:
        recipe: A built-in recipe's name, a YAML file, or a task as `module:Class`.
        *overrides: Dotted or nested settings. Later ones win.
    """
    if Component(recipe).module_name and not Path(recipe).is_file():
        return merge_settings([{"task": recipe, "name": recipe.rpartition(":")[2]}, *overrides])
    layers = _read_recipe_layers(resolve_yaml_path(recipe, "recipes"))
    return merge_settings([*layers, *overrides])


def load_stored_config(run_directory: Path, *overrides: Settings) -> TaskConfig:
    """Load the complete config that a run has stored. This imports its task."""
    return merge_settings([_read_settings_file(run_directory / CONFIG_FILE), *overrides])


def load_common_config(run_directory: Path) -> TaskConfig:
    """Load the stored settings that every task has, without importing the run's task."""
    layer = flatten_layer(TaskConfig, _read_settings_file(run_directory / CONFIG_FILE))
    common = {key: value for key, value in layer.items() if find_key(TaskConfig, key)}
    return build_config(TaskConfig, [common])


def get_result_settings(config: TaskConfig) -> dict[str, Any]:
    """Return the settings in use that can change a result, with `task` as the model's type."""
    settings = select_result_settings(list_active_settings(config))
    return settings | {"task": config.get_model_type()}


def read_run_state(run_directory: Path) -> dict[str, Any]:
    """Read a run's `run.json`, in the current format."""

    def describe_config() -> dict[str, Any]:
        config = load_stored_config(run_directory)
        is_generated = is_synthetic_dataset(Path(config.data.root or run_directory))
        return {"settings": get_result_settings(config), "generated": is_generated}

    state = read_versioned_json(run_directory / RUN_FILE)
    return upgrade_run_state(state, run_directory, describe_config)
