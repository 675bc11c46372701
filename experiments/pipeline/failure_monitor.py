"""Failure detection that terminates every rank of a job soon after one fails or dies.

A rank that waits in an NCCL collective does not detect that a peer has exited, and does not run
signal handlers. So each rank exchanges heartbeats with the others on a thread.
"""

import sys
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ...core.errors import RunError, SignalInterrupt, UserError, format_exception
from .launch import exit_immediately

HEARTBEAT_INTERVAL_S = 1.0
HEARTBEAT_TIMEOUT = timedelta(minutes=10)
"""Detects a node that loses power. A dead process's connection closes immediately."""
GRACE_PERIOD_S = 15.0
"""Time for a rank to detect a peer's failure by itself and shut down cleanly."""
REPORT_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class RankFailure:
    """The message and exit status of a failed rank."""

    message: str
    exit_status: int = 1

    @staticmethod
    def from_exception(error: BaseException, rank: int) -> RankFailure:
        if isinstance(error, SignalInterrupt):
            return RankFailure(f"Rank {rank} was stopped by a signal.", error.exit_status)
        is_expected = isinstance(error, UserError | RunError)
        message = f"Rank {rank} failed: {error if is_expected else format_exception(error)}"
        return RankFailure(message, 2 if isinstance(error, UserError) else 1)

    def to_exception(self) -> BaseException:
        if self.exit_status > 128:
            return SignalInterrupt(self.exit_status - 128)
        return (UserError if self.exit_status == 2 else RunError)(self.message)


class FailureMonitor:
    """A watchdog that exits if a peer fails and `stop` is not called within `GRACE_PERIOD_S`.

    Creating it is a collective operation.

    Attributes:
        peer_failure: The failure of a rank that failed before this one, or None.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        import torch.distributed as dist

        self.peer_failure: RankFailure | None = None
        self._rank = rank
        self._world_size = world_size
        self._group: Any = dist.new_group(backend="gloo", timeout=HEARTBEAT_TIMEOUT)
        self._local_failure: RankFailure | None = None
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._monitor_ranks, daemon=True)
        self._thread.start()

    def _wait_for_failure(self) -> RankFailure | None:
        """Exchange heartbeats until all ranks have stopped or one has failed."""
        import torch.distributed as dist

        while True:
            is_stopped = self._is_stopped.wait(HEARTBEAT_INTERVAL_S)
            heartbeats: list[Any] = [None] * self._world_size
            try:
                dist.all_gather_object(heartbeats, (is_stopped, self._local_failure), self._group)
            except RuntimeError:
                return RankFailure("Another rank has died. See its output or system log.")
            if failures := [failure for _, failure in heartbeats if failure]:
                _, local_failure = heartbeats[self._rank]
                return None if local_failure else failures[0]
            if all(is_stopped for is_stopped, _ in heartbeats):
                return None

    def _monitor_ranks(self) -> None:
        self.peer_failure = self._wait_for_failure()
        # An error that all ranks raise together also stops this monitor, and is printed once.
        if self.peer_failure is None or self._is_stopped.wait(HEARTBEAT_INTERVAL_S / 2):
            return
        print(self.peer_failure.message, file=sys.stderr, flush=True)
        if not self._is_stopped.wait(GRACE_PERIOD_S):
            exit_immediately(self.peer_failure.exit_status)

    def stop(self, error: BaseException | None) -> None:
        """Notify the other ranks that this one has finished, or has failed with `error`."""
        import torch.distributed as dist

        self._local_failure = error and RankFailure.from_exception(error, self._rank)
        self._is_stopped.set()
        self._thread.join(REPORT_TIMEOUT_S if error else None)
        if error is None and self.peer_failure is None:
            dist.destroy_process_group(self._group)
