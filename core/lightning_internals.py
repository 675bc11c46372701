"""Every use of a private or undocumented API of Lightning and torchmetrics.

None has a public form with the same behavior. tests/lightning_modules/test_library_internals.py
fails when a library changes one.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.strategies import DDPStrategy
    from torchmetrics import Metric


def get_processed_batch_count(trainer: Trainer) -> int:
    """Return the number of training batches processed in all epochs, also before a resume.

    `trainer.global_step` counts optimizer steps, which differ under gradient accumulation.
    """
    return trainer.fit_loop.epoch_loop.batch_progress.state_dict()["total"]["processed"]


def is_attached_to_trainer(module: LightningModule) -> bool:
    """Return whether `module` has a Trainer.

    `module.trainer` raises without one, but returns a shim under Fabric.
    """
    return module._trainer is not None


def set_ddp_defaults(strategy: DDPStrategy, **options: bool) -> None:
    """Set the arguments of DDP that the user has not, before `strategy` wraps the module.

    The public form is a constructor argument, which a module cannot pass to a user's Trainer.
    """
    strategy._ddp_kwargs = options | strategy._ddp_kwargs


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Skip the broadcast with which Lightning blocks every rank's host before each step."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def is_metric_synced(metric: Metric) -> bool:
    """Return whether `metric` holds the state of all ranks, in which case `sync` would raise."""
    return metric._is_synced


def get_average_model(callback: WeightAveraging) -> Any:
    """Return the `AveragedModel` that `callback` holds during a fit."""
    assert callback._average_model is not None
    return callback._average_model


def discard_average_model(callback: WeightAveraging) -> None:
    """Stop `callback` from swapping its average into the module and into checkpoints."""
    callback._average_model = None
