"""The thread count of temporal networks."""

import math
from collections.abc import Generator
from contextlib import contextmanager

from ...config.trainer import TrainerConfig

SMALL_NETWORK_BYTES = 800_000


def is_long_fit(trainer: TrainerConfig) -> bool:
    """Return whether a temporal network trains for long enough to amortize a process startup."""
    return trainer.max_steps is None and (trainer.max_epochs or math.inf) >= 20


@contextmanager
def limit_temporal_threads(weight_bytes: int) -> Generator[None]:
    """Use one thread for a small temporal network, which more would slow on a busy machine."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if weight_bytes < SMALL_NETWORK_BYTES else thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
