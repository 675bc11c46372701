"""Causal construction of a temporal network's input from one row of observations per second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..processing.timelines import forward_fill_phases
from ..processing.trailing_mean import TrailingMean


def encode_annotations(
    phases: np.ndarray, phase_count: int, tools: np.ndarray | None
) -> np.ndarray:
    """Encode labels as a replacement for a CNN's features.

    Args:
        phases: Phase indices, shape [T]. Unlabeled seconds are forward-filled.
        phase_count: The number of phases.
        tools: Tool presence, shape [T, tools], or None.

    Returns:
        One-hot phases followed by the tools, as float32 of shape [T, phases + tools].
    """
    one_hot = forward_fill_phases(phases)[:, None] == np.arange(phase_count)
    return (one_hot if tools is None else np.hstack([one_hot, tools])).astype(np.float32)


@dataclass(frozen=True)
class InputSpec:
    """The settings from which a temporal network's input is built."""

    stride_s: int
    """The network's step size. Seconds t, t + stride, ... share one state."""
    unit_s: float
    """The median training duration. Times are divided by it, so no time scale is hard-coded."""
    clock: bool
    """Whether to append the elapsed time."""
    totals: bool
    """Whether to append each column's cumulative sum. Meant for annotations and probabilities."""
    means_s: list[int] | None = None
    """The windows of trailing means to append, in addition to the mean over the stride."""
    facts: int = 0
    """The number of covariate inputs to append. They are constant over time."""

    @property
    def windows_s(self) -> list[int]:
        """The windows of all trailing means."""
        stride_windows_s = [self.stride_s] if self.stride_s > 1 else []
        return stride_windows_s + (self.means_s or [])

    def compute_input_width(self, column_count: int) -> int:
        """Compute the network's input width for observations with `column_count` columns."""
        inputs_per_column = 1 + len(self.windows_s) + (1 if self.totals else 0)
        elapsed_time_width = 2 if self.clock else 0
        return column_count * inputs_per_column + elapsed_time_width + self.facts


class InputBuilder:
    """A stateful builder of the network inputs of one surgery.

    Args:
        spec: The inputs to build.
        encoded_covariates: One array of inputs per covariate, if `spec` has any.
    """

    def __init__(self, spec: InputSpec, encoded_covariates: Sequence[np.ndarray] = ()) -> None:
        self.spec = spec
        self.covariate_inputs = np.concatenate([[], *encoded_covariates])
        self.trailing_means = [TrailingMean(window_s) for window_s in spec.windows_s]
        self.elapsed_s = 0
        self.cumulative_sum: np.ndarray | float = 0.0

    def build_inputs(self, rows: np.ndarray, selection: slice = slice(None)) -> np.ndarray:
        """Build the network inputs for the next n seconds.

        Args:
            rows: The observations, as float32 of shape [n, columns].
            selection: The rows to return, all by default. Training needs only one per stride.

        Returns:
            The inputs, shape [selected rows, width].
        """
        spec = self.spec
        blocks = [
            rows[selection],
            *(mean.smooth_rows(rows, selection) for mean in self.trailing_means),
        ]
        if spec.totals:
            totals = self.cumulative_sum + np.cumsum(rows, axis=0, dtype=np.float64)
            self.cumulative_sum = totals[-1]
            blocks.append(_compress_time_scale(totals[selection] / spec.unit_s))
        if spec.clock:
            elapsed = (self.elapsed_s + np.arange(len(rows))[selection, None]) / spec.unit_s
            blocks += [elapsed, _compress_time_scale(elapsed)]
        if spec.facts:
            blocks.append(np.broadcast_to(self.covariate_inputs, (len(blocks[0]), spec.facts)))
        self.elapsed_s += len(rows)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1, dtype=np.float32)


def _compress_time_scale(time: np.ndarray) -> np.ndarray:
    """Map times logarithmically to about [0, 2], keeping the sign of negative feature sums."""
    return np.sign(time) * np.log1p(20 * np.abs(time)) / 2
