"""The base of the modules with an image encoder."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.batches import Batch, FrameBatch, FrameInfo, MaskBatch, MaskInfo
from ..core.network_specs import FrameSpec, SegmentationSpec
from ..models.frame import FrameNet
from ..models.segmentation.network import SegmentationNet
from ..models.unused_parameters import has_unused_parameters
from .base import BaseModule
from .encoder_module import EncoderModule


def _compute_loss(module: BaseModule[Any], batch: Batch) -> Tensor:
    return module.loss(batch)


@cache
def _compile_loss(options: tuple[tuple[str, Any], ...]) -> Callable[..., Tensor]:
    """Compile once for all modules, so that later folds and seeds reuse the kernels."""
    return torch.compile(_compute_loss, dynamic=False, **dict(options))


class ImageModule[BatchT: FrameBatch | MaskBatch](EncoderModule[BatchT]):
    """A module whose network takes single images."""

    net: FrameNet | SegmentationNet
    spec: FrameSpec | SegmentationSpec
    _compile_options: dict[str, Any] | None = None
    _padded_size = 0

    @classmethod
    def data_arguments(cls, info: FrameInfo | MaskInfo) -> dict[str, Any]:
        return {"classes": info.classes, "size": info.size}

    @property
    def image_network(self) -> FrameNet | SegmentationNet:
        return self.net

    def has_static_step(self) -> bool:
        """Return whether all training steps can have the same shapes, as `compile_step` needs."""
        return True

    def compile_step(self, **options: Any) -> None:
        """Train with the network and the loss under `torch.compile`. Validation stays eager.

        A smaller batch is padded at the weight 0, so that nothing is compiled twice. Without
        `has_static_step`, only the encoder is compiled.

        Args:
            **options: Passed to `torch.compile`. `mode="reduce-overhead"` uses CUDA graphs.
        """
        if self.has_static_step():
            self._compile_options = options
        else:
            self.net.encoder.compile(**options)

    def _pad_batch(self, batch: BatchT, size: int) -> BatchT:
        """Repeat items at the weight 0, until `batch` has `size` of them."""
        count = len(batch.images)
        weight = self.item_weights(batch, count)
        if count == size:
            return replace(batch, weight=weight)
        indices = torch.arange(size, device=self.device) % count
        padded = {
            name: value[indices]
            for name, value in vars(batch).items()
            if isinstance(value, Tensor) and not name.startswith("pair_")
        }
        return replace(batch, **padded | {"weight": pad(weight, (0, size - count))})

    def _compute_training_loss(self, batch: BatchT) -> Tensor:
        if self._compile_options is None:
            return self.loss(batch)
        self._padded_size = max(self._padded_size, len(batch.images))
        torch.compiler.cudagraph_mark_step_begin()
        compiled = _compile_loss(tuple(self._compile_options.items()))
        # The next replay of a CUDA graph overwrites its outputs.
        return compiled(self, self._pad_batch(batch, self._padded_size)).clone()

    def may_skip_parameters(self) -> bool:
        if self.has_custom_code() or not self.has_static_step():
            return True
        return has_unused_parameters(self.net, self.spec.size)
