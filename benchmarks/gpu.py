"""The recipes on a GPU, beside plain scripts. It is sized for eight minutes on an H100.

    LAPSIGHT_DATA=... python benchmarks/gpu.py DIRECTORY [--tiny] [GROUP ...]

DIRECTORY keeps the inputs and the models. These train from random weights, so nothing is
downloaded. `--tiny` only checks that the benchmark runs, also on a CPU.
"""

import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import describe_hardware
from lapsight.core.devices import is_gpu_present
from lapsight.core.manifest import Manifest, SavedModel
from lapsight.experiments.loading import load_config
from workspace import Workspace

EPOCH_COUNT = 4
DEVICE = "cuda" if is_gpu_present() else "cpu"


@dataclass(frozen=True)
class Sizes:
    """How much work each row has."""

    image_size: tuple[int, int] = (512, 640)
    train_image_count: int = 1200
    clip_frame_count: int = 800
    clip_count: int = 20
    plain_clip_count: int = 5
    surgery_count: int = 40
    encoder: str | None = None
    """Replaces the recipes' encoders."""

    def get_encoder(self, recipe):
        return self.encoder or load_config(recipe).model.encoder.partition(".")[0]


TINY = Sizes((64, 64), 12, 2, 2, 1, 1, "test_resnet")


def print_row(title, unit, plain_rate, rate, note):
    comparison = [f"{plain_rate:.0f}", f"{rate / plain_rate:.1f}x"] if plain_rate else ["", ""]
    cells = [title, unit, comparison[0], f"{rate:.0f}", comparison[1], note]
    print(f"| {' | '.join(cells)} |", flush=True)


def time_plain_script(workspace, sizes, command, recipe, *arguments):
    encoder = sizes.get_encoder(recipe)
    weights = workspace.output_directory / f"plain-{recipe}.pt"
    script = Path(__file__).absolute().with_name("plain_gpu.py")
    return workspace.time_process(
        [sys.executable, script, command, encoder, *sizes.image_size, weights, *arguments]
    )


def read_epoch_times(path):
    """Return the first epoch's seconds, the median of the middle ones, and the peak GPU MiB."""
    times_s, peak_mib = np.loadtxt(path).T
    path.unlink()
    durations_s = np.diff(times_s)
    return durations_s[0], np.median(durations_s[1:-1]), peak_mib.max()


def benchmark_training(workspace, sizes, recipe):
    """Time epochs with their validation. These fits are too short to be compiled by default."""
    data = workspace.get_or_create_repeated_dataset(sizes.train_image_count)
    times_path = workspace.output_directory / "times.txt"
    times_path.unlink(missing_ok=True)
    time_plain_script(workspace, sizes, "train", recipe, data, EPOCH_COUNT, times_path)
    _, plain_s, plain_mib = read_epoch_times(times_path)
    shutil.rmtree(workspace.output_directory / recipe, ignore_errors=True)
    workspace.get_or_train_run(
        recipe,
        recipe,
        f"data.root={data}",
        f"data.size={list(sizes.image_size)}",
        f"model.encoder={sizes.get_encoder(recipe)}",
        f"trainer.max_epochs={EPOCH_COUNT}",
        f"model.compile={str(DEVICE == 'cuda').lower()}",
        *("model.pretrained=false", "model.norm=frozen"),  # the layers of a pretrained encoder
        *("callbacks.timer=epoch_timer:EpochTimer", f"callbacks.timer.args.path={times_path}"),
    )
    first_s, epoch_s, peak_mib = read_epoch_times(times_path)
    note = f"first epoch {first_s:.0f} s; GPU MiB {plain_mib:.0f} / {peak_mib:.0f}"
    count = sizes.train_image_count
    print_row(f"An epoch of `{recipe}`", "images/s", count / plain_s, count / epoch_s, note)


