"""The module that anticipates tools and phases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..core.batches import AnticipationInfo, HasInfo, SequenceBatch
from ..core.components import Component, ComponentSpec
from ..core.errors import UserError
from ..core.manifest import ANTICIPATION_MODEL, Manifest, TrainingStatistics
from ..core.network_specs import ANTICIPATION_NETWORK_NAME, AnticipationSpec
from ..evaluation.anticipation import add_anticipation_scores, compute_mean_weighted_mae
from ..evaluation.results import Results
from ..models.temporal.anticipation import AnticipationNet
from .base import require_batch_field
from .metrics import AnticipationMAE
from .optimizers import OptimizationConfig
from .sequence_module import SequenceModule, resolve_input_spec


@dataclass
class AnticipationPrediction:
    """The result of `trainer.predict` for one surgery.

    Attributes:
        name: The surgery's name, if the batch has names.
        minutes: The time until each event, shape [steps, events, horizons].
    """

    name: str | None
    minutes: Tensor


class AnticipationLSTM(SequenceModule):
    """A causal network that learns the time until each tool or phase is next present.

    It takes `SequenceBatch`es with `time_to_event_s`. It logs `wmae`, the mean over events and
    horizons in minutes, and `<tools or phases>/wmae_<h>min`.

    Args:
        inputs: The number of input features at each step.
        events: The names of the anticipated tools and phases.
        horizons_min: The horizons. Default: (2, 3, 5).
        classes: The phase names. An event that is not among them is a tool. Default: none.
        region_ratios: For each event and horizon, the training seconds beyond the horizon for each
            second within it. Predictions then minimize wMAE. Default: 1, which minimizes the MAE.
        backbone: A causal backbone in `BACKBONE`, or a custom one. Default: `residual-lstm`.
        hidden: The number of units in a layer. Default: 64.
        layers: LSTM layers, or dilated layers in each stage of a TCN. Default: 1.
        dropout: The dropout probability between layers and before the head. Default: 0.2.
        members: The ensemble size. Default: 1.
        lr: The learning rate. Default: 0.01.
        weight_decay: The optimizer's weight decay. Default: 0.1.
        optimiser: `adamw`, `adam`, `sgd`, or an optimizer class. Default: `adamw`.
        schedule: `constant`, `cosine` (after a warm-up), `step` (times 0.9 every 10 epochs),
            `plateau`, or a scheduler class. Default: `cosine`.
        input_spec: The fields of the `InputSpec` with which the DataModule built the inputs.
            Default: a stride of one second, and no derived inputs.
        reads_probe: Whether the inputs derive from a probe's probabilities. Default: False.
        name: A component of the logged keys, as in `val/<name>/wmae`. Default: none.
        seed: Reseeds dropout at each step, so that a resumed fit is reproducible. Default: none.
    """

    net: AnticipationNet
    spec: AnticipationSpec
    metric: AnticipationMAE
    info_kind = AnticipationInfo
    metric_name = "wmae"

    def __init__(
        self,
        inputs: int,
        events: Sequence[str],
        horizons_min: Sequence[float] = (2, 3, 5),
        *,
        classes: Sequence[str] = (),
        region_ratios: Sequence[Sequence[float]] | None = None,
        backbone: ComponentSpec = "residual-lstm",
        hidden: int = 64,
        layers: int = 1,
        dropout: float = 0.2,
        members: int = 1,
        lr: float = 1e-2,
        weight_decay: float = 0.1,
        optimiser: ComponentSpec = "adamw",
        schedule: ComponentSpec = "cosine",
        input_spec: Mapping[str, Any] | None = None,
        reads_probe: bool = False,
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(OptimizationConfig(lr, weight_decay, optimiser, schedule), name, seed)
        self._check_backbone(backbone, inputs, hidden, layers, dropout)
        arguments: dict[str, Any] = {
            "inputs": inputs,
            "events": list(events),
            "horizons_min": list(map(float, horizons_min)),
            "backbone": Component.from_spec(backbone).to_spec(),
            "hidden": hidden,
            "layers": layers,
            "dropout": dropout,
            "members": members,
        }
        self.net = AnticipationNet(**arguments)
        if not self.net.causal:
            raise UserError.from_setting(
                "backbone",
                Component.from_spec(backbone).name,
                "reads later seconds, so it would see the events. Choose a causal backbone.",
            )
        if region_ratios is not None:
            self.net.set_region_ratios(torch.tensor(region_ratios))
        self.metric = AnticipationMAE(events, horizons_min)
        self.spec = AnticipationSpec(
            **arguments,
            input_spec=resolve_input_spec(input_spec),
            state_size=self.net.state_size,
            reads_probe=reads_probe,
        )
        self.save_hyperparameters()
        self._convert_hparams_to_primitives()

    @classmethod
    def for_data(cls, data: HasInfo[AnticipationInfo], **options: Any) -> Self:
        """Create a module with the input width, events and horizons of a DataModule.

        Args:
            data: An `AnticipationDataModule`.
            **options: Constructor arguments, which override those from `data`.
        """
        derived = {"region_ratios": data.info.region_ratios, "members": data.info.members}
        return cls(**cls.data_arguments(data.info) | derived | options)

    @classmethod
    def data_arguments(cls, info: Any) -> dict[str, Any]:
        targets = {"events": info.events, "horizons_min": info.horizons_min}
        return super().data_arguments(info) | targets

    def build_manifest(self) -> Manifest | None:
        """Describe the module as a model, unless it needs a probe that it does not contain."""
        if self.spec.reads_probe:
            return None
        statistics = TrainingStatistics(feature_width=self.spec.inputs)
        base = self._data_manifest or Manifest(
            ANTICIPATION_MODEL, self.hparams["classes"], "features", [], statistics=statistics
        )
        return replace(base, networks={ANTICIPATION_NETWORK_NAME: self.spec})

    def forward(self, inputs: Tensor) -> Tensor:
        """Run the network from a zero initial state.

        Args:
            inputs: Shape [B, T, inputs].

        Returns:
            The minutes until each event, shape [B, T, events, horizons].
        """
        minutes = self.net(inputs, inputs.new_zeros(len(inputs), self.net.state_size))[0]
        return minutes.unflatten(-1, (len(self.spec.events), -1))

    def loss_of(self, outputs: Tensor, batch: SequenceBatch) -> Tensor:
        targets = require_batch_field(batch.time_to_event_s, "time_to_event_s")
        losses = self.net.compute_losses(outputs, targets).mean(1)
        # wMAE pools the seconds of all surgeries, and so does the loss.
        weights = self._get_member_mask(batch) * self.item_weights(batch, len(targets))
        weights = weights[..., None] * (targets[..., 0] >= 0)
        return self.global_mean(losses.flatten(1), weights.flatten(1)).mean()

    def update_metric(self, outputs: Tensor, batch: SequenceBatch) -> None:
        targets = require_batch_field(batch.time_to_event_s, "time_to_event_s")
        minutes = self.net.decode_minutes(self._compute_ensemble_mean(outputs, batch))
        is_valid = (self.item_weights(batch, len(targets)) > 0)[:, None] & (targets[..., 0] >= 0)
        self.metric.update(minutes, targets, is_valid)

    def scores(self, split: str) -> dict[str, Any]:
        prediction, horizons_min = self.metric.gather_prediction(), self.spec.horizons_min
        tools = set(self.spec.events) - set(self.hparams["classes"])
        results = Results({"wmae": compute_mean_weighted_mae([prediction], horizons_min)})
        add_anticipation_scores(results, "", {"": prediction}, horizons_min, tools)
        return {
            self.key(split, key.removeprefix("test/")): value
            for key, value in results.metrics.items()
            if key.rpartition("/")[2].startswith("wmae")
        }

    def predict_step(self, batch: Any, batch_idx: int) -> list[AnticipationPrediction]:
        batch = SequenceBatch.of(batch)
        minutes = self.net.decode_minutes(self.mean_outputs(batch))
        sequences = self._get_unpadded_sequences(batch)[: batch.real_items(len(minutes))]
        return [
            AnticipationPrediction(batch.names[i] if batch.names else None, minutes[i, : len(rows)])
            for i, rows in enumerate(sequences)
        ]
