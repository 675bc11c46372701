"""Overlays: temporal smoothing, label placement and video encoding."""

from fractions import Fraction

import av
import numpy as np
import pytest

from helpers import decode_reference_frames, run_cli
from lapsight.inference import AnatomyResult, Smoother
from lapsight.reports.label_placement import TEXT_LINES_PER_FRAME, LabelPlacer

STATIC_FRAME = np.full((8, 8, 3), 100, np.uint8)
FLICKERING_LOGITS = [2, 2, -2, 2, 2, *[-2] * 10]


def create_result(logit):
    return AnatomyResult(["a"], np.full((1, 4, 4), logit, np.float32), (8, 8))


def compute_smoothed_areas(logits, frames, fps=25, **options):
    smoother = Smoother(**options)
    pairs = enumerate(zip(logits, frames, strict=True))
    smoothed = [
        smoother.push(create_result(logit), frame, index / fps) for index, (logit, frame) in pairs
    ]
    return [result.areas["a"] for result in smoothed]


def test_smoother_ignores_single_frame_flicker():
    areas = compute_smoothed_areas(FLICKERING_LOGITS, [STATIC_FRAME] * 15)
    assert areas[:5] == [1] * 5


def test_smoother_follows_persistent_change():
    areas = compute_smoothed_areas(FLICKERING_LOGITS, [STATIC_FRAME] * 15)
    assert areas[-4:] == [0] * 4


def test_smoother_is_causal():
    areas = compute_smoothed_areas(FLICKERING_LOGITS, [STATIC_FRAME] * 15)
    assert compute_smoothed_areas(FLICKERING_LOGITS[:3], [STATIC_FRAME] * 3) == areas[:3]


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        ([STATIC_FRAME, STATIC_FRAME + 50], {}),
        ([STATIC_FRAME] * 2, {"fps": 1}),
        ([STATIC_FRAME] * 2, {"smoothing_s": 0}),
    ],
    ids=["motion", "low_fps", "disabled"],
)
def test_smoother_adds_no_lag(frames, options):
    assert compute_smoothed_areas([2, -2], frames, **options) == [1, 0]


def to_pixel_index(position, mask):
    return int(position[0] * mask.shape[0]), int(position[1] * mask.shape[1])


def test_label_placer_avoids_holes():
    distance = np.hypot(*(np.indices((144, 256)) - np.array([72, 128])[:, None, None]))
    ring = (distance > 40) & (distance < 64)
    assert (
        47
        < distance[to_pixel_index(LabelPlacer().update_positions({"ring": ring})["ring"], ring)]
        < 57
    )


def create_adjacent_masks():
    masks = {name: np.zeros((144, 256), bool) for name in ("cystic duct", "cystic artery")}
    masks["cystic duct"][40:100, 100:110] = True
    masks["cystic artery"][40:100, 110:121] = True
    return masks


def test_label_placer_separates_adjacent_labels():
    positions = LabelPlacer().update_positions(create_adjacent_masks())
    vertical_distance = abs(positions["cystic duct"][0] - positions["cystic artery"][0])
    assert vertical_distance > 1 / TEXT_LINES_PER_FRAME


def test_label_placer_follows_only_large_motion():
    masks = create_adjacent_masks()
    placer = LabelPlacer()
    positions = placer.update_positions(masks)
    jittered_masks = {name: np.roll(mask, -1, 0) for name, mask in masks.items()}
    assert placer.update_positions(jittered_masks) == positions
    shifted_masks = {name: np.roll(mask, 60, 1) for name, mask in masks.items()}
    assert all(
        shifted_masks[name][to_pixel_index(position, shifted_masks[name])]
        for name, position in placer.update_positions(shifted_masks).items()
    )


@pytest.mark.parametrize(
    ("pixel_format", "degrees", "expected_ratio"),
    [("yuv420p", 0, "64/45"), ("yuv422p", 0, "64/45"), ("yuv420p", 90, "45/64")],
)
def test_overlay_preserves_aspect_ratio_and_colors(
    trained, tmp_path, pixel_format, degrees, expected_ratio
):
    with av.open(tmp_path / "op.mp4", "w") as container:
        stream = container.add_stream("libx264", 5, width=320, height=240, pix_fmt=pixel_format)
        codec = stream.codec_context
        codec.sample_aspect_ratio = Fraction(64, 45)
        codec.colorspace = codec.color_primaries = codec.color_trc = 1  # BT.709
        stream.set_display_rotation(degrees)
        frame = av.VideoFrame.from_ndarray(np.full((240, 320, 3), (200, 40, 90), np.uint8))
        container.mux(stream.encode(frame.reformat(format=pixel_format)) + stream.encode(None))
    run_cli("predict", trained("anatomy"), tmp_path / "op.mp4", "--overlay", "--out", tmp_path)
    with av.open(tmp_path / "op.overlay.mp4") as container:
        stream = container.streams.video[0]
        frame = next(container.decode(stream))
        assert stream.sample_aspect_ratio == Fraction(expected_ratio)
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (1, 1, 1)
    (expected,) = decode_reference_frames(tmp_path / "op.mp4", duration_s=1)
    assert np.median(frame.to_ndarray(format="rgb24"), (0, 1)) == pytest.approx(
        expected[0, 0], abs=4
    )
