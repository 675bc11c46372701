"""`lapsight export`: a model as a bundle, with int8 where validation data allows it."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..core.components import is_module_in_packages, restrict_imports
from ..core.errors import UserError, format_exception
from ..core.files import write_text
from ..core.manifest import (
    ALL_FOLDS,
    RUN_FILE,
    SEGMENTATION_MODEL,
    FoldSelection,
    SavedModel,
    list_seed_directories,
    resolve_fold_index,
)
from ..core.precision import AUTO, PrecisionCheck, validate_precision
from ..inference.export import export_bundle, export_members
from ..inference.loading import is_checkpoint, load_saved_model, resolve_model_path
from ..sources.formats import read_mask_dataset
from ..sources.splits.files import read_split
from .config.trainer import TrainerConfig
from .loading import load_common_config
from .model_card import MODEL_CARD_FILE, format_model_card
from .pipeline.distributed import DistributedContext
from .tasks.anatomy.precision import evaluate_reduced_precision

logger = logging.getLogger(__name__)


def _check_precision(
    run_directory: Path, fold: FoldSelection, bundle: SavedModel, precision: str
) -> PrecisionCheck | None:
    try:
        data = load_common_config(list_seed_directories(run_directory)[0]).data
        folds = read_split(run_directory / "splits.csv")
        with restrict_imports(lambda module: is_module_in_packages(module, bundle.allow_import)):
            dataset = read_mask_dataset(
                data.root_path, data.format, data.multilabel, data.surgery_pattern
            )
        index = resolve_fold_index(run_directory, None if fold == ALL_FOLDS else fold)
        surgeries = folds[index].val_or_train
        ranks = DistributedContext(TrainerConfig(accelerator="cpu"))
        check = evaluate_reduced_precision(dataset, surgeries, bundle, precision, ranks)
    except UserError as error:
        logger.warning(
            f"{precision} would be faster, but is not used, as the validation images cannot be "
            f"read to check it ({format_exception(error)})."
        )
        return None
    logger.info(str(check))
    return check


def export_model(
    source: Path,
    fold: FoldSelection,
    output_directory: Path,
    precision: str,
    modules: Sequence[str],
    licence: str | None = None,
) -> dict[str, float]:
    """Export a run's fold or a checkpoint, and return each network's error against PyTorch.

    Args:
        source: A run directory, or the checkpoint of a built-in module.
        fold: The run's fold, `all` for the ensemble of its folds, or None for its first.
        output_directory: The directory of the bundle.
        precision: `auto` tries int8 on a run's validation images, which a checkpoint lacks.
        modules: The modules from which the model's custom classes may be imported.
        licence: The licence that the model card states, if any.
    """
    validate_precision(precision)
    model = load_saved_model(resolve_model_path(source, fold), modules)
    if model.is_bundle:
        raise UserError(f"{source}: is a bundle already. Pass a run or a .ckpt file.")
    if model.members and model.manifest.task != SEGMENTATION_MODEL:  # those become one network
        errors = export_members(model, output_directory)
    else:
        can_check = precision == AUTO and not is_checkpoint(source)
        check = partial(_check_precision, source, fold) if can_check else None
        errors = export_bundle(model, output_directory, check)
    is_run = (source / RUN_FILE).is_file()
    card = format_model_card(model, source if is_run else None, licence)
    write_text(output_directory / MODEL_CARD_FILE, card)
    return errors
