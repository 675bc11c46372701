"""What a reviewer needs from a report and from a comparison."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from bs4 import BeautifulSoup

from browser import has_horizontal_overflow, open_page
from helpers import TINY_OVERRIDES, read_csv_rows, read_metrics, run_cli, train_recipe
from lapsight.evaluation.builtin_metrics import PHASE_METRICS
from lapsight.evaluation.confusion import ConfusionMatrix
from lapsight.evaluation.seed_scores import SeedScores
from lapsight.reports.timelines import plot_phase_timelines

pytestmark = pytest.mark.slow


def parse_page(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def read_header(run):
    return {term.text: term.find_next("dd").text for term in parse_page(run / "report.html")("dt")}


def read_table_rows(table):
    headings, *rows = ([cell.text for cell in row(["th", "td"])] for row in table("tr"))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def list_section_titles(path):
    return [heading.text for heading in parse_page(path)("h2")]


def list_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iterfind(".//{*}text")]


@pytest.fixture(scope="module")
def seeds_run(videos, tmp_path_factory):
    return train_recipe(
        "phase", videos, tmp_path_factory.mktemp("seeds"), *TINY_OVERRIDES, "seeds=[0,1]"
    )


def test_report_opens_with_header_and_intervals(trained):
    run = trained("anatomy")
    header = read_header(run)
    assert list(header) == ["Data", "Split", "Model", "Seeds", "Hardware", "Commit"]
    assert header["Split"] == "holdout: 3 training, 1 validation, 3 test surgeries"
    assert header["Model"] == "encoder test_resnet, seg decoder light, size 32 x 32"
    assert re.fullmatch(r"1 x .*CPU", header["Hardware"])
    page = parse_page(run / "report.html")
    row, expected = read_table_rows(page.table)[0], read_csv_rows(run / "tables/headline.csv")[0]
    assert (row["Metric"], row["Baseline"]) == ("IoU", "whole-image")
    assert row["Score"] == f"{read_metrics(run)['test/iou']:.3f}"
    assert row["95% CI"] == f"{float(expected['low']):.3f} to {float(expected['high']):.3f}"
    assert "Intersection over union" in page.table.tbody.abbr["title"]
    mean_row = read_table_rows(page.tfoot.parent)[-1]
    assert (mean_row["Structure"], mean_row["IoU"]) == ("Mean", row["Score"])
    assert (run / "figures/confusion-matrix.svg").exists()


def test_data_name_and_hash_do_not_depend_on_path_or_size(trained, masks, tmp_path):
    root = shutil.copytree(masks, tmp_path / "my-endoscapes2023")
    settings = [*TINY_OVERRIDES, "data.size=[32,48]", "trainer.max_epochs=1", "report.images=false"]
    header = read_header(train_recipe("anatomy", root, tmp_path / "run", *settings))
    name, _, description = header["Data"].partition(": ")
    assert name == "Endoscapes (my-endoscapes2023)"
    assert read_header(trained("anatomy"))["Data"] == f"{masks.name}: {description}"


def test_report_over_seeds_has_every_section_of_one_seed(seeds_run):
    titles = {
        title.removesuffix(" (seed 0)") for title in list_section_titles(seeds_run / "report.html")
    }
    assert titles > set(list_section_titles(seeds_run / "seeds/0/report.html"))
    assert {"Confusion matrix", "Phase timelines", "Learning curves"} < titles
    assert read_header(seeds_run)["Seeds"] == "0, 1"
    timelines = list(seeds_run.glob("figures/timelines/*.svg"))
    assert len(timelines) == 3
    assert list_svg_texts(timelines[0])[:3] == ["Ground truth", "Seed 0", "Seed 1"]
    assert {"seed 0", "seed 1"} < set(list_svg_texts(next(seeds_run.glob("figures/*accuracy.svg"))))


def test_confusion_matrix_averages_seeds():
    rows = [
        {"seed": s, "phase": "a", "as/a": value, "as/b": 1 - value}
        for s, value in enumerate((1, 0.5))
    ]
    assert ConfusionMatrix.from_rows(rows).fractions.tolist() == [[0.75, 0.25]]


def test_timeline_axis_matches_segments():
    figure = plot_phase_timelines("op", {"<a>": np.repeat([0, 1], [600, 1800])}, ["x & y", "z"])
    svg = ElementTree.fromstring(figure.data)
    ticks = {text.text: float(text.get("x")) for text in svg.iterfind(".//{*}text")}
    second_segment = svg.findall(".//{*}rect")[1]
    assert float(second_segment.get("x")) == pytest.approx(ticks["10"], abs=1)
    assert {"<a>", "x & y", "Elapsed time (min)"} < ticks.keys()


def test_baseline_difference_pairs_surgeries_by_name():
    totals = {f"op{index}": np.array([[0.3 + index / 20], [1]]) for index in range(10)}
    baseline = {name: values - [[0.1], [0]] for name, values in reversed(totals.items())}
    by_key = {"test/phase/accuracy": totals, "test/commonest-phase/accuracy": baseline}
    difference = SeedScores([by_key], PHASE_METRICS).build_summary_table()[-1]
    assert (difference["low"], difference["high"]) == pytest.approx((0.1, 0.1))


def test_compare_leads_with_backbone_and_shows_timelines(seeds_run, trained, tmp_path):
    path = tmp_path / "page.html"
    output = run_cli("compare", seeds_run, trained("phase-tecno"), "--out", path)
    assert "they differ in phase.backbone (tecno against lstm)" in output
    assert read_table_rows(parse_page(path).table)[0]["key"] == "phase.backbone"
    timelines = list(tmp_path.glob("page-figures/timelines/*.svg"))
    assert len(timelines) == 3
    labels = ["Ground truth", seeds_run.name, trained("phase-tecno").name]
    assert list_svg_texts(timelines[0])[:3] == labels
    for width_px in (1400, 390):
        for page_path in (path, seeds_run / "report.html"):
            with open_page(page_path.as_uri(), width_px) as page:
                assert not has_horizontal_overflow(page)


def test_compare_writes_masks_to_private_page(trained, tmp_path):
    runs = [trained("anatomy"), trained("anatomy-realtime")]
    run_cli("compare", *runs, "--out", tmp_path / "page.html")
    assert "image/jpeg" not in (tmp_path / "page.html").read_text()
    assert (tmp_path / "page-images.html").stat().st_mode & 0o077 == 0
    entries = parse_page(tmp_path / "page-images.html")(class_="entry")
    assert [entry.b.text for entry in entries] == ["s4", "s5", "s6"]
    assert [caption.text for caption in entries[0]("figcaption")][1:] == [run.name for run in runs]


def test_compare_scores_runs_whose_data_is_gone(trained, tmp_path):
    command = ["compare", trained("rsd"), trained("rsd-labels"), "--out", tmp_path / "page.html"]
    run_cli(*command)
    assert len(list(tmp_path.glob("page-figures/remaining-time/*.svg"))) == 3
    run_cli(*command, "--truth", tmp_path / "absent")
    assert "labels cannot be read" in (tmp_path / "page.html").read_text()
    assert not list(tmp_path.glob("page-figures/remaining-time/*.svg"))


def test_compare_draws_timelines_of_requested_methods_only(trained, tmp_path):
    run = trained("rsd-paper")
    entries = [f"{run}:{method}" for method in ("phase-cnn", "phase-lstm", "commonest-phase")]
    run_cli("compare", *entries, "--out", tmp_path / "page.html")
    texts = list_svg_texts(next(tmp_path.glob("page-figures/timelines/*.svg")))
    assert [text.partition(":")[2] for text in texts if ":" in text] == ["phase-cnn", "phase-lstm"]
