"""The base of the modules that have an image encoder."""

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from ..core.batches import Batch
from ..core.errors import UserError
from ..core.network_specs import resolve_norm
from ..models.encoders.finetuning import FineTuning
from ..models.frame import FrameNet
from ..models.segmentation.network import SegmentationNet
from .base import BaseModule


class EncoderModule[BatchT: Batch](BaseModule[BatchT]):
    """A module whose `image_network` has an `encoder`, with separate learning rates for it."""

    _finetuning = FineTuning()
    _frozen_layers: Sequence[str] = ()

    @property
    def image_network(self) -> FrameNet | SegmentationNet:
        """The network that takes images."""
        raise NotImplementedError

    def has_static_step(self) -> bool:
        """Return whether all training steps can have the same shapes, as `compile_step` needs."""
        raise NotImplementedError

    def compile_step(self, **options: Any) -> None:
        """Train under `torch.compile`.

        Args:
            **options: Passed to `torch.compile`.
        """
        raise NotImplementedError

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a module without downloading pretrained weights, as the checkpoint has all weights.

        Args:
            checkpoint_path: The checkpoint file.
            *args: Passed to Lightning's `load_from_checkpoint`.
            **kwargs: Passed to `BaseModule.load_from_checkpoint`, such as `allow_import`.
        """
        kwargs["pretrained"] = False
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def _configure_encoder(self, finetuning: FineTuning) -> None:
        """Freeze stages and add adapters. Call it once `image_network` exists."""
        network, self._finetuning = self.image_network, finetuning
        self._frozen_layers = finetuning.configure_encoder(network.encoder, network.encoder_spec)
        self._get_encoder_scales()  # raises now if the encoder defines no layers
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen stages stay in eval mode, so their statistics do not move.

        Args:
            mode: Whether to set training mode.
        """
        super().train(mode)
        for name in self._frozen_layers:
            self.image_network.encoder.get_submodule(name).eval()
        return self

    def encoder_parameters(self) -> list[nn.Parameter]:
        return list(self.image_network.encoder.parameters())

    def _get_encoder_scales(self) -> dict[nn.Parameter, float]:
        encoder, spec = self.image_network.encoder, self.image_network.encoder_spec
        scales = self._finetuning.compute_lr_scales(encoder, spec)
        return super()._get_encoder_scales() | {
            encoder.get_parameter(name): scale for name, scale in scales.items()
        }

    def setup(self, stage: str) -> None:
        super().setup(stage)
        is_multi_gpu = (
            self.trainer.world_size > 1 and self.trainer.strategy.root_device.type == "cuda"
        )
        if stage == "fit" and is_multi_gpu:
            self.synchronise_batch_norm()

    def synchronise_batch_norm(self) -> None:
        """Convert the encoder's BatchNorm layers to SyncBatchNorm, if `norm` is `batch`.

        Lightning's `sync_batchnorm` would drop the activation that timm keeps inside the layer.
        """
        from timm.layers.norm_act import convert_sync_batchnorm

        is_converted = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.modules())
        if self.hparams["norm"] == "batch" and not is_converted:
            self.image_network.encoder = convert_sync_batchnorm(self.image_network.encoder)
            self.train(self.training)


def select_norm_type(norm: str, pretrained: bool, weights: object) -> str:
    """Resolve `norm=auto`, and reject a `weights` file if `pretrained` is false."""
    if weights and not pretrained:
        raise UserError(
            f"weights: is {weights}, but pretrained is false. Set pretrained, or omit weights.",
            key="weights",
        )
    return resolve_norm(norm, pretrained)
