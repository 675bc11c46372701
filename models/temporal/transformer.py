"""Trans-SVNet (Gao et al. 2021): a small transformer over TeCNO's latest outputs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .base import TemporalBackbone
from .convolutions import TeCNOBackbone

ATTENTION_HEAD_COUNT = 8


class _TransformerLayer(nn.Module):
    """Attention and a feed-forward network, each with a residual connection and LayerNorm.

    Tokens are much narrower than an attention head. The query and key projections are therefore
    fused into one small matrix per head, as are the value and output projections, which computes
    the same function with far less memory.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (
            nn.Linear(width, ATTENTION_HEAD_COUNT * hidden, bias=False) for _ in range(3)
        )
        self.output = nn.Linear(ATTENTION_HEAD_COUNT * hidden, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, width, bias=False)
        )
        self.norm = nn.LayerNorm(width, elementwise_affine=False)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Attend from `queries` [N, q, width] to `tokens` [N, n, width]."""
        query, key, value = (
            layer.weight.unflatten(0, (ATTENTION_HEAD_COUNT, -1))
            for layer in (self.query, self.key, self.value)
        )
        query_key_weight = torch.einsum("hdi,hdj->ihj", query, key)
        value_output_weight = torch.einsum(
            "hdi,jhd->hij", value, self.output.weight.unflatten(1, (ATTENTION_HEAD_COUNT, -1))
        )
        projected_queries = (queries @ query_key_weight.flatten(1)).view(
            queries.shape[0], -1, tokens.shape[2]
        )
        tokens = tokens[:, None].contiguous()
        scale = query.shape[1] ** -0.5
        attended = scaled_dot_product_attention(
            projected_queries[:, None], tokens, tokens, scale=scale
        )
        x = self.norm(
            queries + attended.reshape(*queries.shape[:2], -1) @ value_output_weight.flatten(0, 1)
        )
        return self.norm(x + self.feed_forward(x))


class TransSVNetBackbone(TemporalBackbone):
    """TeCNO, and a third stage in which each frame attends to its last `window` outputs.

    The paper trains TeCNO first and then freezes it. Here both train at once, and no gradient
    passes from the transformer into TeCNO.
    """

    gives_logits = True

    def __init__(
        self, inputs: int, hidden: int, layers: int, dropout: float, phases: int, window: int = 30
    ) -> None:
        super().__init__()
        self.window = window
        self.tecno = TeCNOBackbone(inputs, hidden, layers, dropout, phases)
        self.frame = nn.Linear(inputs, phases, bias=False)
        self.among_outputs = _TransformerLayer(phases, hidden)
        self.from_frame = _TransformerLayer(phases, hidden)
        self.state_size = self.tecno.state_size + (window - 1) * phases

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        stage_outputs, tecno_state = self.tecno(x, state[:, : self.tecno.state_size])
        history = state[:, self.tecno.state_size :].unflatten(1, (self.window - 1, -1))
        outputs = torch.cat([history, stage_outputs[-1].detach()], dim=1)
        windows = outputs.unfold(1, self.window, 1).transpose(2, 3).flatten(0, 1)
        frames = self.frame(x).tanh().flatten(0, 1)[:, None]
        logits = self.from_frame(frames, self.among_outputs(windows, windows))
        next_state = torch.cat([tecno_state, outputs[:, 1 - self.window :].flatten(1)], dim=1)
        return torch.cat([stage_outputs, logits.view_as(stage_outputs[:1])]), next_state
