"""The batched video pipeline: agreement with `push`, drawing, ordering and memory use."""

import gc
import json

import av
import numpy as np
import pytest

from helpers import encode_rgb_video, read_csv_rows, run_cli, write_video
from lapsight.core.concurrency import imap_ordered
from lapsight.inference import load
from lapsight.inference.frame_pipeline import create_yuv_canvas
from lapsight.reports.overlay import get_class_color
from lapsight.sources.io.images import read_rgb, resize_frame
from lapsight.sources.video.color_conversion import to_rgb, to_yuv
from lapsight.sources.video.frame_sources import FileFrameSource


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "clip.mp4", np.arange(30) / 25, size=(320, 240))


def decode_frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def test_predict_video_matches_push(trained, masks, tmp_path):
    images = [
        resize_frame(read_rgb(path), [240, 320]) for path in sorted((masks / "images").iterdir())
    ]
    video = encode_rgb_video(images, tmp_path / "clip.mp4")
    predictor = load(trained("anatomy"), device="cpu")
    results = [predictor.push(to_rgb(frame)) for frame in decode_frames(video)]
    expected_areas = [area for result in results for area in result.areas.values()]
    assert max(expected_areas) > 0.05
    for precision, tolerance in (("float32", 1e-6), ("auto", 0.02)):
        output_directory = tmp_path / precision
        run_cli(
            "predict",
            trained("anatomy"),
            video,
            "--out",
            output_directory,
            "--precision",
            precision,
        )
        actual_areas = [
            float(row["area"]) for row in read_csv_rows(output_directory / "clip.anatomy.csv")
        ]
        assert actual_areas == pytest.approx(expected_areas, abs=tolerance)
    boxes = [
        json.loads(row["boxes"]) for row in read_csv_rows(tmp_path / "float32/clip.anatomy.csv")
    ]
    assert boxes == [item for result in results for item in result.boxes.values()]


def test_decoder_scaling_approximates_training_resize(real):
    frame = next(iter(FileFrameSource(real / "clips/clip1.mp4", every_frame=True))).frame
    difference = to_rgb(frame, [224, 384]).astype(int) - resize_frame(to_rgb(frame), [224, 384])
    assert np.abs(difference).mean() < 1.5


@pytest.mark.parametrize(
    ("size", "pixel_format"), [((640, 480), "yuv420p"), ((641, 481), "yuv444p")]
)
def test_yuv_canvas_draws_class_color_on_copy(tmp_path, size, pixel_format):
    (frame,) = decode_frames(
        write_video(tmp_path / "one.mp4", [0], size=size, pixel_format=pixel_format)
    )
    before = to_rgb(frame).copy()
    overlay_frame = to_yuv(frame)
    canvas = create_yuv_canvas(overlay_frame)
    mask = np.zeros(canvas.mask_shape, bool)
    mask[50:150, 100:200] = True
    canvas.draw_contours({"liver": mask}, {"liver": (200 / 480, 300 / 640)})
    canvas.draw_caption(["a line that is much too long for this picture " * 9])
    after = to_rgb(overlay_frame).astype(int)
    assert after[100:102, 220:380].mean((0, 1)) == pytest.approx(get_class_color(0), abs=12)
    assert (after[185:215, 270:330].max(2) < 30).any()  # The label's black outline.
    assert np.abs(after[320:480, :640] - before[320:480, :640]).mean() < 3
    assert np.array_equal(to_rgb(frame), before)


def test_imap_ordered_preserves_order_with_bounded_prefetch():
    items = iter(range(1000))
    results = imap_ordered(lambda number: -number, items, 3)
    assert [next(results) for _ in range(4)] == [0, -1, -2, -3]
    assert next(items) < 12


def test_file_frame_source_frees_frames_without_gc(video):
    gc.collect()
    gc.disable()
    try:
        for source_frame in FileFrameSource(video, every_frame=True):
            to_rgb(source_frame.frame)
        live_frames = [item for item in gc.get_objects() if type(item) is av.VideoFrame]
    finally:
        gc.enable()
    assert 0 < len(live_frames) < 4
