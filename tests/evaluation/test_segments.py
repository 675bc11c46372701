"""Segment metrics, on worked examples."""

import math

import numpy as np
import pytest
from sklearn.metrics import f1_score

from lapsight.evaluation.phases import score_phases


def parse_phases(text):
    return np.array(["abc".find(letter) for letter in text])


def score_pairs(*pairs):
    videos = {
        str(index): (parse_phases(target), parse_phases(predicted))
        for index, (target, predicted) in enumerate(pairs)
    }
    return score_phases(videos, "abc")


@pytest.mark.parametrize(
    ("target", "predicted", "expected"),
    [
        ("aabbcc", "aabbcc", {"edit": 1, "f1_at_50": 1, "delay_s": 0, "missed_changes": 0}),
        ("aaaabbbb", "abaaaabb", {"edit": 0.5, "f1_at_25": 4 / 6, "f1_at_50": 2 / 6, "delay_s": 2}),
        ("aabbcc", "aaaccc", {"edit": 2 / 3, "segments": 2, "delay_s": 0, "missed_changes": 0.5}),
        ("aa--aabb", "aaccaabb", {"edit": 1, "segments": 2}),
        ("abc", "cba", {"edit": 1 / 3, "f1_at_10": 1 / 3}),
    ],
)
def test_segment_metrics_match_worked_examples(target, predicted, expected):
    summary = score_pairs((target, predicted)).summary
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


def test_score_phases_handles_undefined_scores():
    scores = score_pairs(("aabbcc", "aaaccc"), ("aabb", "aabb"), ("--", "aa"))
    assert scores.summary["undefined_precisions"] == 1
    assert scores.summary["edit_sd"] == pytest.approx(np.std([2 / 3, 1], ddof=1))
    assert scores.summary["f1_at_50_pooled"] == pytest.approx(8 / 9)
    rows = scores.by_video_and_phase
    assert [(row["case"], row["phase"]) for row in rows] == [*zip("00011", "abcab", strict=True)]
    assert math.isnan(rows[1]["precision"])
    assert math.isnan(scores.by_video[2]["accuracy"])


def test_macro_f1_matches_sklearn():
    target, predicted = np.random.default_rng(0).integers(3, size=(2, 200))
    macro_f1 = score_phases({"a": (target, predicted)}, "abc").summary["f1"]
    assert macro_f1 == pytest.approx(f1_score(target, predicted, average="macro"))


def test_segment_metrics_exclude_background():
    videos = {
        "op": (parse_phases("aabbaaccaa"), parse_phases("aabbaabbaa")),
        "empty": (parse_phases("aa"), parse_phases("aa")),
    }
    summary = score_phases(videos, ["background", "cut", "sew"]).summary
    assert (summary["edit"], summary["f1_at_10"], summary["f1_at_10_pooled"]) == (0.5, 0.5, 0.5)
