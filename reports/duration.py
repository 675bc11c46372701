"""The sections of a duration report."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..estimators.registry import ESTIMATORS
from ..evaluation.duration import DurationPrediction
from ..evaluation.results import Results, Rows
from .charts import GRAY, PALETTE, get_palette_color, render_chart
from .page import ReportFigure, Section, SectionEntry
from .tables import format_table
from .timelines import plot_remaining_time

METHOD_COLORS = {
    method: get_palette_color(index) for index, method in enumerate(reversed(ESTIMATORS))
}
DURATION_RANGE_TITLES = {
    "all": "All surgeries",
    "short": "Short surgeries (T ≤ Q1)",
    "medium": "Medium surgeries (Q1 < T ≤ Q3)",
    "long": "Long surgeries (T > Q3)",
}


def _plot_duration_histogram(
    durations_s: Sequence[int], quartiles_s: Sequence[float]
) -> ReportFigure:
    def draw_histogram(axes: Any) -> None:
        axes.hist(np.array(durations_s) / 60, bins=20, color=GRAY, edgecolor="white")
        axes.yaxis.get_major_locator().set_params(integer=True)
        for name, value_s, style in zip(("Q1", "Q3"), quartiles_s, ("--", ":"), strict=True):
            axes.axvline(
                value_s / 60,
                color=PALETTE[0],
                linestyle=style,
                label=f"{name} = {value_s / 60:.1f} min",
            )

    return render_chart(
        f"Durations of all {len(durations_s)} surgeries.",
        draw_histogram,
        "Duration T (min)",
        "Surgeries",
    )


def _draw_reliability_curves(rows: Rows, axes: Any) -> None:
    for method in dict.fromkeys(row["method"] for row in rows):
        points = [
            (row["predicted_min"], row["mae_s"] / 60) for row in rows if row["method"] == method
        ]
        axes.plot(*np.transpose(points), "o-", markersize=3, color=METHOD_COLORS[method])
    axes.set_ylim(bottom=0)


def _build_reliability_section(rows: Rows) -> Section:
    figures = []
    for name, title in DURATION_RANGE_TITLES.items():
        range_rows = [row for row in rows if row["range"] == name]
        if any(row["seconds"] for row in range_rows):
            figures.append(
                render_chart(
                    f"Reliability: {title}",
                    partial(_draw_reliability_curves, range_rows),
                    "Predicted remaining time (min)",
                    "MAE (min)",
                )
            )
    text = (
        "The MAE over the seconds at which a method predicts 5, 10, … 30 minutes, ± 1 minute. A "
        "gap means that it never predicted that value."
    )
    legend = {row["method"]: METHOD_COLORS[row["method"]] for row in rows}
    if not figures:
        return Section(
            "Reliability", ["No method ever predicted 5 minutes or more, so there are no curves."]
        )
    return Section("Reliability", [text], figures=figures, legend=legend)


def _build_forecast_section(results: Results, horizons_s: set[float]) -> Section:
    tables = results.tables
    minutes = " or ".join(f"{horizon_s / 60:.3g}" for horizon_s in sorted(horizons_s))
    horizon_text = f"{minutes} minutes{' (by fold)' if len(horizons_s) > 1 else ''}"

    def draw_calibration(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color=GRAY, linewidth=1)
        for method in dict.fromkeys(row["method"] for row in tables["calibration"]):
            rows = [row for row in tables["calibration"] if row["method"] == method]
            predicted_probability, observed_frequency, time_fraction = (
                np.array([row[key] for row in rows]) for key in ("stated", "observed", "share")
            )
            axes.scatter(
                predicted_probability,
                observed_frequency,
                600 * time_fraction,
                METHOD_COLORS[method],
                alpha=0.75,
                linewidths=0,
                label=method,
            )

    text = [
        f"The next patient is called when a method first predicts {horizon_text} or less. Calls "
        "early and calls late are means over all surgeries, so their sum is the mean error of the "
        "call.",
    ]
    if "intervals" not in tables:
        return Section("Calling the next patient", text, [format_table(tables["timing"])])
    text.append(
        "The coverage of the 80% interval is a mean over surgeries. It should be 0.8, also in each "
        "tertile of the predicted and of the elapsed time."
    )
    overall_rows = [
        {key: value for key, value in row.items() if key != "range"}
        for row in tables["intervals"]
        if row["range"] == "all"
    ]
    figure = render_chart(
        f"Calibration of the probability of ending within {horizon_text}. A marker's area is its "
        "fraction of the seconds.",
        draw_calibration,
        "Predicted probability",
        "Observed frequency",
    )
    return Section(
        "Calling the next patient, and intervals",
        text,
        [
            format_table(tables["timing"]),
            format_table(overall_rows),
            format_table(tables["coverage"]),
        ],
        [figure],
    )


def _build_covariate_section(rows: Rows) -> Section:
    text = "The forecast against the same one trained without the covariates."
    return Section("Gain from the covariates", [text], [format_table(rows)])


def build_remaining_time_section(
    predictions_by_label: Mapping[str, Sequence[DurationPrediction]], scored_count: int, method: str
) -> Section:
    """Build each surgery's plot of the remaining time.

    Args:
        predictions_by_label: The predictions of each line, in the same surgery order. The first
            has the interval.
        scored_count: The number of leading lines whose mean MAE sorts the surgeries.
        method: The method of those lines.
    """
    entries = []
    for predictions in zip(*predictions_by_label.values(), strict=True):
        first, lines = predictions[0], (prediction.columns["rsd_s"] for prediction in predictions)
        figure = plot_remaining_time(
            first.surgery,
            first.target_s,
            dict(zip(predictions_by_label, lines, strict=True)),
            [first.columns[key] for key in ("rsd_low_s", "rsd_high_s") if key in first.columns],
        )
        mae_s = np.mean([each.absolute_errors_s for each in predictions[:scored_count]])
        score_text = f"MAE {mae_s:.0f} s, duration {first.duration_s / 60:.3g} min"
        entries.append((mae_s, SectionEntry(first.surgery, score_text, [figure])))
    text = f"From the highest to the lowest MAE of {method}."
    label, (first, *_) = next(iter(predictions_by_label.items()))
    text += f" A band is the 80% interval of {label}." if "rsd_low_s" in first.columns else ""
    entries.sort(key=lambda pair: -pair[0])
    return Section("Remaining time by surgery", [text], entries=[entry for _, entry in entries])


def build_duration_sections(
    results: Results,
    predictions_by_method: Mapping[str, Sequence[DurationPrediction]],
    durations_s: Sequence[int],
    quartiles_s: Sequence[float],
) -> list[Section]:
    """Build the error, reliability and forecast sections of a duration report.

    Args:
        results: The run's test metrics and tables.
        predictions_by_method: Test predictions of each method.
        durations_s: Durations of all surgeries, in seconds.
        quartiles_s: First and third quartile of the durations, in seconds.
    """
    rows = results.tables["mae"]

    def draw_bars(axes: Any) -> None:
        names = [row["method"] for row in rows]
        bars = axes.barh(
            names, [row["mae_s"] for row in rows], color=[METHOD_COLORS[name] for name in names]
        )
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.invert_yaxis()

    text = (
        "Mean absolute error in seconds: mean ± SD over test surgeries, then pooled over seconds, "
        "then for the shortest quarter of surgeries, the middle half and the longest quarter. "
        "elapsed-median uses only the elapsed time, so it is the baseline for any model."
    )
    figures = [
        render_chart("MAE of each method.", draw_bars, "MAE (s)"),
        _plot_duration_histogram(durations_s, quartiles_s),
    ]
    sections = [Section("Remaining duration", [text], [format_table(rows)], figures)]
    if "facts" in results.tables:
        sections.append(_build_covariate_section(results.tables["facts"]))
    horizons_s = {
        prediction.horizon_s
        for predictions in predictions_by_method.values()
        for prediction in predictions
    }
    return [
        *sections,
        _build_reliability_section(results.tables["reliability"]),
        _build_forecast_section(results, horizons_s),
    ]
