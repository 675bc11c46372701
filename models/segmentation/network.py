"""A shared encoder and decoder, and a head for each class."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...core.components import ComponentFactory, ComponentSpec
from ...core.errors import UserError
from ..encoders.factory import EncoderFactory
from ..encoders.norms import replace_batch_norm
from . import smp_decoders
from .decoder import Decoder, resize_feature_map
from .deeplab import PerClassDeepLabDecoder
from .light import LightDecoder
from .pointwise_heads import is_pointwise_head, run_pointwise_heads
from .presence import PresenceHead, compute_presence_scores
from .softmax import ACTIVATIONS, compute_softmax_log_odds, compute_softmax_margins

FEATURE_STRIDES = (4, 8, 16, 32)
DECODER = ComponentFactory(
    "decoder",
    Decoder,
    {
        "light": LightDecoder,
        "deeplab": PerClassDeepLabDecoder,
        "unet": smp_decoders.Unet,
        "fpn": smp_decoders.FPN,
        "upernet": smp_decoders.UPerNet,
        "segformer": smp_decoders.SegFormer,
        "deeplabv3plus": smp_decoders.DeepLabV3Plus,
    },
)


class SegmentationNet(nn.Module):
    """A network with one logit for each class and pixel, which is positive inside the mask.

    Args:
        encoder: A timm model name, a Hugging Face hub id or an `Encoder` subclass.
        decoder: A name in `DECODER`, or a `Decoder` subclass.
        classes: Number of classes, each with one head.
        size: Image (height, width) in pixels. Images are resized to the nearest multiple of 32.
        width: Number of channels, for a decoder that accepts `width`.
        norm: Treatment of the encoder's BatchNorm layers: `frozen`, `group` or `batch`.
        pretrained: Whether to initialize the encoder with pretrained weights.
        weights: Path of the pretrained weights. None downloads the published ones.
        stride: Output stride, for a decoder that accepts `stride`.
        drop_path: The encoder's stochastic depth rate.
        activation: `sigmoid`, with which masks may overlap, or `softmax`.
        has_presence_head: Whether an image-level classifier gates each class.
    """

    def __init__(
        self,
        encoder: ComponentSpec,
        decoder: ComponentSpec,
        classes: int,
        size: Sequence[int],
        width: int,
        norm: str,
        pretrained: bool = False,
        weights: str | None = None,
        stride: int = 4,
        drop_path: float = 0.0,
        activation: str = "sigmoid",
        has_presence_head: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise UserError(
                f"activation={activation}: must be one of {', '.join(ACTIVATIONS)}.",
                key="activation",
            )
        self.is_softmax = activation == "softmax"
        # Images are resized to a multiple of the coarsest stride, so logits span them exactly.
        self.size = (max(32, round(size[0] / 32) * 32), max(32, round(size[1] / 32) * 32))
        encoder_factory = EncoderFactory(encoder, self.size, norm, pretrained, weights, drop_path)
        built_encoder = encoder_factory.build_pyramid_encoder(
            DECODER.resolve_class(decoder).output_stride
        )
        channels = built_encoder.channels[-len(FEATURE_STRIDES) :]
        if len(channels) < len(FEATURE_STRIDES) or 0 in channels:
            raise UserError(
                f"model.encoder: returns feature maps with {built_encoder.channels} channels, but "
                "segmentation needs four non-empty maps. Choose another encoder.",
                key="model.encoder",
            )
        self.normalise = built_encoder.normalizer
        self.encoder = built_encoder.module
        self.encoder_spec = built_encoder.offline_spec
        self.neck = DECODER.build_component(
            decoder, channels, width=width, stride=stride, size=self.size
        )
        self.decoders = nn.ModuleList(self.neck.class_head() for _ in range(classes))
        replace_batch_norm(self.neck, "group")
        replace_batch_norm(self.decoders, "group")
        self.has_batched_heads = all(map(is_pointwise_head, self.decoders))
        self.presence = None
        if has_presence_head:
            self.presence = PresenceHead(channels[-1], self.neck.out_channels, classes)
        self.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]

    @property
    def runs_all_heads(self) -> bool:
        """Whether training runs every head on every image, instead of `forward_annotated`."""
        return self.has_batched_heads or self.is_softmax or self.presence is not None

    def _encode_images(self, images: Tensor) -> list[Tensor]:
        x = resize_feature_map(self.normalise(images), self.size)
        maps = list(self.encoder(x)[-len(FEATURE_STRIDES) :])
        if not self.neck.resizes_maps:
            for level, stride in enumerate(FEATURE_STRIDES):
                size = [length // min(stride, self.neck.output_stride) for length in self.size]
                maps[level] = resize_feature_map(maps[level], size)
        return maps

    def compute_shared_features(self, images: Tensor) -> Tensor:
        """Compute the input of every head, shape [B, channels, h, w]."""
        return self.neck(self._encode_images(images))

    def run_heads(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the class heads' output [B, classes, h, w], and presence logits [B, classes]."""
        maps = self._encode_images(images)
        features = self.neck(maps)
        if self.has_batched_heads:
            logits = run_pointwise_heads(self.decoders, features)
        else:
            logits = torch.cat([head(features) for head in self.decoders], dim=1)
        return logits, None if self.presence is None else self.presence(maps[-1], features)

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Convert the class heads' output to the log-odds of each class, for the loss."""
        return compute_softmax_log_odds(logits) if self.is_softmax else logits

    def activate(self, logits: Tensor) -> Tensor:
        """Convert the class heads' output to values that are positive inside each mask."""
        return compute_softmax_margins(logits) if self.is_softmax else logits

    def apply_gate(self, logits: Tensor, presence_logits: Tensor | None) -> Tensor:
        """Lower the `logits` of the classes that are not in view. It takes those of `run_heads`."""
        if self.presence is None or presence_logits is None:
            return logits
        scores = compute_presence_scores(self.activate(logits), presence_logits)
        return self.presence.suppress_logits(logits, scores)

    def set_gate_thresholds(self, classes: Sequence[str], thresholds: Mapping[str, float]) -> None:
        """Set the threshold of each of this network's `classes`, or 0 if it has none."""
        if self.presence is not None:
            values = [thresholds.get(name, 0.0) for name in classes]
            self.presence.thresholds = self.presence.thresholds.new_tensor(values)

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB [B, H, W, 3] in 0..255 to logits [B, classes, h, w] at the decoder's stride."""
        return self.activate(self.apply_gate(*self.run_heads(images)))

    def forward_annotated(self, images: Tensor, rows: Sequence[Tensor]) -> Tensor:
        """Compute logits only for the annotated pairs of class and image, for expensive heads.

        A head without images is not run, so not even weight decay updates it.

        Args:
            images: RGB values in 0..255, shape [B, H, W, 3].
            rows: For each class, the batch indices of the images to run its head on.

        Returns:
            Logits of shape [pairs, 1, h, w], ordered by class.
        """
        features = self.compute_shared_features(images)
        return torch.cat(
            [
                head(features if len(image_indices) == len(images) else features[image_indices])
                for head, image_indices in zip(self.decoders, rows, strict=True)
                if len(image_indices)
            ]
        )


class UngatedSegmentationNet(nn.Module):
    """A view of a `SegmentationNet` with a presence head, for the tuning of its thresholds."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        assert isinstance(network, SegmentationNet)
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mask logits without the gate, and the presence scores [B, classes]."""
        logits, presence_logits = self.network.run_heads(images)
        assert presence_logits is not None
        logits = self.network.activate(logits)
        return logits, compute_presence_scores(logits, presence_logits)
