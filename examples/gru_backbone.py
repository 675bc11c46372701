"""A custom temporal backbone: `forecast.backbone=gru_backbone:GRU`."""

from torch import nn

from lapsight.models import TemporalBackbone


class GRU(TemporalBackbone):
    """A unidirectional GRU whose state is the concatenated hidden state of all layers."""

    def __init__(self, inputs, hidden, layers, dropout, bias=True):
        super().__init__()
        interlayer_dropout = dropout if layers > 1 else 0.0
        self.gru = nn.GRU(
            inputs, hidden, layers, bias, batch_first=True, dropout=interlayer_dropout
        )
        self.state_size = layers * hidden

    def forward(self, x, state):
        layer_states = state.unflatten(1, (self.gru.num_layers, -1)).transpose(0, 1).contiguous()
        output, layer_states = self.gru(x, layer_states)
        # [None] adds the stage dimension, of size 1.
        return output[None], layer_states.transpose(0, 1).flatten(1)
