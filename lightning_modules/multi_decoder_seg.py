"""The segmentation module: a loss for each class, over the pixels whose state is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..core.batches import HasInfo, MaskBatch, MaskInfo
from ..core.components import (
    Component,
    ComponentSpec,
    is_module_in_packages,
    restrict_imports,
    to_primitives,
)
from ..core.errors import UserError
from ..core.manifest import (
    SEGMENTATION_MODEL,
    Manifest,
    SavedModel,
    TrainingStatistics,
    find_fold_directory,
)
from ..core.network_specs import SegmentationSpec
from ..core.records import UNLABELLED_PIXEL
from ..evaluation.masks import count_pixels
from ..models.encoders.finetuning import FineTuning
from ..models.factory import load_model_network, load_weights
from ..models.losses.masks import MASK_LOSS, compute_distillation_terms
from ..models.segmentation.network import SegmentationNet
from ..processing.black_borders import FULL_FRAME, CropBox
from ..processing.mask_postprocessing import MaskPostprocessor
from ..processing.mask_results import AnatomyResult
from ..processing.run_length_encoding import RunLengthLabels
from ..processing.timelines import UNLABELLED
from .base import require_batch_field
from .encoder_module import select_norm_type
from .image_module import ImageModule
from .mask_pairs import (
    ClassImagePairs,
    add_class_image_pairs,
    find_presence_targets,
    resize_logits,
    select_pairs,
)
from .metrics import ImageIoU
from .optimizers import OptimizationConfig

DEFAULT_PRESENCE_WEIGHT = 0.2
"""The recipes' weight. A saved model records only whether it has a presence head."""


