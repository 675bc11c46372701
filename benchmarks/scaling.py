"""Time and peak memory of whole commands, on generated inputs of two sizes, ten times apart.

python benchmarks/scaling.py [GROUP ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from harness import describe_hardware, format_duration, track_peak_memory
from lapsight.core.files import write_csv
from lapsight.experiments.pipeline.launch import build_cli_command
from lapsight.sources.surgeries.cholec80 import PHASES
from lapsight.sources.synthetic.cholec80 import sample_timeline


def measure_command(title, *arguments):
    environment = os.environ | {
        "WANDB_MODE": "disabled",
        "XDG_CACHE_HOME": str(Path.cwd() / "cache"),
    }
    with track_peak_memory() as peak:
        start = time.perf_counter()
        subprocess.run(
            build_cli_command(*arguments), check=True, stdout=subprocess.DEVNULL, env=environment
        )
        seconds = time.perf_counter() - start
    print(f"| {title} | {format_duration(seconds)} | {peak[0]:.0f} |", flush=True)


def _write_phase_labels(count, typical_duration_s, frame_step):
    rng = np.random.default_rng(0)
    for index in range(count):
        phases = np.array(PHASES)[sample_timeline(rng, typical_duration_s)[:86_000]].repeat(
            25 // frame_step
        )
        columns = {"Frame": np.arange(len(phases)) * frame_step, "Phase": phases}
        write_csv(Path(f"data/phase_annotations/video{index:03}-phase.txt"), columns)


def _measure_duration_commands(description):
    measure_command(
        f"`run rsd-baselines`, {description}",
        "run",
        "rsd-baselines",
        "data.root=data",
        "run.dir=run",
    )
    measure_command(
        f"`score rsd`, {description}",
        "score",
        "rsd",
        "--truth=data",
        "--pred=run/predictions/phase-gt-mean",
    )
    measure_command(
        f"`score phases`, {description}",
        "score",
        "phases",
        "--truth=data",
        "--pred=data/phase_annotations",
    )


def benchmark_surgery_count(scale):
    _write_phase_labels(80 * scale, 2200, 25)
    _measure_duration_commands(f"{80 * scale} surgeries")
    measure_command(f"`compare`, {80 * scale} surgeries", "compare", "run", "run")


def benchmark_surgery_duration(scale):
    _write_phase_labels(8, 3600 * scale, 1)
    _measure_duration_commands(f"8 surgeries of about {scale} h, 25 fps labels")


def benchmark_image_count(scale):
    """Time commands on 32 x 32 images of 100 surgeries (5 for testing), with 50 training steps."""
    count = 13_000 * scale
    rng = np.random.default_rng(0)
    for subdirectory in ("images", "masks"):
        Path("data", subdirectory).mkdir(parents=True)
    Image.fromarray(np.tri(32, dtype=np.uint8)).save("mask.png")
    mask = Path("mask.png").read_bytes()
    for index in range(count):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            f"data/images/{index}.jpg"
        )
        Path(f"data/masks/{index}.png").write_bytes(mask)
    surgery = np.arange(count) % 100
    split = np.array(["test"] * 5 + ["val"] + ["train"] * 94)[surgery]
    write_csv(Path("data/frames.csv"), {"frame": range(count), "surgery": surgery, "split": split})
    write_csv(Path("data/classes.csv"), {"value": [1], "name": ["organ"]})
    settings = ["anatomy-realtime", "data.root=data", "data.size=[32,32]", "model.pretrained=false"]
    measure_command(f"`prepare`, {count:,} images", "prepare", *settings)
    measure_command(
        f"`run`, 50 steps, {count:,} images",
        "run",
        *settings,
        "trainer.max_steps=50",
        "run.dir=run",
    )
    measure_command(
        f"`score masks`, {count:,} images", "score", "masks", "--truth=data", "--pred=run"
    )


GROUPS = {
    "surgeries": benchmark_surgery_count,
    "hours": benchmark_surgery_duration,
    "images": benchmark_image_count,
}

if __name__ == "__main__":
    print(f"{describe_hardware()}\n\n| Command | Time | Peak MiB |\n|---|--:|--:|")
    selected_names = sys.argv[1:] or GROUPS
    for name, run_benchmark in GROUPS.items():
        if name not in selected_names:
            continue
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as temp_directory:
                os.chdir(temp_directory)
                run_benchmark(scale)
