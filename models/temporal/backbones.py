"""The registry of temporal backbones."""

from ...core.components import ComponentFactory
from .base import TemporalBackbone
from .convolutions import TCNBackbone, TeCNOBackbone
from .recurrent import BidirectionalLSTM, LSTMBackbone, ResidualLSTM
from .transformer import TransSVNetBackbone

BACKBONE = ComponentFactory(
    "backbone",
    TemporalBackbone,
    {
        "lstm": LSTMBackbone,
        "residual-lstm": ResidualLSTM,
        "bilstm": BidirectionalLSTM,
        "tcn": TCNBackbone,
        "tecno": TeCNOBackbone,
        "transsvnet": TransSVNetBackbone,
    },
)
