"""Loading of a predictor from a run, a bundle or a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from os import PathLike
from pathlib import Path
from typing import Any

from ..core.components import Component, ComponentFactory, is_module_in_packages, restrict_imports
from ..core.errors import UserError
from ..core.manifest import (
    ALL_FOLDS,
    ANTICIPATION_MODEL,
    CHECKPOINT_MANIFEST_KEY,
    CHECKPOINT_SUFFIX,
    CLASSIFICATION_MODEL,
    DURATION_MODEL,
    ENSEMBLE_FILE,
    MANIFEST_FILE,
    MODELS_DIRECTORY,
    RUN_FILE,
    SEGMENTATION_MODEL,
    FoldSelection,
    Manifest,
    SavedModel,
    find_fold_directory,
    get_member_directory,
    read_versioned_json,
)
from ..core.precision import AUTO
from ..sources.deduplication.provenance import TrainingProvenance, read_weights_provenance
from .anatomy import AnatomyPredictor
from .duration import DurationPredictor
from .ensembles import RowEnsemble, combine_models
from .frame_labels import AnticipationPredictor, ClassificationPredictor
from .hub import download_if_hub_id
from .row_predictor import RowPredictor
from .runtimes import Runtime

type Predictor = DurationPredictor | AnatomyPredictor | RowPredictor
_FEATURE_PREDICTORS = {
    ANTICIPATION_MODEL: AnticipationPredictor,
    CLASSIFICATION_MODEL: ClassificationPredictor,
}


def is_checkpoint(path: Path) -> bool:
    return path.suffix == CHECKPOINT_SUFFIX and not path.is_dir()


def resolve_model_path(path: Path, fold: FoldSelection) -> Path:
    """Return the directory of `fold` if `path` is a run, or else `path`: a bundle or checkpoint.

    The directory of all folds is the parent of each one's.
    """
    if (path / RUN_FILE).is_file():
        if fold == ALL_FOLDS:
            return find_fold_directory(path, None).parent
        return find_fold_directory(path, fold)
    if not (path if is_checkpoint(path) else path / MANIFEST_FILE).is_file():
        raise UserError(
            f"{path}: neither a run nor a bundle nor a .ckpt file. Pass the output of `lapsight "
            "run`, `lapsight export` or `trainer.save_checkpoint`.",
            key="path",
        )
    if fold is not None:
        raise UserError(
            f"{path}: fold={fold} was given, but a bundle or a checkpoint has only one fold. "
            "Omit it.",
            key="fold",
        )
    return path


def list_member_paths(path: Path) -> list[Path]:
    """List the single models in a result of `resolve_model_path`, which may be only itself."""
    if (path / ENSEMBLE_FILE).is_file():
        member_count = read_versioned_json(path / ENSEMBLE_FILE)["member_count"]
        return [get_member_directory(path, index) for index in range(member_count)]
    if path.name == MODELS_DIRECTORY and (path.parent / RUN_FILE).is_file():
        return [path / f"fold{i}" for i in read_versioned_json(path.parent / RUN_FILE)["folds"]]
    return [path]


def load_provenance(path: Path) -> TrainingProvenance:
    """Read what a checkpoint, a run's fold or any of a run's folds has seen."""
    read = read_weights_provenance if is_checkpoint(path) else TrainingProvenance.load
    return reduce(or_, map(read, list_member_paths(path)))


def load_saved_model(path: Path, allow_import: Sequence[str] = ()) -> SavedModel:
    """Load the manifest and locate the weights of a result of `resolve_model_path`."""
    if not is_checkpoint(path):
        members = [SavedModel.load(each, tuple(allow_import)) for each in list_member_paths(path)]
        return combine_models(members) if len(members) > 1 else members[0]
    from ..models.weights import read_tensors

    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or CHECKPOINT_MANIFEST_KEY not in checkpoint:
        raise UserError(
            f"{path}: has no description of its model, which the built-in modules "
            "store since lapsight 0.3. If it is one of those, load it with "
            "load_from_checkpoint, call trainer.validate with its DataModule, and save it again. "
            "For an encoder's weights alone, use model.weights or --weights."
        )
    manifest = Manifest.from_dict(checkpoint[CHECKPOINT_MANIFEST_KEY], path)
    return SavedModel(manifest, dict.fromkeys(manifest.networks, path), tuple(allow_import))


def create_predictor(
    model: SavedModel,
    runtime: Runtime,
    method: str | None = None,
    covariates: Mapping[str, object] | None = None,
) -> Predictor:
    """Create the built-in predictor of `model`, or the one that its custom task builds."""
    task = model.manifest.task
    if task == DURATION_MODEL:
        # A duration model processes one frame per second sequentially, so it cannot batch.
        return DurationPredictor(
            model, method, replace(runtime, optimize_throughput=False), covariates
        )
    if covariates:
        raise UserError(f"A model of {task} takes no facts (covariates). Omit them.", key="facts")
    if task == SEGMENTATION_MODEL:
        return AnatomyPredictor(model, runtime)
    if task in _FEATURE_PREDICTORS:
        return _FEATURE_PREDICTORS[task](model, replace(runtime, optimize_throughput=False))
    if Component(task).module_name is None:
        raise UserError(
            f"A run of task={task} has no predictor. Load its models/fold0/model.ckpt with your "
            "module's load_from_checkpoint."
        )
    with restrict_imports(lambda module: is_module_in_packages(module, model.allow_import)):
        task_class: Any = ComponentFactory("task", object).resolve_class(task)
    predictors = [task_class.build_predictor(m, runtime.device) for m in model.members or [model]]
    return RowEnsemble(model, predictors) if model.members else predictors[0]


def load(
    path: str | PathLike[str],
    fold: FoldSelection = None,
    method: str | None = None,
    device: str = AUTO,
    allow_import: Sequence[str] = (),
    facts: Mapping[str, object] | None = None,
    precision: str = AUTO,
) -> Predictor:
    """Load a predictor from a run or a checkpoint (on PyTorch), or a bundle (on ONNX Runtime).

    Args:
        path: Run or bundle directory, the `.ckpt` file of a built-in LightningModule, or a
            bundle's id on the Hugging Face hub, as `owner/name` or `owner/name@revision`.
        fold: Fold of a run, or `all` for the ensemble of its folds. Defaults to its first. Must
            be None for any other model.
        method: One of a duration model's methods. Defaults to the preferred one.
        device: `cpu`, `cuda` or `cuda:N`. The default, `auto`, selects a GPU if there is one.
        allow_import: Modules from which the model's custom classes may be imported. Defaults to
            none.
        facts: Covariate values that apply to every surgery, by name. `DurationPredictor.reset`
            takes those of a single surgery.
        precision: `float32`, or the default `auto` for a reduced precision if the device supports
            it and the model's validation scores stayed within tolerance.

    Returns:
        The predictor for the model's task.

    Raises:
        UserError: If `path` is not a finished model, or an argument is invalid for it.
    """
    allowed_modules = (allow_import,) if isinstance(allow_import, str) else tuple(allow_import)
    model_path = resolve_model_path(download_if_hub_id(Path(path)), fold)
    model = load_saved_model(model_path, allowed_modules)
    return create_predictor(model, Runtime.from_options(model, device, precision), method, facts)