def benchmark_video_prediction(workspace, sizes):
    """Time whole commands, with the models of the group `anatomy`."""
    run = workspace.output_directory / "anatomy"
    clip = workspace.get_or_create_hd_clip(sizes.clip_frame_count)
    few, many = (
        workspace.replicate_files([clip], count)
        for count in (sizes.plain_clip_count, sizes.clip_count)
    )
    precision = Manifest.load(run / "models/fold0").precision
    for clips in (few, many):
        frame_count = sizes.clip_frame_count * len(list(clips.iterdir()))
        plain_s, plain_mib = time_plain_script(workspace, sizes, "predict", "anatomy", clips, "OUT")
        seconds, peak_mib = workspace.time_cli("predict", run, clips, "--out=OUT")
        note = f"{precision}; host MiB {plain_mib:.0f} / {peak_mib:.0f}"
        title = f"`predict`, `anatomy`, {frame_count:,} frames of 1080p"
        print_row(title, "frames/s", frame_count / plain_s, frame_count / seconds, note)


def benchmark_feature_extraction(workspace, sizes):
    """Time the feature stage on cached frames, from loading the network to the last file."""
    import torch

    from lapsight.core.precision import BFLOAT16, FLOAT32
    from lapsight.datamodules.base import resolve_worker_count
    from lapsight.experiments.tasks.networks.features import FeatureExtractor
    from lapsight.inference.runtimes import Runtime
    from lapsight.sources.base import Request
    from lapsight.sources.cache.frames import CachedFrames, cache_frames
    from lapsight.sources.formats import read_surgery_dataset
    from untrained import create_duration_model

    directory = workspace.output_directory
    name = "clips/clip1.mp4" if sizes == TINY else "cholec80-whole/videos/video04.mp4"
    videos = workspace.replicate_files([workspace.data_directory / name], 1)
    dataset = read_surgery_dataset(Request(videos, True, directory), "videos")
    (frames,) = cache_frames(list(dataset.surgeries.values()), directory, [224, 224], True).values()
    if sizes == TINY:
        frames = CachedFrames(frames.blob_store, frames.seconds[:4])
    surgeries = dict.fromkeys(map(str, range(sizes.surgery_count)), frames)
    model = SavedModel.load(create_duration_model(directory, sizes.get_encoder("rsd")))
    runtime = Runtime(DEVICE, BFLOAT16 if DEVICE == "cuda" else FLOAT32, True)
    torch.zeros(1, device=DEVICE)  # a run has initialized CUDA before this stage
    with tempfile.TemporaryDirectory() as output:
        start = time.perf_counter()
        FeatureExtractor(model, runtime, Path(output), None).write_missing_features(
            surgeries, Path(output), "Features", resolve_worker_count(None, DEVICE, 1)
        )
        seconds = time.perf_counter() - start
    frame_count = len(surgeries) * len(frames)
    title = f"Features of {frame_count:,} cached frames, ConvNeXt-T"
    print_row(title, "frames/s", None, frame_count / seconds, runtime.precision)


def benchmark_end_to_end_step(workspace, sizes):
    from end_to_end import time_training_steps

    frame_count, results = time_training_steps(DEVICE, sizes == TINY)
    (plain_s, plain_mib), (seconds, peak_mib) = results["plain"], results["lapsight"]
    title, note = "A step of `phase-end-to-end`", f"MiB {plain_mib:.0f} / {peak_mib:.0f}"
    print_row(title, "frames/s", frame_count / plain_s, frame_count / seconds, note)


GROUPS = {
    "anatomy": lambda workspace, sizes: benchmark_training(workspace, sizes, "anatomy"),
    "video": benchmark_video_prediction,
    "realtime": lambda workspace, sizes: benchmark_training(workspace, sizes, "anatomy-realtime"),
    "features": benchmark_feature_extraction,
    "end-to-end": benchmark_end_to_end_step,
}

if __name__ == "__main__":
    workspace = Workspace.from_command_line()
    start_time = time.perf_counter()
    print(
        f"{os.popen('nvidia-smi -L').read().partition(' (')[0]}" if DEVICE == "cuda" else "No GPU"
    )
    print(f"{describe_hardware()}\n\n| Work | Unit | Plain | Ours | Ratio | Notes |", flush=True)
    print("|---|---|--:|--:|--:|---|", flush=True)
    for name in [name for name in sys.argv[2:] if name != "--tiny"] or GROUPS:
        GROUPS[name](workspace, TINY if "--tiny" in sys.argv else Sizes())
    print(f"\nTotal: {time.perf_counter() - start_time:.0f} s")
