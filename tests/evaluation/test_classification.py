import numpy as np
import pytest
from sklearn.metrics import average_precision_score, balanced_accuracy_score, precision_recall_curve

from lapsight.evaluation.bootstrap import compute_pooled_metric
from lapsight.evaluation.classification import (
    LabelPrediction,
    compute_precision_recall_curve,
    score_label_predictions,
)

LABELS = ["a", "b", "c"]


@pytest.fixture(params=[1, 6], ids=["tied", "distinct"])
def predictions(request):
    """Twelve surgeries with different score offsets. A tenth of the labels are missing."""
    rng, by_surgery = np.random.default_rng(0), {}
    for number in range(12):
        targets = (rng.random((rng.integers(50, 300), 3)) < [0.5, 0.2, 0.03]).astype(float)
        logits = 1.5 * targets + rng.normal(rng.normal(-1, 0.5), 1, targets.shape)
        targets[rng.random(targets.shape) < 0.1] = np.nan
        scores = (1 / (1 + np.exp(-logits))).round(request.param)
        by_surgery[f"s{number}"] = LabelPrediction(targets, scores)
    return by_surgery


def list_annotated_columns(predictions):
    targets = np.concatenate([prediction.targets for prediction in predictions])
    scores = np.concatenate([prediction.scores for prediction in predictions])
    return [(t[~np.isnan(t)], s[~np.isnan(t)]) for t, s in zip(targets.T, scores.T, strict=True)]


def compute_reference_map(predictions):
    return np.mean([average_precision_score(*pair) for pair in list_annotated_columns(predictions)])


def test_worked_example_omits_label_without_positive():
    targets = np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], float).T
    scores = np.array([[0.9, 0.8, 0.7, 0.1], [0.2, 0.6, 0.6, 0.1], [0.9, 0.1, 0.1, 0.1]]).T
    metrics = score_label_predictions({"s": LabelPrediction(targets, scores)}, LABELS).metrics
    actual = [metrics[f"test/{key}"] for key in ("ap/a", "ap/b", "ap/c", "map")]
    assert actual == pytest.approx([5 / 6, 1 / 2, np.nan, 2 / 3], nan_ok=True)
    assert metrics["test/balanced_accuracy"] == pytest.approx((3 / 4 + 5 / 6) / 2)
    assert metrics["test/prevalence/map"] == pytest.approx((1 / 2 + 1 / 4) / 2)


def test_scores_equal_scikit_learn(predictions):
    metrics = score_label_predictions(predictions, LABELS).metrics
    columns = list_annotated_columns(predictions.values())
    assert metrics["test/map"] == pytest.approx(compute_reference_map(predictions.values()))
    expected = np.mean([balanced_accuracy_score(t, s >= 0.5) for t, s in columns])
    assert metrics["test/balanced_accuracy"] == pytest.approx(expected)


def test_resampled_histograms_approximate_resampled_surgeries(predictions):
    by_case = score_label_predictions(predictions, LABELS).by_case
    totals, surgeries = np.array([*by_case["test/map"].values()]), list(predictions.values())
    resamples = np.random.default_rng(1).integers(12, size=(30, 12))
    actual = [compute_pooled_metric(totals, np.bincount(row, minlength=12)) for row in resamples]
    expected = [compute_reference_map([surgeries[index] for index in row]) for row in resamples]
    assert np.std(expected) > 0.025
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_curve_points_lie_on_scikit_learn_curve(predictions):
    targets, scores = list_annotated_columns(predictions.values())[1]
    precision, recall, _ = precision_recall_curve(targets, scores)
    actual = np.transpose(compute_precision_recall_curve(targets, scores)).round(9)
    assert set(map(tuple, actual)) <= set(zip(recall.round(9), precision.round(9), strict=True))
    assert actual[-1, 0] == 1
