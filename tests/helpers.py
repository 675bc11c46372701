"""Test utilities that run the CLI and write small inputs."""

import contextlib
import csv
import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lapsight.experiments.cli.commands import app
from lapsight.experiments.pipeline.launch import build_cli_command

REPOSITORY_ROOT = Path(__file__).parents[1]
TIMELINE_PHASES = ("access", "dissection", "clipping", "closure")
TINY_OVERRIDES = [
    "model.encoder=test_resnet",
    "model.pretrained=false",
    "data.size=[32,32]",
    "split.folds=1",
    "trainer.max_epochs=2",
    "trainer.precision=32",
]
KEEP_CHECKPOINTS_FAULT = "keep 0 last.ckpt"
"""A `fault` for `start_cli_process` with the effect of the fixture `kept_checkpoints`."""


def run_cli(*arguments):
    """Run the CLI in this process and return its stdout. Invalid input raises `UserError`."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        app([str(argument) for argument in arguments], standalone_mode=False)
    return stdout.getvalue()


def score_predictions(task, target_path, prediction_path, *options):
    return json.loads(
        run_cli(
            "score", task, "--truth", target_path, "--pred", prediction_path, "--json", *options
        )
    )


def inspect_dataset(root, *options):
    return json.loads(run_cli("inspect", root, "--json", *options))


def read_expected_values(real, name):
    return json.loads((real / "formats" / name / "expected.json").read_text())


def train_recipe(recipe, root, run_directory, *settings):
    run_cli("run", recipe, f"data.root={root}", f"run.dir={run_directory}", *settings)
    return run_directory


def start_cli_process(*arguments, fault=None, launcher=(), **environment):
    """Start the CLI in a new process group.

    Args:
        *arguments: Command-line arguments.
        fault: Fault to inject, in the format of `faults/sitecustomize.py`.
        launcher: Command prefix.
        **environment: Environment variables to set. None unsets a variable.
    """
    if fault:
        paths = [REPOSITORY_ROOT / "tests/faults", (os.environ | environment).get("PYTHONPATH")]
        search_path = os.pathsep.join(str(path) for path in paths if path)
        environment |= {"FAULT": fault, "PYTHONPATH": search_path}
    return subprocess.Popen(
        [*launcher, *build_cli_command(*map(str, arguments))],
        env={
            name: value for name, value in (os.environ | environment).items() if value is not None
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_exit(process):
    """Return the exit status and output, once all child processes have closed the pipe too."""
    output = process.communicate(timeout=400)[0]
    return process.returncode, output


def assert_exit_success(process):
    status, output = wait_for_exit(process)
    assert status == 0, output
    return output


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_python_code(code, *arguments):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def extract_code_blocks(page, language):
    """Return the code blocks in `language` of the Markdown file `page`."""
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def parse_cli_commands(text):
    return [
        shlex.split(line, comments=True)[1:]
        for line in text.splitlines()
        if line.startswith("lapsight ")
    ]


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def assert_same_rows(actual, expected):
    assert len(actual) == len(expected)
    for actual_row, expected_row in zip(actual, expected, strict=True):
        for key, value in expected_row.items():
            assert actual_row[key] == value or float(actual_row[key]) == pytest.approx(
                float(value), abs=0.001 if key.startswith("p_") else 0.1
            )


def read_directory_contents(directory):
    contents = {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
    assert contents
    return contents


def load_weights(run):
    import torch

    paths = sorted((run / "models").rglob("*.pt"))
    assert paths
    return {
        f"{path.stem} {key}": tensor
        for path in paths
        for key, tensor in torch.load(path, weights_only=True).items()
    }


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_timelines(root, prefix="op", seed=0, format_time=str):
    """Write 12 synthetic timelines of about 10 minutes. `format_time` formats seconds."""
    rng, lines = np.random.default_rng(seed), ["video,start_s,end_s,phase"]
    for number in range(1, 13):
        boundaries_s = [0, *rng.integers(60, 240, len(TIMELINE_PHASES)).cumsum().tolist()]
        for phase, start_s, end_s in zip(
            TIMELINE_PHASES, boundaries_s, boundaries_s[1:], strict=False
        ):
            lines.append(f"{prefix}{number},{format_time(start_s)},{format_time(end_s)},{phase}")
    return write_text_file(root / "phases.csv", "\n".join(lines) + "\n").parent


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)
    return path


def write_video(
    path,
    times_s,
    size=(64, 48),
    codec="libx264",
    pixel_format="yuv420p",
    fps=25,
    has_audio=False,
    seed=0,
    encoder_options=None,
    **options,
):
    """Write a moving pattern with one frame per `times_s`. `options` go to the container."""
    path.parent.mkdir(parents=True, exist_ok=True)
    time_base = (
        Fraction(1, 30_000) if codec == "libx264" and path.suffix != ".avi" else 1 / Fraction(fps)
    )
    pattern = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    pattern = np.asarray(Image.fromarray(pattern).resize(size))
    with av.open(str(path), "w", options=options) as container:
        default_options = {"preset": "veryfast"} if codec == "libx264" else {"bf": "2"}
        stream = container.add_stream(codec, fps, default_options | (encoder_options or {}))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = *size, pixel_format
        encoder.time_base = time_base
        audio_stream = container.add_stream("aac", 8000, layout="mono") if has_audio else None
        for index, time_s in enumerate(times_s):
            frame = av.VideoFrame.from_ndarray(
                np.roll(pattern, (index // 7, index), (0, 1)), "rgb24"
            )
            frame.pts, frame.time_base = round(time_s / time_base), time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, int(8000 * (times_s[-1] + 3))), np.float32), "fltp", "mono"
            )
            silence.sample_rate = 8000
            container.mux(audio_stream.encode(silence) + audio_stream.encode(None))
    return path


def encode_rgb_video(frames, path):
    """Encode RGB `frames` as H.264 at 25 fps."""
    height, width, _ = frames[0].shape
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "12"}, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode(None))
    return path


def decode_reference_frames(path, times_s=None, duration_s=5):
    """Decode all frames and return, for each second, the last one at or before it."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    times_s = np.array([frame.time for frame in frames]) if times_s is None else times_s
    frame_indices = [
        np.flatnonzero(times_s - times_s[0] <= second + 1e-6)[-1] for second in range(duration_s)
    ]
    return [frames[index].to_ndarray(format="rgb24") for index in frame_indices]


