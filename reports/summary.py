"""The main results of a run beside their baselines: as a table, as sentences and as charts."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..evaluation.metric_specs import MetricCatalog, MetricKey
from ..evaluation.results import Results, Rows, compute_mean
from ..evaluation.seed_scores import SeedScores
from ..evaluation.significance import TWO_SEEDS_CAVEAT, compute_paired_difference
from .charts import GRAY, PALETTE, render_chart
from .page import ReportFigure, Section
from .tables import MISSING_VALUE_TEXT, TextTable, format_heading, format_number


def format_metric_name(metric: str) -> str:
    """Format the name of `metric` for use inside a sentence."""
    if match := re.fullmatch(r"(\w+)/(\w+mae)_([\d.]+)min(?:/(.+))?", metric):
        return f"{format_heading(match[2])} of {match[4] or match[1]} at {match[3]} min"
    quantity, _, class_name = metric.partition("/")
    name = format_heading(quantity).removesuffix(" (s)").removesuffix(" (px)")
    if (
        name.split()[0].istitle()
        and name not in ("Jaccard", "Brier", "Dice")
        and name[1:2].isalpha()
    ):
        name = name[0].lower() + name[1:]
    return f"{name} of {class_name}" if class_name else name


def format_with_interval(unit: str, value: float, low: float, high: float) -> str:
    """Format a value such as `434.0 s (95% interval 380.1 to 487.9)`, or alone if `low` is NaN."""
    in_seconds = unit == "s"
    text = format_number(value, in_seconds) + (f" {unit}" if unit else "")
    if low != low:
        return text
    interval = f"{format_number(low, in_seconds)} to {format_number(high, in_seconds)}"
    return f"{text} (95% interval {interval})"


def _describe_result(
    catalog: MetricCatalog, result: dict[str, Any], *baseline_rows: dict[str, Any]
) -> str:
    def format_estimate(row: dict[str, Any]) -> str:
        return format_with_interval(
            catalog.get_spec(row["metric"]).unit, row["mean"], row["low"], row["high"]
        )

    method_text = "" if result["method"] == "model" else f" of {result['method']}"
    text = f"The {format_metric_name(result['metric'])}{method_text} is {format_estimate(result)}."
    if not baseline_rows:
        return text
    baseline, difference = baseline_rows
    description = catalog.methods[baseline["method"]].baseline
    return (
        f"{text} The baseline {baseline['method']}, {description}, has "
        f"{format_estimate(baseline)}. The difference is {format_estimate(difference)}."
    )


def _plot_result_bars(rows: Rows) -> ReportFigure:
    def draw_bars(axes: Any) -> None:
        for row, color in zip(rows, (PALETTE[0], GRAY), strict=False):
            axes.barh(row["method"], row["mean"], color=color)
            axes.plot([row["low"], row["high"]], [row["method"]] * 2, "|-", color="black")
        axes.invert_yaxis()

    metric = rows[0]["metric"]
    caption = f"Test {format_metric_name(metric)}, with 95% intervals."
    return render_chart(caption, draw_bars, format_metric_heading(metric), height=1.4)


def _group_by_metric(summary_rows: Rows) -> list[Rows]:
    return [list(rows) for _, rows in groupby(summary_rows, lambda row: row["metric"])]


def format_summary_sentences(results: Results, seed_count: int = 1) -> list[str]:
    """Describe each metric of the table `headline`, and add a caveat if `seed_count` is 2."""
    groups = _group_by_metric(results.tables.get("headline", []))
    sentences = [_describe_result(results.catalog, *rows) for rows in groups]
    if sentences and seed_count == 2:
        sentences.append(TWO_SEEDS_CAVEAT)
    return sentences


def build_summary_section(results: Results, seed_count: int = 1) -> Section:
    """Build the section with a sentence and a bar chart for each metric of the table `headline`."""
    text = (
        f"Scores are means of {seed_count} seeds. The intervals include the variance between test "
        "surgeries and between seeds."
        if seed_count > 1
        else "The intervals include the variance between test surgeries. With seeds=[0,1,2], they "
        "also include that between seeds."
    )
    figures = [_plot_result_bars(rows) for rows in _group_by_metric(results.tables["headline"])]
    return Section(
        "Against the baseline", [*format_summary_sentences(results), text], figures=figures
    )


def format_metric_heading(metric: str) -> str:
    """Format the name of `metric` for a table, with its unit."""
    return format_metric_name(metric) if "/" in metric else format_heading(metric)


def _format_result_row(scores: SeedScores, key: MetricKey, baseline: str | None) -> dict[str, str]:
    spec, estimate = scores.catalog.get_spec(str(key)), scores.compute_estimate(key)

    def format_value(value: float) -> str:
        return format_number(value, spec.unit == "s")

    def format_range(low: float, high: float) -> str:
        return f"{format_value(low)} to {format_value(high)}" if low == low else MISSING_VALUE_TEXT

    row = {
        "Metric": format_metric_heading(key.name),
        "Score": format_value(estimate.mean),
        "95% CI": format_range(estimate.low, estimate.high),
        "SD over seeds": format_value(estimate.seed_sd),
        "Better": {True: "higher", False: "lower", None: MISSING_VALUE_TEXT}[spec.higher_is_better],
        "Method": key.method or MISSING_VALUE_TEXT,
    }
    baseline_key = replace(key, method=baseline or "")
    if not baseline or baseline_key not in scores.metric_keys:
        return row
    surgeries = scores.list_surgeries(key)
    samples = [scores.get_metric_samples(each, surgeries) for each in (baseline_key, key)]
    paired = compute_paired_difference(samples[0], samples[1], spec.higher_is_better)
    interval = format_range(paired.low, paired.high)
    return row | {
        "Baseline": baseline,
        "Baseline score": format_value(compute_mean(samples[0].scores_by_seed)),
        "Difference": f"{format_value(paired.difference)} ({interval})",
    }


def format_result_table(scores: SeedScores) -> TextTable | None:
    """Format the summary metrics with their intervals and baselines; None if there are none."""
    rows = []
    for primary_key in scores.primary_keys:
        baseline = scores.find_baseline_key(primary_key)
        for key in scores.get_summary_keys(primary_key):
            rows.append(_format_result_row(scores, key, baseline and baseline.method))
    rows = list({row["Metric"]: row for row in rows}.values())
    headings = [
        heading
        for heading in dict.fromkeys(heading for row in rows for heading in row)
        if any(row.get(heading, MISSING_VALUE_TEXT) != MISSING_VALUE_TEXT for row in rows)
    ]
    is_numeric = [heading not in ("Metric", "Better", "Method", "Baseline") for heading in headings]
    cells = [[row.get(heading, MISSING_VALUE_TEXT) for heading in headings] for row in rows]
    return TextTable(headings, is_numeric, cells) if rows else None
