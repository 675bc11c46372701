"""Interleaved timing, peak memory tracking and table output."""

import gc
import os
import platform
import statistics
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil


def describe_hardware():
    cpuinfo_path = Path("/proc/cpuinfo")
    model_lines = (
        [line for line in cpuinfo_path.read_text().splitlines() if "model name" in line]
        if cpuinfo_path.exists()
        else []
    )
    cpu = model_lines[0].partition(": ")[2] if model_lines else platform.processor()
    return f"{cpu}, {os.cpu_count()} cores, {psutil.virtual_memory().total >> 30} GiB"


def _measure_rss_bytes():
    current_process = psutil.Process()
    total = 0
    for process in (current_process, *current_process.children(recursive=True)):
        try:
            total += process.memory_info().rss
        except psutil.Error:
            continue
    return total


@contextmanager
def track_peak_memory(interval_s=0.02):
    """Track the peak RSS increase of this process and its children, polling every `interval_s`.

    Yields a one-element list that holds the increase in MiB once the block exits.
    """
    gc.collect()
    initial_rss_bytes = _measure_rss_bytes()
    peak = [0.0]
    stop_event = threading.Event()

    def poll_memory():
        while not stop_event.wait(interval_s):
            peak[0] = max(peak[0], (_measure_rss_bytes() - initial_rss_bytes) / 2**20)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    yield peak
    stop_event.set()
    thread.join()


def time_interleaved(candidates, round_count=5, repeats=None):
    """Time several functions in alternation, after a warm-up call that measures memory.

    Args:
        candidates: Functions without arguments, by name.
        round_count: Number of rounds, each of which calls every function.
        repeats: Calls per round, by name. The default is 1.

    Returns:
        The median seconds and the peak MiB of each function, by name.
    """
    peak_mib = {}
    times_s = {name: [] for name in candidates}
    for name, function in candidates.items():
        with track_peak_memory() as peak:
            function()
        peak_mib[name] = peak[0]
    for _ in range(round_count):
        for name, function in candidates.items():
            for _ in range((repeats or {}).get(name, 1)):
                start = time.perf_counter()
                function()
                times_s[name].append(time.perf_counter() - start)
    return {name: (statistics.median(times_s[name]), peak_mib[name]) for name in candidates}


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def print_header():
    print(f"{describe_hardware()}\n")
    print("| Work | Baseline | Theirs | Ours | Ratio | Target | Peak MiB, theirs / ours |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)


def print_row(title, baseline_label, baseline_measurement, measurement, target_speedup):
    """Print a table row that compares two (seconds, peak MiB) measurements."""
    baseline_s, baseline_mib = baseline_measurement
    seconds, peak_mib = measurement
    cells = [
        title,
        baseline_label,
        format_duration(baseline_s),
        format_duration(seconds),
        f"{baseline_s / seconds:.1f}x",
        f"{target_speedup}x",
        f"{baseline_mib:.0f} / {peak_mib:.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
