"""The temporal module, with any backbone and head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.batches import HasHeldOutSurgeries, HasInfo, SequenceBatch, SequenceInfo
from ..core.components import Component, ComponentSpec
from ..core.errors import UserError
from ..core.lightning_internals import is_attached_to_trainer
from ..core.manifest import DURATION_MODEL, Manifest, TrainingStatistics
from ..core.network_specs import SequenceSpec
from ..estimators.base import PredictionColumns
from ..estimators.duration_statistics import compute_default_horizon_s
from ..estimators.phase import PHASE_NETWORK
from ..models.losses.duration import DURATION_LOSS
from ..models.losses.phases import PHASE_LOSS
from ..models.temporal.heads import get_head_class
from ..models.temporal.network import SequenceNet
from .base import require_batch_field
from .metrics import SurgeryAccuracy, SurgeryMAE
from .optimizers import OptimizationConfig
from .sequence_calibration import (
    calibrate_spec,
    compute_held_out_outputs,
    find_network,
    list_estimators,
)
from .sequence_module import SequenceModule, resolve_input_spec


@dataclass
class SequencePrediction:
    """The result of `trainer.predict` for one surgery.

    Attributes:
        name: The surgery's name, if the batch has names.
        remaining_s: The remaining seconds, shape [steps]. None if the head predicts no duration.
        phase_logits: Shape [steps, classes]. None if the head predicts no phase.
        columns: The post-processed prediction of each second, as in a run's prediction files:
            `rsd_s`, `rsd_low_s`, `rsd_high_s`, `p_ends_soon`, `phase` (indices) and
            `probabilities`, where the head gives them. Empty for a batch that skips seconds.
    """

    name: str | None
    remaining_s: Tensor | None
    phase_logits: Tensor | None
    columns: PredictionColumns


class SequenceLSTM(SequenceModule):
    """A temporal network that learns the remaining duration or the phase from whole surgeries.

    It takes `SequenceBatch`es, and logs `mae_s` or `accuracy`. Padding has weight 0 in the loss.
    At the end of a fit on a `SequenceDataModule`, it calibrates its intervals or selects its phase
    smoothing on held-out surgeries. The test and `predict_step` then apply them, as a run does.

    Args:
        inputs: The number of input features at each step.
        head: `rsd`, the paper's remaining duration; `quantiles`, the forecast's; or `phase`.
            Default: `rsd`.
        unit_s: The seconds by which durations are normalized: the longest training surgery for
            `rsd`, and the median for `quantiles`. Both heads require it.
        classes: The phase names. The `phase` head requires them.
        learns_phases: Whether `quantiles` has the phase as an auxiliary target. Default: False.
        class_weights: The loss weight of each phase. Default: equal weights.
        length_weighting: The exponent of a surgery's length that gives its loss weight. 0 suits
            the mean over surgeries, and 1 the pooled MAE. Default: 0.
        backbone: A name in `BACKBONE`, such as `lstm` or `tcn`, or a custom `TemporalBackbone`
            that passes `check_backbone`. Default: `lstm`.
        hidden: The number of units in a layer. Default: 128.
        layers: LSTM layers, or dilated layers in each stage of a TCN. Default: 1.
        dropout: The dropout probability between layers and before the head. Default: 0.
        members: The ensemble size. Default: 1.
        loss: A `DurationLoss`, or for `phase` a `PhaseLoss`. Default: the head's loss.
        lr: The learning rate. Default: 0.01.
        weight_decay: The optimizer's weight decay. Default: 0.01.
        optimiser: `adamw`, `adam`, `sgd`, or an optimizer class. Default: `adamw`.
        schedule: `constant`, `cosine` (after a warm-up), `step` (times 0.9 every 10 epochs),
            `plateau`, or a scheduler class. Default: `constant`.
        input_spec: The fields of the `InputSpec` with which a `SequenceDataModule` built the
            inputs. Default: a stride of one second, and no derived inputs.
        edit_score_weight: The `phase` head's smoothing maximizes accuracy plus this times the edit
            score. None disables smoothing. Default: 0.05.
        reads_probe: Whether the first input columns are a probe's phase probabilities, which the
            smoothing then filters. Default: False.
        name: A component of the logged keys, as in `val/<name>/mae_s`. Default: none.
        seed: Reseeds dropout at each step, so that a resumed fit is reproducible. Default: none.
    """

    def __init__(
        self,
        inputs: int,
        head: str = "rsd",
        *,
        unit_s: float | None = None,
        classes: Sequence[str] | None = None,
        learns_phases: bool = False,
        class_weights: Sequence[float] | None = None,
        length_weighting: float = 0.0,
        backbone: ComponentSpec = "lstm",
        hidden: int = 128,
        layers: int = 1,
        dropout: float = 0.0,
        members: int = 1,
        loss: ComponentSpec | None = None,
        lr: float = 1e-2,
        weight_decay: float = 0.01,
        optimiser: ComponentSpec = "adamw",
        schedule: ComponentSpec = "constant",
        input_spec: Mapping[str, Any] | None = None,
        edit_score_weight: float | None = 0.05,
        reads_probe: bool = False,
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(OptimizationConfig(lr, weight_decay, optimiser, schedule), name, seed)
        levels = get_head_class(head).levels
        if levels and not unit_s:
            raise UserError(
                f"head={head}: needs unit_s, such as the longest surgery's seconds.", key="unit_s"
            )
        if not levels and not classes:
            raise UserError(f"head={head}: needs classes, the names of the phases.", key="classes")
        self._check_backbone(backbone, inputs, hidden, layers, dropout)
        phase_count = len(classes or ()) if learns_phases or not levels else 0
        resolved_spec = resolve_input_spec(input_spec)
        self.net = SequenceNet(
            inputs,
            phase_count,
            head,
            backbone,
            hidden,
            layers,
            dropout,
            members,
            resolved_spec.facts,
        )
        self.unit_s = unit_s or 1.0
        self.length_weighting = length_weighting
        self.time_loss = (
            DURATION_LOSS.build_component(loss, levels=levels) if levels and loss else None
        )
        phase_loss = "cross_entropy" if levels or loss is None else loss
        self.phase_loss = PHASE_LOSS.build_component(phase_loss, class_weights=class_weights)
        self.metric = SurgeryMAE() if levels else SurgeryAccuracy()
        self.metric_name = "mae_s" if levels else "accuracy"
        self._scored_surgery_count = 0
        self.held_out_phases: list[tuple[Any, np.ndarray]] = []
        """After a fit of `phase`, the true and smoothed phases of each held-out surgery."""
        self.spec = SequenceSpec(
            inputs=inputs,
            phases=phase_count,
            head=head,
            backbone=Component.from_spec(backbone).to_spec(),
            hidden=hidden,
            layers=layers,
            dropout=dropout,
            members=members,
            facts=resolved_spec.facts,
            input_spec=resolved_spec,
            unit_s=self.unit_s,
            state_size=self.net.state_size,
            looks_ahead=not self.net.causal,
            smoothing_s=self.net.head.smoothing_s,
            reads_probe=reads_probe,
        )
        self._estimator_network = find_network(name, head)
        self.save_hyperparameters(ignore="weights")  # a subclass's local path
        self._convert_hparams_to_primitives()

    @classmethod
    def for_data(cls, data: HasInfo[SequenceInfo], head: str = "rsd", **options: Any) -> Self:
        """Create a module with the input width, classes and time unit of a DataModule.

        Args:
            data: A `SequenceDataModule`.
            head: `rsd`, `quantiles` or `phase`. Default: `rsd`.
            **options: Constructor arguments, which override those from `data`.
        """
        info = data.info
        derived_arguments = cls.data_arguments(info) | {
            "unit_s": get_head_class(head).compute_time_unit_s(info.train_durations_s),
            "learns_phases": info.from_features,
            "members": info.members,
            "class_weights": info.class_weights,
        }
        return cls(head=head, **derived_arguments | options)

    def _build_network_manifest(self) -> Manifest:
        base = self._data_manifest
        if base is None:  # a custom DataLoader's inputs are the features themselves
            statistics = TrainingStatistics(
                horizon_s=compute_default_horizon_s([round(self.unit_s)]),
                feature_width=self.spec.inputs,
            )
            classes = self.hparams["classes"] or []
            base = Manifest(DURATION_MODEL, classes, "features", [], statistics=statistics)
        network = self._estimator_network
        methods = [estimator.name for estimator in list_estimators(network)]
        return replace(base, networks={network.name: self.spec}, methods=methods)

    def build_manifest(self) -> Manifest | None:
        """Describe the module as a model, unless it needs a probe that it does not contain."""
        return None if self.spec.reads_probe else self._build_network_manifest()

    def restore_manifest(self, manifest: Manifest) -> None:
        super().restore_manifest(manifest)
        stored = manifest.networks.get(self._estimator_network.name)
        if isinstance(stored, SequenceSpec):
            self.spec = replace(stored, **self.spec.get_constructor_arguments())

    def on_fit_end(self) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, HasHeldOutSurgeries) or self._data_manifest is None:
            return

        def compute_outputs(batch: SequenceBatch) -> np.ndarray:
            batch = batch.to(self.device)
            return self._append_probe_columns(self.mean_outputs(batch)[0], batch.inputs[0])

        was_training, rank, world_size = self.training, self.global_rank, self.trainer.world_size
        get_outputs = cache(
            lambda: compute_held_out_outputs(data, compute_outputs, rank, world_size)
        )
        with torch.no_grad():
            self.eval()
            self.spec = calibrate_spec(
                self.spec,
                self._estimator_network,
                self._data_manifest.statistics,
                data,
                get_outputs,
                self.hparams["edit_score_weight"],
            )
            if self._estimator_network == PHASE_NETWORK:
                self.held_out_phases = [
                    (phases, self._postprocess_rows(rows)["phase"])
                    for phases, rows in get_outputs()
                ]
            self.train(was_training)

    def _postprocess_rows(self, rows: np.ndarray) -> PredictionColumns:
        """Decode a whole surgery's result of `_append_probe_columns`, as a run does."""
        estimator = list_estimators(self._estimator_network)[-1](self._build_network_manifest(), {})
        return estimator.predict_columns(np.arange(len(rows)), rows)

    def _append_probe_columns(self, outputs: Tensor, inputs: Tensor) -> np.ndarray:
        """Convert one surgery's outputs to the rows that its estimator reads."""
        probe_width = self.spec.phases if self.spec.reads_probe else 0
        rows = torch.cat([outputs[: len(inputs)], inputs[:, :probe_width].float()], dim=1)
        return rows.detach().cpu().numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        """Run the network from a zero initial state.

        Args:
            inputs: Shape [B, T, inputs].

        Returns:
            The remaining seconds [B, T], or for the `phase` head logits [B, T, classes].
        """
        outputs = self.net(inputs, inputs.new_zeros(len(inputs), self.net.state_size))[0].float()
        if self.net.head.levels:
            return self.net.head.decode_median_time(outputs) * self.unit_s
        return outputs

    def _get_step_numbers(self, batch: SequenceBatch, step_count: int) -> Tensor:
        """Return each step's position in its surgery, counted from 1."""
        return torch.arange(1, step_count + 1, device=self.device)

    def loss_of(self, outputs: Tensor, batch: SequenceBatch) -> Tensor:
        head = self.net.head
        shape = outputs.shape[:-1]
        flat_outputs = outputs.flatten(0, -2)
        losses = outputs.new_zeros(shape)
        if head.levels:
            remaining_s = require_batch_field(batch.remaining_s, "remaining_s")
            remaining = (remaining_s / self.unit_s).expand(shape)
            # A custom loss may take a logarithm, so the padding's zeros must not reach it.
            target = remaining.where(remaining > 0, 1.0).flatten().float()
            if self.time_loss is None:
                losses = head.compute_time_loss(flat_outputs, target).view(shape)
            else:
                losses = self.time_loss(head.decode_remaining_times(flat_outputs), target).view(
                    shape
                )
        if head.phase_count:
            phases = require_batch_field(batch.phases, "phases")
            phases = phases.long().clamp(min=0).expand(shape).flatten()
            phase_losses = self.phase_loss(head.get_phase_logits(flat_outputs), phases).view(shape)
            losses = losses + head.phase_weight * phase_losses * self._get_phase_target_mask(batch)
        target_mask = (
            self._get_duration_target_mask(batch)
            if head.levels
            else self._get_phase_target_mask(batch)
        )
        # Upweight the first steps: scheduling uses the first estimate, and a backbone starts cold.
        step_numbers = self._get_step_numbers(batch, shape[-1])
        step_weights = target_mask * (1 + head.start_weight / step_numbers**2)
        surgery_losses = (losses.mean(1) * step_weights).sum(-1) / target_mask.sum(-1).clamp(min=1)
        weights = (
            self._get_member_mask(batch)
            * self.item_weights(batch, len(target_mask))
            * target_mask.any(-1)
        )
        weights = weights * target_mask.sum(-1) ** self.length_weighting
        return self.global_mean(surgery_losses, weights).mean()

    def _has_every_second(self, batch: SequenceBatch) -> bool:
        return batch.interleaved is not None or self.spec.input_spec.stride_s == 1

    def _predict_surgeries(
        self, outputs: Tensor, batch: SequenceBatch, postprocess: bool
    ) -> list[SequencePrediction]:
        """Decode the ensemble's mean `outputs` [B, T, outputs], omitting padding items."""
        head = self.net.head
        sequences = self._get_unpadded_sequences(batch)[: batch.real_items(len(outputs))]
        predictions = []
        for index, sequence in enumerate(sequences):
            rows = outputs[index, : len(sequence)]
            remaining_s = head.decode_median_time(rows) * self.unit_s if head.levels else None
            columns = {}
            if postprocess:
                columns = self._postprocess_rows(self._append_probe_columns(rows, sequence))
                remaining_s = rows.new_tensor(columns["rsd_s"]) if head.levels else None
            name = batch.names[index] if batch.names else None
            logits = head.get_phase_logits(rows) if head.phase_count else None
            predictions.append(SequencePrediction(name, remaining_s, logits, columns))
        return predictions

    def update_metric(self, outputs: Tensor, batch: SequenceBatch) -> None:
        outputs = self._compute_ensemble_mean(outputs, batch)
        surgery_count, step_count = outputs.shape[:2]
        if not self.metric.update_called:
            self._scored_surgery_count = 0
        # Surgery ids that are unique across batches and ranks.
        world_size = self.trainer.world_size if is_attached_to_trainer(self) else 1
        unique_ids = (
            self._scored_surgery_count + torch.arange(surgery_count, device=self.device)
        ) * world_size + self.global_rank
        self._scored_surgery_count += surgery_count
        surgery_ids = unique_ids[:, None].expand(surgery_count, step_count)
        is_valid = (self.item_weights(batch, surgery_count) > 0)[:, None].expand(
            surgery_count, step_count
        )
        is_accuracy = isinstance(self.metric, SurgeryAccuracy)
        if is_accuracy:
            predicted = outputs.argmax(-1)
        else:
            predicted = self.net.head.decode_median_time(outputs) * self.unit_s
        # Validation selects the epoch before any post-processing is fitted, so it applies none.
        is_testing = is_attached_to_trainer(self) and self.trainer.testing
        if is_testing and self._has_every_second(batch):
            for index, prediction in enumerate(self._predict_surgeries(outputs, batch, True)):
                values = prediction.columns["phase" if is_accuracy else "rsd_s"]
                predicted[index, : len(values)] = predicted.new_tensor(values)
        if is_accuracy:
            target = require_batch_field(batch.phases, "phases")
            self.metric.update(predicted, target, surgery_ids, is_valid=is_valid)
            return
        target = require_batch_field(batch.remaining_s, "remaining_s")
        durations_s = target.amax(1) if batch.duration_s is None else batch.duration_s
        durations_s = durations_s[:, None].expand(surgery_count, step_count)
        self.metric.update(predicted, target, surgery_ids, durations_s, is_valid & (target > 0))

    def predict_step(self, batch: Any, batch_idx: int) -> list[SequencePrediction]:
        batch = SequenceBatch.of(batch)
        return self._predict_surgeries(
            self.mean_outputs(batch), batch, self._has_every_second(batch)
        )
