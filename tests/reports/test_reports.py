import json
import re
import shutil

import numpy as np
import pytest

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    read_metrics,
    run_cli,
    train_recipe,
    write_text_file,
)
from lapsight.evaluation.bootstrap import compute_pooled_metric
from lapsight.evaluation.results import Results
from lapsight.experiments.scoring.compare import compare
from lapsight.reports.summary import build_summary_section, format_metric_name


def assert_names_are_escaped(run):
    page = (run / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert page.count("<script") == 1  # sort_tables.js
    assert not re.findall(r'(?:src|href)="(?!data:|images\.html["#])', page)
    tables = "\n".join(
        path.read_text() for path in run.rglob("*.csv") if "stages" not in path.parts
    )
    assert "'=1+1" in tables
    assert not re.search(r'(^|,)"?=', tables, re.MULTILINE)


def test_report_escapes_html_and_formulas_in_names(masks, tmp_path):
    names = ["<script>", "=1+1", "$a_$", "d", "e", "f"]
    lines = "".join(f"{name},0,{400 + 90 * index},<script>\n" for index, name in enumerate(names))
    write_text_file(tmp_path / "timelines/phases.csv", f"video,start_s,end_s,phase\n{lines}")
    assert_names_are_escaped(
        train_recipe("rsd-baselines", tmp_path / "timelines", tmp_path / "rsd")
    )
    root = shutil.copytree(masks, tmp_path / "masks")
    for table in root.glob("*.csv"):
        write_text_file(
            table,
            table.read_text()
            .replace("liver", "<script>")
            .replace("tool", "=1+1")
            .replace("rare", "$a_$"),
        )
    assert_names_are_escaped(train_recipe("anatomy", root, tmp_path / "seg", *TINY_OVERRIDES))


@pytest.mark.parametrize(
    ("recipe", "phrases"),
    [
        (
            "rsd-paper",
            [
                "Durations of all",
                "Confusion",
                "The baseline commonest-phase",
                "Phase timelines",
                "Remaining time by surgery",
                "Learning curves",
                "data is generated",
            ],
        ),
        (
            "rsd-labels",
            [
                "inputs were annotations",
                "Calibration of the probability",
                "The baseline elapsed-median",
            ],
        ),
        ("anatomy", ['href="images.html"', "IoU of each image", "The baseline whole-image"]),
    ],
)
def test_report_contains_expected_figures(trained, recipe, phrases):
    page = (trained(recipe) / "report.html").read_text()
    assert [phrase for phrase in phrases if phrase not in page] == []


@pytest.mark.parametrize("recipe", ["rsd-labels", "anatomy"])
def test_compare_finds_no_difference_between_identical_runs(trained, recipe, tmp_path):
    results, caveats = compare([trained(recipe)] * 2)
    assert {row["difference"] for row in results.tables["differences"]} == {0}
    assert [(row["low"], row["high"]) for row in results.tables["verdicts"]] == [(0, 0)]
    assert [caveat for caveat in caveats if not caveat.startswith("All runs: ")] == []
    run_cli("compare", trained(recipe), trained(recipe), "--out", tmp_path / "page.html")
    assert "no clear difference" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_compare_groups_seeds_and_names_differing_settings(masks, tmp_path):
    overrides = [*TINY_OVERRIDES, "trainer.max_epochs=12", "seg.lr=1e-2", "seg.batch_size=3"]
    runs = [
        train_recipe("anatomy", masks, tmp_path / f"seed{seed}", *overrides, f"seed={seed}")
        for seed in (0, 1)
    ]
    results, _ = compare(
        [*runs, train_recipe("anatomy", masks, tmp_path / "bad", *overrides, "seg.lr=1e-9")]
    )
    (difference,) = results.tables["verdicts"]
    assert difference["difference"] < -0.3
    assert difference["verdict"] not in ("better", "worse")  # three surgeries, and one seed
    both_seeds = results.tables["side_by_side"][0]
    assert (both_seeds["seeds"], both_seeds["iou_sd"] > 0) == (2, True)
    assert difference["what_differs"] == "they differ in seg.lr (1e-09 against 0.01)"
    assert [row["key"] for row in results.tables["settings"]] == ["seg.lr", "seed"]
    for run in runs:
        split = f"split.file={run / 'splits.csv'}"
        run_cli("evaluate", run, f"data.root={masks}", split, f"run.dir={run}-evaluated")
    (difference,) = compare([f"{run}-evaluated" for run in runs])[0].tables["verdicts"]
    assert difference["what_differs"].startswith("they differ in the model (")


def test_compare_warns_of_different_test_sets_and_inputs(trained, videos, tmp_path):
    other_run = train_recipe("rsd-baselines", videos, tmp_path, *TINY_OVERRIDES, "split.folds=2")
    synthetic_caveat, *_, test_set_caveat, input_caveat = compare(
        [trained("rsd-paper"), other_run]
    )[1]
    assert synthetic_caveat.startswith("All runs: The data is generated")
    assert "different test cases (3 and 11)" in test_set_caveat
    assert "video, against phases" in input_caveat


def test_compare_quotes_only_differing_protocol_text(trained, tmp_path):
    run = shutil.copytree(trained("rsd-labels"), tmp_path / "other")
    state = json.loads((run / "run.json").read_text())
    state["protocol"] += " It is 2.5 times as strict."
    (run / "run.json").write_text(json.dumps(state))
    (caveat,) = [text for text in compare([trained("rsd-labels"), run])[1] if "protocol" in text]
    assert caveat.endswith("only the protocol of other says: “It is 2.5 times as strict.”")


def test_run_prints_summary_sentence_last(timelines, tmp_path):
    output = run_cli("run", "rsd-baselines", f"data.root={timelines}", f"run.dir={tmp_path}")
    *_, sentence, report = output.splitlines()
    assert report.startswith("Report: ")
    assert re.match(r"The MAE of .* \(95% interval .* The baseline elapsed-median", sentence)


def test_format_metric_name_omits_unit():
    assert format_metric_name("mae_long_s") == "MAE of long surgeries"


def test_report_lists_surgeries_from_worst_to_best(trained):
    run = trained("rsd-labels")
    forecast_rows = [
        row for row in read_csv_rows(run / "tables/per_video.csv") if row["method"] == "forecast"
    ]
    forecast_rows.sort(key=lambda row: -float(row["mae_s"]))
    listed_surgeries = re.findall(r"<summary><b>(.*?)</b>", (run / "report.html").read_text())
    assert listed_surgeries == [row["case"] for row in forecast_rows]


def test_report_saves_figures_as_files(trained):
    run = trained("rsd-labels")
    assert (run / "figures/test-mae.svg").read_text().count("<svg") == 1


@pytest.mark.parametrize("recipe", ["rsd-paper", "rsd-labels", "anatomy"])
def test_per_surgery_sums_reproduce_run_metrics(trained, recipe):
    scores = json.loads((trained(recipe) / "scores.json").read_text())
    expected = read_metrics(trained(recipe))
    actual = {
        key: compute_pooled_metric(np.array([*scores[key].values()]))
        for key in scores.keys() & expected
    }
    assert len(actual) > 15
    assert actual == pytest.approx({key: expected[key] for key in actual})


def test_summary_section_plots_mean_rounded_outside_interval():
    row = {"metric": "iou", "method": "model", "mean": 0.1 + 0.2, "low": 0.3, "high": 0.3}
    results = Results(tables={"headline": [row]})
    assert [figure.caption for figure in build_summary_section(results).figures] == [
        "Test IoU, with 95% intervals."
    ]
