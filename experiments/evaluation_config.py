"""The config with which `evaluate` tests a trained model on other data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.components import is_module_in_packages, restrict_imports
from ..core.config_escaping import escape_interpolation
from ..core.errors import UserError
from ..core.manifest import ALL_FOLDS, FoldSelection, find_fold_directory, resolve_fold_index
from ..inference.loading import is_checkpoint, load_saved_model, resolve_model_path
from .config.merging import build_config, flatten_layer
from .config.schema import TaskConfig
from .config.yaml_io import parse_overrides
from .loading import load_stored_config, merge_settings, resolve_task_class


@dataclass(frozen=True)
class EvaluatedModel:
    """A result of `resolve_model_path`, and the fold that it tests in a `split.file`."""

    path: Path
    fold_index: int = 0


def load_evaluation_config(
    source: Path, settings: Sequence[str], fold: FoldSelection, allow_import: Sequence[str] = ()
) -> tuple[TaskConfig, EvaluatedModel]:
    """Load the config that evaluates a model.

    Args:
        source: A run directory, or the checkpoint of a built-in module.
        settings: The `key=value` arguments.
        fold: The run's fold, `all` for the ensemble of its folds, or None for its first.
        allow_import: Modules from which the model's task and classes may be imported.
    """
    from_checkpoint = is_checkpoint(source)
    if from_checkpoint or fold == ALL_FOLDS:
        model = EvaluatedModel(resolve_model_path(source, fold).absolute())
    else:
        model = EvaluatedModel(find_fold_directory(source, fold), resolve_fold_index(source, fold))
    manifest = load_saved_model(model.path).manifest
    overrides = parse_overrides(settings)
    import_layer = flatten_layer(TaskConfig, overrides)
    import_layer = {key: value for key, value in import_layer.items() if key == "run.allow_import"}
    allowed = [*build_config(TaskConfig, [import_layer]).run.allow_import, *allow_import]
    with restrict_imports(lambda module: is_module_in_packages(module, allowed)):
        config_class = resolve_task_class(manifest.task).config_class
        overrides = flatten_layer(config_class, overrides)
        valid_keys = config_class.evaluation_keys
        if fixed_keys := [key for key in overrides if not key.startswith(valid_keys)]:
            raise UserError(
                f"{fixed_keys[0]}: cannot be set for a trained model. You can set "
                f"{', '.join(valid_keys)}.",
                key=fixed_keys[0],
            )
        model_settings = config_class.get_model_settings(manifest, from_checkpoint)
        if from_checkpoint:
            base = {"task": manifest.task, "name": escape_interpolation(source.stem[:80])}
            config = merge_settings([base | escape_interpolation(model_settings), overrides])
        else:
            resets = dict.fromkeys(config_class.training_run_keys) | dict.fromkeys(
                ("data.unrelated_ids", "split.train_on_all"), False
            )
            config = load_stored_config(source, resets | model_settings, overrides)
    config.run.allow_import = allowed
    if "name" not in overrides:
        config.name += "-evaluation"
    return config, model
