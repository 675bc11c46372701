import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from lapsight.estimators.duration_statistics import PhaseInferred, predict_from_elapsed_time
from lapsight.evaluation.boxes import compute_union_iou
from lapsight.evaluation.duration import DurationPrediction, score_duration_predictions
from lapsight.evaluation.masks import PixelCounts, compute_image_scores, count_pixels, score_masks
from lapsight.evaluation.phases import score_phases
from lapsight.evaluation.results import Results
from lapsight.processing.mask_geometry import RunLengthMask, compute_mask_boxes
from lapsight.processing.run_length_encoding import RunLengthLabels, find_mask_edges, unite_masks
from lapsight.processing.timelines import compute_remaining_s

SEEDS = st.integers(0, 10_000)


@given(SEEDS)
def test_mask_scores_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    labels, predicted = rng.integers(3, size=(9, 9)).astype(np.uint8), rng.random((9, 9)) < 0.5
    states = np.array([0, 1] + [-1] * 254)
    counts = count_pixels(find_mask_edges(predicted), RunLengthLabels.from_pixels(labels), states)
    pair = labels[labels < 2] == 1, predicted[labels < 2]
    expected = [
        score_function(*pair)
        for score_function in (sk.f1_score, sk.jaccard_score, sk.precision_score, sk.recall_score)
    ]
    expected.append(sk.recall_score(*pair, pos_label=False))
    assert [
        score.item() for score in compute_image_scores(np.array([counts])).values()
    ] == pytest.approx(expected)


def test_score_masks_counts_absent_classes_only_as_false_alarms():
    counts = [(6, 2, 2, 90), (0, 0, 10, 90), (0, 9, 0, 91), (0, 1, 0, 99), (0, 0, 0, 100)]
    metrics = score_masks(
        [
            PixelCounts(str(index), "s", 0, "a", image_counts, 0.05)
            for index, image_counts in enumerate(counts)
        ],
        ["a", "b"],
    ).metrics
    assert metrics["test/iou"] == pytest.approx(0.3)
    assert metrics["test/precision/a"] == 0.75
    assert metrics["test/iou_pooled/a"] == pytest.approx(6 / 30)
    assert (metrics["test/false_alarms"], metrics["test/absent_images"]) == (1, 3)
    assert np.isnan(metrics["test/iou/b"])


@given(SEEDS)
def test_phase_scores_match_sklearn(seed):
    target, predicted = np.random.default_rng(seed).integers([[-1], [0]], [[3], [4]], size=(2, 80))
    metrics = score_phases({"v": (target, predicted)}, "abcd").summary
    pair = target[target >= 0], predicted[target >= 0]
    assert metrics["accuracy"] == pytest.approx(sk.accuracy_score(*pair))
    for name in ("jaccard", "precision", "recall"):
        assert metrics[name] == pytest.approx(
            getattr(sk, f"{name}_score")(*pair, labels=[0, 1, 2], average="macro")
        )


def test_duration_scores_match_worked_example():
    def build_prediction(name, duration_s, offset_s):
        predicted_s = compute_remaining_s(duration_s) + offset_s
        bounds = {"rsd_low_s": predicted_s - 100, "rsd_high_s": predicted_s + 100}
        return DurationPrediction(name, 0, duration_s, {"rsd_s": predicted_s} | bounds, 600)

    results = Results()
    score_duration_predictions(
        results,
        "m",
        "video",
        [build_prediction("a", 400, 30), build_prediction("b", 1200, 150)],
        (400, 800),
    )
    expected = {
        "mae_s": 90,
        "mae_pooled_s": 120,
        "mae_short_s": 30,
        "mae_long_s": 150,
        "coverage": 0.5,
        "width_s": 200,
        "mae_10min_before_end_s": 150,
        "mae_5min_before_end_s": 90,
        "call_late_s": 75,
        "call_early_s": 0,
    }
    assert {key: results.metrics[f"test/m/{key}"] for key in expected} == pytest.approx(expected)
    curve = [row["mae_s"] for row in results.tables["reliability"] if row["range"] == "all"]
    assert curve == pytest.approx([90, 150, 150, 150, np.nan, np.nan], nan_ok=True)


def test_phase_inferred_matches_worked_example():
    phases = np.array([-1, 0, 0, 2, 0, -1, 1, 1, 1])
    assert PhaseInferred([2, 10, 5]).predict_remaining_s(phases).tolist() == [
        17,
        17,
        16,
        5,
        17,
        16,
        15,
        14,
        13,
    ]


def test_phase_inferred_debounces_flicker():
    flickering = np.array([0, 0, 0, 2, 0, 1, 1, 1])
    assert PhaseInferred([9, 10, 5], debounce_s=2).predict_remaining_s(flickering).tolist() == [
        24,
        23,
        22,
        21,
        20,
        19,
        14,
        13,
    ]


