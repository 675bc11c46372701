"""Mask post-processing is enabled per class, only if validation IoU stays within tolerance."""

import numpy as np
import pytest

from helpers import TINY_OVERRIDES, read_metrics, train_recipe, write_image, write_text_file
from lapsight.experiments.tasks.anatomy.postprocessing import select_postprocessing
from lapsight.processing.mask_postprocessing import MaskPostprocessor

CANDIDATE = MaskPostprocessor(
    rivals=[[1, 2], [0, 2], [0, 1]], head_starts=[0] * 3, speck_areas=[0.04] * 3
)


def select_postprocessor(logits, targets):
    def compute_ious(postprocessor):
        masks = postprocessor.postprocess_logits(logits) > 0
        ious = (masks & targets).sum((1, 2)) / (masks | targets).sum((1, 2)).clip(1)
        return np.where(targets.any((1, 2)), ious, np.nan)

    return select_postprocessing(CANDIDATE, compute_ious)


@pytest.fixture
def targets():
    """Return three disjoint masks of 20 x 20 pixels, where an area of 0.04 is 16 pixels."""
    masks = np.zeros((3, 20, 20), bool)
    for index in range(3):
        masks[index, 6 * index : 6 * index + 5, :10] = True
    return masks


def convert_to_logits(masks):
    return np.where(masks, 4, -4).astype(np.float32)


def test_selection_keeps_postprocessing_within_tolerance(targets):
    selected = select_postprocessor(convert_to_logits(targets), targets)
    assert (selected.rivals, selected.speck_areas) == (CANDIDATE.rivals, CANDIDATE.speck_areas)
    assert selected.hole_areas == CANDIDATE.speck_areas


@pytest.mark.parametrize(("side_length", "expected"), [(3, 0.01), (1, 0.0)])
def test_selection_lowers_min_area_for_class_with_small_components(targets, side_length, expected):
    targets[1, :side_length, 15 : 15 + side_length] = True
    assert select_postprocessor(convert_to_logits(targets), targets).speck_areas == [
        0.04,
        expected,
        0.04,
    ]


def test_selection_preserves_labeled_holes(targets):
    targets[0, 2, 2] = False
    assert select_postprocessor(convert_to_logits(targets), targets).hole_areas == [0.0, 0.04, 0.04]


def test_selection_drops_exclusivity_of_class_that_loses_true_positives(targets):
    logits = convert_to_logits(targets)
    logits[1][targets[0]] = 6
    assert select_postprocessor(logits, targets).rivals == [[], [2], [1]]


def test_selection_skips_class_absent_from_validation(targets):
    targets[2] = False
    selected = select_postprocessor(convert_to_logits(targets), targets)
    assert (selected.rivals, selected.speck_areas) == ([[1], [0], []], [0.04, 0.04, 0.0])


@pytest.mark.slow
def test_run_preserves_class_with_many_small_components(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["frame,surgery,split"]
    for index, subset in enumerate(["train"] * 16 + ["val"] * 4 + ["test"] * 4):
        mask = np.zeros((96, 128), np.uint8)
        for cell in rng.choice(20, 16, replace=False):
            top, left = np.multiply(divmod(cell, 5), 24) + 4 * rng.integers(1, 3, 2)
            mask[top : top + 12, left : left + 12] = 1
        image = rng.integers(60, 140, (6, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1)
        write_image(tmp_path / f"data/images/{index}.png", np.maximum(image, 240 * mask[..., None]))
        write_image(tmp_path / f"data/masks/{index}.png", mask)
        lines.append(f"{index},s{index // 4},{subset}")
    write_text_file(tmp_path / "data/frames.csv", "\n".join(lines))
    write_text_file(tmp_path / "data/classes.csv", "value,name\n1,clip\n")
    settings = ["data.size=[96,128]", "seg.lr=0.01", "seg.batch_size=2", "trainer.max_epochs=8"]
    metrics = read_metrics(
        train_recipe("anatomy", tmp_path / "data", tmp_path / "run", *TINY_OVERRIDES, *settings)
    )
    assert metrics["test/iou"] > metrics["val/iou"] - 0.1 > 0.4
