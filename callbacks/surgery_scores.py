"""Scores by surgery, from the values that any module's steps return for their items."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ..core.batches import Batch, FrameBatch, MaskBatch
from ..core.errors import UserError
from ..evaluation.results import compute_mean

SURGERY_KEY = "surgery"
Columns = dict[str, np.ndarray]
"""The values of one surgery's items by name, each of shape [items, ...]."""


class SurgeryScores(Callback):
    """A logger of `val/<metric>` and `test/<metric>` as means over surgeries, on any world size.

    `validation_step` and `test_step` return a dict of tensors with one row for each item of the
    batch. lapsight's batches name each item's surgery. With other batches, the dict lists those
    names under `surgery`. Steps that return anything else are ignored.

    Args:
        score_surgery: Computes a surgery's metrics, by name, from the rows of its items.

    Attributes:
        columns: The rows of the last validation or test, by surgery, in the order of time. They
            include `second` for a `FrameBatch`, and the image name `frame` for a `MaskBatch`.
        scores: The metrics of the last validation or test, by surgery.
    """

    def __init__(self, score_surgery: Callable[[Columns], Mapping[str, float]]) -> None:
        self.score_surgery = score_surgery
        self.columns: dict[str, Columns] = {}
        self.scores: dict[str, Mapping[str, float]] = {}
        self._batches: list[tuple[list[str], Columns]] = []

    def _collect_rows(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if not isinstance(outputs, Mapping):
            return
        is_known_batch = isinstance(batch, Batch)
        names = outputs.get(SURGERY_KEY, batch.surgery_names if is_known_batch else [])
        if not len(names):
            return
        values: dict[str, Any] = {}
        if isinstance(batch, FrameBatch) and batch.second is not None:
            values["second"] = batch.second
        if isinstance(batch, MaskBatch):
            values["frame"] = batch.names
        values |= {key: value for key, value in outputs.items() if key != SURGERY_KEY}
        count = batch.real_items(len(names)) if is_known_batch else len(names)
        columns = {key: _to_array(value) for key, value in values.items()}
        columns = {key: array for key, array in columns.items() if array.ndim}
        for key, array in columns.items():
            if len(array) != len(names):
                raise UserError(
                    f"The step returned '{key}' with the shape {list(array.shape)}. Expected one "
                    f"row for each of the batch's {len(names)} items."
                )
        names = [str(name) for name in _to_array(names)[:count]]
        self._batches.append((names, {key: array[:count] for key, array in columns.items()}))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._collect_rows(*args)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._collect_rows(*args)

    def _log_scores(self, trainer: Trainer, module: LightningModule, split: str) -> None:
        batches_by_rank: list[Any] = [self._batches] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(batches_by_rank, self._batches)
        self._batches = []
        self.columns = _group_by_surgery([batch for rank in batches_by_rank for batch in rank])
        self.scores = {name: self.score_surgery(rows) for name, rows in self.columns.items()}
        for metric in dict.fromkeys(key for scores in self.scores.values() for key in scores):
            values = [scores.get(metric, np.nan) for scores in self.scores.values()]
            module.log(f"{split}/{metric}", compute_mean(values), sync_dist=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_scores(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_scores(trainer, pl_module, "test")


def _to_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _group_by_surgery(batches: list[tuple[list[str], Columns]]) -> dict[str, Columns]:
    parts: dict[str, list[Columns]] = {}
    for names, columns in batches:
        for name in dict.fromkeys(names):
            is_selected = np.array(names) == name
            rows = {key: array[is_selected] for key, array in columns.items()}
            parts.setdefault(name, []).append(rows)
    grouped = {}
    for name in sorted(parts):
        rows = {key: np.concatenate([part[key] for part in parts[name]]) for key in parts[name][0]}
        position = rows.get("second", rows.get("frame", np.empty(())))
        order = np.argsort(position, kind="stable") if position.ndim == 1 else slice(None)
        grouped[name] = {key: array[order] for key, array in rows.items()}
    return grouped