@given(st.lists(st.integers(-1, 2), min_size=1), st.integers(1, 4))
def test_phase_inferred_stepwise_matches_full_sequence(phases, debounce_s):
    stepwise, phases = PhaseInferred([4, 9, 2], debounce_s), np.array(phases)
    steps = [stepwise.predict_remaining_s(phase[None]).item() for phase in phases]
    assert steps == PhaseInferred([4, 9, 2], debounce_s).predict_remaining_s(phases).tolist()


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(0, 60))
def test_elapsed_median_matches_remaining_durations(durations, second):
    remaining_s = [duration - second for duration in durations if duration > second] or [0]
    prediction = predict_from_elapsed_time(durations, np.array([second]), 10)
    assert prediction["rsd_s"].item() == pytest.approx(np.median(remaining_s))
    assert prediction["p_ends_soon"].item() == pytest.approx(np.mean(np.array(remaining_s) <= 10))


@given(SEEDS)
def test_union_iou_matches_rasterized_boxes(seed):
    corners = np.sort(np.random.default_rng(seed).integers(20, size=(2, 3, 2, 2)), axis=2).reshape(
        2, 3, 4
    )
    corners[..., 2:] += 1
    rasterized = np.zeros((2, 21, 21), bool)
    for canvas, boxes in zip(rasterized, corners, strict=True):
        for left, top, right, bottom in boxes:
            canvas[top:bottom, left:right] = True
    assert compute_union_iou(*corners) == pytest.approx(
        rasterized.all(0).sum() / rasterized.any(0).sum()
    )


def test_mask_boxes_enclose_each_connected_component():
    mask = np.zeros((8, 8), bool)
    mask[[0, 1], [0, 1]] = mask[4:6, 3:8] = True
    assert compute_mask_boxes(mask).tolist() == [[0, 0, 2, 2], [3, 4, 8, 6]]


@given(SEEDS, st.integers(12, 90), st.integers(12, 90))
def test_run_length_mask_matches_bilinear_resize(seed, height, width):
    logits = np.random.default_rng(seed).normal(-2, 1, (4, 9, 11)).astype(np.float32)
    resized_logits = torch.nn.functional.interpolate(
        torch.tensor(logits)[None], (height, width), mode="bilinear"
    )[0].numpy()
    is_unambiguous = abs(resized_logits) > 1e-4
    encoded_masks = [RunLengthMask.from_logits(plane, height, width) for plane in logits]
    masks = np.array([encoded_mask.to_dense_mask() for encoded_mask in encoded_masks])
    assert np.array_equal(masks[is_unambiguous], resized_logits[is_unambiguous] > 0)
    assert [encoded_mask.area_fraction for encoded_mask in encoded_masks] == pytest.approx(
        masks.mean((1, 2))
    )


@given(SEEDS, st.sampled_from([(1080, 1920), (481, 853), (7, 9)]))
def test_run_length_mask_boxes_match_dense_mask(seed, shape):
    """Logits of equal magnitude and either sign produce no gap narrower than a pixel."""
    blocks = np.random.default_rng(seed).choice([-1, 1], (4, 5), p=[0.7, 0.3])
    logits = np.kron(blocks, np.pad(np.ones((2, 2)), (0, 1))).astype(np.float32) - 0.3
    encoded_mask = RunLengthMask.from_logits(logits[:7, :9] if shape == (7, 9) else logits, *shape)
    assert sorted(encoded_mask.compute_boxes().tolist()) == sorted(
        compute_mask_boxes(encoded_mask.to_dense_mask()).tolist()
    )


def test_brier_score_weights_surgeries_equally():
    """`a` ends soon throughout, and `b` in the last of its four seconds."""
    predictions = [
        DurationPrediction(
            name,
            0,
            duration_s,
            {"rsd_s": np.ones(duration_s), "p_ends_soon": np.full(duration_s, 0.8)},
            horizon_s=1,
        )
        for name, duration_s in (("a", 1), ("b", 4))
    ]
    results = Results()
    score_duration_predictions(results, "m", "video", predictions, (1, 2))
    assert results.metrics["test/m/brier"] == pytest.approx((0.04 + (3 * 0.64 + 0.04) / 4) / 2)
    assert results.tables["calibration"][0]["observed"] == pytest.approx((1 + 1 / 4) / 2)


@given(SEEDS)
def test_run_length_counts_of_union_match_dense_counts(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=(6, 7)).astype(np.uint8)
    masks = rng.random((3, 6, 7)) < rng.choice([0, 0.3, 1], (3, 1, 1))
    actual = RunLengthLabels.from_pixels(labels).count_inside(
        unite_masks(map(find_mask_edges, masks))
    )
    assert actual.tolist() == np.bincount(labels[masks.any(0)], minlength=256).tolist()
