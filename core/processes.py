"""Pools of worker processes, for work that threads would serialize on the GIL."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any

from .errors import RunError
from .malloc_tuning import configure_malloc
from .progress import console

_START_LOCK = threading.Lock()


class _Process(SpawnProcess):
    """A process that does not import the user's script, which may lack a `__main__` guard."""

    def start(self) -> None:
        with _START_LOCK:
            main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                super().start()
            finally:
                sys.modules["__main__"] = main_module


class _Context(SpawnContext):
    """A context that lists its processes."""

    def __init__(self) -> None:
        self.processes: list[_Process] = []

    def Process(self, **options: Any) -> _Process:  # pyright: ignore
        self.processes.append(_Process(**options))
        return self.processes[-1]


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialize_worker(environments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environments.get())
    console.quiet = True
    configure_malloc()


@contextmanager
def open_process_pool(environments: Sequence[Mapping[str, str]]) -> Generator[ProcessPoolExecutor]:
    """Yield a pool whose workers start on demand. Leaving the block sends them SIGTERM, and waits.

    Args:
        environments: For each worker, the environment variables to set.
    """
    context = _Context()
    queue = context.SimpleQueue()
    for environment in environments:
        queue.put(dict(environment))
    pool = ProcessPoolExecutor(len(environments), context, _initialize_worker, (queue,))
    try:
        yield pool
    except BrokenProcessPool:
        raise RunError("A worker process was killed, perhaps for lack of memory.") from None
    finally:
        for worker in filter(_Process.is_alive, context.processes):
            worker.terminate()
        pool.shutdown(cancel_futures=True)
