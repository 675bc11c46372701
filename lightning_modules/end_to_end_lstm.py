"""The module that trains an image encoder through a temporal network."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import batched
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..core.batches import ClipBatch, ClipInfo, SequenceBatch
from ..core.components import ComponentSpec, to_primitives
from ..core.concurrency import count_usable_cores, imap_ordered
from ..core.errors import UserError
from ..core.lightning_internals import is_attached_to_trainer
from ..core.manifest import Manifest
from ..core.network_specs import FrameSpec
from ..estimators.base import CNN_NETWORK
from ..models.encoders.finetuning import FineTuning
from ..models.frame import FrameNet
from ..models.unused_parameters import has_unused_parameters
from ..processing.input_features import InputSpec
from .base import require_batch_field
from .encoder_module import EncoderModule, select_norm_type
from .sequence_lstm import SequenceLSTM

CPU_CHUNK_PIXELS = 4 * 224 * 224
"""On a CPU, frames pass through the encoder in chunks whose activations fit in the caches."""
GPU_EVALUATION_CHUNK_SIZE = 128
MAX_DECODING_THREADS = 8
STATE_KEY = "lapsight_stream_states"


class EndToEndLSTM(EncoderModule[SequenceBatch], SequenceLSTM):
    """An encoder and a temporal network that train together, on clips of consecutive frames.

    It takes `ClipBatch`es. The state passes from each clip to the next of its surgery, without its
    gradient. Validation, calibration, the test and `predict_step` take whole surgeries, and are
    those of `SequenceLSTM`.

    Args:
        head: `phase`, `quantiles` or `rsd`, as in `SequenceLSTM`. Default: `phase`.
        encoder: A timm model name, `hf-hub:<owner>/<model>`, or a custom class. Default:
            `convnext_tiny.in12k_ft_in1k`.
        size: The frames' (height, width) in pixels. Default: (216, 384).
        pretrained: Whether to initialize the encoder with pretrained weights. Default: True.
        weights: A local `.safetensors`, `.pth` or `.ckpt` file of those weights, which replaces
            the download. It requires `pretrained`.
        norm: The encoder's BatchNorm layers: `frozen`, `group`, or `auto`, which is `frozen` if
            pretrained and otherwise `group`. `batch` needs an offline backbone. Default: `auto`.
        encoder_lr_scale: The encoder's learning rate as a multiple of `lr`. Default: 1.
        layer_decay: Each block of the encoder has this multiple of the next one's learning rate.
            Default: 1.
        frozen_stages: The number of the encoder's stages that are frozen with its stem, or `all`.
            In a vision transformer, each block is a stage. Default: 0.
        lora_rank: If positive, the encoder trains only LoRA adapters of this rank. Default: 0.
        gradient_checkpointing: Whether to recompute the encoder's activations in the backward
            pass, which saves memory. Default: False.
        hidden: The number of units in a layer of the backbone. Default: 512.
        lr: The learning rate. Default: 0.0001.
        **options: The other arguments of `SequenceLSTM`, such as `classes` and `backbone`.
    """

    batch_kind = ClipBatch
    info_kind = ClipInfo

    def __init__(
        self,
        head: str = "phase",
        encoder: ComponentSpec = "convnext_tiny.in12k_ft_in1k",
        size: Sequence[int] = (216, 384),
        *,
        pretrained: bool = True,
        weights: str | PathLike[str] | None = None,
        norm: str = "auto",
        encoder_lr_scale: float = 1.0,
        layer_decay: float = 1.0,
        frozen_stages: int | str = 0,
        lora_rank: int = 0,
        gradient_checkpointing: bool = False,
        hidden: int = 512,
        lr: float = 1e-4,
        **options: Any,
    ) -> None:
        norm = select_norm_type(norm, pretrained, weights)
        cnn = FrameNet(encoder, 1, size, norm, pretrained, to_primitives(weights))
        width = cnn.feature_width + 1
        if input_spec := options.get("input_spec"):
            width = InputSpec(**input_spec).compute_input_width(width)
        # The frames of a batch have equal weights, whatever the lengths of their clips.
        options |= {"inputs": width, "length_weighting": 1.0}
        super().__init__(head=head, hidden=hidden, lr=lr, **options)  # pyright: ignore[reportCallIssue]
        self.optimisation = replace(self.optimisation, encoder_lr_scale=encoder_lr_scale)
        self.weights_file = to_primitives(weights)
        self.cnn = cnn
        self.cnn_spec = FrameSpec(encoder=cnn.encoder_spec, size=list(size), norm=norm, outputs=1)
        self._configure_encoder(
            FineTuning(layer_decay, frozen_stages, lora_rank, gradient_checkpointing)
        )
        self._has_batch_statistics = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
            for layer in cnn.modules()
        )
        if self._has_batch_statistics and self.net.causal:
            raise UserError.from_setting(
                "norm",
                norm,
                "the encoder has a trainable BatchNorm, whose statistics over a clip would make "
                "an online model depend on later frames. Use frozen or group.",
            )
        # `_stream_states` is not a buffer, which DDP would overwrite with that of rank 0.
        self._stream_states: Tensor | None = None
        self._compiled_encode: Callable[..., Tensor] | None = None
        self._convert_hparams_to_primitives(encoder=cnn.encoder_spec, norm=norm)

    @classmethod
    def for_data(cls, data: Any, head: str = "phase", **options: Any) -> Any:
        """Create a module with the classes, frame size and time unit of a DataModule.

        Args:
            data: A `ClipDataModule`.
            head: `phase`, `quantiles` or `rsd`. Default: `phase`.
            **options: Constructor arguments, which override those from `data`.
        """
        return super().for_data(data, head, **options)

    @classmethod
    def data_arguments(cls, info: Any) -> dict[str, Any]:
        return {"classes": info.classes, "input_spec": asdict(info.input_spec), "size": info.size}

    @property
    def image_network(self) -> FrameNet:
        return self.cnn

    def has_static_step(self) -> bool:
        return True

    def compile_step(self, **options: Any) -> None:
        """Train with the encoder under `torch.compile`. The temporal network stays eager.

        Args:
            **options: Passed to `torch.compile`.
        """
        self._compiled_encode = torch.compile(EndToEndLSTM._encode_frames, **options)

    def may_skip_parameters(self) -> bool:
        return self.has_custom_code() or has_unused_parameters(self.cnn, self.cnn_spec.size)

    def _build_network_manifest(self) -> Manifest:
        manifest = super()._build_network_manifest()
        return replace(
            manifest,
            inputs="video",
            size=self.cnn_spec.size,
            networks={CNN_NETWORK.name: self.cnn_spec} | manifest.networks,
            statistics=replace(manifest.statistics, feature_width=None),
        )

    def _encode_frames(self, images: Tensor) -> Tensor:
        return torch.cat(self.cnn(images), dim=1).float()

    @property
    def _cpu_chunk_size(self) -> int:
        return max(1, CPU_CHUNK_PIXELS // int(np.prod(self.cnn_spec.size)))

    def _encode_clips(self, images: Tensor, frame_counts: Sequence[int]) -> Tensor:
        """Compute features [B, T, width]. A GPU also encodes the padding, for static shapes."""
        encode = partial(self._compiled_encode or EndToEndLSTM._encode_frames, self)
        if not frame_counts or (self.on_gpu and not self._has_batch_statistics):
            return encode(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        # An empty clip has one frame, so that its rank has a gradient for every parameter.
        clips = [clip[: max(1, count)] for clip, count in zip(images, frame_counts, strict=True)]
        frames = torch.cat(clips)
        chunks = [frames] if self._has_batch_statistics else frames.split(self._cpu_chunk_size)
        features = torch.cat([*map(encode, chunks)]).split([*map(len, clips)])
        return torch.stack([pad(rows, (0, 0, 0, images.shape[1] - len(rows))) for rows in features])

    def _encode_surgery(self, frames: Any) -> Tensor:
        """Compute features [seconds, width], with only a few chunks of frames in memory."""
        chunk_size = GPU_EVALUATION_CHUNK_SIZE if self.on_gpu else self._cpu_chunk_size
        chunks = imap_ordered(
            lambda seconds: torch.from_numpy(np.stack([frames[second] for second in seconds])),
            batched(range(len(frames)), chunk_size, strict=False),
            min(MAX_DECODING_THREADS, count_usable_cores()) if self.on_gpu else 1,
        )
        return torch.cat(
            [self._encode_frames(chunk.to(self.device, non_blocking=True)) for chunk in chunks]
        )

    def _continue_streams(self, inputs: Tensor, batch: ClipBatch) -> Tensor:
        """Run the temporal network from each stream's state, and store the detached next state."""
        stream, seconds = (require_batch_field(getattr(batch, f), f) for f in ("stream", "second"))
        if self._stream_states is None:
            self._stream_states = inputs.new_zeros(batch.stream_count, self.net.state_size)
        states = self._stream_states.to(self.device)
        outputs, state = self.net.compute_member_outputs(
            inputs, states[stream] * (seconds[:, :1] > 0)
        )
        self._stream_states = states.index_copy(0, stream, state.detach())
        return outputs

    def outputs(self, batch: SequenceBatch) -> Tensor:
        assert isinstance(batch, ClipBatch)
        if batch.images is None:
            features = list(map(self._encode_surgery, batch.frames))
        else:
            features = self._encode_clips(batch.images, batch.frame_counts)
        inputs = [torch.cat(pair, dim=1) for pair in zip(features, batch.inputs, strict=True)]
        with torch.autocast(self.device.type, enabled=False):  # as in prediction
            if batch.images is None:
                return super().outputs(replace(batch, inputs=inputs))
            return self._continue_streams(torch.stack(inputs), batch)

    def _get_step_numbers(self, batch: SequenceBatch, step_count: int) -> Tensor:
        return require_batch_field(batch.second, "second").clamp(min=0) + 1

    def forward(self, inputs: Tensor) -> Tensor:
        """Run both networks from the start of a surgery. The module must have no `clock` input.

        Args:
            inputs: RGB frames from 0 to 255, shape [B, T, H, W, 3].

        Returns:
            The remaining seconds [B, T], or for the `phase` head logits [B, T, classes].
        """
        return super().forward(self._encode_clips(inputs, ()))

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        return super().predict_step(ClipBatch.of(batch), batch_idx)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store every stream's state, so that a fit resumes in mid-video on any number of ranks."""
        super().on_save_checkpoint(checkpoint)
        if is_attached_to_trainer(self) and self._stream_states is not None:
            states = self._stream_states.to(self.device)
            world_size = self.trainer.world_size
            owners = torch.arange(len(states), device=self.device) % world_size
            owned = states * (owners == self.global_rank)[:, None]
            checkpoint[STATE_KEY] = self.trainer.strategy.reduce(owned, reduce_op="sum")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (
            is_attached_to_trainer(self)
            and self.trainer.state.fn == "fit"
            and STATE_KEY in checkpoint
        ):
            self._stream_states = checkpoint[STATE_KEY]

    def on_train_end(self) -> None:
        self._stream_states = None

    def on_fit_end(self) -> None:
        """Calibrate on the training device. Lightning has already moved the module to the CPU."""
        self.to(self.trainer.strategy.root_device)
        super().on_fit_end()
        self.cpu()
