"""All that is checked and decided before a run's first stage."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..core.components import Component, is_module_in_packages, restrict_imports
from ..core.errors import UserError, format_truncated_list, suggest_closest_name
from ..core.files import hash_value
from ..core.manifest import RUN_FILE
from ..core.records import Fold
from ..inference.loading import load_provenance, load_saved_model
from ..sources.deduplication.provenance import TrainingProvenance
from ..sources.formats import check_root_exists
from ..sources.prepared.base import SplitOptions
from ..sources.prepared.leakage import check_feature_leakage, check_no_leakage
from ..sources.splits.files import read_split
from ..sources.splits.genetic import BalancingOptions
from ..sources.splits.published import select_named_split
from .config.keys import find_key
from .config.schema import TaskConfig
from .config.serialization import get_components
from .evaluation_config import EvaluatedModel
from .loading import get_result_settings, read_run_state, resolve_task_class
from .migrations import get_identity_settings
from .pipeline.run_directory import RunDirectory, RunIdentity
from .pipeline.source_hash import hash_component_source
from .pipeline.stage import Stage
from .pipeline.stage_cache import CHECKPOINT_FILE, FIT_FILE
from .pipeline.stage_graph import select_stages
from .pipeline.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    """A run that is ready to start."""

    task: Task
    folds: list[Fold]
    stored_models: dict[int, Path]
    """For each fold, the model that it starts from or, in an evaluation, that it tests."""
    source_hashes: dict[str, str]
    """A hash of the source of each custom class, by the setting that names it."""
    allow_import: tuple[str, ...]
    directory: RunDirectory
    provenance: dict[int, TrainingProvenance]
    """For each fold that this job works on, what the files that it reads have seen."""


def get_stages(task: Task) -> list[Stage]:
    """Return the stages of `task` that its run has."""
    config = task.config
    stages = select_stages(task.build_stages(), bool(config.run.trial), task.is_evaluation)
    return [stage for stage in stages if not (config.split.train_on_all and stage.role == "test")]


def check_settings(config: TaskConfig) -> None:
    """Check what needs no data, but imports the user's classes."""
    if config.run.trial and len(config.run.folds) > 1:
        raise UserError(
            "run.folds: one fold's validation set is another's test set. Sweep on one fold.",
            key="run.folds",
        )
    if config.run.trial and config.split.train_on_all:
        raise UserError(
            "split.train_on_all: a sweep needs held-out surgeries. Set it for the best trial's "
            "settings instead.",
            key="split.train_on_all",
        )
    resolve_task_class(config.task).check_settings(config)


def _contains_training(directory: Path) -> bool:
    state = read_run_state(directory) if (directory / RUN_FILE).exists() else {}
    if state.get("folds"):
        return not state["is_evaluation"]
    return any(any(directory.glob(f"stages/*/{name}")) for name in (CHECKPOINT_FILE, FIT_FILE))


def _get_custom_components(config: TaskConfig, is_evaluation: bool) -> dict[str, Component]:
    """Return the classes that decide a result. A format counts by its data, and a logger not."""
    components = {"task": Component(config.task)}
    for name, component in get_components(config).items():
        key = find_key(type(config), name)
        if key and (key.flags.builds_network if is_evaluation else key.flags.affects_results):
            components[name] = component
    return {name: component for name, component in components.items() if component.module_name}


def _hash_sources(config: TaskConfig, is_evaluation: bool) -> dict[str, str]:
    """Hash the custom classes. Those of a stored run are imported only with `run.allow_import`."""
    allowed = config.run.allow_import
    components = _get_custom_components(config, is_evaluation)
    with restrict_imports(lambda name: not is_evaluation or is_module_in_packages(name, allowed)):
        hashes = {key: hash_component_source(component) for key, component in components.items()}
    return {key: value for key, value in hashes.items() if value}


def open_task(config: TaskConfig, evaluated: EvaluatedModel | None = None) -> Task:
    """Check the settings, and read and check the data's labels and any `evaluated` model."""
    if config.is_active("data.root"):
        check_root_exists(config.data.root_path)  # before the networks are built, which is slow
    if evaluated is None:
        check_settings(config)
        return resolve_task_class(config.task)(config)
    if config.run.dir and _contains_training(Path(config.run.dir)):
        raise UserError(
            f"run.dir: {config.run.dir} is a training run, whose results an evaluation would "
            "replace. Choose a new directory, or omit run.dir.",
            key="run.dir",
        )
    _hash_sources(config, is_evaluation=True)  # rejects an import before any data is read
    task = resolve_task_class(config.task)(config, is_evaluation=True)
    model = load_saved_model(evaluated.path)
    if model.members and not task.evaluates_ensembles:
        raise UserError(
            f"--fold all: the test of task={config.task} takes one model. Choose a fold.",
            key="fold",
        )
    task.check_model(model.manifest)
    return task


