"""Multi-seed runs and their comparison with `compare`."""

import re
import shutil
import statistics
import subprocess

import pytest

from helpers import (
    TINY_OVERRIDES,
    read_csv_rows,
    read_directory_contents,
    read_metrics,
    run_cli,
    train_recipe,
)
from lapsight.core.errors import UserError
from lapsight.experiments import run as run_from_python
from lapsight.experiments.scoring.compare import compare
from lapsight.experiments.scoring.external_predictions import ExternalOptions

BASE_SETTINGS = [
    *TINY_OVERRIDES,
    "split.folds=2",
    "methods=[elapsed-median,time-lstm]",
    "time_lstm.hidden=32",
]
MAE_KEY = "test/time-lstm/mae_s"


@pytest.fixture(scope="module")
def runs(timelines, tmp_path_factory):
    """Return a trained run, and a run with a near-zero learning rate whose name needs escaping."""
    directory = tmp_path_factory.mktemp("seeds")
    settings = [*BASE_SETTINGS, "trainer.max_epochs=25", "seeds=[0,1,2]"]
    trained_run = train_recipe("rsd-labels", timelines, directory / "good", *settings)
    untrained_run = train_recipe(
        "rsd-labels", timelines, directory / "=5%_a&b", *settings, "time_lstm.lr=1e-9"
    )
    return trained_run, untrained_run


@pytest.mark.slow
def test_each_seed_matches_single_seed_run(runs, timelines, tmp_path):
    single_seed_run = train_recipe(
        "rsd-labels", timelines, tmp_path, *BASE_SETTINGS, "trainer.max_epochs=25", "seed=1"
    )
    assert read_directory_contents(runs[0] / "seeds/1/predictions") == read_directory_contents(
        single_seed_run / "predictions"
    )


@pytest.mark.slow
def test_metrics_report_mean_and_sd_over_seeds(runs):
    seed_maes = [read_metrics(runs[0] / f"seeds/{seed}")[MAE_KEY] for seed in range(3)]
    mean, standard_deviation = statistics.mean(seed_maes), statistics.stdev(seed_maes)
    assert read_metrics(runs[0])[MAE_KEY] == pytest.approx(mean)
    assert read_metrics(runs[0])[f"seed_sd/{MAE_KEY}"] == pytest.approx(standard_deviation)
    assert f"{mean:.1f} ± {standard_deviation:.1f}" in (runs[0] / "report.html").read_text()


