"""Distribution of a directory's videos among the GPUs, with one process for each."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from typing import Any

from ..core.concurrency import count_usable_cores, limit_usable_cores
from ..core.devices import list_visible_gpus
from ..core.errors import Problems
from ..core.precision import AUTO
from ..core.processes import open_process_pool
from ..core.progress import Progress

_worker_objects: list[Any] = []
"""In a worker process, the result of `VideoDistributor.create_worker`."""


@dataclass(frozen=True)
class VideoDistributor:
    """A loop over videos, which uses every GPU if the user has chosen no device.

    Attributes:
        create_worker: Loads, in another process, a copy of the object that processes a video.
        device: The user's option.
    """

    create_worker: Callable[[], Any]
    device: str

    def _call_in_worker(self, method_name: str, arguments: Sequence[Any], core_count: int) -> None:
        try:
            if not _worker_objects:
                signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # closes the open outputs
                limit_usable_cores(core_count)
                _worker_objects.append(self.create_worker())
            getattr(_worker_objects[0], method_name)(*arguments)
        except SystemExit:  # the pool would catch it, and start the next video
            os._exit(1)

    def process_videos(
        self, method: Callable[..., None], calls: Sequence[Sequence[Any]], errors: Problems
    ) -> None:
        """Call the bound `method` with each of `calls`, and collect its errors in `errors`."""
        gpus = list_visible_gpus()[: len(calls)] if self.device == AUTO else []
        if len(gpus) < 2:
            for arguments in calls:
                with errors.collect():
                    method(*arguments)
            return
        core_count = max(1, count_usable_cores() // len(gpus))
        with (
            open_process_pool([{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus]) as pool,
            Progress(f"On {len(gpus)} GPUs", len(calls), "videos") as progress,
        ):
            futures = [
                pool.submit(self._call_in_worker, method.__name__, arguments, core_count)
                for arguments in calls
            ]
            for future in progress.track_items(as_completed(futures)):
                with errors.collect():
                    future.result()
