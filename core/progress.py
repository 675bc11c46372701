"""The console and progress reporting on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import rich.progress
from rich.console import Console

LOG_INTERVAL_S = 30
SPEED_ESTIMATE_PERIOD_S = 600

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Progress:
    """A thread-safe progress reporter with an estimate of the remaining time.

    A terminal shows a bar. Other outputs, such as a cluster's log, get a status line at most
    every `LOG_INTERVAL_S` seconds.

    Args:
        title: The label of the bar.
        total: The total item count.
        unit: The plural noun for the items, such as `frames`.
        completed: The number of items that are already complete.
    """

    def __init__(self, title: str, total: int, unit: str, completed: int = 0) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn(f"{{task.completed:,}} of {{task.total:,}} {unit}"),
            rich.progress.TimeRemainingColumn(),
            console=console,
            speed_estimate_period=SPEED_ESTIMATE_PERIOD_S,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # then results are printed above the bar
            disable=not console.is_terminal,
        )
        self._bar.add_task(title, total=total, completed=completed)
        self._task = self._bar.tasks[0]
        self._total = total
        self._unit = unit
        self._last_print_time_s = time.monotonic()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def set_title(self, title: str) -> None:
        self._bar.update(self._task.id, description=title)

    def advance(self, count: int = 1) -> None:
        with self._lock:
            self._bar.advance(self._task.id, count)
            if self._bar.disable and time.monotonic() - self._last_print_time_s >= LOG_INTERVAL_S:
                self._last_print_time_s = time.monotonic()
                console.print(self._format_status_line())

    def track_items[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield each item, and advance by one after the caller has processed it."""
        for item in items:
            yield item
            self.advance()

    @contextmanager
    def track_subtask(self, count: int) -> Generator[Callable[[int], None]]:
        """Yield an `advance` function for a subtask of `count` items.

        Items that the block does not advance are subtracted from the total, so that cache hits
        do not inflate the speed estimate.
        """
        remaining_count = count

        def advance(completed_count: int) -> None:
            nonlocal remaining_count
            remaining_count -= completed_count
            self.advance(completed_count)

        try:
            yield advance
        finally:
            with self._lock:
                self._total = max(self._total - remaining_count, int(self._task.completed))
                self._bar.update(self._task.id, total=self._total)

    def _format_status_line(self) -> str:
        task = self._task
        line = f"{task.description}: {task.completed:,} of {self._total:,} {self._unit}"
        remaining_s = task.time_remaining
        if remaining_s is None:
            return line
        remaining_text = (
            f"{remaining_s:.0f} s" if remaining_s < 120 else f"{remaining_s / 60:.0f} min"
        )
        return f"{line}, {remaining_text} left"
