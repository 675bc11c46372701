"""The multi-label classifier of single frames."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Self

from torch import Tensor

from ..core.batches import FrameBatch, FrameInfo, HasInfo
from ..core.components import ComponentSpec, to_primitives
from ..core.errors import UserError
from ..core.manifest import CLASSIFICATION_MODEL, Manifest
from ..core.network_specs import CLASSIFIER_NETWORK_NAME, FrameSpec
from ..models.encoders.finetuning import FineTuning
from ..models.frame import FrameNet
from .base import require_batch_field
from .encoder_module import select_norm_type
from .frame_module import FrameModule
from .metrics import LabelAveragePrecision
from .optimizers import OptimizationConfig


class FrameClassifier(FrameModule):
    """An encoder that learns binary labels of each frame, such as the tools that are present.

    It takes `FrameBatch`es with `frame_labels` [B, labels] of 0, 1, or NaN where a label is not
    annotated, which gives no gradient and no score. It logs `map`.

    Args:
        labels: The label names.
        encoder: A timm model name, `hf-hub:<owner>/<model>`, or a custom class. Default:
            `resnet18.a1_in1k`.
        size: The images' (height, width) in pixels. Default: (224, 224).
        pretrained: Whether to initialize the encoder with pretrained weights. Default: True.
        weights: A local `.safetensors`, `.pth` or `.ckpt` file of those weights, which replaces
            the download. It requires `pretrained`.
        norm: The encoder's BatchNorm layers: `frozen`, `group` (GroupNorm), `batch`, or `auto`,
            which is `frozen` if pretrained and otherwise `group`. Default: `auto`.
        positive_weights: For each label, the loss weight of a positive frame. Default: 1.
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
        name: A component of the logged keys, as in `val/<name>/map`. Default: none.
        seed: Reseeds dropout at each step, so that a resumed fit is reproducible. Default: none.
    """

    metric_name = "map"

    def __init__(
        self,
        labels: Sequence[str],
        encoder: ComponentSpec = "resnet18.a1_in1k",
        size: Sequence[int] = (224, 224),
        *,
        pretrained: bool = True,
        weights: str | PathLike[str] | None = None,
        norm: str = "auto",
        positive_weights: Sequence[float] | None = None,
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
        if not labels:
            raise UserError(
                "labels: is empty. Give the DataModule frame_labels of 0, 1 or NaN.", key="labels"
            )
        norm = select_norm_type(norm, pretrained, weights)
        self.weights_file = to_primitives(weights)
        self.net = FrameNet(encoder, len(labels), size, norm, pretrained, self.weights_file)
        self.metric = LabelAveragePrecision()
        self.spec = FrameSpec(
            encoder=self.net.encoder_spec,
            size=list(size),
            norm=norm,
            outputs=len(labels),
            label_count=len(labels),
        )
        self._set_positive_weights(positive_weights)
        self._configure_encoder(
            FineTuning(layer_decay, frozen_stages, lora_rank, gradient_checkpointing)
        )
        self.save_hyperparameters(ignore="weights")
        self._convert_hparams_to_primitives(encoder=self.spec.encoder, norm=norm)

    @classmethod
    def for_data(cls, data: HasInfo[FrameInfo], **options: Any) -> Self:
        """Create a module with the labels, size and positive weights of a DataModule.

        Args:
            data: A `FrameDataModule` with binary `frame_labels`.
            **options: Constructor arguments, which override those from `data`.
        """
        options.setdefault("positive_weights", data.info.positive_weights)
        return cls(**cls.data_arguments(data.info) | options)

    @classmethod
    def data_arguments(cls, info: Any) -> dict[str, Any]:
        return {"labels": info.labels, "size": info.size}

    def build_manifest(self) -> Manifest:
        base = self._data_manifest
        return Manifest(
            CLASSIFICATION_MODEL,
            self.hparams["labels"],
            base.inputs if base else "video",
            self.spec.size,
            {CLASSIFIER_NETWORK_NAME: self.spec},
            crop=bool(base and base.crop),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Compute the logits [B, labels] of each frame.

        Args:
            images: RGB from 0 to 255, shape [B, H, W, 3].
        """
        return self.net(images)[1].float()

    def loss_of(self, outputs: Tensor, batch: FrameBatch) -> Tensor:
        return self.global_mean(*self._compute_label_losses(outputs, batch)).mean()

    def update_metric(self, outputs: Tensor, batch: FrameBatch) -> None:
        labels = require_batch_field(batch.frame_labels, "frame_labels")
        self.metric.update(outputs, labels, self.item_weights(batch, len(outputs)) > 0)