@dataclass
class MaskPrediction:
    """The result of `trainer.predict` for a batch of images.

    Attributes:
        names: The name of each image.
        results: For each image, the post-processed result that `predict` gives for its frame.
        crop_boxes: The region of each frame that was the network's input, as fractions of its
            height and width.
        size: The height and width of the batch's images.
    """

    names: list[str]
    results: list[AnatomyResult]
    crop_boxes: list[CropBox]
    size: tuple[int, ...]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return this object, which is on the host. Lightning calls this hook on predictions."""
        return self

    @cached_property
    def masks(self) -> Tensor:
        """Boolean masks [B, classes, H, W] at `size`. Each covers its whole, uncropped frame."""
        masks = [list(result.masks_at(self.size).values()) for result in self.results]
        return torch.from_numpy(np.array(masks, bool))


class MultiDecoderSeg(ImageModule[MaskBatch]):
    """A segmentation network with a head for each class, which learns from partial labels.

    It takes `MaskBatch`es, and logs `iou` and `iou/<class>`.

    Args:
        classes: The names of the structures.
        encoder: A timm model name, `hf-hub:<owner>/<model>`, `resnet50.coco` for torchvision's
            DeepLabV3 backbone, or a custom class. Default: `resnet18.a1_in1k`.
        size: The images' (height, width) in pixels. Default: (512, 640).
        pretrained: Whether to initialize the encoder with pretrained weights. Default: True.
        weights: A local `.safetensors`, `.pth` or `.ckpt` file of those weights, which replaces
            the download. It requires `pretrained`.
        norm: The encoder's BatchNorm layers: `frozen`, `group` (GroupNorm), `batch`, or `auto`,
            which is `frozen` if pretrained and otherwise `group`. Default: `auto`.
        decoder: `light`, a shared neck with small heads; `deeplab`, a DeepLabV3 for each class;
            a segmentation_models.pytorch decoder's name; or a `Decoder`. Default: `light`.
        width: The channel count of the `light` decoder. Default: 64.
        stride: The output stride, 4 or 8, for a decoder that accepts one. Default: 4.
        activation: `sigmoid`, or `softmax` for classes that never overlap. Default: `sigmoid`.
        presence: The loss weight of an image-level head that predicts which classes are in view,
            and suppresses the masks of the others. Default: 0, which builds no such head.
        positive_weights: For each class, the loss weight of its positive pixels relative to its
            negative pixels. Default: 1.
        loss: A name in `MASK_LOSS`, or a `MaskLoss`. Default: `dice`, cross-entropy plus Dice.
        dice: The weight of the overlap term relative to the per-pixel term. Default: 1.
        drop_path: The stochastic depth rate of a timm encoder's last block. Default: 0.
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
        name: A component of the training keys, as in `train/<name>/loss`. Default: none.
        seed: Reseeds dropout at each step, so that a resumed fit is reproducible. Default: none.
    """

    net: SegmentationNet
    metric: ImageIoU
    positive_weight: Tensor
    spec: SegmentationSpec
    batch_kind = MaskBatch
    info_kind = MaskInfo
    metric_name = "iou"

    def __init__(
        self,
        classes: Sequence[str],
        encoder: ComponentSpec = "resnet18.a1_in1k",
        size: Sequence[int] = (512, 640),
        *,
        pretrained: bool = True,
        weights: str | PathLike[str] | None = None,
        norm: str = "auto",
        decoder: ComponentSpec = "light",
        width: int = 64,
        stride: int = 4,
        activation: str = "sigmoid",
        presence: float = 0.0,
        positive_weights: Sequence[float] | None = None,
        loss: ComponentSpec = "dice",
        dice: float = 1.0,
        drop_path: float = 0.0,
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
        self.classes = list(classes)
        norm = select_norm_type(norm, pretrained, weights)
        self.weights_file = to_primitives(weights)
        self.net = SegmentationNet(
            encoder,
            decoder,
            len(classes),
            size,
            width,
            norm,
            pretrained,
            self.weights_file,
            stride,
            drop_path,
            activation,
            presence > 0,
        )
        self.inference_nets = torch.nn.ModuleList()  # replace `net` for a model with several
        self.label_stride = self.net.neck.label_stride
        self.criterion = MASK_LOSS.build_component(loss, dice=dice)
        self.dice = dice
        self.presence_weight = presence
        self.metric = ImageIoU(len(classes))
        class_weights = [1.0] * len(classes) if positive_weights is None else positive_weights
        self.register_buffer(
            "positive_weight", torch.tensor(class_weights).float(), persistent=False
        )
        self.spec = SegmentationSpec(
            encoder=self.net.encoder_spec,
            size=list(size),
            norm=norm,
            decoder=Component.from_spec(decoder).to_spec(),
            classes=len(classes),
            width=width,
            stride=stride,
            activation=activation,
            has_presence_head=presence > 0,
            structures=self.classes,
        )
        self._configure_encoder(
            FineTuning(layer_decay, frozen_stages, lora_rank, gradient_checkpointing)
        )
        self.save_hyperparameters(ignore="weights")
        self._convert_hparams_to_primitives(encoder=self.spec.encoder, norm=norm)

    @classmethod
    def for_data(cls, data: HasInfo[MaskInfo], **options: Any) -> Self:
        """Create a module with the classes, size and positive weights of a DataModule.

        Args:
            data: An `AnatomyDataModule`.
            **options: Constructor arguments, which override those from `data`.
        """
        return cls(**vars(data.info) | options)

    @classmethod
    def from_run(
        cls, run: str | PathLike[str], fold: int | None = None, allow_import: Sequence[str] = ()
    ) -> Self:
        """Load a run's model with its post-processing, so that `trainer.test` gives its scores.

        Args:
            run: The run directory.
            fold: The fold's index. Default: the run's first.
            allow_import: Modules from which the model's custom classes may be imported.
        """
        directory = find_fold_directory(Path(run), fold)
        module = cls.from_saved_model(SavedModel.load(directory, tuple(allow_import)))
        module.weights_file = str(next(directory.glob("*.pt")))  # for the leakage check
        return module

    @classmethod
    def from_saved_model(cls, model: SavedModel) -> Self:
        """Load the networks of `model`.

        With several, for its classes, folds or scales, the module can only test and predict.

        Args:
            model: A segmentation model that is not a bundle.
        """
        manifest = model.manifest
        if manifest.task != SEGMENTATION_MODEL:
            raise UserError(f"Expected a segmentation model, but its task is {manifest.task}.")
        name, spec = next(iter(manifest.networks.items()))
        assert isinstance(spec, SegmentationSpec)
        arguments: dict[str, Any] = spec.get_constructor_arguments() | {"classes": spec.structures}
        if arguments.pop("has_presence_head", False):
            arguments["presence"] = DEFAULT_PRESENCE_WEIGHT
        with restrict_imports(lambda module: is_module_in_packages(module, model.allow_import)):
            module = cls(**arguments, pretrained=False)
        load_weights(module.net, model.files[name])
        if len(manifest.networks) > 1 or model.members or manifest.scales:
            module.inference_nets.extend(load_model_network(model, n) for n in manifest.networks)
        module.classes = module.hparams["classes"] = manifest.classes
        module.metric = ImageIoU(len(manifest.classes))
        module.restore_manifest(manifest)
        return module

    def restore_manifest(self, manifest: Manifest) -> None:
        """Adopt a stored model's post-processing, including its presence thresholds.

        Args:
            manifest: That of the model whose weights the module has.
        """
        super().restore_manifest(manifest)
        self.net.set_gate_thresholds(self.spec.structures, manifest.gate_thresholds)

    def build_manifest(self) -> Manifest | None:
        if self.inference_nets:
            return None
        statistics = TrainingStatistics(alarm_areas=[0.0] * len(self.classes))
        base = self._data_manifest or Manifest(
            SEGMENTATION_MODEL, self.classes, "images", self.spec.size, statistics=statistics
        )
        return replace(base, networks={"seg": self.spec})

    def forward(self, images: Tensor) -> Tensor:
        """Compute the segmentation logits.

        Args:
            images: RGB from 0 to 255, shape [B, H, W, 3].

        Returns:
            Logits, shape [B, classes, H, W]. A pixel belongs to a class if its logit is above 0.
        """
        return resize_logits(self._compute_raw_logits(images), images.shape[1:3])

    def _compute_raw_logits(self, images: Tensor) -> Tensor:
        return torch.cat([net(images) for net in self.inference_nets or [self.net]], dim=1)

    def outputs(self, batch: MaskBatch) -> ClassImagePairs:
        if batch.pair_class is None:
            return self.outputs(add_class_image_pairs(batch, len(self.classes)))
        labels = require_batch_field(batch.labels, "labels")
        image_indices = require_batch_field(batch.pair_image, "pair_image")
        states = require_batch_field(batch.pair_states, "pair_states")
        target = states.gather(1, labels.flatten(1)[image_indices].long()).unflatten(
            1, labels.shape[1:]
        )
        logits = target.float()  # stays empty if the batch has no pairs
        head_outputs = None
        if self.net.runs_all_heads:
            head_outputs = self.net.run_heads(batch.images)
            logits = select_pairs(self.net.compute_log_odds(head_outputs[0]), batch)
        elif len(image_indices):
            assert batch.pairs_per_class is not None
            indices_by_class = image_indices.split(batch.pairs_per_class.tolist())
            coarse_logits = self.net.forward_annotated(batch.images, indices_by_class)
            logits = resize_logits(coarse_logits, labels.shape[1:])[:, 0]
        weight = self.item_weights(batch, len(batch.images))[image_indices]
        if batch.pair_weight is not None:
            weight = weight * batch.pair_weight
        has_labels = (states >= 0).any(1)
        return ClassImagePairs(
            logits, target, batch.pair_class, weight, has_labels, batch, head_outputs
        )

    def loss_of(self, outputs: ClassImagePairs, batch: MaskBatch) -> Tensor:
        batch, positive_weight = outputs.batch, self.positive_weight[outputs.class_index]
        losses, term_weights = self.criterion.terms(outputs.logits, outputs.target, positive_weight)
        terms = [(losses, term_weights * outputs.has_labels)]
        teacher_logits = None
        if batch.teacher_logits is not None:
            labels = require_batch_field(batch.labels, "labels")
            image_indices = require_batch_field(batch.pair_image, "pair_image")
            teacher_logits = select_pairs(batch.teacher_logits, batch)
            distillation_mask = (outputs.target < 0) & (labels != UNLABELLED_PIXEL)[image_indices]
            terms.append(
                compute_distillation_terms(
                    outputs.logits, teacher_logits, distillation_mask, positive_weight, self.dice
                )
            )
            teacher_logits = teacher_logits * distillation_mask
        if outputs.head_outputs and (presence_logits := outputs.head_outputs[1]) is not None:
            is_present, is_known = find_presence_targets(outputs.target, teacher_logits, batch)
            losses = binary_cross_entropy_with_logits(
                presence_logits[batch.pair_image, outputs.class_index].float(),
                is_present.float(),
                reduction="none",
            )
            terms.append((self.presence_weight * losses[None], is_known[None]))
        losses, term_weights = map(torch.cat, zip(*terms, strict=True))
        return self.global_mean(losses, term_weights * outputs.weight).sum()

    def update_metric(self, outputs: ClassImagePairs, batch: MaskBatch) -> None:
        is_valid = outputs.weight > 0
        self.metric.update(outputs.logits > 0, outputs.target, outputs.class_index, is_valid)

    def has_static_step(self) -> bool:
        return self.net.has_batched_heads

    def _pad_batch(self, batch: MaskBatch, size: int) -> MaskBatch:
        """Pad the images, and list every pair. A pair that `batch` lacks has the weight 0."""
        if batch.pair_class is None:
            return self._pad_batch(add_class_image_pairs(batch, len(self.classes)), size)
        pair_indices = torch.arange(len(self.classes) * size, device=self.device)
        positions = batch.pair_class * size + require_batch_field(batch.pair_image, "pair_image")
        states = require_batch_field(batch.pair_states, "pair_states")
        all_states = states.new_full((len(pair_indices), 256), UNLABELLED)
        pair_weight = torch.zeros(len(pair_indices), device=self.device)
        return replace(
            super()._pad_batch(batch, size),
            pair_class=pair_indices // size,
            pair_image=pair_indices % size,
            pair_states=all_states.index_copy_(0, positions, states),
            pair_weight=pair_weight.index_fill_(0, positions, 1.0),
            pairs_per_class=None,
        )

    def key(self, split: str, quantity: str) -> str:
        """Build the logged key. Only `train` keys contain `name`, so all runs share metric keys."""
        return super().key(split, quantity) if split == "train" else f"{split}/{quantity}"

    def scores(self, split: str) -> dict[str, Any]:
        class_ious = zip(self.classes, self.metric.by_class(), strict=True)
        scores = {f"{split}/iou/{name}": iou for name, iou in class_ious}
        areas = self._data_manifest and self._data_manifest.statistics.alarm_areas
        rate = self.metric.compute_false_alarm_rate(areas or [0.0] * len(self.classes))
        return super().scores(split) | scores | {f"{split}/false_alarm_rate": rate}

    def predict_step(self, batch: Any, batch_idx: int) -> MaskPrediction:
        batch = MaskBatch.of(batch)
        count = batch.real_items(len(batch.images))
        size = tuple(batch.images.shape[1:3])
        crop_boxes = (batch.crop_boxes or [FULL_FRAME] * count)[:count]
        shapes = [target.labels.shape for target in batch.targets or ()] or [size] * count
        postprocessor = self._data_manifest.masks if self._data_manifest else MaskPostprocessor()
        # TF32 convolutions would give other masks than `predict`, which disables them.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = self._compute_raw_logits(batch.images).float().contiguous().cpu().numpy()
        results = [
            AnatomyResult(self.classes, logits[index], shapes[index], crop_box, postprocessor)
            for index, crop_box in enumerate(crop_boxes)
        ]
        return MaskPrediction(batch.names[:count], results, crop_boxes, size)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        batch = MaskBatch.of(batch)
        if batch.targets is None:  # a custom DataLoader has no original frames to score against
            outputs = self.outputs(batch)
            if outputs.head_outputs:  # the loss takes logits without the gate
                mask_logits = self.net.activate(self.net.apply_gate(*outputs.head_outputs))
                outputs = replace(outputs, logits=select_pairs(mask_logits, outputs.batch))
            return self.update_metric(outputs, batch)
        rows = []
        results = self.predict_step(batch, batch_idx).results
        for result, target in zip(results, batch.targets, strict=False):
            labels = RunLengthLabels.from_pixels(target.labels)
            for index, edges in enumerate(result.mask_edges.values()):
                states = target.label_states[:, index]
                rows.append((index, *count_pixels(edges, labels, states)))
        counts = torch.tensor(rows, device=self.device).view(-1, 5)
        self.metric.update_counts(*counts.T)
