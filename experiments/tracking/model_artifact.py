"""The copy of a run's models that `wandb.log_model` uploads."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...core.errors import UserError
from ...core.manifest import CHECKPOINT_SUFFIX, MODELS_DIRECTORY, SavedModel
from ...sources.deduplication.provenance import save_anonymous_provenance
from .wandb_settings import import_wandb

PUBLIC_CHECKPOINT_KEYS = (
    "state_dict",
    "hyper_parameters",
    "hparams_name",
    "pytorch-lightning_version",
)
"""What `load_from_checkpoint` needs. The DataModule's and the callbacks' states may hold paths."""


def _check_no_paths(value: Any) -> None:
    """Raise `UserError` if a network's arguments, which are needed to load it, contain a path."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_no_paths(item)
    elif isinstance(value, str) and "/" in value and os.path.exists(value):  # noqa: PTH110
        raise UserError(f"wandb.log_model: a network has the path {value} as an argument")


def _save_anonymous_copy(model: SavedModel, directory: Path, temporary_directory: Path) -> None:
    files = dict(model.files)
    _check_no_paths(model.manifest.to_dict()["networks"])
    for name, file in model.files.items():
        if file.suffix == CHECKPOINT_SUFFIX:
            import torch

            checkpoint = torch.load(file, "cpu", weights_only=True)
            _check_no_paths(checkpoint.get("hyper_parameters"))
            files[name] = temporary_directory / file.name
            kept = {key: checkpoint[key] for key in PUBLIC_CHECKPOINT_KEYS if key in checkpoint}
            torch.save(kept, files[name])
    replace(model, manifest=model.get_anonymous_manifest(), files=files).save(directory)
    save_anonymous_provenance(model, directory)


def log_model_artifact(run: Any, name: str, run_directory: Path, metadata: dict[str, Any]) -> None:
    """Log each fold's weights and manifest, without the names of surgeries or surgeons.

    Args:
        run: The W&B run.
        name: The artifact's name.
        run_directory: The directory of a run of one seed.
        metadata: The artifact's metadata.
    """
    artifact = import_wandb().Artifact(name, "model", metadata=metadata)
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for directory in sorted((run_directory / MODELS_DIRECTORY).glob("fold*")):
            _save_anonymous_copy(SavedModel.load(directory), root / "models" / directory.name, root)
        artifact.add_dir(str(root / "models"))  # which copies the files
        run.log_artifact(artifact)
