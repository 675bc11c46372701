"""The base of the modules that run an ensemble of temporal networks on whole surgeries."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ..core.batches import SequenceBatch, SequenceInfo
from ..core.components import Component, ComponentSpec
from ..core.network_specs import SequenceSpec
from ..models.component_checks import check_backbone
from ..models.temporal.network import SequenceNet
from ..processing.input_features import InputSpec
from ..processing.timelines import UNLABELLED
from .base import BaseModule, require_batch_field

CPU_UNBATCHED_MIN_STEPS = 1000
"""From this sequence length on, a CPU is faster on single surgeries than on a padded batch."""


def resolve_input_spec(fields: Mapping[str, Any] | None) -> InputSpec:
    """Build the spec with `fields`, or else one with a stride of 1 s and no derived inputs."""
    return InputSpec(**fields) if fields else InputSpec(1, 1.0, clock=False, totals=False)


class SequenceModule(BaseModule[SequenceBatch]):
    """A module whose `outputs` are those of each member of a `SequenceNet`."""

    net: SequenceNet
    spec: SequenceSpec
    batch_kind = SequenceBatch
    info_kind = SequenceInfo

    def _check_backbone(
        self, backbone: ComponentSpec, inputs: int, hidden: int, layers: int, dropout: float
    ) -> None:
        self._has_custom_backbone = Component.from_spec(backbone).module_name is not None
        if self._has_custom_backbone:
            check_backbone(backbone, inputs, hidden, layers, dropout)

    def may_skip_parameters(self) -> bool:
        return self._has_custom_backbone

    @classmethod
    def data_arguments(cls, info: SequenceInfo) -> dict[str, Any]:
        return {
            "inputs": info.width,
            "classes": info.classes,
            "input_spec": asdict(info.input_spec),
        }

    def _get_unpadded_sequences(self, batch: SequenceBatch) -> list[Tensor]:
        if isinstance(batch.inputs, list):
            return batch.inputs
        if batch.remaining_s is None and batch.phases is None:
            return list(batch.inputs)
        target_mask = (
            self._get_phase_target_mask(batch)
            if batch.remaining_s is None
            else self._get_duration_target_mask(batch)
        )
        lengths = target_mask.shape[1] - target_mask.flip(1).int().argmax(1)
        return [
            sequence[:length]
            for sequence, length in zip(batch.inputs, lengths.tolist(), strict=True)
        ]

    def _get_duration_target_mask(self, batch: SequenceBatch) -> Tensor:
        return require_batch_field(batch.remaining_s, "remaining_s") > 0

    def _get_phase_target_mask(self, batch: SequenceBatch) -> Tensor:
        return require_batch_field(batch.phases, "phases") != UNLABELLED

    def _compute_member_outputs(self, sequences: list[Tensor], step_count: int) -> Tensor:
        """Compute outputs [members, stages, B, step_count, outputs], padded on the right."""
        is_batched = self.net.causal and (self.on_gpu or step_count < CPU_UNBATCHED_MIN_STEPS)
        groups = [sequences] if is_batched else [[sequence] for sequence in sequences]
        outputs = [
            self.net.compute_member_outputs(pad_sequence(group, batch_first=True))[0]
            for group in groups
        ]
        return torch.cat(
            [pad(output, (0, 0, 0, step_count - output.shape[3])) for output in outputs], dim=2
        ).float()

    def outputs(self, batch: SequenceBatch) -> Tensor:
        """Compute the outputs [members, stages, B, T, outputs].

        Args:
            batch: B surgeries of up to T steps.
        """
        sequences = self._get_unpadded_sequences(batch)
        padded_length = batch.inputs.shape[1] if isinstance(batch.inputs, Tensor) else 0
        step_count = max(padded_length, *map(len, sequences))
        stride = batch.interleaved or 1
        if stride == 1:
            return self._compute_member_outputs(sequences, step_count)
        outputs = []
        for sequence in sequences:
            # Seconds t, t + stride, ... are one sequence, as in live prediction.
            subsequences = [
                sequence[offset::stride] for offset in range(min(stride, len(sequence)))
            ]
            outputs_by_offset = self._compute_member_outputs(subsequences, len(subsequences[0]))
            interleaved = outputs_by_offset.transpose(2, 3).flatten(2, 3)[:, :, : len(sequence)]
            outputs.append(pad(interleaved, (0, 0, 0, step_count - len(sequence))))
        return torch.stack(outputs, dim=2)

    def _get_member_mask(self, batch: SequenceBatch) -> Tensor:
        """Return a mask [members, B] that is 1 where a member uses a surgery."""
        ones = torch.ones(len(self.net.heads), len(batch.inputs), device=self.device)
        return ones if batch.members is None else ones * batch.members

    def mean_outputs(self, batch: SequenceBatch) -> Tensor:
        """Compute the head's outputs [B, T, outputs], averaged over the ensemble.

        Args:
            batch: B surgeries of up to T steps. Its `members` selects those that are averaged.
        """
        return self._compute_ensemble_mean(self.outputs(batch), batch)

    def _compute_ensemble_mean(self, outputs: Tensor, batch: SequenceBatch) -> Tensor:
        member_mask = self._get_member_mask(batch)[:, :, None, None]
        return (outputs[:, -1] * member_mask).sum(0) / member_mask.sum(0)
