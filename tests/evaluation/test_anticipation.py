import numpy as np
import pytest

from lapsight.evaluation.anticipation import EventPrediction, add_anticipation_scores
from lapsight.evaluation.event_histograms import fit_present_ranges, predict_from_ranges
from lapsight.evaluation.results import Results
from lapsight.processing.anticipation import NEVER_S, compute_targets_min, compute_time_to_event_s
from lapsight.sources import PreparedSurgeries
from lapsight.sources.prepared.presence import build_presence_labels, select_events
from lapsight.sources.splits.published import select_named_split

HORIZONS_MIN = [2, 3, 5]


def score_tools(horizon_min, **columns_by_surgery):
    """Score rows of (target seconds, predicted minutes) for the tools `a` and `b`."""
    predictions = {}
    for name, (targets_s, minutes) in columns_by_surgery.items():
        targets_s, minutes = np.transpose(targets_s), np.transpose(minutes)[..., None]
        predictions[name] = EventPrediction("ab"[: targets_s.shape[1]], targets_s, minutes)
    results = Results()
    add_anticipation_scores(results, "", predictions, [horizon_min], {"a", "b"})
    return results.metrics


def test_target_worked_example():
    presence = np.array([0, 0, 0, 0, 1, 1, 0, 0], bool)[:, None]
    targets_min = compute_targets_min(compute_time_to_event_s(presence), [3 / 60])
    assert (60 * targets_min).ravel() == pytest.approx([3, 3, 2, 1, 0, 0, 3, 3])


def test_error_worked_example():
    metrics = score_tools(2, s=([[NEVER_S, 120, 90, 60, 6, 0]], [[2, 1.5, 1, 0.5, 0.4, 0.1]]))
    actual = [metrics[f"test/tools/{name}mae_2min"] for name in ("in", "out", "w", "e", "p")]
    assert actual == pytest.approx([0.4333, 0.25, 0.3417, 0.3, 0.45], abs=1e-4)


def test_errors_pool_seconds_and_omit_class_without_both_regions():
    long = ([[60, 60, 60, 200], [200] * 4], [[1, 1, 1, 2], [0] * 4])
    metrics = score_tools(2, long=long, short=([[60], [200]], [[2], [0]]))
    assert metrics["test/tools/inmae_2min"] == 1 / 4
    assert metrics["test/tools/wmae_2min"] == 1 / 8
    assert np.isnan(metrics["test/tools/wmae_2min/b"])


def test_histogram_stretches_to_given_duration():
    presence = [(np.arange(length) >= length / 2)[:, None] for length in (2000, 4000)]
    ranges = fit_present_ranges("oracle-hist", presence, [2])
    minutes = predict_from_ranges(ranges, [2], 700, 600)[:, 0, 0]
    assert minutes[[0, 180, 240, 300, 599, 650]] == pytest.approx([2, 2, 1, 0, 0, 2], abs=0.02)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("mean-hist", [0.558, 0.838, 1.403, 0.491, 0.720, 1.160]),
        ("oracle-hist", [0.493, 0.698, 1.098, 0.408, 0.559, 0.798]),
    ],
)
def test_baselines_on_cholec80_match_reference(real, method, expected):
    data = PreparedSurgeries(real / "cholec80", "annotations")
    fold = select_named_split(data.named_splits, "60-20", data.dataset.surgeries)
    events = select_events(data.dataset, data.dataset.phases)
    presence = {n: v == 1 for n, v in build_presence_labels(data.dataset, events).values.items()}
    ranges = fit_present_ranges(method, [presence[name] for name in fold.train], HORIZONS_MIN)
    mean_s, predictions = np.mean(data.get_durations_s(fold.train)), {}
    for name, length in zip(fold.test, data.get_durations_s(fold.test), strict=True):
        duration_s = length if method == "oracle-hist" else mean_s
        minutes = predict_from_ranges(ranges, HORIZONS_MIN, length, duration_s)
        predictions[name] = EventPrediction(
            events, compute_time_to_event_s(presence[name]), minutes
        )
    results = Results()
    add_anticipation_scores(results, method, predictions, HORIZONS_MIN, data.tools)
    assert [row["wmae"] for row in results.tables["anticipation"]] == pytest.approx(
        expected, abs=0.015
    )
