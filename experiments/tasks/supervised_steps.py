"""The work of a `SupervisedTask`'s stages, on a user's module and DataModule."""

import os
from collections.abc import Collection, Generator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from torchmetrics import Metric

from ...callbacks import EarlyStopping, SurgeryScores
from ...core.errors import UserError, format_truncated_list
from ...core.files import write_csv
from ...core.manifest import CHECKPOINT_SUFFIX
from ...core.network_specs import ModuleSpec
from ...datamodules.base import BaseDataModule
from ...datamodules.frames import FrameDataModule
from ...lightning_modules.base import reseed_step
from ...sources.deduplication.provenance import embed_record
from ...sources.io.name_lookup import to_class_directory_name
from ...sources.prepared.leakage import get_fold_provenance
from ..pipeline.stage import StageContext
from ..pipeline.trainer_factory import build_test_trainer, suppress_lightning_warnings
from ..pipeline.training import TrainingOptions, train_module

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


class _ReseedEachStep(Callback):
    """A callback that makes any module's dropout reproducible after a resume."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        reseed_step(pl_module, self.seed, batch_idx)


class _SubsetScores(SurgeryScores):
    """Scores by surgery that reject a DataModule which evaluates other surgeries than `names`."""

    def __init__(self, task: Any, subset: str, names: Collection[str]) -> None:
        super().__init__(task.score_surgery)
        self.subset, self.names = subset, names

    def _check_names(self, *_: Any) -> None:
        if self.names and (others := self.columns.keys() - set(self.names)):
            raise UserError(
                f"The DataModule's {self.subset} loader gave "
                f"{format_truncated_list(sorted(others))}, which are not in fold.{self.subset}. "
                "Build it from the fold that it is given."
            )

    on_validation_end = on_test_end = _check_names  # pyright: ignore[reportAssignmentType]


@contextmanager
def _seed_stage(seed: int) -> Generator[None]:
    """Seed all generators, and restore the variables that `seed_everything` sets."""
    previous = {name: os.environ[name] for name in _SEED_VARIABLES if name in os.environ}
    seed_everything(seed, workers=True, verbose=False)
    try:
        yield
    finally:
        for name in _SEED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _build_objects(task: Any, context: StageContext) -> tuple[LightningModule, LightningDataModule]:
    """Build the module and the DataModule on every rank. An error on one is raised on all."""
    objects: list[Any] = []

    def build() -> None:
        datamodule = task.build_datamodule(context.fold)
        if isinstance(datamodule, BaseDataModule):
            if datamodule.data is not task.data or datamodule.fold != context.fold:
                raise UserError(
                    "build_datamodule must pass self.data and fold=fold to the DataModule, and "
                    "load_data must add any labels. Otherwise the run cannot check them for "
                    "leakage and for changes."
                )
            if isinstance(datamodule, FrameDataModule) and context.model.manifest.classes:
                datamodule.hparams["classes"] = context.model.manifest.classes
            if context.config.data.workers is not None:
                datamodule.workers = context.config.data.workers
        objects.extend([task.build_module(datamodule), datamodule])

    with suppress_lightning_warnings():
        context.ranks.run_on_all_ranks(build)
    return objects[0], objects[1]


def fit_module(task: Any, context: StageContext, network_name: str) -> None:
    """Train the module of the `SupervisedTask` `task`, and save it as `<network_name>.ckpt`."""
    config, monitor = context.config, task.get_monitor()
    mode = "min" if monitor.goal == "minimize" else "max"
    path = context.directory / f"{network_name}{CHECKPOINT_SUFFIX}"
    with _seed_stage(config.seed):
        module, datamodule = _build_objects(task, context)
        options = TrainingOptions(
            config.trainer,
            EarlyStopping(monitor.name, mode, monitor.patience) if monitor.name else None,
            [_ReseedEachStep(config.seed), _SubsetScores(task, "val", context.fold.val)],
            trainer_defaults={
                "use_distributed_sampler": not isinstance(datamodule, BaseDataModule)
            },
        )
        trainer = train_module(context, network_name, module, datamodule, options)
        trainer.save_checkpoint(path, weights_only=True)
    provenance = context.provenance | get_fold_provenance(task.data, context.fold)
    if isinstance(datamodule, BaseDataModule):
        provenance |= datamodule.provenance
    if not context.fold.train:  # the split is the DataModule's own
        provenance = replace(provenance, has_external_weights=True)

    def save_description() -> None:
        embed_record(path, provenance.to_anonymous_record())
        manifest = replace(context.model.manifest, networks={network_name: ModuleSpec()})
        if isinstance(datamodule, FrameDataModule):
            manifest = replace(manifest, classes=datamodule.info.classes)
        manifest.save(context.directory)

    context.ranks.run_on_rank_zero(save_description)


def _write_predictions(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write a row for each item. A column of shape [items, n] becomes `<name>_0`, `<name>_1`..."""
    flat = {}
    for name, values in columns.items():
        if values.ndim == 1:
            flat[name] = values
        else:
            parts = values.reshape(len(values), -1).T
            flat |= {f"{name}_{index}": part for index, part in enumerate(parts)}
    write_csv(path, flat)


def test_module(task: Any, context: StageContext, network_name: str) -> dict[str, Any]:
    """Test the fold's module, write its predictions, and return its scores on rank 0."""
    ranks = context.ranks
    scores = _SubsetScores(task, "test", context.fold.test)
    logged: dict[str, float] = {}

    def run_test(is_local: bool) -> None:
        if type(module).test_step is LightningModule.test_step:
            return
        for metric in module.modules() if is_local else ():
            if isinstance(metric, Metric):  # it would wait for the ranks that do not test
                metric.distributed_available_fn = bool
        precision = context.config.trainer.precision or "32"
        with suppress_lightning_warnings():
            trainer = build_test_trainer(ranks, precision, [scores], is_local)
            path = context.model.files[network_name]
            for row in trainer.test(module, datamodule=datamodule, ckpt_path=path, verbose=False):
                logged.update(row)

    def write_predictions() -> None:
        for name, columns in scores.columns.items():
            file_name = f"{to_class_directory_name(name)}.csv"
            _write_predictions(context.directory / "predictions" / file_name, columns)

    with _seed_stage(context.config.seed):
        module, datamodule = _build_objects(task, context)
        if isinstance(datamodule, BaseDataModule):
            run_test(is_local=False)
        else:  # Lightning's sampler would repeat items to fill the ranks
            ranks.run_on_rank_zero(lambda: run_test(is_local=True))
    ranks.run_on_rank_zero(write_predictions)
    return {"logged": logged, "by_surgery": scores.scores}
