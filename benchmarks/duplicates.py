"""The cost of duplicate detection on generated videos, at two sizes that differ by a factor of 10.

python benchmarks/duplicates.py [detector] [command]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from scipy.fft import idctn
from scipy.signal import lfilter

from harness import describe_hardware, format_duration, track_peak_memory
from lapsight.sources.deduplication.duplicates import find_duplicates
from lapsight.sources.deduplication.fingerprint import SurgeryFingerprint
from lapsight.sources.io.perceptual_hash import encode_thumbnails
from scaling import measure_command

VIDEO_COUNTS = (1000, 10_000)
DURATION_S = 2000
COPY_COUNT = 10


def generate_thumbnails(rng, duration_s):
    """Generate thumbnails that drift in time, with most variance at low spatial frequencies."""
    coefficients = lfilter([0.3], [1, -0.95], rng.normal(size=(duration_s, 72)), axis=0)
    amplitudes = 200 / (1 + np.add.outer(np.arange(8), np.arange(8))) ** 1.5
    luma = idctn(coefficients[:, :64].reshape(-1, 8, 8) * amplitudes, axes=(1, 2), norm="ortho")
    cells = np.hstack([luma.reshape(-1, 64), 3 * coefficients[:, 64:]])
    return (128 + cells).clip(0, 255).astype(np.uint8)


def time_detector(video_count):
    """Time the search alone, on surgeries of real length, among which some are trimmed copies."""
    rng = np.random.default_rng(0)
    fingerprints = []
    for index in range(video_count - COPY_COUNT):
        thumbnails = generate_thumbnails(rng, DURATION_S)
        versions = {f"op{index}": thumbnails}
        if index < COPY_COUNT:  # sampled half a second later
            versions[f"x{index}"] = thumbnails[300:-1] // 2 + thumbnails[301:] // 2
        fingerprints += [
            SurgeryFingerprint(name, thumbnails=encode_thumbnails([cells.tobytes()]))
            for name, cells in versions.items()
        ]
    for state in ("first", "cached"):
        with track_peak_memory(interval_s=0.25) as peak:
            start = time.perf_counter()
            duplicates = find_duplicates(fingerprints, cache=Path("cache"))
            seconds = time.perf_counter() - start
        assert {(duplicate.first.name, duplicate.second.name) for duplicate in duplicates} == {
            (f"x{index}", f"op{index}") for index in range(COPY_COUNT)
        }
        title = f"The detector, {video_count:,} videos of {DURATION_S:,} s, {state}"
        print(f"| {title} | {format_duration(seconds)} | {peak[0]:.0f} |", flush=True)


def time_command(video_count):
    """Time all of `prepare` on short videos whose frames are cached, before and after a search."""
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for index in range(video_count):
        with av.open(f"data/op{index}.avi", "w") as container:
            stream = container.add_stream("mpeg4", 1, width=32, height=32)
            for cells in generate_thumbnails(rng, 40)[-rng.integers(10, 30) :]:
                luma = cells[:64].reshape(8, 8).repeat(4, 0).repeat(4, 1)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(luma, "gray")))
            container.mux(stream.encode(None))
    command = ["prepare", "rsd", "data.root=data", "data.size=[32,32]", "model.pretrained=false"]
    measure_command(f"`prepare`, {video_count:,} videos, empty cache", *command)
    for cache_file in Path("cache").rglob("duplicates-*/pack"):
        cache_file.unlink()
    measure_command(f"`prepare`, {video_count:,} videos, frames cached", *command)
    measure_command(f"`prepare`, {video_count:,} videos, search cached too", *command)


if __name__ == "__main__":
    print(f"{describe_hardware()}\n\n| Work | Time | Peak MiB |\n|---|--:|--:|")
    groups = {"detector": time_detector, "command": time_command}
    for name in sys.argv[1:] or groups:
        for count in VIDEO_COUNTS:
            with tempfile.TemporaryDirectory() as temp_directory:
                os.chdir(temp_directory)
                groups[name](count)
