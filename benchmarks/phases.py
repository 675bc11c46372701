"""Benchmarks of phase model training."""

import contextlib
import io
import shutil

import numpy as np

from harness import format_duration
from lapsight.experiments import run

GENERATED_FEATURE_WIDTH = 2048


def _measure_training_s(recipe, root, run_directory):
    """Return the total seconds of one fold's training stages, including probe and decoder."""
    settings = {"data.root": root, "data.inputs": "features", "split.file": root / "folds.csv"}
    settings |= {
        "data.cache": run_directory.parent / "cache",
        "run.dir": run_directory,
        "run.folds": [0],
    }
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        run(recipe, settings | {"wandb.mode": "disabled"})
    stages = [*run_directory.glob("stages/probe-*"), *run_directory.glob("stages/phase-*")]
    return sum(
        (stage / "done.json").stat().st_mtime - (stage / "started.json").stat().st_mtime
        for stage in stages
    )


def benchmark_phase_training(data_directory, temp_directory):
    """Time training on real features, and on a wide random projection of them plus noise."""
    real_root = data_directory / "cholec80-framewise"
    generated_root = shutil.copytree(
        real_root, temp_directory / "wide", copy_function=shutil.copyfile
    )
    rng = np.random.default_rng(0)
    projection = rng.standard_normal((7, GENERATED_FEATURE_WIDTH), np.float32)
    for path in generated_root.glob("features/*.npy"):
        rows = np.load(path).astype(np.float32) @ projection
        np.save(path, rows + 3 * rng.standard_normal(rows.shape, np.float32))
    _measure_training_s("phase", real_root, temp_directory / "warm-up")
    for name, root in (
        ("a real CNN's 7 outputs", real_root),
        (f"{GENERATED_FEATURE_WIDTH:,} generated features", generated_root),
    ):
        baseline_s, lapsight_s = (
            _measure_training_s(recipe, root, temp_directory / f"{root.name}-{recipe}")
            for recipe in ("phase-tecno", "phase")
        )
        speedup = f"{baseline_s / lapsight_s:.1f}x"
        cells = [format_duration(baseline_s), format_duration(lapsight_s), speedup, "2x", ""]
        print(f"| a `phase` fit on {name} | `phase-tecno` | {' | '.join(cells)} |", flush=True)
