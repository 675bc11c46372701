"""The base of the modules that learn from single frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.batches import FrameBatch, FrameInfo
from ..core.network_specs import FrameSpec
from ..models.frame import FrameNet
from ..models.losses.labels import compute_label_losses
from .base import require_batch_field
from .image_module import ImageModule


@dataclass
class FramePrediction:
    """The result of `trainer.predict` for a batch of frames.

    Attributes:
        names: The name of each frame's surgery.
        second: Each frame's time in its surgery, shape [B], if the batch has it.
        features: The encoder's pooled features, shape [B, width].
        logits: The result of the module's `forward`, shape [B, outputs].
    """

    names: list[str]
    second: Tensor | None
    features: Tensor
    logits: Tensor


class FrameModule(ImageModule[FrameBatch]):
    """A module with a `FrameNet`, whose first `spec.label_count` logits are of binary labels."""

    net: FrameNet
    spec: FrameSpec
    batch_kind = FrameBatch
    info_kind = FrameInfo
    positive_weights: Tensor

    def _set_positive_weights(self, weights: Sequence[float] | None) -> None:
        values = torch.tensor(weights) if weights else torch.ones(self.spec.label_count)
        self.register_buffer("positive_weights", values.float(), persistent=False)

    def _select_primary_logits(self, outputs: Tensor) -> Tensor:
        """Select the logits of the module's main task."""
        return outputs

    def outputs(self, batch: FrameBatch) -> Tensor:
        return self.net(batch.images)[1].float()

    def _compute_label_losses(self, outputs: Tensor, batch: FrameBatch) -> tuple[Tensor, Tensor]:
        """Compute losses and weights [labels, B]. A missing label has the weight 0."""
        losses, is_annotated = compute_label_losses(
            outputs[:, : self.spec.label_count],
            require_batch_field(batch.frame_labels, "frame_labels"),
            self.positive_weights,
        )
        return losses.T, is_annotated.T * self.item_weights(batch, len(outputs))

    def predict_step(self, batch: Any, batch_idx: int) -> FramePrediction:
        frame_batch = FrameBatch.of(batch)
        features, logits = self.net(frame_batch.images)
        frame_count = frame_batch.real_items(len(logits))
        second = None if frame_batch.second is None else frame_batch.second[:frame_count]
        return FramePrediction(
            frame_batch.names[:frame_count],
            second,
            features[:frame_count].float(),
            self._select_primary_logits(logits[:frame_count].float()),
        )
