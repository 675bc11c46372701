"""The Lightning Trainer of a stage: the run's defaults, and the user's arguments and objects."""

import logging
import warnings
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ...callbacks import GradientClipping
from ...callbacks.preemption_checkpoint import AtomicCheckpointIO
from ...core.components import ComponentFactory
from ...core.errors import UserError, format_exception
from ...models.weights import read_checkpoint
from ..config.schema import TaskConfig
from ..config.trainer import TrainerConfig
from ..migrations import upgrade_checkpoint
from .distributed import DistributedContext

DEFAULT_EPOCHS = 100
_LOG_LEVELS = {
    "lightning": logging.ERROR,
    "lightning.pytorch": logging.ERROR,
    "lightning.fabric": logging.ERROR,
    "timm": logging.ERROR,
    "lightning.pytorch.profilers": logging.INFO,
    "lightning.pytorch.callbacks.model_summary": logging.INFO,
}
_QUIET_ARGUMENTS: dict[str, Any] = {
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
    "use_distributed_sampler": False,
}


@contextmanager
def suppress_lightning_warnings() -> Generator[None]:
    """Hide Lightning's advice about deliberate choices, and raise its errors as `UserError`."""
    previous_levels = {name: logging.getLogger(name).level for name in _LOG_LEVELS}
    try:
        for name, level in _LOG_LEVELS.items():
            logging.getLogger(name).setLevel(level)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            warnings.filterwarnings("ignore", "Grad strides do not match")
            yield
    except MisconfigurationException as error:
        raise UserError(f"Lightning rejects these settings ({format_exception(error)}).") from error
    finally:
        for name, level in previous_levels.items():
            logging.getLogger(name).setLevel(level)


class StageCheckpointIO(AtomicCheckpointIO):
    """Checkpoint I/O that verifies a file, executes no code from it, and reads earlier formats.

    Args:
        stopping: The stage's `EarlyStopping` callback, if it has one.
    """

    def __init__(self, stopping: Callback | None = None) -> None:
        self.stopping = stopping

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        stored = read_checkpoint(Path(path), "Delete it, and this stage trains from its start.")
        return upgrade_checkpoint(stored, self.stopping.state_key if self.stopping else "")


def build_custom_callbacks(config: TaskConfig) -> list[Callback]:
    return [
        ComponentFactory(f"callbacks.{name}", Callback).build_component(spec)
        for name, spec in config.callbacks.items()
    ]


def build_custom_loggers(config: TaskConfig, directory: Path) -> list[Logger]:
    return [
        ComponentFactory(f"loggers.{name}", Logger).build_component(spec, save_dir=str(directory))
        for name, spec in config.loggers.items()
    ]


def _get_device_arguments(ranks: DistributedContext, is_local: bool) -> dict[str, Any]:
    # Lightning takes the rank from SLURM_PROCID, which for a sweep's agent is not a rank.
    cast(Any, rank_zero_only).rank = ranks.rank
    is_cpu = ranks.device == "cpu"
    is_distributed = ranks.world_size > 1 and not is_local
    local_devices = 1 if is_cpu else [ranks.local_rank]
    return {
        "accelerator": "cpu" if is_cpu else "cuda",
        "devices": ranks.local_world_size if is_distributed else local_devices,
        "num_nodes": ranks.world_size // ranks.local_world_size if is_distributed else 1,
        "strategy": "ddp" if is_distributed else "auto",
        # Naming the environment keeps Lightning from acting on SLURM's variables by itself.
        "plugins": [TorchElasticEnvironment() if is_distributed else LightningEnvironment()],
    }


def build_trainer(
    settings: TrainerConfig,
    ranks: DistributedContext,
    directory: Path,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger] = (),
    checkpoint_io: StageCheckpointIO | None = None,
    **defaults: Any,
) -> Trainer:
    """Build the Trainer of a fit.

    Args:
        settings: The stage's `trainer` section, merged over the run's.
        ranks: The processes of the job.
        directory: Takes what loggers, callbacks and the profiler write.
        callbacks: With a `GradientClipping` among them, the Trainer does not clip.
        loggers: None disables logging.
        checkpoint_io: Saves and loads checkpoints.
        **defaults: Trainer arguments, which `settings.other_arguments` overrides.
    """
    arguments = _QUIET_ARGUMENTS | _get_device_arguments(ranks, is_local=False)
    arguments["plugins"].append(checkpoint_io or StageCheckpointIO())
    arguments |= {
        "strategy": "ddp" if settings.strategy == "ddp" else arguments["strategy"],
        "precision": settings.precision or "32",
        "deterministic": "warn" if settings.deterministic else False,
        "max_epochs": settings.max_epochs or DEFAULT_EPOCHS,
        "min_epochs": settings.min_epochs,
        "max_steps": settings.max_steps or -1,
        "max_time": settings.max_time,
        "accumulate_grad_batches": settings.accumulate_grad_batches or 1,
        "gradient_clip_val": settings.gradient_clip_val or None,
        "limit_train_batches": settings.limit_train_batches,
        "limit_val_batches": settings.limit_val_batches,
        "num_sanity_val_steps": 0,
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "default_root_dir": directory,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
    }
    arguments |= defaults | settings.other_arguments
    if any(isinstance(callback, GradientClipping) for callback in callbacks):
        arguments |= {"gradient_clip_val": None, "gradient_clip_algorithm": None}
    try:
        return Trainer(**arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"trainer: Lightning rejects it ({format_exception(error)}).") from error


def build_test_trainer(
    ranks: DistributedContext, precision: Any, callbacks: Sequence[Callback], is_local: bool
) -> Trainer:
    """Build a Trainer for `test` or `predict`. With `is_local`, it uses only this rank's device."""
    arguments = _QUIET_ARGUMENTS | _get_device_arguments(ranks, is_local)
    arguments["plugins"].append(StageCheckpointIO())
    return Trainer(
        **arguments,
        precision=precision,
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
    )


def check_trainer(config: TaskConfig, settings: TrainerConfig, *callbacks: Callback) -> None:
    """Build the user's callbacks, loggers and Trainer once, for one CPU, without starting them."""
    settings = settings.model_copy(update={"accelerator": "cpu", "strategy": None})
    with TemporaryDirectory() as name, suppress_lightning_warnings():
        loggers = build_custom_loggers(config, Path(name))
        all_callbacks = [*build_custom_callbacks(config), *callbacks]
        build_trainer(settings, DistributedContext(settings), Path(name), all_callbacks, loggers)
