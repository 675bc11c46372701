"""Thresholds and mask postprocessing from run to bundle, and the report's error analysis."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    read_metrics,
    run_cli,
    train_recipe,
    write_image,
    write_text_file,
)
from lapsight.core.manifest import Manifest, TrainingStatistics
from lapsight.experiments.tasks.anatomy.postprocessing import propose_postprocessing
from lapsight.inference import load
from lapsight.sources.io.images import open_image, read_rgb
from lapsight.sources.prepared.images import PreparedImages

SETTINGS = [*TINY_OVERRIDES, "data.classes=[liver,tool]", "seg.lr=1e-2", "seg.batch_size=3"]


def test_threshold_is_fitted_on_validation_and_exported(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    # Add an unlabeled tool to two validation images and one test image.
    for number in (9, 10, 18):
        image = read_rgb(root / f"images/{number}.png").copy()
        image[5:25, number : number + 20] = (75, 235, 75)
        write_image(root / f"images/{number}.png", image)
        write_image(root / f"masks/{number}.png", np.eye(40, 48, dtype=np.uint8))
    settings = [*SETTINGS, "trainer.max_epochs=20", "seg.keep_best=false"]
    run = train_recipe("anatomy", root, tmp_path / "run", *settings)
    assert read_metrics(run)["test/false_alarms/tool"] == 1
    curve = [
        row for row in read_csv_rows(run / "tables/thresholds.csv") if row["structure"] == "tool"
    ]
    assert (curve[0]["false_alarms"], curve[-1]["false_alarms"]) == ("1", "0")

    train_recipe("anatomy", root, run, *settings, "seg.false_alarm_rate=0.1", "run.overwrite=true")
    assert len(list(run.glob("stages/seg-*"))) == 1
    liver_threshold, tool_threshold = Manifest.load(run / "models/fold0").masks.thresholds
    assert liver_threshold == 0 < tool_threshold
    run_cli("export", run, "--out", tmp_path / "bundle")
    bundle = load(tmp_path / "bundle")
    for number in (9, 10):
        result = bundle.push(read_rgb(root / f"images/{number}.png"))
        default_result = replace(result, decoding=replace(result.decoding, thresholds=None))
        assert (
            result.areas["tool"]
            <= bundle.manifest.statistics.alarm_areas[1]
            < default_result.areas["tool"]
        )


def test_classes_are_mutually_exclusive_unless_training_masks_overlap(dsad, tmp_path):
    root = shutil.copytree(dsad, tmp_path / "data")
    surgery_directory = next((root / "multilabel").iterdir())
    liver_path = next(surgery_directory.glob("mask*_liver.png"))
    full_mask = np.full_like(np.asarray(open_image(liver_path).convert("L")), 255)
    for organ in ("liver", "colon"):
        write_image(liver_path.with_name(liver_path.name.replace("liver", organ)), full_mask)
    images = PreparedImages(root, (32, 32))
    class_indices = images.resolve_class_indices(["colon", "liver", "ureter"])
    assert images.find_mutually_exclusive_classes([surgery_directory.name], class_indices) == [
        [2],
        [2],
        [0, 1],
    ]
    assert images.find_mutually_exclusive_classes(
        images.surgery_summaries.keys() - {surgery_directory.name}, class_indices
    ) == [[1, 2], [0, 2], [0, 1]]


def test_proposed_postprocessing_follows_training_areas(tmp_path):
    labels = np.ones((100, 100), np.uint8)
    labels[:10, :10] = 2
    write_image(tmp_path / "images/1.png", np.full((100, 100, 3), 99, np.uint8))
    write_image(tmp_path / "masks/1.png", labels)
    write_text_file(tmp_path / "classes.csv", "value,name\n1,liver\n2,duct\n")
    write_text_file(tmp_path / "frames.csv", "frame,surgery\n1,a\n")
    manifest = SimpleNamespace(statistics=TrainingStatistics(alarm_areas=[0.99, 0.001]))
    postprocessor = propose_postprocessing(
        PreparedImages(tmp_path, (100, 100)), ["a"], [0, 1], manifest
    )
    liver_offset, duct_offset = postprocessor.head_starts
    assert duct_offset - liver_offset == pytest.approx(2 * np.log(99), abs=0.01)
    assert postprocessor.speck_areas == [0.099, 0.0005]


def test_report_analyzes_errors_without_duplicate_frames(masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "data")
    for subdirectory in ("images", "masks"):
        shutil.copy(root / subdirectory / "19.png", root / subdirectory / "20.png")
    run = train_recipe("anatomy", root, tmp_path / "run", *SETTINGS, "report.worst=50")
    report = (run / "report.html").read_text()
    titles = ("By surgery", "Confusion matrix", "By size")
    assert all(f"<h2>{title}</h2>" in report for title in titles)
    worst_section = (run / "images.html").read_text().split("<h2>")[1]
    assert worst_section.startswith("The worst frames")
    assert worst_section.count("<figcaption>") == 8
    rows = read_csv_rows(run / "tables/per_surgery.csv")
    assert sorted(row["surgery"] for row in rows) == ["s4", "s5", "s6"]
