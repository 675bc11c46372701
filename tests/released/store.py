"""A script that archives the installed release's outputs as `format-<version>.tar.xz`.

Later releases are tested against the archive. Run it once per format version, with that release
installed. All data is synthetic.
"""

import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from lapsight.core.manifest import FORMAT_VERSION

TESTS_DIRECTORY = Path(__file__).parents[1].absolute()
sys.path.insert(0, str(TESTS_DIRECTORY))

from helpers import assert_exit_success, start_cli_process, wait_for_exit, write_mask_dataset  # noqa: E402

SMALL_OVERRIDES = [
    "model.encoder=test_efficientnet",
    "model.pretrained=false",
    "data.size=[32,32]",
    "split.folds=1",
    "trainer.max_epochs=3",
    "trainer.precision=32",
    "trainer.accelerator=cpu",
    "wandb.mode=disabled",
]
RUN_ARGUMENTS = {
    "duration": [
        "rsd",
        "data.root=videos",
        "methods=[naive-mean,naive-median,elapsed-median,phase-gt-mean,phase-gt-median,phase-cnn,"
        "phase-lstm-mean,phase-lstm-median,time-lstm,forecast,phase]",
        "data.facts=[surgeon,age]",
        "phase.hidden=4",
        "cnn.batch_size=16",
        "phase_lstm.hidden=4",
        "time_lstm.hidden=4",
        "forecast.hidden=4",
        "forecast.members=2",
        "forecast.horizon_s=8",
    ],
    "anatomy": [
        "anatomy-realtime",
        "data.root=masks",
        "data.classes=[liver,tool]",
        "seg.width=8",
        "seg.lr=3e-2",
        "seg.batch_size=1",
        "seg.false_alarm_rate=0.1",
    ],
}
RUN_ARGUMENTS["classification"] = ["tools", "data.root=videos", "model.frozen_stages=all"]
RUN_ARGUMENTS["anticipation"] = [
    "anticipation",
    "data.root=videos",
    "anticipation.horizons_min=[0.1]",
    "anticipation.hidden=4",
    "anticipation.members=2",
]
INTERRUPTED_STAGES = {"duration": "forecast", "anatomy": "seg"}


def write_runs():
    assert_exit_success(
        start_cli_process("synth", "cholec80", "videos", "--videos=7", "--seconds=15")
    )
    covariate_rows = "".join(
        f"video{number:02},{number % 2},{40 + number}\n" for number in range(1, 8)
    )
    Path("videos/facts.csv").write_text(f"video,surgeon,age\n{covariate_rows}")
    write_mask_dataset(Path("masks"), size=(24, 32))
    for task, settings in RUN_ARGUMENTS.items():
        command = ["run", *settings, *SMALL_OVERRIDES]
        assert_exit_success(start_cli_process(*command, f"run.dir={task}"))
        assert_exit_success(start_cli_process("export", task, "--out", f"{task}-bundle"))
        if task not in INTERRUPTED_STAGES:
            continue
        fault = f"SIGTERM 1 {INTERRUPTED_STAGES[task]}-*/last.ckpt"
        status, output = wait_for_exit(
            start_cli_process(*command, f"run.dir={task}-stopped", fault=fault)
        )
        assert status == 128 + signal.SIGTERM, output


def strip_local_paths():
    """Remove absolute paths from configs, and source locations from ONNX node metadata."""
    for config in Path().glob("*/config.yaml"):
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    for path in Path().glob("*-bundle/*.onnx"):
        network = onnx.load(path)
        for node in network.graph.node:
            node.ClearField("metadata_props")
        onnx.save(network, path)


def anonymize_member(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        os.environ |= {
            "XDG_CACHE_HOME": f"{temporary_directory}/cache",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        write_runs()
        shutil.rmtree("cache")
        strip_local_paths()
        archive_path = TESTS_DIRECTORY / "released" / f"format-{FORMAT_VERSION}.tar.xz"
        with tarfile.open(archive_path, "w:xz") as archive:
            for directory in sorted(Path().iterdir()):
                archive.add(directory, filter=anonymize_member)
