"""Thresholds, small components, holes and mutually exclusive classes."""

import numpy as np

from lapsight.inference import AnatomyResult
from lapsight.processing.black_borders import CropBox
from lapsight.processing.mask_geometry import compute_mask_boxes
from lapsight.processing.mask_postprocessing import MaskPostprocessor


def compute_masks(logits, shape, **settings):
    names = list("abc"[: len(logits)])
    return AnatomyResult(names, logits, shape, decoding=MaskPostprocessor(**settings)).masks


def test_exclusive_classes_never_overlap_at_any_resolution():
    logits = np.random.default_rng(0).normal(size=(3, 9, 14)).astype(np.float32)
    for shape in ((9, 14), (480, 854), (5, 7)):
        before = compute_masks(logits, shape)
        after = compute_masks(logits, shape, rivals=[[1], [0], []], head_starts=[0.0, 0.7, 0.0])
        assert (before["a"] & before["b"]).any()
        assert not (after["a"] & after["b"]).any()
        assert np.array_equal(after["c"], before["c"])
    native_masks = compute_masks(logits, (9, 14), rivals=[[1], [0], []])
    assert np.array_equal(native_masks["a"], (logits[0] > 0) & (logits[0] > logits[1]))


def test_logit_offset_applies_only_to_positive_pixels():
    small = [1, 1, -1, 1]
    large = [3, 9, 1, -1]
    logits = np.array([[small], [large]], np.float32)
    masks = compute_masks(logits, (1, 4), rivals=[[1], [0]], head_starts=[5.0, 0.0])
    assert masks["a"].tolist() == [[True, False, False, True]]
    assert masks["b"].tolist() == [[False, True, True, False]]


def test_class_below_threshold_does_not_displace_exclusive_class():
    logits = np.array([[[4, 6]], [[2, 2]]], np.float32)
    masks = compute_masks(logits, (1, 2), rivals=[[1], [0]], thresholds=[5.0, 2 - 1e-3])
    assert masks["b"].tolist() == [[True, False]]


def test_postprocessor_removes_only_small_components_and_holes():
    logits = np.full((1, 20, 20), -5, np.float32)
    logits[0, 2:14, 2:14] = logits[0, 17:19, 2:5] = 5
    logits[0, 8:11, 8:11] = -5
    expected = logits[0] > 0
    logits[0, 4, 4] = -5
    logits[0, 17, 16:19] = 5
    assert np.array_equal(compute_masks(logits, (20, 20), speck_areas=[4 / 400])["a"], expected)


def test_thresholds_apply_per_class():
    logits = np.tile(np.arange(6, dtype=np.float32) - 0.5, (2, 1, 1))
    masks = compute_masks(logits, (1, 6), thresholds=[0.0, 3.0])
    assert [mask.sum() for mask in masks.values()] == [5, 2]


def test_cropped_result_uses_frame_coordinates():
    logits = np.random.default_rng(1).normal(size=(1, 6, 8)).astype(np.float32)
    uncropped = AnatomyResult(["a"], logits, (60, 80))
    cropped = AnatomyResult(["a"], logits, (100, 200), CropBox(0.1, 0.25, 0.7, 0.65))
    expected = np.pad(uncropped.masks["a"], ((10, 30), (50, 70)))
    assert np.array_equal(cropped.masks["a"], expected)
    assert cropped.areas["a"] == expected.mean()
    assert cropped.boxes["a"] == (np.array(uncropped.boxes["a"]) + np.tile([50, 10], 2)).tolist()
    assert len(cropped.boxes["a"]) == len(compute_mask_boxes(expected))


def test_removed_component_leaves_no_hole_in_exclusive_class():
    single_pixel = np.full((20, 20), -5, np.float32)
    weak_elsewhere = np.full((20, 20), 1, np.float32)
    for class_logits in (single_pixel, weak_elsewhere):
        class_logits[8, 8] = 9
        logits = np.stack([class_logits, np.full((20, 20), 5, np.float32)])
        masks = compute_masks(logits, (20, 20), rivals=[[1], [0]], speck_areas=[4 / 400] * 2)
        assert not masks["a"].any()
        assert masks["b"].all()


def test_hole_filling_takes_no_pixel_from_an_exclusive_class():
    logits = np.full((2, 20, 20), -8, np.float32)
    logits[0] = 4
    logits[:, 8:11, 8:11] = np.reshape([-8, 4], (2, 1, 1))
    masks = compute_masks(logits, (20, 20), rivals=[[1], [0]], speck_areas=[20 / 400, 4 / 400])
    assert (masks["a"].sum(), masks["b"].sum()) == (391, 9)


def test_filled_hole_is_not_a_confident_positive():
    logits = np.full((1, 20, 20), 4, np.float32)
    logits[0, 8, 8] = -8
    assert MaskPostprocessor(speck_areas=[4 / 400]).postprocess_logits(logits)[0, 8, 8] == 1
