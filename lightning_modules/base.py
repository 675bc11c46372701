"""The base of the LightningModules: optimization, logging, and loss means across ranks."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import Metric

from ..core.batches import Batch, DescribesModel, TracksProvenance, find_provenance_record
from ..core.components import is_module_in_packages, restrict_imports, to_primitives
from ..core.errors import UserError
from ..core.lightning_internals import is_attached_to_trainer, set_ddp_defaults
from ..core.manifest import CHECKPOINT_MANIFEST_KEY, Manifest
from ..core.network_specs import NetworkSpec
from .optimizers import OptimizationConfig

_BUILTIN_MODULE_PATTERN = re.compile(
    r"(lapsight|lightning|peft|timm|torch|torchvision|segmentation_models_pytorch(?!\.losses))\."
)
"""Matches the modules whose layers run the same operators in every step."""


def _is_builtin(value: object) -> bool:
    return bool(_BUILTIN_MODULE_PATTERN.match(type(value).__module__))


@torch.compiler.disable
def _average_across_ranks(values: Tensor) -> Tensor:
    """Average `values` in place. Lightning's `reduce` adds a barrier, which blocks the host."""
    torch.distributed.all_reduce(values)
    return values / torch.distributed.get_world_size()


def compute_global_mean(module: LightningModule, losses: Tensor, weights: Tensor) -> Tensor:
    """Compute this rank's contribution to the weighted mean over the last axis and all ranks.

    DDP averages gradients, so dividing by the ranks' mean total weight gives the gradient of the
    global batch. This is a collective operation: every rank must call it.

    Args:
        module: The module whose step calls it.
        losses: Shape [..., items].
        weights: Broadcastable to `losses`, such as a batch's `weight`.

    Returns:
        Shape [...].
    """
    total_weight = weights.sum(-1).float()
    if is_attached_to_trainer(module) and module.trainer.world_size > 1:
        total_weight = cast(Any, _average_across_ranks)(total_weight)
    return (losses * weights).sum(-1) / total_weight.clamp(min=1e-6)


def reseed_step(module: LightningModule, seed: int, batch_index: int) -> None:
    """Seed dropout from the step's position, so that a resumed fit equals an uninterrupted one."""
    entropy = [seed, module.current_epoch, batch_index, module.global_rank]
    step_seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    (torch.cuda if module.on_gpu else torch.default_generator).manual_seed(step_seed)


