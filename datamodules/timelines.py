"""A surgery as a sequence of input rows and phase labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np

from ..core.errors import UserError
from ..core.records import find_phase_boundaries_s

MEMORY_MAP_THRESHOLD_BYTES = 2**20


@dataclass(frozen=True)
class Timeline:
    """A surgery as a row of observations and a phase for each second."""

    rows: np.ndarray | Path | None
    """Shape [T, columns], or the path of a .npy file of them. None for a label-only surgery."""
    phases: np.ndarray
    member_mask: np.ndarray
    """For each ensemble member, whether it uses this surgery in this subset."""
    name: str = ""
    covariates: Sequence[np.ndarray] = ()
    """The encoded inputs of each covariate."""
    presence: np.ndarray | None = None
    """Whether each anticipated event is present, shape [T, events]."""

    def read_rows(self) -> np.ndarray:
        return self._in_memory_rows if self._in_memory_rows is not None else self._map_rows_file()

    @cached_property
    def _in_memory_rows(self) -> np.ndarray | None:
        """The rows, unless the file is large. Reopening a small file would dominate load time."""
        if not isinstance(self.rows, Path):
            return self.rows
        if self.rows.stat().st_size < MEMORY_MAP_THRESHOLD_BYTES:
            return np.array(self._map_rows_file())
        return None

    def _map_rows_file(self) -> np.ndarray:
        rows = np.load(cast(Path, self.rows), mmap_mode="c")
        if rows.ndim != 2 or len(rows) != len(self.phases) or rows.dtype != np.float32:
            raise UserError(
                f"{self.rows}: is {rows.dtype} {list(rows.shape)}. Save float32 "
                f"[{len(self.phases)} seconds, width]."
            )
        return rows

    @cached_property
    def phase_runs(self) -> list[tuple[int, slice]]:
        """The phase and the range of seconds of each run of equal labels, in order."""
        boundaries_s = find_phase_boundaries_s(self.phases)
        return [
            (int(self.phases[start]), slice(start, end)) for start, end in pairwise(boundaries_s)
        ]
