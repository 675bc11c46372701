"""Latency per step and memory use over a 10-hour stream of random features.

python benchmarks/stream.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from harness import describe_hardware
from untrained import create_duration_model, export_and_load_bundle

if __name__ == "__main__":
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temp_directory:
        for method in ("time-lstm", "forecast"):
            predictor = export_and_load_bundle(
                create_duration_model(Path(temp_directory), "resnet18", method)
            )
            rows = np.random.default_rng(0).random((3600, 1, 512 + 7), np.float32)
            for hour in range(1, 11):
                start = time.perf_counter()
                for row in rows:
                    predictor.push_features(row)
                step_ms = (time.perf_counter() - start) / 3.6
                rss_bytes = psutil.Process().memory_info().rss
                print(
                    f"{method}, hour {hour:2}: {step_ms:.3f} ms a step, {rss_bytes / 2**20:.1f} MiB"
                )
