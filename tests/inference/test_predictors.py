import json
import shutil
import socket
import threading
import time
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image

from helpers import (
    TINY_OVERRIDES,
    assert_same_rows,
    read_csv_rows,
    read_directory_contents,
    run_cli,
    run_python_code,
    start_cli_process,
    train_recipe,
    wait_for_exit,
    write_text_file,
    write_video,
)
from lapsight.core.errors import UserError
from lapsight.inference import load
from lapsight.sources.video.frame_sources import LiveFrameSource

BLACK_FRAME = np.zeros((20, 30, 3), np.uint8)


@pytest.fixture(scope="module")
def bundle(trained, tmp_path_factory):
    @cache
    def export_recipe(recipe):
        output_directory = tmp_path_factory.mktemp("bundle")
        run_cli("export", trained(recipe), "--out", output_directory)
        return output_directory

    return export_recipe


@pytest.mark.parametrize(
    ("recipe", "method"),
    [
        ("rsd", "forecast"),
        ("rsd-paper", "time-lstm"),
        ("rsd-paper", "phase-lstm-median"),
        ("phase-cnn", "phase-cnn"),
    ],
)
@pytest.mark.slow
def test_streaming_prediction_matches_test_predictions(
    trained, bundle, videos, tmp_path, recipe, method
):
    test_predictions = next((trained(recipe) / "predictions" / method).iterdir())
    for number, model in enumerate((trained(recipe), bundle(recipe))):
        output_directory = tmp_path / str(number)
        stdout = run_cli(
            "predict",
            model,
            videos / "videos" / f"{test_predictions.stem}.mp4",
            "--out",
            output_directory,
            "--method",
            method,
        )
        assert_same_rows(
            read_csv_rows(output_directory / test_predictions.name), read_csv_rows(test_predictions)
        )
        assert [json.loads(line)["second"] for line in stdout.splitlines()] == list(
            range(len(read_csv_rows(test_predictions)))
        )


@pytest.mark.slow
def test_strided_tcn_bundle_matches_test_predictions(videos, tmp_path):
    settings = [
        *TINY_OVERRIDES,
        "forecast.backbone=tcn",
        "forecast.layers=3",
        "forecast.steps=6",
        "split.folds=2",
    ]
    run = train_recipe("rsd", videos, tmp_path / "run", *settings)
    case = next(
        row["case"]
        for row in read_csv_rows(run / "splits.csv")
        if (row["fold"], row["split"]) == ("1", "test")
    )
    assert "fold 1" in run_cli("export", run, "--out", tmp_path / "bundle", "--fold", 1)
    run_cli("predict", tmp_path / "bundle", videos / "videos" / f"{case}.mp4", "--out", tmp_path)
    assert_same_rows(
        read_csv_rows(tmp_path / f"{case}.csv"),
        read_csv_rows(run / "predictions/forecast" / f"{case}.csv"),
    )


@pytest.mark.parametrize(
    "recipe", ["anatomy", "anatomy-realtime", "anatomy-paper-combined", "anatomy-paper-single"]
)
@pytest.mark.slow
def test_predicted_masks_match_test_predictions(trained, bundle, masks, tmp_path, recipe):
    test_predictions = trained(recipe) / "predictions"
    run_cli("predict", trained(recipe), masks / "images", "--out", tmp_path / "run")
    run_cli("predict", bundle(recipe), masks / "images", "--out", tmp_path / "bundle")
    assert (
        read_directory_contents(test_predictions).items()
        <= read_directory_contents(tmp_path / "run").items()
    )
    actual, expected = (
        np.array(
            [Image.open(directory / name) for name in read_directory_contents(test_predictions)]
        )
        for directory in (tmp_path / "bundle", test_predictions)
    )
    assert set(np.unique(expected)) == {0, 255}
    assert (actual != expected).mean() <= 1e-4


def test_predict_runs_two_bundles_on_1080p_without_torch(bundle, tmp_path):
    video = write_video(tmp_path / "hd.mp4", np.arange(10) / 4, size=(1920, 1080), fps=4)
    code = (
        "import sys; from lapsight.experiments.cli.commands import app; app(sys.argv[1:], "
        "standalone_mode=False);"
        "assert 'torch' not in sys.modules"
    )
    output_directory = tmp_path / "out"
    run_python_code(
        code,
        "predict",
        bundle("rsd"),
        video,
        "--also",
        bundle("anatomy"),
        "--out",
        output_directory,
        "--overlay",
        "--masks",
    )
    assert len(read_csv_rows(output_directory / "hd.csv")) == 2
    assert len(read_csv_rows(output_directory / "hd.anatomy.csv")) == 20
    assert Image.open(output_directory / "liver/hd/000009.png").size == (1920, 1080)
    with av.open(str(output_directory / "hd.overlay.mp4")) as overlay:
        assert [frame.time for frame in overlay.decode(video=0)] == pytest.approx(np.arange(10) / 4)
    with pytest.raises(UserError, match="exists already"):
        run_cli("predict", bundle("rsd"), video, "--out", output_directory)


