"""The rows of `<video>.anatomy.csv`: each structure's area and boxes in each frame."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from ..core.processes import open_process_pool
from ..processing.mask_results import AnatomyResult
from .runtimes import Runtime

type AnatomyRows = list[dict[str, object]]

MIN_WORKER_COUNT = 4
"""Fewer threads hardly contend for the GIL."""


def _build_rows(frames: Sequence[tuple[int, float, AnatomyResult]]) -> list[AnatomyRows]:
    return [
        [
            {
                "frame": index,
                "time_s": round(time_s, 3),
                "structure": structure,
                "area": round(area, 6),
                "boxes": json.dumps(boxes),
            }
            for (structure, area), boxes in zip(
                result.areas.items(), result.boxes.values(), strict=True
            )
        ]
        for index, time_s, result in frames
    ]


class AnatomyRowBuilder:
    """A thread-safe builder of rows, which uses worker processes to keep up with a GPU.

    Post-processing makes hundreds of small NumPy calls for a frame, which the GIL serializes.

    Args:
        runtime: That of the anatomy model, or None without one.
    """

    def __init__(self, runtime: Runtime | None) -> None:
        self._exit_stack = ExitStack()
        self._pool = None
        if runtime and runtime.device != "cpu" and runtime.worker_count >= MIN_WORKER_COUNT:
            environments = [{}] * runtime.worker_count
            self._pool = self._exit_stack.enter_context(open_process_pool(environments))

    def build_rows(self, frames: Sequence[tuple[int, float, AnatomyResult]]) -> list[AnatomyRows]:
        """Build the rows of each frame, given as its index, its time in seconds and its result."""
        return (
            self._pool.submit(_build_rows, frames).result() if self._pool else _build_rows(frames)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)
