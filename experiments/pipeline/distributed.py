"""Coordination of ranks. All run the same loop, and rank 0 broadcasts its decisions."""

import atexit
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, cast

from ...core.errors import RunError, SignalInterrupt, UserError
from ...core.progress import console
from ..config.trainer import TrainerConfig
from .devices import check_device_works, select_rank_device
from .failure_monitor import FailureMonitor
from .launch import exit_on_parent_death, is_launched
from .process_group import init_process_group

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""Long enough for one rank to decode or wait for a lock. `FailureMonitor` detects failures."""


@dataclass
class DistributedContext:
    """The rank of this process, and the collective operations of its job."""

    trainer: TrainerConfig
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    group: Any = None
    """The Gloo group for control messages. Gradients use the default group."""

    @staticmethod
    def from_environment(trainer: TrainerConfig) -> DistributedContext:
        """Create the context from the launcher's variables, and initialize its process groups.

        Raises:
            UserError: If `trainer.num_nodes` or `trainer.devices` conflicts with the launcher.
        """
        context = DistributedContext(trainer)
        if is_launched():
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            context = DistributedContext(trainer, *(int(os.environ[name]) for name in names))
            exit_on_parent_death()
        console.quiet = context.rank > 0
        node_count = context.world_size // context.local_world_size
        if trainer.num_nodes not in (None, node_count):
            raise UserError.from_setting(
                "trainer.num_nodes",
                trainer.num_nodes,
                f"the job has {node_count} node(s). Start it on each node with torchrun or srun.",
            )
        if is_launched() and trainer.devices not in (None, -1, 1, context.local_world_size):
            raise UserError.from_setting(
                "trainer.devices",
                trainer.devices,
                f"the launcher started {context.local_world_size} rank(s) on this node. Omit the "
                "setting, or match it with srun --ntasks-per-node or torchrun --nproc-per-node.",
            )
        if context.world_size > 1:
            import torch.distributed as dist

            backend = "gloo" if context.device == "cpu" else "nccl"
            if not dist.is_initialized():  # later runs in this process reuse the group
                init_process_group(backend, context.local_world_size)
                atexit.register(dist.destroy_process_group)
            context.group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        return context

    @contextmanager
    def run_job(self) -> Generator[None]:
        """Check the device and run the block. An exception on any rank terminates all ranks."""
        if self.world_size == 1:
            check_device_works(self.device)
            yield
            return
        import torch.distributed as dist

        monitor = FailureMonitor(self.rank, self.world_size)
        try:
            self.run_on_all_ranks(lambda: check_device_works(self.device))
            yield
            dist.barrier(self.group)
        except BaseException as error:
            # Destroying an NCCL group is collective, and would wait for ranks that have exited.
            atexit.unregister(dist.destroy_process_group)
            monitor.stop(error)
            # A peer's exit closes its connections, and makes the launcher send SIGTERM.
            if monitor.peer_failure and isinstance(error, RuntimeError | SignalInterrupt):
                raise monitor.peer_failure.to_exception() from None
            raise
        monitor.stop(None)
        dist.destroy_process_group(self.group)

    @cached_property
    def device(self) -> str:
        return select_rank_device(self.trainer, self.local_rank, self.local_world_size)

    def get_shard[Value](self, items: Sequence[Value]) -> Sequence[Value]:
        """Return this rank's round-robin shard of `items`."""
        return items[self.rank :: self.world_size]

    def gather_results[Value](self, function: Callable[[], Value]) -> list[Value]:
        """Call `function` on every rank and return the results in rank order.

        This is a collective operation: every rank must call it.

        Raises:
            UserError, RunError, OSError: On every rank, if `function` raises it on any rank, so
                that all exit with the same status.
        """
        if self.world_size == 1:
            return [function()]
        import torch.distributed as dist

        try:
            local_outcome = (function(), None)
        except (UserError, RunError, OSError) as error:
            local_outcome = (None, error)
        outcomes: list[Any] = [None] * self.world_size
        dist.all_gather_object(outcomes, local_outcome, self.group)
        for _, error in outcomes:
            if error is not None:
                raise error
        return [value for value, _ in outcomes]

    def map_shards[Item, Value](
        self, function: Callable[[Sequence[Item]], Sequence[Value]], items: Sequence[Item]
    ) -> list[Value]:
        """Call `function` with each rank's shard, and return its values in the order of `items`.

        This is a collective operation: every rank must call it.
        """
        shards = self.gather_results(lambda: function(self.get_shard(items)))
        return [shards[index % len(shards)][index // len(shards)] for index in range(len(items))]

    def run_on_all_ranks(self, function: Callable[[], None]) -> None:
        """Call `function`, which must use no collectives, on every rank and wait for all ranks."""
        self.gather_results(function)

    def run_on_rank_zero[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0 and broadcast its result or error. All ranks must call this."""
        return cast(Value, self.gather_results(function if self.rank == 0 else lambda: None)[0])
