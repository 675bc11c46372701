"""CPU core counts, and parallel maps on thread pools."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from .errors import Problems
from .progress import Progress

cancel_event = threading.Event()
"""Set when `map_threaded` is interrupted. Long jobs poll it, so that Ctrl-C exits promptly."""
_core_limit = 0


def count_usable_cores() -> int:
    """Count the cores that this process may use. Under SLURM, the machine may have more."""
    return _core_limit or os.process_cpu_count() or 1


def limit_usable_cores(count: int) -> None:
    """Size this process's thread pools for `count` cores, as it shares the machine with others."""
    global _core_limit
    _core_limit = count


def count_cores_per_rank(local_world_size: int) -> int:
    """Count the cores of one of this machine's `local_world_size` ranks.

    `srun` has already divided the cores among its tasks. Under torchrun every rank sees them all.
    """
    env = os.environ
    task_cores = min(
        count_usable_cores(), int(env.get("SLURM_CPUS_PER_TASK") or count_usable_cores())
    )
    local_tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1)) // int(env.get("SLURM_STEP_NUM_NODES", 1))
    return task_cores // max(1, local_world_size // local_tasks)


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], errors: Problems
) -> list[Result | None]:
    """Apply `function` to every item, on one thread per core.

    Args:
        function: Called with each item.
        items: The inputs.
        errors: Collects each `UserError` that `function` raises.

    Returns:
        The results in the order of `items`, with None for an item that raised `UserError`.
    """

    def call_collecting_errors(item: Item) -> Result | None:
        with errors.collect():
            return function(item)

    cancel_event.clear()
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        try:
            return list(pool.map(call_collecting_errors, items))
        except BaseException:
            cancel_event.set()
            raise


def imap_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most `2 * worker_count` items in flight.

    With one worker, `function` runs in the calling thread and nothing is read ahead.
    """
    if worker_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, items, buffersize=2 * worker_count)


def map_with_progress[Item, Result](
    title: str,
    unit: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    errors: Problems,
) -> list[Result | None]:
    """Run `map_threaded` and report its progress.

    Args:
        title: The label of the progress bar.
        unit: The plural noun for the items, such as `images`.
        function: Called with each item.
        items: The inputs.
        errors: Collects each `UserError` that `function` raises.
    """
    with Progress(title, len(items), unit) as progress:

        def call_and_advance(item: Item) -> Result:
            try:
                return function(item)
            finally:
                progress.advance()

        return map_threaded(call_and_advance, items, errors)
