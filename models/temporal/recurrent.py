"""LSTM backbones."""

import torch
from torch import Tensor, nn

from .base import TemporalBackbone


def _build_lstm(
    inputs: int, hidden: int, layers: int, dropout: float, bidirectional: bool
) -> nn.LSTM:
    """Build an LSTM with chrono initialization, for time constants up to a few hundred steps."""
    layer_dropout = dropout if layers > 1 else 0.0
    lstm = nn.LSTM(inputs, hidden, layers, dropout=layer_dropout, bidirectional=bidirectional)
    for name, bias in lstm.named_parameters():
        if name.startswith("bias_ih"):
            gates = bias.detach().view(4, hidden)
            gates[1] = torch.linspace(0, 5, hidden)
            gates[0] = -gates[1]
    return lstm


class LSTMBackbone(TemporalBackbone):
    """A forward LSTM. Its state is each layer's hidden and cell values."""

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.lstm = _build_lstm(inputs, hidden, layers, dropout, bidirectional=False)
        self.state_size = 2 * layers * hidden

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        h, c = state.unflatten(1, (2, self.lstm.num_layers, -1)).permute(1, 2, 0, 3).contiguous()
        hidden, (h, c) = self.lstm(x.transpose(0, 1), (h, c))
        return hidden.transpose(0, 1)[None], torch.stack([h, c]).permute(2, 0, 1, 3).flatten(1)


class ResidualLSTM(LSTMBackbone):
    """A dense layer, to which an LSTM adds. The current input thus bypasses the slow gates."""

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__(hidden, hidden, layers, dropout)
        self.embedding = nn.Sequential(nn.Linear(inputs, hidden), nn.GELU())

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.embedding(x)
        hidden, state = super().forward(embedded, state)
        return hidden + embedded, state


class BidirectionalLSTM(TemporalBackbone):
    """A non-causal (offline) LSTM, with `hidden` / 2 features per direction."""

    causal = False
    state_size = 0

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        if hidden % 2:
            raise ValueError(f"hidden must be even, got {hidden}")
        self.lstm = _build_lstm(inputs, hidden // 2, layers, dropout, bidirectional=True)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.lstm(x.transpose(0, 1))[0].transpose(0, 1)[None], state