def _choose_training_folds(task: Task, stages: Sequence[Stage]) -> list[Fold]:
    config, split = task.config, task.config.split
    needs_validation = task.final_fit_needs_validation or not split.train_on_all
    options = SplitOptions(
        Path(split.file) if split.file else None,
        split.folds,
        BalancingOptions(split.seed, split.diversity == "weighted"),
        needs_validation and any(stage.role == "train" for stage in stages),
        any(stage.reserves_training_subset for stage in stages),
        config.data.duplicate_overrides,
        split.name,
        split.train_on_all,
    )
    folds = task.data.choose_folds(options)
    if any(index >= len(folds) for index in config.run.folds):
        raise UserError.from_setting(
            "run.folds", config.run.folds, f"the folds are 0 to {len(folds) - 1}."
        )
    if errors := sorted({error for fold in folds for error in task.validate_fold(fold)}):
        raise UserError(*errors)
    return folds


def _choose_evaluation_fold(task: Task, evaluated: EvaluatedModel) -> Fold:
    names = tuple(task.data.surgery_summaries)
    if split_name := task.config.split.name:
        names = select_named_split(task.data.named_splits, split_name, names, True).test
    if split_file := task.config.split.file:
        folds = read_split(Path(split_file), task.data.surgery_summaries)
        names = folds[evaluated.fold_index if len(folds) > 1 else 0].test
        if not names:
            raise UserError(f"{split_file}: has no test surgeries. Mark some as test.")
    return Fold((), (), (), names)


def _check_distinct_surgeries(task: Task) -> None:
    names = task.data.surgery_summaries
    for pair in task.config.data.duplicate_overrides.distinct_surgeries:
        if names.keys().isdisjoint(pair):
            raise UserError(
                f"data.distinct_surgeries has the pair {pair}, but the data has neither. "
                f"{suggest_closest_name(pair[0], names)}",
                key="data.distinct_surgeries",
            )


def _check_leakage(task: Task, index: int, fold: Fold, model: Path | None) -> TrainingProvenance:
    """Check the features, the task's files and a stored `model`, and return what they have seen."""
    data, overrides = task.data, task.config.data.duplicate_overrides
    provenance = data.feature_provenance.extractors
    check_feature_leakage(provenance, data, fold, overrides)
    provenance |= task.check_inputs(index, fold)
    if model is None:
        return provenance
    stored = load_provenance(model)
    hint = "Use its split as split.file, or another model.init_from."
    if task.is_evaluation:
        hint = "Give a split.file that lists only others as test."
    check_no_leakage(stored, data, fold, overrides, str(model), hint)
    return provenance | stored


def _build_identity(
    task: Task, folds: list[Fold], models: dict[int, Path], source_hashes: dict[str, str]
) -> RunIdentity:
    file_hashes = task.hash_input_files(len(folds))
    named_files = {key: value for key, value in file_hashes.items() if value}
    model_hashes = [load_saved_model(path).hash_weight_files() for path in models.values()]
    inputs = [
        [asdict(fold) for fold in folds],
        {name: summary.data_hash for name, summary in task.data.surgery_summaries.items()},
        model_hashes,
        named_files.pop("model.weights", None),
        *([source_hashes] if source_hashes else []),
    ]
    model_key = "the model" if task.is_evaluation else "model.init_from"
    file_hashes |= {
        model_key: hash_value(model_hashes) if any(model_hashes) else None,
        "the split": hash_value([(sorted(fold.train), sorted(fold.val)) for fold in folds]),
        **{f"the code of {key}": value for key, value in source_hashes.items()},
    }
    settings = get_identity_settings(get_result_settings(task.config))
    settings |= task.get_derived_settings(folds) | named_files
    return RunIdentity(settings, inputs, file_hashes)


def plan_run(task: Task, evaluated: EvaluatedModel | None = None) -> RunPlan:
    """Fill the cache, choose the folds, and check them for leakage."""
    config, stages = task.config, get_stages(task)
    _check_distinct_surgeries(task)
    if evaluated:
        folds, models = [_choose_evaluation_fold(task, evaluated)], {0: evaluated.path}
        allow_import = tuple(config.run.allow_import)
    else:
        folds = _choose_training_folds(task, stages)
        models = task.find_initial_models(folds)
        components = _get_custom_components(config, is_evaluation=False).values()
        allow_import = tuple(str(component.module_name) for component in components)
    source_hashes = _hash_sources(config, task.is_evaluation)
    if not evaluated and not any(stage.role == "train" for stage in stages):
        source_hashes = {key: value for key, value in source_hashes.items() if key == "task"}
    provenance = {
        index: _check_leakage(task, index, folds[index], models.get(index))
        for index in config.run.folds or range(1 if config.run.trial else len(folds))
    }
    directory = RunDirectory(config, _build_identity(task, folds, models, source_hashes))
    directory.check_writable()
    if evaluated:
        logger.info(f"Evaluating {evaluated.path} on {format_truncated_list(folds[0].test)}")
    return RunPlan(task, folds, models, source_hashes, allow_import, directory, provenance)


def prepare_run(config: TaskConfig) -> RunPlan:
    """Check everything that can be checked before training, and fill the cache."""
    return plan_run(open_task(config))