def test_predict_continues_after_corrupt_video(bundle, real, tmp_path):
    status, output = wait_for_exit(
        start_cli_process("predict", bundle("rsd"), real / "clips", "--out", tmp_path)
    )
    assert status == 2
    assert "no-frames.mp4: the video has no frames" in output
    per_second_files = set(tmp_path.glob("*.csv")) - set(tmp_path.glob("*.segments.csv"))
    assert [len(read_csv_rows(path)) for path in per_second_files] == [32, 32, 32]


def test_load_rejects_invalid_model(bundle, trained, tmp_path):
    manifest_path = shutil.copytree(bundle("rsd"), tmp_path / "newer") / "manifest.json"
    write_text_file(
        manifest_path, json.dumps(json.loads(manifest_path.read_text()) | {"format_version": 99})
    )
    for path, options, message in [
        (manifest_path.parent, {}, "format version 99 is newer"),
        (trained("rsd-labels"), {}, "inputs='phases and tools'"),
        (trained("rsd"), {"fold": 3}, "no fold 3"),
        (tmp_path, {}, "neither a run nor a bundle"),
    ]:
        with pytest.raises(UserError, match=message):
            load(path, **options)


def test_push_fills_skipped_seconds(bundle):
    predictor = load(bundle("rsd"))
    results = [predictor.push(BLACK_FRAME) for _ in range(5)]
    predictor.reset()
    assert predictor.push(BLACK_FRAME, second=4) == results[4]


def test_push_rejects_out_of_order_second(bundle):
    predictor = load(bundle("rsd"))
    predictor.push(BLACK_FRAME, second=4)
    with pytest.raises(UserError, match="second=2 does not follow second 4") as raised:
        predictor.push(BLACK_FRAME, second=2)
    assert raised.value.key == "second"


def test_push_rejects_float_frame(bundle):
    with pytest.raises(UserError, match="RGB uint8"):
        load(bundle("rsd")).push(BLACK_FRAME / 255)


@pytest.fixture
def start_stream(tmp_path):
    """Return a function that sends 12 s of video on loopback, then disconnects or stalls."""
    data = write_video(tmp_path / "live.ts", np.arange(300) / 25).read_bytes()
    shutdown_event = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve(silent):
            with server.accept()[0] as connection:
                connection.sendall(data)
                if silent:
                    shutdown_event.wait(120)

        def start_server(silent=False):
            threading.Thread(target=serve, args=[silent], daemon=True).start()
            return f"tcp://127.0.0.1:{server.getsockname()[1]}"

        yield start_server
        shutdown_event.set()


@pytest.mark.parametrize("recipe", ["rsd", "tools", "anticipation"])
def test_live_source_writes_one_row_per_second(bundle, start_stream, tmp_path, recipe):
    run_cli("predict", bundle(recipe), start_stream(), "--out", tmp_path)
    assert [int(row["second"]) for row in read_csv_rows(tmp_path / "live.csv")] == list(range(12))


def test_live_source_timeout_raises_and_keeps_outputs(bundle, start_stream, tmp_path):
    with pytest.raises(UserError, match="dropped out after 12 s"):
        run_cli(
            "predict",
            bundle("rsd"),
            start_stream(silent=True),
            "--out",
            tmp_path,
            "--timeout",
            1,
            "--overlay",
        )
    assert len(read_csv_rows(tmp_path / "live.csv")) == 12
    assert (tmp_path / "live.overlay.mp4").exists()


def test_live_source_drops_late_frames_for_slow_consumer(start_stream):
    frame_source = LiveFrameSource(start_stream(), every_frame=True)
    received_indices = []
    for source_frame in frame_source:
        received_indices.append(source_frame.index)
        time.sleep(0.3)
    assert (received_indices[-1], len(received_indices) + frame_source.dropped_frame_count) == (
        299,
        300,
    )
    assert frame_source.dropped_frame_count > 0