def write_mask_dataset(root, size=(40, 48), per_surgery=3):
    """Write three classes in surgeries s0-s2 (train), s3 (val) and s4-s6 (test).

    Only the first image has a mask of the class `rare`.
    """
    rng, lines = np.random.default_rng(0), ["frame,surgery,split,annotated"]
    for number in range(7 * per_surgery):
        mask = np.zeros(size, np.uint8)
        for value in (1, 2, 3) if number == 0 else (1, 2):
            top, left = rng.integers(size[0] - 14), rng.integers(size[1] - 14)
            mask[top : top + 14, left : left + 14] = value
        colors = np.array([(60, 40, 40), (220, 60, 60), (60, 220, 60), (60, 60, 220)])
        image = (colors[mask] + rng.integers(30, size=(*size, 3))).astype(np.uint8)
        write_image(root / "images" / f"{number}.png", image)
        write_image(root / "masks" / f"{number}.png", mask)
        surgery = number // per_surgery
        subset = "train" if surgery < 3 else "val" if surgery == 3 else "test"
        lines.append(f"{number},s{surgery},{subset},{'' if number == 0 else 'liver|tool'}")
    write_text_file(root / "frames.csv", "\n".join(lines))
    write_text_file(
        root / "classes.csv", "value,name\n0,background\n1,liver\n2,tool\n3,rare\n255,ignore\n"
    )
    return root


def write_labelled_images(root):
    """Write images with the labels `red` and `green`, of surgeries s0-s4, s5 (val) and s6-s7."""
    rng, lines = np.random.default_rng(0), ["frame,surgery,split,red,green"]
    for surgery, index in np.ndindex(8, 4):
        labels = [index % 2, index // 2]
        texture = Image.fromarray(rng.integers(70, size=(6, 8, 3), dtype=np.uint8)).resize((64, 48))
        image = np.asarray(texture) + np.array([*labels, 0], np.uint8) * 120 + 60
        write_image(root / f"images/s{surgery}_{index}.png", image)
        subset = "train" if surgery < 5 else "val" if surgery == 5 else "test"
        green = "" if (surgery, index) == (0, 0) else labels[1]
        lines.append(f"s{surgery}_{index},s{surgery},{subset},{labels[0]},{green}")
    return write_text_file(root / "labels.csv", "\n".join(lines) + "\n").parent


def reencode_video(source, path, skipped_frames):
    """Re-encode `source` at a low resolution and quality, without its first `skipped_frames`."""
    with av.open(str(source)) as original, av.open(str(path), "w") as copy:
        stream = copy.add_stream("libx264", 25, {"preset": "ultrafast", "crf": "32"})
        stream.codec_context.width, stream.codec_context.height = 160, 96
        for number, frame in enumerate(original.decode(video=0), -skipped_frames):
            if number >= 0:
                resized = av.VideoFrame.from_ndarray(
                    frame.to_ndarray(width=160, height=96, format="rgb24")
                )
                copy.mux(stream.encode(resized))
        copy.mux(stream.encode(None))
    return path
