"""The precision of training, and whether a fold's image networks may predict in a reduced one.

A training stage records what its hardware supported. So a run that is resumed or scored on another
machine has the same stages.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ....core.devices import supports_bfloat16
from ....core.files import read_json, write_json
from ....core.manifest import SavedModel
from ....core.precision import FLOAT32, PrecisionCheck
from ...pipeline.stage import Stage, StageContext
from .config import ImageTrainingConfig, NetworkTaskConfig

logger = logging.getLogger(__name__)

CANDIDATE_FILE = "precision-to-try.json"
CHECK_FILE = "check.json"


def resolve_training_precision(config: NetworkTaskConfig, section_name: str, device: str) -> str:
    section = getattr(config, section_name)
    requested = section.trainer.precision or config.trainer.precision
    if isinstance(section, ImageTrainingConfig):
        return requested or ("bf16-mixed" if supports_bfloat16(device) else "32")
    if requested == "bf16-mixed" and not supports_bfloat16(device):
        return "32"  # PyTorch emulates bfloat16 for convolutions, but not for an LSTM
    return requested or "32"


def may_train_in_bfloat16(config: NetworkTaskConfig, section: ImageTrainingConfig) -> bool:
    """Return whether some hardware would, in which case the run declares a precision stage."""
    return (section.trainer.precision or config.trainer.precision) in (None, "bf16-mixed")


def read_candidate_precision(training_directory: Path) -> str:
    """Read the precision that the network in `training_directory` may predict in, once checked."""
    path = training_directory / CANDIDATE_FILE
    return read_json(path) if path.exists() else FLOAT32


def get_precision_key(precision: str) -> dict[str, Any]:
    """Return the part of the key of a stage that runs an image network in `precision`."""
    return {} if precision == FLOAT32 else {"precision": precision}


def get_tuning_key(context: StageContext, training_stages: Sequence[Stage]) -> dict[str, Any]:
    """Return the key of a stage that runs the networks of `training_stages` on validation data."""
    return {
        "fits": [context.outputs[stage].name for stage in training_stages],
        "cases": context.hash_surgeries(context.fold.val),
    }


def compare_precisions(
    precision: str, compute_scores: Callable[[str], Mapping[str, float]]
) -> PrecisionCheck:
    """Score a model in float32 and in `precision`, with a function of the precision."""
    reference, reduced = compute_scores(FLOAT32), compute_scores(precision)
    pairs = {name: [reference[name], reduced[name]] for name in reference}
    return PrecisionCheck(precision, {k: v for k, v in pairs.items() if np.isfinite(v).all()})


def build_precision_stage(
    training_stages: Sequence[Stage],
    check: Callable[[StageContext, str], PrecisionCheck],
    other_dependencies: Sequence[Stage] = (),
) -> Stage:
    """Build the stage that calls `check` with the candidate precision of `training_stages[0]`."""

    def get_candidate(context: StageContext) -> str:
        return read_candidate_precision(context.outputs[training_stages[0]])

    def run(context: StageContext) -> None:
        result = check(context, get_candidate(context))
        logger.info(str(result))
        path = context.directory / CHECK_FILE
        context.ranks.run_on_rank_zero(lambda: write_json(path, asdict(result)))

    def update_model(model: SavedModel, directory: Path) -> SavedModel:
        result = PrecisionCheck(**read_json(directory / CHECK_FILE))
        return model.update_manifest(precision_check=result)

    return Stage(
        "precision",
        run,
        dependencies=[*training_stages, *other_dependencies],
        role="tune",
        is_distributed=True,
        condition=lambda context: get_candidate(context) != FLOAT32,
        compute_key=lambda context: get_tuning_key(context, training_stages),
        update_model=update_model,
    )
