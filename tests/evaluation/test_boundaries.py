import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    read_csv_rows,
    read_metrics,
    run_cli,
    score_predictions,
    write_image,
    write_text_file,
)
from lapsight.evaluation.boundaries import compute_boundary_scores
from lapsight.evaluation.masks import PixelCounts, score_masks
from lapsight.processing.run_length_encoding import RunLengthLabels, find_mask_edges

TARGET = np.pad(np.ones((4, 4), bool), (2, 6))
SHIFTED = np.roll(TARGET, 2, axis=1)
WITH_OUTLIER = TARGET | (np.arange(144).reshape(12, 12) == 2 * 12 + 10)
LABEL_STATES = np.array([0, 1, *[-1] * 254])


def score_boundary(predicted, labels, tolerance_px=1):
    runs = RunLengthLabels.from_pixels(labels.astype(np.uint8))
    return compute_boundary_scores(find_mask_edges(predicted), runs, LABEL_STATES, tolerance_px)


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        (TARGET, (1, 0)),
        (SHIFTED, (2 / 3, 2)),
        (WITH_OUTLIER, (0.96, 2)),
        (np.zeros_like(TARGET), (0, math.hypot(12, 12))),
    ],
)
def test_worked_examples(predicted, expected):
    assert score_boundary(predicted, TARGET) == pytest.approx(expected)


def test_ignored_pixels_are_removed_from_prediction():
    labels = np.where(WITH_OUTLIER & ~TARGET, 255, TARGET)
    assert score_boundary(WITH_OUTLIER, labels) == (1, 0)


def compute_reference_scores(predicted, target, tolerance_px):
    """Use OpenCV's erosion and exact distance transform on dense masks."""
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    borders = [
        mask & (cv2.erode(mask.astype(np.uint8), kernel, borderValue=0) == 0)
        for mask in (predicted, target)
    ]
    distances = [
        cv2.distanceTransform((~other).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[border]
        for border, other in (borders, borders[::-1])
    ]
    nsd = sum((each <= tolerance_px).sum() for each in distances) / sum(map(len, distances))
    return nsd, max(np.percentile(each, 95) for each in distances)


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.5, 2.1]))
def test_scores_equal_independent_implementation(seed, height, width, tolerance_px):
    rng = np.random.default_rng(seed)
    fields = [cv2.resize(rng.random((5, 5)), (width, height)) for _ in range(2)]
    predicted, target = (field >= np.quantile(field, rng.random()) for field in fields)
    expected = compute_reference_scores(predicted, target, tolerance_px)
    assert score_boundary(predicted, target, tolerance_px) == pytest.approx(expected, abs=1e-4)


def test_metrics_are_omitted_if_stored_counts_lack_them():
    rows = [
        PixelCounts("a", "s", 0, "liver", (1, 1, 1, 1), 0.1, boundary=(0.5, 3.0)),
        PixelCounts("b", "s", 1, "liver", (1, 1, 1, 1), 0.1),
    ]
    assert score_masks(rows[:1], ["liver"]).metrics["test/hd95_px"] == 3
    assert "test/hd95_px" not in score_masks(rows, ["liver"]).metrics


def test_score_command_averages_over_images_with_class(tmp_path):
    empty = np.zeros_like(TARGET)
    for name, target, predicted in zip(
        "abc", (TARGET, TARGET, empty), (SHIFTED, empty, TARGET), strict=True
    ):
        noise = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
        write_image(tmp_path / f"truth/images/{name}.png", noise)
        write_image(tmp_path / f"truth/masks/{name}.png", target.astype(np.uint8))
        write_image(tmp_path / f"predicted/liver/{name}.png", predicted)
    write_text_file(tmp_path / "truth/classes.csv", "value,name\n1,liver\n")
    write_text_file(tmp_path / "truth/frames.csv", "frame,surgery\na,s\nb,s\nc,s\n")
    paths = (tmp_path / "truth", tmp_path / "predicted")
    scores = score_predictions("masks", *paths, "--nsd-tolerance-px=1")
    assert scores["nsd"] == pytest.approx(1 / 3)
    assert scores["hd95_px"] == pytest.approx((2 + math.hypot(12, 12)) / 2)
    assert scores["dice"] == scores["f1"] == 0.25
    assert scores["empty_predictions/liver"] == 1
    assert score_predictions("masks", *paths)["nsd"] == 0.5


def test_run_reports_and_compares_boundary_metrics(trained, masks, tmp_path):
    run = trained("anatomy-realtime")
    metrics, scores = read_metrics(run), score_predictions("masks", masks, run)
    for key in ("dice", "nsd", "hd95_px"):
        assert metrics[f"test/{key}"] == pytest.approx(scores[key])
    assert "HD95 (px)" in (run / "report.html").read_text()
    assert (
        "The false alarm rate is" in (run / "report.html").read_text()
        or not metrics["test/absent_images"]
    )
    run_cli("compare", run, run / "predictions", "--out", tmp_path / "a.csv")
    assert {"test/nsd", "test/hd95_px"} <= {
        row["metric"] for row in read_csv_rows(tmp_path / "a.csv")
    }
