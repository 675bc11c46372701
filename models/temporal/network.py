"""A temporal network: a backbone and a head, or an ensemble of such pairs."""

import torch
from torch import Tensor, nn

from ...core.components import Component, ComponentSpec
from ...core.errors import UserError
from .backbones import BACKBONE
from .heads import HEADS, Head


class SequenceNet(nn.Module):
    """An ensemble of temporal backbones with heads, which runs on sequences or step by step.

    Args:
        inputs: Number of input features per time step.
        phases: Number of phases to classify, which may be 0.
        head: A key of `HEADS`.
        backbone: A name in `BACKBONE`, or a `TemporalBackbone` subclass.
        hidden: The backbone's hidden size.
        layers: The backbone's number of layers.
        dropout: Dropout probability, in the backbone and before the head.
        members: Ensemble size. The members' outputs are averaged.
        facts: Number of trailing input features that are covariates. They have a skip connection
            to the head, because a backbone takes several steps to propagate them and they
            matter most at the start.
    """

    def __init__(
        self,
        inputs: int,
        phases: int,
        head: str,
        backbone: ComponentSpec,
        hidden: int,
        layers: int,
        dropout: float,
        members: int,
        facts: int = 0,
    ) -> None:
        super().__init__()
        gives_logits = BACKBONE.resolve_class(backbone).gives_logits
        if gives_logits and HEADS[head].levels:
            raise UserError.from_setting(
                "backbone",
                Component.from_spec(backbone).name,
                f"only recognizes phases, but head={head} predicts remaining time. "
                "Choose another backbone.",
            )
        backbones = [
            BACKBONE.build_component(backbone, inputs, hidden, layers, dropout, phases=phases)
            for _ in range(members)
        ]
        heads = [HEADS[head](hidden, phases) for _ in range(members)]
        if gives_logits:
            for member_head in heads:
                member_head.linear = nn.Identity()
        self.backbones = nn.ModuleList(backbones)
        self.heads = nn.ModuleList(heads)
        self.covariate_count = 0 if gives_logits else facts
        self.shortcuts = nn.ModuleList(
            nn.Linear(facts, hidden, bias=False) for _ in heads if self.covariate_count
        )
        self.causal = backbones[0].causal
        self.dropout = nn.Dropout(0.0 if gives_logits else dropout)
        self.state_size = members * backbones[0].state_size

    @property
    def head(self) -> Head:
        head = self.heads[0]
        assert isinstance(head, Head)
        return head

    def compute_member_outputs(
        self, x: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run each ensemble member.

        Args:
            x: Input features, shape [B, T, inputs].
            state: State from the previous call, shape [B, state_size]. None starts from zeros.

        Returns:
            The outputs, shape [members, stages, B, T, outputs], and the next state.
        """
        if state is None:
            state = x.new_zeros(len(x), self.state_size)
        outputs = []
        next_states = []
        member_states = state.tensor_split(len(self.heads), dim=1)
        for member_index, member_state in enumerate(member_states):
            hidden, member_state = self.backbones[member_index](x, member_state)
            if self.covariate_count:
                hidden = hidden + self.shortcuts[member_index](x[..., -self.covariate_count :])
            outputs.append(self.heads[member_index](self.dropout(hidden)))
            next_states.append(member_state)
        return torch.stack(outputs), torch.cat(next_states, dim=1)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' mean output [B, T, outputs] and the next state [B, state_size]."""
        outputs, state = self.compute_member_outputs(x, state)
        return outputs[:, -1].mean(0), state
