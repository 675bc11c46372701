"""The transfer of a batch from a loader worker to the main process."""

import pickle
import shutil
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from ..core.batches import Batch

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
MIN_FREE_BYTES = 256 * 2**20
"""Below this, shared memory is reserved for semaphores and NCCL. Docker's default is 64 MB."""


class _PickledBatch:
    """A wrapper that is sent through the worker's pipe, and unpickles as the batch itself."""

    def __init__(self, batch: Batch) -> None:
        self.pickled_bytes = pickle.dumps(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled_bytes,)


def prepare_for_transport(batch: Any) -> Any:
    """Copy a worker's `batch` to shared memory, or serialize it if there is too little of that.

    Otherwise the queue's feeder thread would allocate the memory, and on failure drop the batch,
    for which the loader then waits forever.
    """
    if get_worker_info() is None:
        return batch
    if (
        SHARED_MEMORY_DIRECTORY.is_dir()
        and shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free < MIN_FREE_BYTES
    ):
        return _PickledBatch(batch)
    try:
        return batch.share_memory()
    except RuntimeError:  # other workers have exhausted the shared memory
        return _PickledBatch(batch)