class BaseModule[BatchT: Batch](LightningModule):
    """A network with its loss and its metric.

    A subclass implements `outputs`, and `loss_of` and `update_metric`, which both consume them.

    Args:
        optimisation: The learning rate, weight decay, optimizer and schedule.
        name: A component of the logged keys, as in `val/<name>/mae_s`, or None.
        seed: Reseeds dropout at each step, so that a resumed fit is reproducible. None does not.

    Attributes:
        net: The plain network.
        spec: The network's description for a manifest.
        metric: The validation and test metric.
        metric_name: The metric's name in the logged keys.
        batch_kind: The `Batch` subclass to which a loader's batches are converted.
        info_kind: The type of a DataModule's `info` that `data_arguments` accepts.
    """

    batch_kind: type[BatchT]
    net: nn.Module
    spec: NetworkSpec
    metric: Metric
    metric_name: str
    info_kind: ClassVar[type]

    def __init__(
        self, optimisation: OptimizationConfig, name: str | None, seed: int | None
    ) -> None:
        super().__init__()
        optimisation.validate_settings()
        self.optimisation = optimisation
        self.name = name
        self.seed = seed
        self.weights_file: str | None = None
        self._provenance_record: dict[str, Any] | None = None
        self._data_manifest: Manifest | None = None

    def _convert_hparams_to_primitives(self, **resolved: Any) -> None:
        """Keep checkpoints loadable with `weights_only`. Call it after `save_hyperparameters`."""
        self.hparams.update(to_primitives(dict(self.hparams) | resolved))

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: Any, *args: Any, allow_import: Sequence[str] = (), **kwargs: Any
    ) -> Self:
        """Load a module as Lightning does, but without letting the file execute code.

        Args:
            checkpoint_path: The checkpoint file.
            *args: Passed to Lightning's `load_from_checkpoint`.
            allow_import: Modules or packages that may be imported to resolve a custom class.
                Default: only modules that are already imported.
            **kwargs: Passed to Lightning's method. `weights_only` defaults to True.
        """
        with restrict_imports(
            lambda name: name in sys.modules or is_module_in_packages(name, allow_import)
        ):
            kwargs.setdefault("weights_only", True)
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def outputs(self, batch: BatchT) -> Any:
        """Run the network on `batch`, and return what `loss_of` and `update_metric` need.

        Args:
            batch: This rank's shard of the global batch.
        """
        raise NotImplementedError

    def loss_of(self, outputs: Any, batch: BatchT) -> Tensor:
        """Compute this rank's scalar contribution to the loss of the global batch.

        Args:
            outputs: The result of `outputs(batch)`.
            batch: This rank's shard of the global batch.
        """
        raise NotImplementedError

    def update_metric(self, outputs: Any, batch: BatchT) -> None:
        """Update `metric` with a validation or test batch.

        Args:
            outputs: The result of `outputs(batch)`.
            batch: This rank's shard. Items of weight 0 are padding, and must be skipped.
        """
        raise NotImplementedError

    def loss(self, batch: BatchT) -> Tensor:
        """Run the network on `batch`, and compute this rank's contribution to the loss.

        Args:
            batch: This rank's shard of the global batch.
        """
        return self.loss_of(self.outputs(batch), batch)

    def scores(self, split: str) -> dict[str, Any]:
        """Compute the metrics to log, by key, at the end of an evaluation.

        Args:
            split: `val` or `test`.
        """
        return {self.key(split, self.metric_name): self.metric.compute()}

    def key(self, split: str, quantity: str) -> str:
        """Build the logged key `<split>/<name>/<quantity>`, omitting `name` if it is None.

        Args:
            split: `train`, `val` or `test`.
            quantity: What is logged, such as `loss`.
        """
        return "/".join(part for part in (split, self.name, quantity) if part)

    @property
    def monitor(self) -> str:
        """The logged key of the validation metric."""
        return self.key("val", self.metric_name)

    @property
    def mode(self) -> str:
        """`max` if a higher `monitor` value is better, and otherwise `min`."""
        return "max" if self.metric.higher_is_better else "min"

    def encoder_parameters(self) -> list[nn.Parameter]:
        """Return the parameters whose learning rate is multiplied by `encoder_lr_scale`."""
        return []

    def _get_encoder_scales(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.encoder_parameters(), 1.0)

    def has_custom_code(self) -> bool:
        """Return whether this class, or one of its layers or losses, is not a built-in one."""
        return not all(map(_is_builtin, self.modules()))

    def may_skip_parameters(self) -> bool:
        """Return whether a step may leave a parameter without a gradient, which DDP must know."""
        return True

    def item_weights(self, batch: Batch, count: int) -> Tensor:
        """Return the weights [count] of the items: 0 for padding, and otherwise 1.

        Args:
            batch: This rank's shard of the global batch.
            count: The number of items in `batch`.
        """
        return torch.ones(count, device=self.device) if batch.weight is None else batch.weight

    def global_mean(self, losses: Tensor, weights: Tensor) -> Tensor:
        """Compute this rank's contribution to the weighted mean over the last axis and all ranks.

        This is a collective operation: every rank must call it.

        Args:
            losses: Shape [..., items].
            weights: Broadcastable to `losses`.

        Returns:
            Shape [...].
        """
        return compute_global_mean(self, losses, weights)

    @classmethod
    def data_arguments(cls, info: Any) -> dict[str, Any]:
        """Return the constructor arguments that must match a DataModule's `info`.

        `setup` rejects a mismatch, with which the module would misinterpret the batches.

        Args:
            info: The DataModule's description of its batches, an instance of `info_kind`.
        """
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        if stage == "fit" and isinstance(strategy, DDPStrategy):
            callbacks = self.trainer.callbacks  # pyright: ignore[reportAttributeAccessIssue]
            may_freeze_layers = not all(map(_is_builtin, callbacks))
            # Without these, each step would have a further collective operation.
            has_running_statistics = self.has_custom_code() or self.hparams.get("norm") == "batch"
            set_ddp_defaults(
                strategy,
                find_unused_parameters=may_freeze_layers or self.may_skip_parameters(),
                forward_sync_buffers=has_running_statistics,
            )
        info = getattr(getattr(self.trainer, "datamodule", None), "info", None)
        has_matching_info = info is not None and isinstance(info, self.info_kind)
        if has_matching_info:
            for name, actual in self.data_arguments(info).items():
                expected = self.hparams.get(name)
                if expected is not None and expected != actual:
                    raise UserError(
                        f"This module was made for {name}={expected}, and the DataModule gives "
                        f"{actual}. Create the DataModule with the arguments and the split that "
                        "were used in training.",
                        key=name,
                    )
        self._register_provenance()
        datamodule = getattr(self.trainer, "datamodule", None)
        is_described = self._data_manifest is not None and stage != "fit"
        if isinstance(datamodule, DescribesModel) and has_matching_info and not is_described:
            self._data_manifest = datamodule.build_manifest()

    def build_manifest(self) -> Manifest | None:
        """Describe the module as a model for `predict`, or return None if it is not one.

        Checkpoints store the result. Its preprocessing and statistics are those of the DataModule
        that the module was trained on.
        """
        return None

    def restore_manifest(self, manifest: Manifest) -> None:
        """Adopt the preprocessing, statistics and post-processing of a stored model.

        Args:
            manifest: The output of `build_manifest`, or the manifest of a run's model.
        """
        self._data_manifest = manifest

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if manifest := self.build_manifest():
            statistics = manifest.statistics.to_anonymous(manifest.statistics.compute_salt())
            stored = replace(manifest, statistics=statistics).to_dict()
            checkpoint[CHECKPOINT_MANIFEST_KEY] = to_primitives(stored)
        # With `weights_only`, Lightning omits the DataModule's state, which has the provenance.
        datamodule = is_attached_to_trainer(self) and getattr(self.trainer, "datamodule", None)
        if isinstance(datamodule, TracksProvenance) and not find_provenance_record(checkpoint):
            checkpoint[type(datamodule).__qualname__] = datamodule.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_fitting = is_attached_to_trainer(self) and self.trainer.state.fn == "fit"
        if CHECKPOINT_MANIFEST_KEY in checkpoint and not is_fitting:
            stored = checkpoint[CHECKPOINT_MANIFEST_KEY]
            self.restore_manifest(Manifest.from_dict(stored, "The checkpoint"))
        self._provenance_record = find_provenance_record(checkpoint)
        if is_attached_to_trainer(self):  # a Trainer restores its `ckpt_path` after `setup`
            self._register_provenance()

    def _register_provenance(self) -> None:
        datamodule = getattr(self.trainer, "datamodule", None)
        if not isinstance(datamodule, TracksProvenance) or self.trainer.state.fn == "predict":
            return
        if self.weights_file:
            datamodule.register_initial_weights(self.weights_file)
        if self._provenance_record:
            datamodule.register_checkpoint(self._provenance_record)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.seed is not None:
            reseed_step(self, self.seed, batch_idx)

    def _log_loss(self, split: str, loss: Tensor) -> None:
        """Log `loss` as a mean over the epoch's batches."""
        key = self.key(split, "loss")
        self.log(key, loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)

    def _compute_training_loss(self, batch: BatchT) -> Tensor:
        return self.loss(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._compute_training_loss(self.batch_kind.of(batch))
        self._log_loss("train", loss)
        return loss

    def on_validation_epoch_start(self) -> None:
        self.metric.reset()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        batch = self.batch_kind.of(batch)
        outputs = self.outputs(batch)
        self.update_metric(outputs, batch)
        self._log_loss("val", self.loss_of(outputs, batch))

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.scores("val"), sync_dist=True)

    def on_test_epoch_start(self) -> None:
        self.metric.reset()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        batch = self.batch_kind.of(batch)
        self.update_metric(self.outputs(batch), batch)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.scores("test"), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # A fused step would leave float16 gradients scaled when they are clipped.
        fused = self.trainer.precision != "16-mixed"
        parameters = list(self.parameters())
        optimizer = self.optimisation.build_optimizer(parameters, self._get_encoder_scales(), fused)
        total_steps = int(self.trainer.estimated_stepping_batches)
        scheduler_config = self.optimisation.build_scheduler_config(
            optimizer, total_steps, self.monitor, self.mode
        )
        return {"optimizer": optimizer, "lr_scheduler": scheduler_config}


def require_batch_field(tensor: Tensor | None, field: str) -> Tensor:
    """Return `tensor`, the value of the batch's optional `field`, or raise if it is None."""
    if tensor is None:
        raise UserError(f"The batch has no '{field}', which this module requires.", key=field)
    return tensor