@pytest.mark.slow
def test_added_seed_trains_only_new_stages(runs, timelines, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    overrides = {"run.dir": str(run), "seeds": [0, 1, 2, 3]}
    result = run_from_python(run / "config.yaml", overrides)
    assert len(list(run.glob("stages/time-lstm-*"))) == 2 * 4
    assert set(result.tables["per_video"]["seed"]) == {0, 1, 2, 3}


@pytest.mark.slow
def test_seeds_share_seed_independent_stages(videos, tmp_path):
    train_recipe(
        "rsd",
        videos,
        tmp_path,
        *TINY_OVERRIDES,
        "cnn.target=none",
        "forecast.members=2",
        "seeds=[0,1]",
    )
    train_recipe("rsd-baselines", videos, tmp_path / "baselines", *TINY_OVERRIDES, "seeds=[0,1]")
    assert len(list(tmp_path.glob("stages/forecast-*"))) == 2
    assert len(list(tmp_path.glob("baselines/stages/test-*"))) == 1


def test_duplicate_seed_is_rejected(timelines, tmp_path):
    with pytest.raises(UserError, match="has a seed twice"):
        train_recipe("rsd-labels", timelines, tmp_path, "seeds=[0,0]")


@pytest.mark.slow
def test_compare_summarizes_significance_in_one_sentence(runs, tmp_path):
    mae_difference = read_metrics(runs[1])[MAE_KEY] - read_metrics(runs[0])[MAE_KEY]
    first_line = run_cli("compare", *runs, "--out", tmp_path / "page.html").splitlines()[0]
    assert first_line.startswith(
        f"=5%_a&b is worse than good: its MAE is higher by {mae_difference:.1f} s (95%"
    )
    assert first_line.endswith("on 12 surgeries; they differ in time_lstm.lr (1e-09 against 0.01).")
    assert list(tmp_path.glob("page-figures/*.svg"))


@pytest.mark.slow
def test_compare_accepts_any_reported_metric(runs):
    (row,) = compare(runs, ["mae_long_s"])[0].tables["verdicts"]
    key = "test/time-lstm/mae_long_s"
    assert row["difference"] == pytest.approx(
        read_metrics(runs[1])[key] - read_metrics(runs[0])[key]
    )
    with pytest.raises(UserError, match=r"mae_lnog_s: no run has it.*mae_long_s"):
        compare(runs, ["mae_lnog_s"])


@pytest.mark.slow
def test_compare_selects_output_format_by_suffix(runs, tmp_path):
    for suffix in ("csv", "md", "tex"):
        run_cli("compare", *runs, "--out", tmp_path / f"table.{suffix}")
        assert "inputs were annotations" in (tmp_path / f"table.{suffix}").read_text()
    table = {(row["run"], row["metric"]): row for row in read_csv_rows(tmp_path / "table.csv")}
    assert float(table["good", MAE_KEY]["mean"]) == pytest.approx(
        read_metrics(runs[0])[MAE_KEY], abs=0.01
    )
    assert table["'=5%_a&b", MAE_KEY]["verdict"] == "worse"
    untrained_mae = read_metrics(runs[1])[MAE_KEY]
    assert f"| =5%\\_a\\&b | {untrained_mae:.1f} ± " in (tmp_path / "table.md").read_text()
    assert rf"=5\%\_a\&b & {untrained_mae:.1f} $\pm$" in (tmp_path / "table.tex").read_text()
    best_mae = read_metrics(runs[0])[MAE_KEY]
    assert rf"good & \textbf{{{best_mae:.1f} $\pm$" in (tmp_path / "table.tex").read_text()
    with pytest.raises(UserError, match=r"suffix '\.xlsx'"):
        run_cli("compare", *runs, "--out", tmp_path / "table.xlsx")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.slow
def test_pasted_latex_table_compiles(runs, tmp_path):
    run_cli("compare", *runs, "--out", tmp_path / "table.tex")
    table = (tmp_path / "table.tex").read_text()
    paper = f"\\documentclass{{article}}\\begin{{document}}\n{table}The end.\\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"]
    subprocess.run(command, cwd=tmp_path, check=True)
    log = (tmp_path / "paper.log").read_text()
    assert re.search(r"Output written on .*1 page", log)
    assert "Overfull" not in log


@pytest.mark.slow
def test_external_predictions_score_same_as_source_run(runs, tmp_path):
    seed_run = runs[0] / "seeds/0"
    external_directory = shutil.copytree(seed_run / "predictions/time-lstm", tmp_path / "theirs")
    results, caveats = compare([seed_run, external_directory])
    (row,) = results.tables["verdicts"]
    assert (row["run"], row["surgeries"], row["difference"]) == ("theirs", 12, pytest.approx(0))
    assert any(text.startswith("theirs: These predictions come from else") for text in caveats)


def test_compare_scores_tmrnet_against_ground_truth(real):
    ground_truth = real / "tmrnet/truth"
    metric_names = ["accuracy", "jaccard/CalotTriangleDissection"]
    results, _ = compare(
        [ground_truth, real / "tmrnet/predicted"], metric_names, ExternalOptions(ground_truth)
    )
    accuracy, phase_jaccard = results.tables["main_differences"]
    assert accuracy["difference"] == pytest.approx(0.8694 - 1, abs=1e-4)
    assert (accuracy["surgeries"], phase_jaccard["high"] < 0) == (40, True)
