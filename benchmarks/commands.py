"""Time whole commands, from start to exit, against an earlier commit and plain scripts.

    LAPSIGHT_DATA=... python benchmarks/commands.py DIRECTORY [GROUP ...]

DIRECTORY caches the inputs and the models. The group `prepare` needs ffmpeg.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from harness import print_header, print_row, time_interleaved
from lapsight.core.manifest import Manifest
from workspace import BASELINE_COMMIT, HD_FRAME_COUNT, Workspace

BASELINE_COMMIT_LABEL = f"commit {BASELINE_COMMIT}"


def time_plain_script(workspace, *arguments):
    return workspace.time_process(
        [sys.executable, Path(__file__).with_name("plain_scripts.py"), *arguments]
    )


def time_both_commits(workspace, build_arguments, round_count=3):
    """Time a command of the baseline commit and of the working tree in turn, and return medians."""
    rounds = [
        [workspace.time_cli(*build_arguments(old), released=old) for old in (True, False)]
        for _ in range(round_count)
    ]
    return np.median(rounds, axis=0)


def benchmark_video_prediction(workspace):
    clip, run = workspace.get_or_create_hd_clip(), workspace.get_or_train_realtime_run()

    def build_arguments(released):
        bundle = workspace.get_or_export_bundle(run, released)
        return "predict", bundle, clip, "--out=OUT", "--overlay"

    title = f"`predict --overlay`, `anatomy-realtime` bundle, {HD_FRAME_COUNT} frames of 1080p"
    baseline, measurement = time_both_commits(workspace, build_arguments)
    print_row(title, BASELINE_COMMIT_LABEL, baseline, measurement, 1.4)
    plain = time_plain_script(workspace, "overlay", clip, "OUT")
    print_row("the same", "a plain script", plain, measurement, 5)


def benchmark_preparation(workspace):
    """Time `prepare` with an empty cache, on 12 videos of 8 minutes that repeat the real clips."""
    root = workspace.get_or_create_long_videos()
    ffmpeg = (
        'for video in "$0"/*.mp4; do ffmpeg -v error -i "$video" -vf fps=1,scale=224:224 '
        '"OUT-${video##*/}-%d.jpg"; done'
    )
    baseline = workspace.time_process(["sh", "-ec", ffmpeg, root])
    measurement = workspace.time_cli("prepare", "rsd", f"data.root={root}", "data.cache=OUT")
    print_row("`prepare rsd`, 25 fps video", "`ffmpeg -vf fps=1,scale`", baseline, measurement, 2.5)


def benchmark_temporal_training(workspace):
    settings = [f"data.root={workspace.data_directory / 'cataract101'}", "run.dir=OUT"]
    arguments = ["run", "rsd-labels", *settings, "data.facts=[surgeon,experience]"]
    measurements = time_both_commits(workspace, lambda _: arguments, 1)
    print_row("`run rsd-labels`, Cataract-101 with facts", BASELINE_COMMIT_LABEL, *measurements, 3)


def benchmark_feature_extraction(workspace):
    run = workspace.get_or_train_rsd_run()
    surgery = workspace.data_directory / "cholec80-whole/videos/video04.mp4"
    baseline = time_plain_script(workspace, "features", surgery, "OUT")
    measurement = workspace.time_cli("extract", run, surgery, "--out=OUT")
    print_row("`extract`, a whole surgery", "a plain script at batch 16", baseline, measurement, 4)
    print(Manifest.load(run / "models/fold0").precision_check)


def benchmark_live_prediction(workspace):
    import timm
    import torch

    from baselines import to_input_tensor
    from lapsight.inference import load
    from lapsight.sources.io.images import resize_frame
    from networks import read_real_frame

    frame = read_real_frame(workspace.data_directory)
    cnn = timm.create_model("convnext_tiny", num_classes=0).eval()
    lstm = torch.nn.LSTM(768, 32)

    @torch.inference_mode()
    def predict_baseline():
        return lstm(cnn(to_input_tensor(np.array(resize_frame(frame, [224, 224])))))

    run = load(workspace.get_or_train_rsd_run())
    bundle = load(workspace.get_or_export_bundle(workspace.get_or_train_rsd_run()))
    candidates = {
        "baseline": predict_baseline,
        "run": lambda: run.push(frame),
        "bundle": lambda: bundle.push(frame),
    }
    measurements = time_interleaved(candidates, 8, dict.fromkeys(candidates, 5))
    for model_type in ("run", "bundle"):
        print_row(
            f"`push`, an `rsd` {model_type}",
            "eager float32",
            measurements["baseline"],
            measurements[model_type],
            3,
        )


def benchmark_evaluation(workspace):
    """Time `evaluate`, which is the test stage and its report, and then `score masks`."""
    root, run = workspace.get_or_create_dsad_size_dataset(), workspace.get_or_train_realtime_run()

    def time_evaluation(released):
        directory = workspace.output_directory / f"evaluation-{released}"
        arguments = ["evaluate", run, f"data.root={root}", f"run.dir={directory}"]
        if not directory.exists():  # fills the cache
            workspace.time_cli(*arguments, released=released)
        shutil.rmtree(directory)
        seconds, peak_mib = workspace.time_cli(*arguments, released=released)
        (stage,) = directory.glob("stages/test-*")
        start, end = ((stage / name).stat().st_mtime for name in ("started.json", "done.json"))
        return (seconds, peak_mib), (end - start, peak_mib)

    medians = np.median([[time_evaluation(old) for old in (True, False)] for _ in range(3)], 0)
    title = "`evaluate`, `anatomy-realtime`, 300 DSAD-size images"
    print_row(title, BASELINE_COMMIT_LABEL, *medians[:, 0], 2)
    print_row("its test stage", BASELINE_COMMIT_LABEL, *medians[:, 1], 2)
    predictions = workspace.output_directory / "predicted"
    if not predictions.exists():
        bundle = workspace.get_or_export_bundle(run)
        workspace.time_cli("predict", bundle, root / "images", f"--out={predictions}")
    score = ["score", "masks", f"--truth={root}", f"--pred={predictions}"]
    measurements = time_both_commits(workspace, lambda _: score)
    print_row("`score masks`, the same images", BASELINE_COMMIT_LABEL, *measurements, 1.4)


GROUPS = {
    "video": benchmark_video_prediction,
    "features": benchmark_feature_extraction,
    "live": benchmark_live_prediction,
    "prepare": benchmark_preparation,
    "labels": benchmark_temporal_training,
    "testing": benchmark_evaluation,
}

if __name__ == "__main__":
    workspace = Workspace.from_command_line()
    print_header()
    for name in sys.argv[2:] or GROUPS:
        GROUPS[name](workspace)
