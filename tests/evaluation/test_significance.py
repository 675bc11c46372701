"""`compare` reports "better" only if the seeds and surgeries support it."""

import numpy as np
import pytest

from helpers import TINY_OVERRIDES, run_cli, train_recipe
from lapsight.evaluation.bootstrap import stack_sums_and_counts
from lapsight.evaluation.builtin_metrics import MASK_METRICS
from lapsight.evaluation.seed_scores import SeedScores
from lapsight.evaluation.significance import (
    MetricSamples,
    compute_paired_difference,
    estimate_metric,
)
from lapsight.experiments.scoring.compare import compare


def build_samples(offsets, surgery_count=20, trained=True):
    """Build one seed per offset, which is added to the score of every surgery."""
    return MetricSamples(
        [
            stack_sums_and_counts(np.linspace(0.4, 0.6, surgery_count) + offset)
            for offset in offsets
        ],
        trained,
    )


@pytest.mark.parametrize(
    ("reference", "candidate", "verdict"),
    [
        (build_samples([0]), build_samples([0.03]), "no verdict: one seed"),
        (build_samples([0, 0.001, 0.002]), build_samples([0.03]), "no verdict: one seed"),
        (build_samples([0], trained=False), build_samples([0.03], trained=False), "better"),
        (build_samples([0], trained=False), build_samples([-0.03, -0.031, -0.032]), "worse"),
        (build_samples([0, 0.03, -0.02]), build_samples([0.03, 0.05, 0]), "no clear difference"),
        (
            build_samples([0, 0.001], 5),
            build_samples([0.3, 0.301], 5),
            "no verdict: under 10 surgeries",
        ),
    ],
)
def test_paired_difference_returns_expected_verdict(reference, candidate, verdict):
    assert compute_paired_difference(reference, candidate, True).verdict == verdict


def test_seed_interval_matches_welch():
    """Both SDs are 0.01 and t(4) = 2.776, so the margin is 2.776 * 0.01 * sqrt(2 / 3)."""
    difference = compute_paired_difference(
        build_samples([0, 0.01, 0.02]), build_samples([0.1, 0.11, 0.12]), False
    )
    assert (difference.low, difference.high) == pytest.approx(
        (0.1 - 0.02267, 0.1 + 0.02267), abs=1e-5
    )
    assert difference.verdict == "worse"


@pytest.mark.parametrize(
    ("seed_count", "surgery_count", "seed_sd", "surgery_sd"),
    [(2, 12, 0.02, 0.02), (3, 40, 0.02, 0.02), (3, 10, 0.001, 0.05), (5, 40, 0.005, 0.03)],
)
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.slow
def test_paired_difference_bounds_false_positive_rate(
    seed_count, surgery_count, seed_sd, surgery_sd, is_external
):
    """Each method has a random effect per surgery, and each seed adds independent noise."""
    rng = np.random.default_rng(0)

    def draw_samples(sample_seed_count, assumes_equal_variance):
        surgery_effects = rng.normal(0, surgery_sd, surgery_count)
        seed_noise = rng.normal(0, seed_sd, (sample_seed_count, 1)) + rng.normal(
            0, 0.01, (sample_seed_count, surgery_count)
        )
        return MetricSamples(
            [stack_sums_and_counts(0.8 + surgery_effects + noise) for noise in seed_noise],
            True,
            assumes_equal_variance,
        )

    def draw_verdict():
        candidate = draw_samples(1 if is_external else seed_count, is_external)
        return compute_paired_difference(draw_samples(seed_count, False), candidate, True).verdict

    verdicts = [draw_verdict() for _ in range(500)]
    assert 0 < verdicts.count("better") + verdicts.count("worse") <= 0.07 * 500


@pytest.mark.slow
def test_compare_requires_seeds_only_for_trained_methods(timelines, tmp_path):
    naive = train_recipe("rsd-baselines", timelines, tmp_path / "naive", "methods=[naive-mean]")
    phases = train_recipe(
        "rsd-baselines", timelines, tmp_path / "phases", "methods=[phase-gt-mean]"
    )
    undertrained_settings = ["methods=[time-lstm]", "trainer.max_epochs=1", "time_lstm.lr=1e-9"]
    lstm = train_recipe("rsd-labels", timelines, tmp_path / "lstm", *undertrained_settings)
    rows = compare([naive, phases, lstm])[0].tables["verdicts"]
    assert [row["verdict"] for row in rows] == ["better", "no verdict: one seed"]


@pytest.mark.slow
def test_time_lstm_outperforms_elapsed_median_on_real_data(real, tmp_path):
    data = real / "cataract101"
    settings = ["methods=[elapsed-median,time-lstm]", "split.folds=1", "seeds=[0,1]"]
    run = train_recipe("rsd-labels", data, tmp_path, *settings)
    (row,) = compare([f"{run}:elapsed-median", f"{run}:time-lstm"])[0].tables["verdicts"]
    assert (row["metric"], row["verdict"]) == ("mae_s", "better")


def test_intervals_are_clipped_to_metric_range():
    def build_iou_samples(values):
        seeds = [{"test/iou": {name: [[value], [1]] for name in "ab"}} for value in values]
        return SeedScores(seeds, MASK_METRICS).get_metric_samples(
            MASK_METRICS.parse_key("test/iou")
        )

    reference, candidate = build_iou_samples([0.1, 0.8]), build_iou_samples([0.0, 0.9])
    score = estimate_metric(reference)
    difference = compute_paired_difference(reference, candidate, True)
    assert (score.low, score.high, difference.low, difference.high) == (0, 1, -1, 1)


def test_two_seed_run_reports_caveat(timelines, tmp_path):
    settings = [
        f"data.root={timelines}",
        f"run.dir={tmp_path}",
        "methods=[time-lstm]",
        *TINY_OVERRIDES,
    ]
    output = run_cli("run", "rsd-labels", *settings, "seeds=[0,1]")
    texts = [output, (tmp_path / "report.html").read_text(), " ".join(compare([tmp_path])[1])]
    assert ["third seed" in text for text in texts] == [True] * 3


def test_compare_withholds_verdict_for_different_classes(trained, masks, tmp_path):
    liver = train_recipe("anatomy", masks, tmp_path, *TINY_OVERRIDES, "data.classes=[liver]")
    rows = compare([trained("anatomy"), liver])[0].tables["differences"]
    withheld = {row["metric"] for row in rows if row["verdict"] == "no verdict: different classes"}
    assert ("test/iou" in withheld, "test/iou/liver" in withheld) == (True, False)
