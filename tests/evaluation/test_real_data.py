"""Results on real data, compared with independently computed values."""

import numpy as np
import pytest
from PIL import Image

from helpers import read_csv_rows, read_metrics, score_predictions, train_recipe
from lapsight.sources.base import Request
from lapsight.sources.formats import read_mask_dataset, read_surgery_dataset
from lapsight.sources.io.label_maps import read_label_map

BASELINES = {
    "naive-mean": (705.5, 831.0),
    "naive-median": (696.9, 856.9),
    "phase-gt-mean": (533.7, 650.7),
    "phase-gt-median": (594.2, 776.3),
}


def test_baselines_match_reference_on_40_40_split(real, tmp_path):
    root = real / "cholec80"
    run = train_recipe("rsd-baselines", root, tmp_path, f"split.file={root / 'split-40-40.csv'}")
    for metrics in (
        read_metrics(run),
        {f"test/{key}": value for key, value in score_predictions("rsd", root, run).items()},
    ):
        for method, expected in BASELINES.items():
            maes_s = [metrics[f"test/{method}/{key}"] for key in ("mae_s", "mae_pooled_s")]
            assert maes_s == pytest.approx(expected, abs=0.05)
        assert metrics["test/elapsed-median/mae_s"] == pytest.approx(645, abs=1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], (86.94, 71.79, 84.10, 83.85)), (["--relaxed"], (88.08, 76.55, 88.15, 87.99))],
)
def test_phase_scores_match_tmrnet_reference(real, options, expected):
    metrics = score_predictions(
        "phases", real / "tmrnet/truth", real / "tmrnet/predicted", *options
    )
    percentages = [100 * metrics[key] for key in ("accuracy", "jaccard", "precision", "recall")]
    assert percentages == pytest.approx(expected, abs=0.005)


def test_phase_scores_use_overlap_with_shorter_target(real):
    metrics = score_predictions("phases", real / "cholec80", real / "tmrnet/predicted")
    assert (metrics["videos"], metrics["videos_not_predicted"], metrics["dropped_s"]) == (
        40,
        40,
        40,
    )


@pytest.mark.parametrize("diversity", ["sum", "weighted"])
@pytest.mark.slow
def test_split_balances_cholec80_durations(real, tmp_path, diversity):
    surgeries = read_surgery_dataset(Request(real / "cholec80")).surgeries
    assert sum(surgery.duration_s for surgery in surgeries.values()) == 184_498
    settings = ("methods=[naive-mean]", f"split.diversity={diversity}")
    split = read_csv_rows(
        train_recipe("rsd-baselines", real / "cholec80", tmp_path, *settings) / "splits.csv"
    )
    for fold in "0123":
        subsets = [
            [
                surgeries[row["case"]].duration_s
                for row in split
                if (row["fold"], row["split"]) == (fold, subset)
            ]
            for subset in ("train-cnn", "train", "val", "test")
        ]
        assert [len(subset) for subset in subsets] == [27, 26, 7, 20]
        assert np.ptp([np.mean(subset) for subset in subsets]) < 60


def test_cataract101_reader_returns_expected_timelines(real):
    dataset = read_surgery_dataset(Request(real / "cataract101"))
    surgery_269 = dataset.surgeries["case_269"]
    assert (len(dataset.surgeries), len(dataset.phases), surgery_269.duration_s) == (
        101,
        10,
        14734 // 25,
    )
    # The first two phases start at frames 68 and 1043.
    assert surgery_269.phases[[2, 3, 41, 42]].tolist() == [-1, 0, 0, 1]


def test_sparse_frames_align_with_labels_by_number(real):
    surgery = read_surgery_dataset(Request(real / "cholec80-frames", pictures=True)).surgeries[
        "video68"
    ]
    assert (surgery.duration_s, len(surgery.images)) == (1972, 266)
    assert surgery.images[16].name == "video68_000017.jpg"


def test_cholecseg8k_reader_maps_mask_values_to_classes(real):
    dataset = read_mask_dataset(real / "cholecseg8k")
    (sample,) = dataset.samples
    values, labels = (
        np.asarray(Image.open(sample.masks[0]))[..., 0],
        read_label_map(dataset, sample),
    )
    assert sample.surgery == "video01"
    assert {dataset.classes[label - 1] for label in labels[values == 21].tolist()} == {"liver"}
    assert (set(labels[values == 50].tolist()), set(labels[values == 255].tolist())) == ({0}, {255})


def test_segment_scores_match_tmrnet_reference(real):
    metrics = score_predictions("phases", real / "tmrnet/truth", real / "tmrnet/predicted")
    keys = ("edit", "f1_at_10", "f1_at_25", "f1_at_50", "f1_at_50_pooled", "accuracy_sd")
    expected = (18.22, 29.49, 28.51, 22.96, 14.92, 9.44)
    assert [100 * metrics[key] for key in keys] == pytest.approx(expected, abs=0.005)
    assert 100 * metrics["relaxed_accuracy"] == pytest.approx(88.08, abs=0.005)
