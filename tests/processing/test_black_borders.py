"""Detection of black borders."""

import numpy as np
import pytest

from lapsight.processing.black_borders import FULL_FRAME, BlackBorderDetector, detect_crop_box
from lapsight.sources.io.images import decode_jpeg, encode_jpeg, read_rgb

CONTENT = np.random.default_rng(0).integers(60, 256, (90, 120, 3), dtype=np.uint8)


def add_borders(content=CONTENT, black=0):
    return np.pad(content, ((7, 12), (30, 21), (0, 0)), constant_values=black)


@pytest.mark.parametrize("black", [0, 16])
def test_crop_box_removes_only_the_borders(black):
    frame = add_borders(black=black)
    assert np.array_equal(detect_crop_box(frame).crop_frame(frame), CONTENT)
    assert detect_crop_box(CONTENT) == FULL_FRAME


def test_crop_box_excludes_logo_in_border():
    frame = add_borders()
    frame[2:9, 3:20] = 255
    assert np.array_equal(detect_crop_box(frame).crop_frame(frame), CONTENT)


def test_crop_box_is_full_frame_for_dark_image():
    frame = np.zeros_like(CONTENT)
    assert detect_crop_box(frame) == FULL_FRAME
    frame[40:50, 40:50] = 255
    assert detect_crop_box(frame) == FULL_FRAME


def test_detector_expires_title_card_and_ignores_dark_frames():
    detector = BlackBorderDetector()
    half_dark = add_borders()
    half_dark[:50] = 0
    assert detector.update_crop_box(np.full_like(half_dark, 200), 0) == FULL_FRAME
    crop_boxes = [detector.update_crop_box(add_borders(), second) for second in range(1, 62)]
    assert crop_boxes[58] == FULL_FRAME
    assert crop_boxes[59] == detect_crop_box(add_borders())
    assert detector.update_crop_box(half_dark, 62) == crop_boxes[-1]
    assert detector.update_crop_box(np.zeros_like(half_dark), 500) == crop_boxes[-1]


def test_detector_returns_full_frame_when_disabled():
    assert BlackBorderDetector(crop=False).update_crop_box(add_borders(), 0) == FULL_FRAME


def test_crop_box_of_real_frames_is_invariant_to_added_borders(real):
    size_differences = []
    for path in sorted(real.glob("endoscapes/images/*"))[::7]:
        image = read_rgb(path)
        frame = decode_jpeg(encode_jpeg(add_borders(image)))
        shapes = [detect_crop_box(variant).crop_frame(variant).shape for variant in (image, frame)]
        if image.any():
            size_differences.append(np.abs(np.subtract(*shapes)).max())
    assert np.quantile(size_differences, 0.9) <= 4
