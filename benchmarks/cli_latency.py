"""Time and peak memory of the other common commands, on small and large real inputs.

    LAPSIGHT_DATA=... python benchmarks/cli_latency.py DIRECTORY [GROUP ...]

DIRECTORY caches the inputs and the models, and may be the one that `commands.py` filled.
"""

import shutil
import sys

from harness import describe_hardware, format_duration
from workspace import Workspace

MAX_EPOCHS_OVERRIDE = "trainer.max_epochs=5"
CUSTOM_TRAINER_SCRIPT = """
import sys
from lightning import Trainer
from lapsight.datamodules import SequenceDataModule
from lapsight.lightning_modules import SequenceLSTM
data = SequenceDataModule(sys.argv[1], inputs="phases")
model = SequenceLSTM.for_data(data, head="rsd", hidden=32)
trainer = Trainer(max_epochs=5, logger=False)
trainer.fit(model, data)
trainer.test(model, data)
"""
PREDICTION_LOOP_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from PIL import Image
from lapsight.inference import load
predictor = load(sys.argv[1])
for file in Path(sys.argv[2]).iterdir():
    predictor.push(np.asarray(Image.open(file))).masks
"""


def print_measurement(title, measurement):
    seconds, peak_mib = measurement
    print(f"| {title} | {format_duration(seconds)} | {peak_mib:.0f} |", flush=True)


def copy_phase_annotations(workspace, start_index, count):
    """Create a data set from `count` of Cholec80's phase annotations, and return its root."""
    root = workspace.output_directory / f"timelines-{start_index}-{count}"
    (root / "phase_annotations").mkdir(parents=True, exist_ok=True)
    files = sorted((workspace.data_directory / "cholec80/phase_annotations").iterdir())
    for file in files[start_index : start_index + count]:
        shutil.copyfile(file, root / "phase_annotations" / file.name)
    return root


def benchmark_export(workspace):
    runs = {
        "anatomy-realtime": workspace.get_or_train_realtime_run(),
        "anatomy": workspace.get_or_train_anatomy_run(),
        "rsd": workspace.get_or_create_untrained_rsd_run(),
    }
    for recipe, run in runs.items():
        print_measurement(f"`export`, `{recipe}`", workspace.time_cli("export", run, "--out=OUT"))


def benchmark_image_prediction(workspace):
    files = sorted((workspace.data_directory / "endoscapes/images").iterdir())
    bundle = workspace.get_or_export_bundle(workspace.get_or_train_realtime_run())
    for count in (100, 1000):
        image_directory = workspace.replicate_files(files, count)
        print_measurement(
            f"`predict`, {count} images",
            workspace.time_cli("predict", bundle, image_directory, "--out=OUT"),
        )
        command = [sys.executable, "-c", PREDICTION_LOOP_SCRIPT, bundle, image_directory]
        print_measurement(f"`load` and `push`, {count} images", workspace.time_process(command))


def benchmark_extract(workspace):
    for video in ("clips/clip1.mp4", "cholec80-whole/videos/video01.mp4"):
        command = [
            "extract",
            workspace.get_or_train_rsd_run(),
            workspace.data_directory / video,
            "--out=OUT",
        ]
        print_measurement(f"`extract`, {video}", workspace.time_cli(*command))


def benchmark_review(workspace):
    """Time `review` beside `predict`, which runs the same model but writes no page."""
    masks = workspace.get_or_export_bundle(workspace.get_or_train_realtime_run())
    phases = workspace.get_or_create_untrained_rsd_run()
    clip = workspace.data_directory / "clips/clip1.mp4"
    for title, model in (("`anatomy-realtime`", masks), ("`rsd`", phases)):
        for command, *options in (["review"], ["predict", "--overlay"]):
            measurement = workspace.time_cli(command, model, clip, *options, "--out=OUT")
            print_measurement(f"`{' '.join([command, *options])}`, {title}, 32 s", measurement)


def benchmark_duration_commands(workspace):
    settings = ["data.inputs=phases", "split.folds=1", MAX_EPOCHS_OVERRIDE]
    train_root_override = f"data.root={copy_phase_annotations(workspace, 0, 20)}"
    run = workspace.get_or_train_run("labels", "rsd-labels", train_root_override, *settings)
    for count in (6, 60):
        command = [
            "evaluate",
            run,
            f"data.root={copy_phase_annotations(workspace, 20, count)}",
            "run.dir=OUT",
        ]
        print_measurement(f"`evaluate`, {count} surgeries", workspace.time_cli(*command))
    for trial_count in (1, 10):
        command = [
            "sweep",
            "rsd-labels",
            f"--trials={trial_count}",
            train_root_override,
            *settings,
            "run.dir=OUT",
        ]
        print_measurement(f"`sweep`, {trial_count} trial(s)", workspace.time_cli(*command))
    for count in (8, 80):
        script = [
            sys.executable,
            "-c",
            CUSTOM_TRAINER_SCRIPT,
            copy_phase_annotations(workspace, 0, count),
        ]
        print_measurement(f"Your own Trainer, {count} surgeries", workspace.time_process(script))


GROUPS = {
    "export": benchmark_export,
    "images": benchmark_image_prediction,
    "extract": benchmark_extract,
    "review": benchmark_review,
    "durations": benchmark_duration_commands,
}

if __name__ == "__main__":
    workspace = Workspace.from_command_line()
    print(f"{describe_hardware()}\n\n| Command | Time | Peak MiB |\n|---|--:|--:|")
    for name in sys.argv[2:] or GROUPS:
        GROUPS[name](workspace)
