"""Error analysis tables, on worked examples."""

import numpy as np
import pytest

from lapsight.core.records import MaskDataset, Sample
from lapsight.evaluation.masks import PixelCounts
from lapsight.evaluation.segmentation_error_analysis import (
    compute_confusion_table,
    score_by_mask_size,
    score_by_surgery,
    select_operating_point,
)
from lapsight.experiments.scoring.mask_counts import count_confusions
from lapsight.processing.run_length_encoding import RunLengthLabels, find_mask_edges


def build_counts(image, surgery, structure, tp, fp, fn, **extra_fields):
    return PixelCounts(
        image, surgery, 0, structure, (tp, fp, fn, 100 - tp - fp - fn), 0.05, **extra_fields
    )


def test_score_by_surgery_sorts_by_class_mean_iou():
    pixel_counts = [
        build_counts("1", "good", "a", 10, 0, 0),
        build_counts("2", "good", "a", 10, 10, 0),
        build_counts("2", "good", "b", 1, 0, 3),
        build_counts("3", "bad", "a", 1, 0, 9),
        build_counts("3", "bad", "b", 0, 6, 0),
    ]
    bad, good = score_by_surgery(pixel_counts, ["a", "b"])
    assert (bad["surgery"], bad["iou"], bad["false_alarms"]) == ("bad", 0.1, 1)
    assert (good["images"], good["iou/a"], good["iou"]) == (2, 0.75, 0.5)


def test_score_by_mask_size_uses_target_area_tertiles():
    pixel_counts = [build_counts(str(tp), "s", "a", tp, 0, 1) for tp in (39, 1, 3, 19, 9, 4)]
    table = score_by_mask_size(
        [*pixel_counts, build_counts("absent", "s", "a", 0, 9, 0)], ["a", "b"]
    )
    assert [row["median_area"] for row in table] == pytest.approx([0.03, 0.075, 0.3])
    assert [row["iou"] for row in table] == pytest.approx([0.625, 0.85, 0.9625])


def test_confusion_table_accounts_for_every_target_pixel():
    sample = Sample("1", "s", None, (), (0, 1))
    dataset = MaskDataset((sample,), ("a", "b"), {0: 0, 1: 1, 2: 2})
    labels = np.array([[1, 1, 1, 1, 2, 0, 255]], np.uint8)
    masks = {"a": np.array([[1, 0, 0, 0, 0, 1, 1]]) > 0, "b": np.array([[0, 1, 1, 0, 1, 0, 0]]) > 0}
    edges = {name: find_mask_edges(mask) for name, mask in masks.items()}
    runs = RunLengthLabels.from_pixels(labels)
    confusions = count_confusions(dataset, sample, runs, edges, {"a": 0, "b": 1})
    assert confusions == {"a": {"a": 1, "b": 2, "no class": 1}, "b": {"b": 1}}
    assert compute_confusion_table(
        [build_counts("1", "s", "a", 1, 1, 3, taken_for=confusions["a"])], ["a", "b"]
    ) == [{"structure": "a", "as/a": 0.25, "as/b": 0.5, "as/no class": 0.25}]


@pytest.mark.parametrize(("rate", "logit"), [(0.9, 0), (0.25, 1), (0.24, 2), (0.1, 3), (0, 3)])
def test_operating_point_is_lowest_sufficient_threshold(rate, logit):
    alarms = {-1: 12, 0: 8, 1: 4, 2: 2, 3: 1, 4: 1}
    curve = [
        {"logit": threshold, "false_alarms": alarm_count, "absent_images": 19}
        for threshold, alarm_count in alarms.items()
    ]
    assert select_operating_point(curve, rate)["logit"] == logit
