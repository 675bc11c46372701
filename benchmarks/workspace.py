"""Real inputs and briefly trained models for timing whole commands, each created once."""

import csv
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path

import av
import numpy as np
from PIL import Image

from harness import track_peak_memory
from lapsight.core.devices import supports_bfloat16
from lapsight.core.files import write_csv_rows, write_directory_atomically, write_file_atomically
from lapsight.experiments.pipeline.launch import build_cli_command

BASELINE_COMMIT = "d4b215e"
HD_FRAME_COUNT = 400
DSAD_SIZE = (1280, 1024)
SMALL_SIZE_OVERRIDE = "data.size=[224,384]"


@dataclass(frozen=True)
class Workspace:
    """The directory of real data, and the directory that caches inputs and models made from it."""

    data_directory: Path
    output_directory: Path

    @staticmethod
    def from_command_line():
        output_directory = Path(sys.argv[1]).absolute()
        output_directory.mkdir(parents=True, exist_ok=True)
        return Workspace(Path(os.environ["LAPSIGHT_DATA"]), output_directory)

    def build_environment(self, released=False):
        environment = os.environ | {"WANDB_MODE": "disabled", "ORT_DISABLE_TELEMETRY": "1"}
        environment.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        environment["XDG_CACHE_HOME"] = str(self.output_directory / f"cache-{released}")
        paths = [self._extract_baseline_source()] if released else []
        paths += [Path(__file__).parent.absolute(), environment.get("PYTHONPATH")]
        return environment | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}

    def time_process(self, command, released=False):
        """Run `command`, with `OUT` replaced by a temporary path. Return seconds and peak MiB."""
        with tempfile.TemporaryDirectory() as temp_directory:
            argv = [str(argument).replace("OUT", f"{temp_directory}/out") for argument in command]
            environment = self.build_environment(released)
            with track_peak_memory(interval_s=0.25) as peak:  # faster polling would slow it
                start = time.perf_counter()
                completed = subprocess.run(
                    argv, env=environment, cwd=temp_directory, capture_output=True
                )
                seconds = time.perf_counter() - start
        if completed.returncode:
            raise SystemExit(f"{argv} failed:\n{completed.stderr.decode()}")
        return seconds, peak[0]

    def time_cli(self, *arguments, released=False):
        """Time a lapsight command of the working tree or, if `released`, of `BASELINE_COMMIT`."""
        return self.time_process(build_cli_command(*arguments), released)

    def _extract_baseline_source(self):
        source = self.output_directory / BASELINE_COMMIT
        if not source.exists():
            archive = ["git", "archive", "--prefix=lapsight/", BASELINE_COMMIT]
            root = Path(__file__).parents[1]
            with (
                subprocess.Popen(archive, stdout=subprocess.PIPE, cwd=root) as git,
                tarfile.open(fileobj=git.stdout, mode="r|") as files,
            ):
                files.extractall(source, filter="data")
        return source

    def get_or_train_run(self, name, *settings, released=False):
        run = self.output_directory / name
        if not (run / "metrics.json").exists():
            self.time_cli("run", *settings, f"run.dir={run}", released=released)
        return run

    def get_or_train_realtime_run(self):
        """Return a run of 11 classes. `BASELINE_COMMIT` trains it, so that both can load it."""
        data = self._get_or_convert_endoscapes("eleven", ["train", "val", "test"], (640, 512), 1)
        settings = ["anatomy-realtime", f"data.root={data}", "trainer.max_epochs=3"]
        return self.get_or_train_run("realtime", *settings, released=True)

    def get_or_train_anatomy_run(self):
        settings = [self.endoscapes_override, SMALL_SIZE_OVERRIDE, "trainer.max_epochs=2"]
        return self.get_or_train_run("anatomy", "anatomy", *settings)

    def get_or_create_untrained_rsd_run(self):
        videos = self.output_directory / "generated"
        if not videos.exists():
            self.time_cli("synth", "cholec80", videos, "--videos=11", "--seconds=25")
        settings = [f"data.root={videos}", "split.folds=1", "trainer.max_steps=1"]
        return self.get_or_train_run("untrained-rsd", "rsd", *settings)

    def get_or_train_rsd_run(self):
        """Return a ConvNeXt-T run.

        Validation on the five whole surgeries is worthwhile only with bfloat16, so a CPU without it
        gets the untrained run.
        """
        if not supports_bfloat16("cpu"):
            return self.get_or_create_untrained_rsd_run()
        data_overrides = [
            f"data.root={self.data_directory / 'cholec80-whole'}",
            "split.folds=5",
            "run.folds=[0]",
        ]
        return self.get_or_train_run("whole-rsd", "rsd", *data_overrides, "cnn.target=none")

    def get_or_export_bundle(self, run, released=False):
        bundle = run.with_name(f"{run.name}-bundle-{released}")
        if not bundle.exists():
            self.time_cli("export", run, f"--out={bundle}", released=released)
        return bundle

    @property
    def endoscapes_override(self):
        return f"data.root={self.data_directory / 'endoscapes'}"

    def get_or_create_hd_clip(self, frame_count=HD_FRAME_COUNT):
        """Return the start of a real clip, enlarged to 1920 x 1080, as H.264 at 25 fps."""
        path = self.output_directory / f"hd-{frame_count}.mp4"
        if not path.exists():
            with (
                av.open(self.data_directory / "clips/clip1.mp4") as clip,
                write_file_atomically(path) as partial_path,
                av.open(partial_path, "w") as enlarged,
            ):
                stream = enlarged.add_stream("libx264", 25, {"preset": "veryfast"})
                stream.width = 1920
                stream.height = 1080
                for frame in islice(clip.decode(video=0), frame_count):
                    resized = frame.reformat(1920, 1080, "yuv420p").to_ndarray()
                    enlarged.mux(stream.encode(av.VideoFrame.from_ndarray(resized, "yuv420p")))
                enlarged.mux(stream.encode(None))
        return path

    def get_or_create_long_videos(self):
        """Return 12 videos of 8 minutes: the three real clips, mirrored four ways, in a loop."""
        root = self.output_directory / "long-videos"
        if not root.exists():
            with write_directory_atomically(root) as partial_path:
                flips = ("null", "hflip", "vflip", "hflip,vflip")
                for index, (number, flip) in enumerate(product((1, 2, 3), flips)):
                    clip = self.data_directory / f"clips/clip{number}.mp4"
                    flipped = self.output_directory / "flipped.mp4"
                    looped = partial_path / f"video{index:02}.mp4"
                    for arguments in (
                        ["-i", clip, "-vf", flip, flipped],
                        ["-stream_loop", "14", "-i", flipped, "-c", "copy", looped],
                    ):
                        subprocess.run(["ffmpeg", "-y", "-v", "error", *arguments], check=True)
        return root

    def _get_or_convert_endoscapes(self, name, subsets, size, repeat_count):
        """Copy Endoscapes as PNG with 11 classes: five of its six are split down the middle."""
        root = self.output_directory / name
        if root.exists():
            return root
        source = self.data_directory / "endoscapes"
        with (source / "frames.csv").open() as table:
            rows = [row for row in csv.DictReader(table) if row["split"] in subsets] * repeat_count
        with write_directory_atomically(root) as partial_path:
            added = "".join(f"{value},right_{value - 6}\n" for value in range(7, 12))
            (partial_path / "classes.csv").write_text((source / "classes.csv").read_text() + added)
            for subdirectory in ("images", "masks"):
                (partial_path / subdirectory).mkdir()
            for index, row in enumerate(rows):
                image = Image.open(source / f"images/{row['frame']}.jpg").resize(size)
                image.save(partial_path / f"images/{index}.png", compress_level=1)
                mask = Image.open(source / f"masks/{row['frame']}.png")
                labels = np.array(mask.resize(size, Image.Resampling.NEAREST))
                right_half = labels[:, size[0] // 2 :]
                right_half[(right_half >= 1) & (right_half <= 5)] += 6
                Image.fromarray(labels).save(partial_path / f"masks/{index}.png")
            frame_rows = [row | {"frame": index} for index, row in enumerate(rows)]
            write_csv_rows(partial_path / "frames.csv", frame_rows)
        return root

    def get_or_create_dsad_size_dataset(self):
        """Return Endoscapes' 75 test frames, four times each, at DSAD's size and class count."""
        return self._get_or_convert_endoscapes("dsad-size", ["test"], DSAD_SIZE, 4)

    def get_or_create_repeated_dataset(self, train_count):
        """Return Endoscapes with `train_count` training images, by repeating its frames.

        It has a sixth as many validation images, and as many test images.
        """
        root = self.output_directory / f"repeated-{train_count}"
        if not root.exists():
            source = self.data_directory / "endoscapes"
            with (source / "frames.csv").open() as table:
                source_rows = list(csv.DictReader(table))
            with write_directory_atomically(root) as partial_path:
                shutil.copy(source / "classes.csv", partial_path)
                rows = []
                for subset, divisor in (("train", 1), ("val", 6), ("test", 6)):
                    subset_rows = (row for row in source_rows if row["split"] == subset)
                    for row in islice(cycle(subset_rows), train_count // divisor):
                        for subdirectory in ("images", "masks"):
                            (file,) = (source / subdirectory).glob(f"{row['frame']}.*")
                            (partial_path / subdirectory).mkdir(exist_ok=True)
                            copy = partial_path / subdirectory / f"{len(rows)}{file.suffix}"
                            shutil.copyfile(file, copy)
                        rows.append(row | {"frame": len(rows)})
                write_csv_rows(partial_path / "frames.csv", rows)
        return root

    def replicate_files(self, files, count):
        """Return a directory of `count` copies, cycling through `files`."""
        directory = self.output_directory / f"copies-{files[0].stem}-{count}"
        directory.mkdir(exist_ok=True)
        for index in range(count):
            file = files[index % len(files)]
            shutil.copyfile(file, directory / f"{index}{file.suffix}")
        return directory
