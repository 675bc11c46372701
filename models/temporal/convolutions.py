"""Backbones of dilated causal convolutions. A layer's state is its last 2 x dilation inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .base import TemporalBackbone

STAGE_COUNT = 2


def _build_residual_blocks(hidden: int, dilations: Sequence[int], dropout: float) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(
            nn.Conv1d(hidden, hidden, 3, dilation=dilation),
            nn.ReLU(),
            nn.Conv1d(hidden, hidden, 1),
            nn.Dropout(dropout),
        )
        for dilation in dilations
    )


class TCNBackbone(TemporalBackbone):
    """Two supervised stages of `layers` convolutions each, compatible with any head."""

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.layers_per_stage = layers
        self.hidden_size = hidden
        self.dilations = [2**layer for layer in range(layers)] * STAGE_COUNT
        self.entry = nn.Conv1d(inputs, hidden, 1)
        self.blocks = _build_residual_blocks(hidden, self.dilations, dropout)
        self.state_size = 2 * sum(self.dilations) * hidden

    def compute_stage_outputs(self, stage_index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a stage's output and the next stage's input, both of shape [B, channels, T]."""
        return x, x

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # As a linear layer, the first convolution needs no transposed copy of wide inputs.
        x = nn.functional.linear(x, self.entry.weight[..., 0], self.entry.bias).transpose(1, 2)
        histories = state.unflatten(1, (self.hidden_size, -1)).split(
            [2 * dilation for dilation in self.dilations], dim=2
        )
        stage_outputs = []
        next_histories = []
        for index, (block, history) in enumerate(zip(self.blocks, histories, strict=True), start=1):
            padded_input = torch.cat([history, x], dim=2)
            next_histories.append(padded_input[:, :, -history.shape[2] :])
            x = x + block(padded_input)
            if index % self.layers_per_stage == 0:
                output, x = self.compute_stage_outputs(len(stage_outputs), x)
                stage_outputs.append(output.transpose(1, 2))
        return torch.stack(stage_outputs), torch.cat(next_histories, dim=2).flatten(1)


class TeCNOBackbone(TCNBackbone):
    """TeCNO (Czempiel et al. 2020), whose second stage reads only the first's probabilities."""

    gives_logits = True

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float, phases: int) -> None:
        super().__init__(inputs, hidden, layers, dropout)
        self.exits = nn.ModuleList(nn.Conv1d(hidden, phases, 1) for _ in range(STAGE_COUNT))
        self.reentry = nn.Conv1d(phases, hidden, 1)

    def compute_stage_outputs(self, stage_index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.exits[stage_index](x)
        return logits, self.reentry(logits.softmax(1)) if stage_index < STAGE_COUNT - 1 else x
