"""The CNN that learns from single frames."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..core.batches import FrameBatch, FrameInfo, HasInfo
from ..core.components import ComponentSpec, to_primitives
from ..core.errors import UserError
from ..core.manifest import DURATION_MODEL, Manifest
from ..core.network_specs import FrameSpec
from ..estimators.base import CNN_NETWORK
from ..estimators.frame_phase import FramePhaseEstimator
from ..models.encoders.finetuning import FineTuning
from ..models.frame import FrameNet
from ..models.losses.duration import DURATION_LOSS
from ..models.losses.phases import PHASE_LOSS
from ..processing.timelines import UNLABELLED
from .base import require_batch_field
from .encoder_module import select_norm_type
from .frame_module import FrameModule
from .metrics import LabelAveragePrecision, SurgeryAccuracy, SurgeryMAE
from .optimizers import OptimizationConfig


class PhaseCNN(FrameModule):
    """An encoder that learns each frame's phase or, without labels, the progress (as in RSDNet).

    It takes `FrameBatch`es, and logs `accuracy` or `progress_mae`.

    Args:
        classes: The phase names.
        encoder: A timm model name, `hf-hub:<owner>/<model>`, `resnet50.coco` for torchvision's
            DeepLabV3 backbone, or a custom class. Default: `resnet18.a1_in1k`.
        size: The images' (height, width) in pixels. Default: (224, 224).
        pretrained: Whether to initialize the encoder with pretrained weights. Default: True.
        weights: A local `.safetensors`, `.pth` or `.ckpt` file of those weights, which replaces
            the download. It requires `pretrained`.
        norm: The encoder's BatchNorm layers: `frozen`, `group` (GroupNorm), `batch`, or `auto`,
            which is `frozen` if pretrained and otherwise `group`. Default: `auto`.
        target: `phase`, or `progress`, the elapsed fraction of the surgery. Default: `phase`.
        class_weights: The loss weight of each phase. Default: equal weights.
        labels: The names of the batch's binary `frame_labels`, such as tools. Default: none.
        label_weight: If positive, a second head learns `labels`, with this weight in the loss,
            and the module also logs their `map`. Default: 0.
        positive_weights: For each label, the loss weight of a positive frame. Default: 1.
        loss: A `PhaseLoss`, or for `progress` a `DurationLoss`. Default: cross-entropy.
        lr: The learning rate. Default: 0.001.
        encoder_lr_scale: The encoder's learning rate as a multiple of `lr`. Default: 1.
        layer_decay: Each block of the encoder has this multiple of the next one's learning rate.
            Default: 1.
        frozen_stages: The number of the encoder's stages that are frozen with its stem, or `all`.
            In a vision transformer, each block is a stage. Default: 0.
        lora_rank: If positive, the encoder trains only LoRA adapters of this rank. Default: 0.
        gradient_checkpointing: Whether to recompute the encoder's activations in the backward
            pass, which saves memory. Default: False.
        weight_decay: The optimizer's weight decay. Default: 0.01.
        optimiser: `adamw`, `adam`, `sgd`, or an optimizer class. Default: `adamw`.
        schedule: `constant`, `cosine` (after a warm-up), `step` (times 0.9 every 10 epochs),
            `plateau`, or a scheduler class. Default: `constant`.
        name: A component of the logged keys, as in `val/<name>/accuracy`. Default: none.
        seed: Reseeds dropout at each step, so that a resumed fit is reproducible. Default: none.
    """

    def __init__(
        self,
        classes: Sequence[str],
        encoder: ComponentSpec = "resnet18.a1_in1k",
        size: Sequence[int] = (224, 224),
        *,
        pretrained: bool = True,
        weights: str | PathLike[str] | None = None,
        norm: str = "auto",
        target: str = "phase",
        class_weights: Sequence[float] | None = None,
        labels: Sequence[str] = (),
        label_weight: float = 0.0,
        positive_weights: Sequence[float] | None = None,
        loss: ComponentSpec | None = None,
        lr: float = 1e-3,
        encoder_lr_scale: float = 1.0,
        layer_decay: float = 1.0,
        frozen_stages: int | str = 0,
        lora_rank: int = 0,
        gradient_checkpointing: bool = False,
        weight_decay: float = 0.01,
        optimiser: ComponentSpec = "adamw",
        schedule: ComponentSpec = "constant",
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        optimization = OptimizationConfig(lr, weight_decay, optimiser, schedule, encoder_lr_scale)
        super().__init__(optimization, name, seed)
        if target not in ("phase", "progress"):
            raise UserError(f"target={target}: must be phase or progress.", key="target")
        self.learns_phases = target == "phase"
        norm = select_norm_type(norm, pretrained, weights)
        if label_weight and not labels:
            raise UserError(
                f"label_weight={label_weight}: needs labels. Give the DataModule binary "
                "frame_labels.",
                key="label_weight",
            )
        self.label_weight = label_weight
        label_count = len(labels) if label_weight else 0
        output_count = label_count + (len(classes) if self.learns_phases else 1)
        self.weights_file = to_primitives(weights)
        self.net = FrameNet(encoder, output_count, size, norm, pretrained, self.weights_file)
        if self.learns_phases:
            self.criterion = PHASE_LOSS.build_component(
                loss or "cross_entropy", class_weights=class_weights
            )
            self.metric = SurgeryAccuracy()
            self.metric_name = "accuracy"
        else:
            self.criterion = DURATION_LOSS.build_component(loss, levels=[0.5]) if loss else None
            self.metric = SurgeryMAE()
            self.metric_name = "progress_mae"
        self.spec = FrameSpec(
            encoder=self.net.encoder_spec,
            size=list(size),
            norm=norm,
            outputs=output_count,
            label_count=label_count,
        )
        self._set_positive_weights(positive_weights)
        self.label_metric = LabelAveragePrecision()
        self._configure_encoder(
            FineTuning(layer_decay, frozen_stages, lora_rank, gradient_checkpointing)
        )
        self.save_hyperparameters(ignore="weights")
        self._convert_hparams_to_primitives(encoder=self.spec.encoder, norm=norm)

    @classmethod
    def for_data(cls, data: HasInfo[FrameInfo], **options: Any) -> Self:
        """Create a module with the classes, size, target and class weights of a DataModule.

        Args:
            data: A `FrameDataModule`.
            **options: Constructor arguments, which override those from `data`.
        """
        return cls(**vars(data.info) | options)

    def build_manifest(self) -> Manifest:
        classes = self.hparams["classes"]
        base = self._data_manifest or Manifest(DURATION_MODEL, classes, "video", self.spec.size)
        methods = [FramePhaseEstimator.name] if self.learns_phases else []
        return replace(base, networks={CNN_NETWORK.name: self.spec}, methods=methods)

    def forward(self, images: Tensor) -> Tensor:
        """Compute the logits of each frame.

        Args:
            images: RGB from 0 to 255, shape [B, H, W, 3].

        Returns:
            Phase logits [B, classes], or progress logits [B, 1].
        """
        return self._select_primary_logits(self.net(images)[1].float())

    def _select_primary_logits(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.spec.label_count :]

    def _compute_primary_losses(self, logits: Tensor, batch: FrameBatch) -> tuple[Tensor, Tensor]:
        """Compute the losses and weights [B] of the phase or the progress."""
        weights = self.item_weights(batch, len(logits))
        if self.learns_phases and self.criterion:
            phases = require_batch_field(batch.phases, "phases").long()
            return self.criterion(logits, phases.clamp(min=0)), weights * (phases != UNLABELLED)
        progress = require_batch_field(batch.progress, "progress").float()
        if self.criterion:
            return self.criterion(logits.sigmoid(), progress), weights
        return binary_cross_entropy_with_logits(logits[:, 0], progress, reduction="none"), weights

    def loss_of(self, outputs: Tensor, batch: FrameBatch) -> Tensor:
        losses, weights = self._compute_primary_losses(self._select_primary_logits(outputs), batch)
        if not self.label_weight:
            return self.global_mean(losses, weights)
        label_losses, label_weights = self._compute_label_losses(outputs, batch)
        means = self.global_mean(  # both heads in one collective operation
            torch.cat([losses[None], label_losses]), torch.cat([weights[None], label_weights])
        )
        return means[0] + self.label_weight * means[1:].mean()

    def scores(self, split: str) -> dict[str, Any]:
        scores = super().scores(split)
        if self.label_weight:
            scores[self.key(split, "map")] = self.label_metric.compute()
            self.label_metric.reset()
        return scores

    def update_metric(self, outputs: Tensor, batch: FrameBatch) -> None:
        is_valid = self.item_weights(batch, len(outputs)) > 0
        surgery_ids = torch.zeros_like(is_valid) if batch.surgery is None else batch.surgery
        if self.label_weight:
            labels = require_batch_field(batch.frame_labels, "frame_labels")
            self.label_metric.update(outputs[:, : self.spec.label_count], labels, is_valid)
        outputs = self._select_primary_logits(outputs)
        if self.learns_phases:
            predicted = outputs.argmax(1)
            target = require_batch_field(batch.phases, "phases")
        else:
            predicted = outputs[:, 0].sigmoid()
            target = require_batch_field(batch.progress, "progress")
        self.metric.update(predicted, target, surgery_ids, is_valid=is_valid)
