"""One fit inside a stage, with resume, early stopping, logging and the record of its metrics."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, WandbLogger

from ...callbacks import Checkpoints, EarlyStopping, FitProgress, History, StepMonitor
from ...core.devices import get_device_name
from ...core.errors import RunError, format_exception
from ...core.files import write_json
from ..config.trainer import TrainerConfig
from .stage import StageContext
from .stage_cache import CHECKPOINT_FILE, CURVES_DIRECTORY, FIT_FILE
from .trainer_factory import (
    StageCheckpointIO,
    build_custom_callbacks,
    build_custom_loggers,
    build_trainer,
    suppress_lightning_warnings,
)


@dataclass(frozen=True)
class TrainingOptions:
    """How a stage trains its module."""

    trainer: TrainerConfig
    stopping: EarlyStopping | None
    """Selects the weights. None keeps the last."""
    callbacks: Sequence[Callback] = ()
    final_callbacks: Sequence[Callback] = ()
    """Callbacks that must come after `stopping`."""
    trainer_defaults: dict[str, Any] = field(default_factory=dict)
    batch_size_setting: str = "the batch size"
    """Names what to lower after an out-of-memory error."""


def has_checkpoint(context: StageContext) -> bool:
    """Return whether the stage resumes. This is a collective operation."""
    return context.ranks.run_on_rank_zero((context.directory / CHECKPOINT_FILE).exists)


@contextmanager
def _explain_out_of_memory(context: StageContext, name: str, setting: str) -> Generator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        has_memory_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not has_memory_type and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        ranks = context.ranks
        raise RunError(
            f"Out of memory on {ranks.device} in the stage {name}, with {setting} over "
            f"{ranks.world_size} rank(s). Lower it, and raise trainer.accumulate_grad_batches to "
            f"match. ({format_exception(error)})"
        ) from error


def _get_final_metrics(
    trainer: Trainer, data: LightningDataModule, history: History, stopping: EarlyStopping | None
) -> dict[str, float]:
    """Return the metrics of the weights that the module ends with."""
    metrics = history.rows[-1] if history.rows else {}
    if stopping is None:
        return metrics
    best = stopping.best_metrics
    if stopping.keep_best and best:
        row = next(row for row in history.rows if row["epoch"] == best["epoch"])
        return row | {k: v for k, v in best.items() if k.startswith("val") or k == stopping.monitor}
    if stopping.monitor not in metrics or trainer.val_check_interval != 1.0:
        scores = trainer.validate(trainer.lightning_module, datamodule=data, verbose=False)
        return metrics | {key: value for row in scores for key, value in row.items()}
    return metrics


def save_fit_record(
    context: StageContext,
    name: str,
    monitor: str | None,
    metrics: Mapping[str, float],
    history: Sequence[Mapping[str, float]] = (),
) -> None:
    """Write `fit.json`, whose validation `metrics` the run and a sweep report. It is collective."""
    record = {"name": name, "monitor": monitor, "kept": metrics, "history": history}
    record["hardware"] = f"{context.ranks.world_size} x {get_device_name(context.ranks.device)}"
    context.ranks.run_on_rank_zero(lambda: write_json(context.directory / FIT_FILE, record))


def train_module(
    context: StageContext,
    name: str,
    module: LightningModule,
    data: LightningDataModule,
    options: TrainingOptions,
) -> Trainer:
    """Fit `module`, or resume its fit, and write `fit.json`. Every rank must call it.

    Args:
        context: That of the running stage.
        name: Names the fit in W&B, in the learning curves and under `logs/`.
        module: The module, which ends with the selected weights.
        data: Its DataModule.
        options: The Trainer's settings and callbacks.
    """
    config, tracker, stopping = context.config, context.tracker, options.stopping
    checkpoint = context.directory / CHECKPOINT_FILE
    resume_path = checkpoint if has_checkpoint(context) else None
    curve_path = tracker.directory / CURVES_DIRECTORY / f"{name}.json"
    history = History(curve_path if config.run.trial else None)
    log_directory = tracker.directory / "logs" / f"fold{context.fold_index}" / name
    with (
        tracker.open_run(name, context.fold_index, context.directory / "wandb-id") as wandb_run,
        suppress_lightning_warnings(),
        _explain_out_of_memory(context, name, options.batch_size_setting),
    ):
        loggers = build_custom_loggers(config, log_directory)
        if wandb_run is not None:
            loggers.append(WandbLogger(experiment=cast(Any, wandb_run), log_model=False))
        if config.callbacks and not loggers:  # some callbacks require a logger
            loggers.append(CSVLogger(log_directory))
        callbacks = [*build_custom_callbacks(config), StepMonitor(), *options.callbacks]
        callbacks += [*([stopping] if stopping else []), history, *options.final_callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if options.trainer.enable_progress_bar is not False and not has_bar:
            callbacks.append(FitProgress(context.format_title(name)))
        trainer = build_trainer(
            options.trainer,
            context.ranks,
            log_directory,
            [*callbacks, Checkpoints(checkpoint)],
            loggers,
            StageCheckpointIO(stopping),
            **options.trainer_defaults,
        )
        trainer.fit(module, datamodule=data, ckpt_path=resume_path)
        metrics = _get_final_metrics(trainer, data, history, stopping)
        if wandb_run is not None:
            summary = {key: value for key, value in metrics.items() if math.isfinite(value)}
            wandb_run.submit(lambda run: run.summary.update(summary))
    save_fit_record(context, name, stopping.monitor if stopping else None, metrics, history.rows)
    return trainer
