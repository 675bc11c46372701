"""The `demo` command, which runs both pipelines on synthetic data through the regular commands."""

import logging
from collections.abc import Callable
from pathlib import Path

from ...core.config_escaping import escape_interpolation

logger = logging.getLogger(__name__)

COMMON_OVERRIDES = ["split.folds=1", "model.pretrained=false", "wandb.mode=offline"]
DURATION_ARGUMENTS = [
    "rsd-paper",
    "model.encoder=test_resnet",
    "data.size=[32,48]",
    "methods=[naive-mean,naive-median,elapsed-median,phase-gt-mean,phase-gt-median,phase-cnn,"
    "phase-lstm-mean,phase-lstm-median,time-lstm,forecast]",
    "cnn.lr=3e-3",
    "cnn.schedule=cosine",
    "cnn.trainer.max_epochs=8",
    "phase_lstm.hidden=32",
    "phase_lstm.lr=1e-2",
    "phase_lstm.trainer.max_epochs=30",
    "time_lstm.hidden=32",
    "time_lstm.lr=1e-2",
    "time_lstm.trainer.max_epochs=100",
    "forecast.horizon_s=30",
    "forecast.trainer.max_epochs=60",
    "split.diversity=weighted",
]
ANATOMY_ARGUMENTS = [
    "anatomy-realtime",
    "model.encoder=test_resnet",
    "data.size=[64,96]",
    "seg.width=32",
    "seg.stride=4",
    "seg.lr=5e-3",
    "seg.encoder_lr_scale=1",
    "trainer.max_epochs=12",
]


def run_demo(output_directory: Path, run_command: Callable[[list[str]], None]) -> None:
    """Generate synthetic datasets and train a small model on each, and review a test video.

    Args:
        output_directory: The directory for the datasets, the cache and the runs.
        run_command: A function that runs a `lapsight` command, given its arguments.
    """
    from ...sources.splits.files import read_split

    logger.info("The demo's data is generated. Its scores say nothing about real surgery.")
    for task, format_name, arguments in (
        ("duration", "cholec80", DURATION_ARGUMENTS),
        ("anatomy", "dsad", ANATOMY_ARGUMENTS),
    ):
        data_root = output_directory / f"generated-{format_name}"
        if not data_root.exists():
            run_command(["synth", format_name, str(data_root)])
        paths = {
            "data.root": data_root,
            "data.cache": output_directory / "cache",
            "run.dir": output_directory / task,
        }
        path_overrides = [f"{key}={escape_interpolation(str(path))}" for key, path in paths.items()]
        run_command(["run", *arguments, *COMMON_OVERRIDES, *path_overrides, f"name=demo-{task}"])
    test_name = read_split(output_directory / "duration/splits.csv")[0].test[0]
    video = output_directory / f"generated-cholec80/videos/{test_name}.mp4"
    models = [str(output_directory / "duration"), f"--also={output_directory / 'anatomy'}"]
    options = [f"--out={output_directory / 'review'}", "--mask-fps=2", "--overwrite"]
    run_command(["review", *models, str(video), *options])
    print("All of this came from generated data. Open these pages in a browser:")
    for page in ("duration/report.html", "anatomy/report.html", f"review/{test_name}.html"):
        print(f"  {(output_directory / page).absolute()}")
