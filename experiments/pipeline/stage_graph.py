"""Running a task's stages on one fold."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import UserError
from ...core.manifest import MANIFEST_FILE, SavedModel
from .stage import Stage, StageContext
from .stage_cache import DONE_FILE, StageCache


def select_stages(stages: Sequence[Stage], is_trial: bool, is_evaluation: bool) -> list[Stage]:
    """Check the order of a task's `stages`, and select those that this type of run has."""
    for index, stage in enumerate(stages):
        if missing := [other.name for other in stage.dependencies if other not in stages[:index]]:
            raise UserError(
                f"The stage {stage.name} depends on {missing[0]}, which build_stages does not list "
                "before it."
            )
    if is_evaluation:
        return [stage for stage in stages if stage.role == "test"]
    return [stage for stage in stages if not (is_trial and stage.role in ("tune", "test"))]


def describe_pending_stages(stages: Sequence[Stage]) -> list[str]:
    """Describe stages whose hashes are not yet known, for a dry run."""
    outcomes: dict[str, str] = {}
    for stage in stages:
        outcomes.setdefault(stage.name, "may run" if stage.condition else "would run")
    return [f"{name}: {outcome}" for name, outcome in outcomes.items()]


def _compute_key(stage: Stage, context: StageContext, upstream: list[Path]) -> dict[str, Any]:
    if stage.compute_key:
        return stage.compute_key(context)
    fold = context.fold
    subsets = [fold.test] if stage.role == "test" else [fold.train_cnn, fold.train_rest, fold.val]
    return {
        "settings": stage.settings,
        "dependencies": [directory.name for directory in upstream],
        "networks": context.network_ids if stage.role == "test" else None,
        "surgeries": [context.hash_surgeries(names) for names in subsets],
        "seed": context.config.seed,
        "code": context.source_hashes,
    }


def _apply_results(stage: Stage, directory: Path, context: StageContext) -> StageContext:
    model, network_ids = context.model, dict(context.network_ids)
    if stage.role == "train" and (directory / MANIFEST_FILE).exists():
        trained = SavedModel.load(directory)
        model = model.merge_networks(trained)
        network_ids |= dict.fromkeys(trained.files, directory.name)
    if stage.update_model:
        model = stage.update_model(model, directory)
    outputs = {**context.outputs, stage: directory}
    return replace(context, model=model, network_ids=network_ids, outputs=outputs)


def _run_stage(stage: Stage, context: StageContext, cache: StageCache, is_dry: bool) -> Path:
    """Return the stage's directory, which is finished unless `is_dry`."""
    ranks = context.ranks
    upstream = [context.outputs[other] for other in stage.dependencies if other in context.outputs]
    key = _compute_key(stage, context, upstream)
    directory = ranks.run_on_rank_zero(lambda: cache.select_directory(stage.name, key, upstream))
    context = replace(context, directory=directory)

    def run() -> None:
        if stage.is_distributed:
            stage.run(context)
            ranks.run_on_all_ranks(lambda: None)  # a barrier
        else:
            ranks.run_on_rank_zero(lambda: stage.run(context))

    if not is_dry:
        cache.run_once(directory, key, upstream, run, context.format_title(stage.name))
    return directory


def run_stages(
    stages: Sequence[Stage], context: StageContext, cache: StageCache, is_dry: bool = False
) -> StageContext:
    """Run the unfinished `stages` in order, or with `is_dry` only print them.

    Returns:
        `context` with the fold's model and the directory of each finished stage.
    """
    pending: list[Stage] = []
    for stage in stages:
        if any(other in pending for other in stage.dependencies):
            if all(other.name != stage.name for other in pending):
                print(context.format_title(*describe_pending_stages([stage])))
            pending.append(stage)
            continue
        fold = stage.select_fold(context.fold) if stage.select_fold else context.fold
        stage_context = replace(context, fold=fold)
        if stage.condition and not stage.condition(stage_context):
            continue
        directory = _run_stage(stage, stage_context, cache, is_dry)
        is_done = not is_dry or (directory / DONE_FILE).exists()
        if is_dry:
            print(
                f"{context.format_title(stage.name)}: {'done before' if is_done else 'would run'}"
            )
        if is_done:
            context = _apply_results(stage, directory, context)
        else:
            pending.append(stage)
    return context
