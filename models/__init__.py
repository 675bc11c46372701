"""Plain PyTorch networks and losses, and the base classes of replaceable components."""

from .component_checks import check_backbone, check_decoder, check_encoder
from .encoders.base import Encoder
from .losses.duration import DurationLoss
from .losses.masks import MaskLoss
from .losses.phases import PhaseLoss
from .segmentation.decoder import Decoder
from .temporal.base import TemporalBackbone

__all__ = [
    "Decoder",
    "DurationLoss",
    "Encoder",
    "MaskLoss",
    "PhaseLoss",
    "TemporalBackbone",
    "check_backbone",
    "check_decoder",
    "check_encoder",
]
