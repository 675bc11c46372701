"""Benchmarks of file reading and of startup time."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from harness import print_row, time_interleaved
from lapsight.datamodules.image_augmentation import ImageAugmentation
from lapsight.datamodules.mask_sources import MaskBatchSource
from lapsight.experiments.pipeline.launch import build_cli_command
from lapsight.sources import PreparedImages
from lapsight.sources.base import Request
from lapsight.sources.cache.frames import cache_frames
from lapsight.sources.cache.masked_images import cache_samples
from lapsight.sources.formats import read_mask_dataset, read_surgery_dataset
from lapsight.sources.io.label_maps import build_label_state_table


def run_without_stdout(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def benchmark_decoding(data_directory, temp_directory):
    """Decode six real clips of 32 s, 854 x 480 at 25 fps. lapsight's time includes file checks."""
    videos = [
        shutil.copy(
            data_directory / f"clips/clip{index % 3 + 1}.mp4", temp_directory / f"{index}.mp4"
        )
        for index in range(6)
    ]

    def run_ffmpeg(filters, suffix):
        with tempfile.TemporaryDirectory() as output_directory:
            for video in videos:
                run_without_stdout(
                    "ffmpeg",
                    "-v",
                    "error",
                    "-i",
                    video,
                    "-vf",
                    filters,
                    "-q:v",
                    "2",
                    f"{output_directory}/{video.stem}_%06d.{suffix}",
                )

    def decode_with_lapsight():
        with tempfile.TemporaryDirectory() as cache:
            dataset = read_surgery_dataset(Request(temp_directory, True, Path(cache)), "videos")
            cache_frames(list(dataset.surgeries.values()), Path(cache), [224, 224], True)

    candidates = {
        "jpeg": partial(run_ffmpeg, "fps=1,scale=224:224", "jpg"),
        "png": partial(run_ffmpeg, "scale=250:250", "png"),
    }
    measurements = time_interleaved(
        candidates | {"lapsight": decode_with_lapsight}, 2, {"jpeg": 2, "lapsight": 2}
    )
    title = "a folder of videos to 1 fps frames"
    print_row(
        title, "`ffmpeg -vf fps=1,scale` to JPEG", measurements["jpeg"], measurements["lapsight"], 2
    )
    print_row(
        title, "every frame to PNG at 250 x 250", measurements["png"], measurements["lapsight"], 8
    )


def benchmark_loading(data_directory, temp_directory):
    """Load 64 real images, enlarged to DSAD's 1280 x 1024 PNG, at 640 x 512 in one process."""
    surgery_directory = temp_directory / "dsad/liver/01"
    surgery_directory.mkdir(parents=True)
    for sample_index, sample in enumerate(
        read_mask_dataset(data_directory / "endoscapes").samples[:64]
    ):
        Image.open(sample.image).resize((1280, 1024)).save(
            surgery_directory / f"image{sample_index:02}.png"
        )
        mask = Image.open(sample.masks[0]).point(lambda value: 255 * (value == 5))
        mask.resize((1280, 1024), Image.Resampling.NEAREST).save(
            surgery_directory / f"mask{sample_index:02}.png"
        )
    dataset = read_mask_dataset(temp_directory / "dsad")
    cached = cache_samples(dataset, temp_directory / "cache", [512, 640], True)["01"]
    data = PreparedImages(temp_directory / "dsad")
    batch_source = MaskBatchSource(
        data, cached, partial(build_label_state_table, dataset), ImageAugmentation()
    )
    batches = np.arange(64).reshape(-1, 8).tolist()

    def load_with_pillow():
        for batch in ([dataset.samples[index] for index in indices] for indices in batches):
            np.stack(
                [
                    Image.open(sample.image).resize((640, 512), Image.Resampling.BILINEAR)
                    for sample in batch
                ]
            )
            np.stack(
                [
                    Image.open(sample.masks[0]).resize((640, 512), Image.Resampling.NEAREST)
                    for sample in batch
                ]
            )

    def load_with_lapsight():
        for indices in batches:
            batch_source.build_batch(indices, [np.random.default_rng(index) for index in indices])

    measurements = time_interleaved(
        {"baseline": load_with_pillow, "lapsight": load_with_lapsight}, 3
    )
    print_row(
        "loading 64 DSAD-size images", "Pillow, resized each epoch", *measurements.values(), 10
    )


def benchmark_startup(data_directory, temp_directory):
    files = [
        "--truth",
        str(data_directory / "tmrnet/truth"),
        "--pred",
        str(data_directory / "tmrnet/predicted"),
    ]
    commands = {
        "torch": [sys.executable, "-c", "import torch"],
        "help": build_cli_command("--help"),
        "score": build_cli_command("score", "phases", *files),
    }
    measurements = time_interleaved(
        {name: partial(run_without_stdout, *command) for name, command in commands.items()}
    )
    print_row("`lapsight --help`", "`import torch`", measurements["torch"], measurements["help"], 3)
    print_row(
        "`score phases` on 40 videos",
        "`import torch`",
        measurements["torch"],
        measurements["score"],
        1,
    )
