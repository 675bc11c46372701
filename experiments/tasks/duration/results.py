"""The duration task's metrics, tables and figures, computed from test predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ....core.manifest import Manifest
from ....core.records import SurgeryDataset
from ....estimators.forecast import ForecastEstimator, ForecastWithoutCovariates
from ....estimators.phase import PHASE_NETWORK
from ....estimators.registry import ESTIMATORS
from ....evaluation.bootstrap import stack_sums_and_counts
from ....evaluation.builtin_metrics import MAJORITY_PHASE_BASELINE
from ....evaluation.duration import (
    DURATION_RANGES,
    DurationPrediction,
    compute_quartiles_s,
    score_covariate_gain,
    score_duration_predictions,
)
from ....evaluation.phases import compute_accuracy
from ....evaluation.results import Results, Rows, compute_mean
from ....processing.timelines import UNLABELLED
from ....reports.confusion import build_confusion_sections
from ....reports.duration import build_duration_sections, build_remaining_time_section
from ....reports.page import Section
from ....reports.phases import PhaseReportData, build_phase_sections, build_timeline_sections
from ....sources.io.name_lookup import build_phase_index_map
from ...pipeline.task import FoldOutput
from ...scoring.phase_tables import PhaseTable
from ...tracking.panels import ChartSpec
from .predict import load_predictions

BASELINE_METHOD = "elapsed-median"


@dataclass
class DurationResults(Results):
    """Results, with the predictions that the report plots."""

    durations: dict[str, list[DurationPrediction]] = field(default_factory=dict)
    phases: PhaseReportData | None = None
    shows_phases_first: bool = False


def describe_timing(non_causal_networks: Sequence[str], has_durations: bool) -> str:
    """Return the protocol note on causality, and on MAE if `has_durations`.

    The text is stored in runs and compared between them, so it must not change.
    """
    timing = "Predictions are online, at 1 fps: the output at a second depends on nothing after it."
    if non_causal_networks:
        timing = (
            f"Predictions are at 1 fps. Those from {', '.join(non_causal_networks)} are offline: "
            "the output at a second depends on the whole surgery."
        )
    if not has_durations:
        return timing
    return (
        f"{timing} MAE is the mean over surgeries of each one's mean absolute error; pooled MAE "
        "weighs every second alike."
    )


def _load_fold_predictions(
    dataset: SurgeryDataset, outputs: Sequence[FoldOutput]
) -> dict[str, list[DurationPrediction]]:
    """Load each method's predictions, with phases as indices into `dataset.phases`."""
    by_method: dict[str, list[DurationPrediction]] = {}
    for output in outputs:
        phase_index_map = build_phase_index_map(output.manifest.classes, dataset.phases)
        horizon_s = output.manifest.statistics.horizon_s
        assert horizon_s is not None
        for name in output.fold.test:
            duration_s = dataset.surgeries[name].duration_s
            for method, columns in load_predictions(output.directory, name).items():
                if "phase" in columns:
                    columns["phase"] = phase_index_map[columns["phase"]]
                prediction = DurationPrediction(name, output.index, duration_s, columns, horizon_s)
                by_method.setdefault(method, []).append(prediction)
    return {
        method: sorted(predictions, key=lambda prediction: prediction.surgery)
        for method, predictions in by_method.items()
    }


def _score_phases(
    results: Results,
    dataset: SurgeryDataset,
    predicted: dict[str, list[DurationPrediction]],
    manifest: Manifest,
) -> PhaseReportData | None:
    """Score every network that predicts phases.

    `test/phase/...` holds the metrics of the `phase` network, or else of the last network.
    """
    by_network = {
        network.name: predictions
        for method, predictions in predicted.items()
        if (network := ESTIMATORS[method].network) and "phase" in predictions[0].columns
    }
    report_data = None
    ordered_networks = sorted(by_network.items(), key=lambda item: item[0] == PHASE_NETWORK.name)
    for network, predictions in ordered_networks if dataset.phases else ():
        timelines = {
            prediction.surgery: (
                dataset.surgeries[prediction.surgery].phases[prediction.columns["second"]],
                prediction.columns["phase"],
            )
            for prediction in predictions
        }
        covers_every_second = all(
            len(prediction.columns["second"]) == prediction.duration_s for prediction in predictions
        )
        table = PhaseTable.from_timelines(timelines, dataset.phases, covers_every_second)
        is_offline = network in manifest.non_causal_networks
        timing = "offline" if is_offline else "online"
        table.add_rows(results, method=network, fed=manifest.inputs, timing=timing)
        for prefix in (f"test/{network}/", "test/phase/"):
            results.metrics |= table.get_metrics(prefix) | {f"{prefix}offline": int(is_offline)}
            results.metrics |= table.get_metrics_by_phase(prefix)
            table.add_totals(results, prefix)
        report_data = PhaseReportData(
            f"{network} ({timing})", dataset.phases, timelines, table.strict, covers_every_second
        )
    return report_data


def _score_majority_phase(
    results: Results,
    dataset: SurgeryDataset,
    outputs: Sequence[FoldOutput],
    report_data: PhaseReportData,
) -> None:
    """Score the majority-class baseline, except for evaluations, which have no training labels."""
    accuracies = {}
    for output in outputs:
        if not output.fold.train:
            continue
        labels = np.concatenate(
            [dataset.surgeries[name].phases for name in output.fold.original_train]
        )
        majority_phase = np.bincount(labels[labels != UNLABELLED]).argmax()
        for name in output.fold.test:
            target = report_data.timelines[name][0]
            accuracies[name] = compute_accuracy(target[target != UNLABELLED] == majority_phase)
    if accuracies:
        values = list(accuracies.values())
        results.metrics[f"test/{MAJORITY_PHASE_BASELINE}/accuracy"] = compute_mean(values)
        results.add_totals(
            f"test/{MAJORITY_PHASE_BASELINE}/",
            accuracies,
            {"accuracy": stack_sums_and_counts(values)},
        )


def score_folds(
    dataset: SurgeryDataset, outputs: Sequence[FoldOutput], input_type: str
) -> DurationResults:
    """Compute phase and duration metrics from the test predictions of all folds.

    Args:
        dataset: The data set with the targets.
        outputs: The test output of each fold.
        input_type: The input type to report for estimators that declare none.
    """
    results = DurationResults()
    predicted = _load_fold_predictions(dataset, outputs)
    durations_s = [surgery.duration_s for surgery in dataset.surgeries.values()]
    quartiles = compute_quartiles_s(durations_s)
    duration_predictions = {
        method: predictions
        for method, predictions in predicted.items()
        if "rsd_s" in predictions[0].columns
    }
    report_data = _score_phases(results, dataset, predicted, outputs[0].manifest)
    if report_data:
        _score_majority_phase(results, dataset, outputs, report_data)
    for method, predictions in duration_predictions.items():
        score_duration_predictions(
            results, method, ESTIMATORS[method].input_type or input_type, predictions, quartiles
        )
    if ForecastWithoutCovariates.name in duration_predictions:
        score_covariate_gain(
            results,
            duration_predictions[ForecastWithoutCovariates.name],
            duration_predictions[ForecastEstimator.name],
        )
    results.durations, results.phases = duration_predictions, report_data
    results.shows_phases_first = PHASE_NETWORK.name in predicted
    return results


def _label_seeds(
    results_by_seed: Mapping[int, DurationResults], name: str
) -> dict[str, DurationResults]:
    """Key the results by their label in a plot, which is `name` for a single seed."""
    is_single = len(results_by_seed) == 1
    return {name if is_single else f"Seed {seed}": each for seed, each in results_by_seed.items()}


def build_phase_plots(results_by_seed: Mapping[int, DurationResults]) -> list[Section]:
    """Build the confusion matrix and each surgery's timelines, over all seeds."""
    by_label = _label_seeds(results_by_seed, "Prediction")
    phases = {label: results.phases for label, results in by_label.items() if results.phases}
    confusion = build_confusion_sections(list(by_label.values()), "seconds")
    return confusion + build_timeline_sections(phases) if phases else []


def build_duration_plots(results_by_seed: Mapping[int, DurationResults]) -> list[Section]:
    """Build each surgery's plot of the preferred method, with a line for each seed."""
    durations = next(iter(results_by_seed.values())).durations
    if not durations:
        return []
    *_, method = durations
    lines = {
        label: r.durations[method] for label, r in _label_seeds(results_by_seed, method).items()
    }
    if BASELINE_METHOD in durations:
        lines[BASELINE_METHOD] = durations[BASELINE_METHOD]
    return [build_remaining_time_section(lines, len(results_by_seed), method)]


def build_sections(results: DurationResults, dataset: SurgeryDataset) -> list[Section]:
    durations_s = [surgery.duration_s for surgery in dataset.surgeries.values()]
    sections = []
    if results.durations:
        quartiles_s = compute_quartiles_s(durations_s)
        sections = build_duration_sections(results, results.durations, durations_s, quartiles_s)
    sections += build_duration_plots({0: results})
    phase_sections = build_phase_sections(results, results.phases) if results.phases else []
    phase_sections += build_phase_plots({0: results})
    return phase_sections + sections if results.shows_phases_first else sections + phase_sections


def build_charts(tables: dict[str, Rows]) -> list[ChartSpec]:
    range_rows = [
        {"surgeries": f"{row['method']}: {name}", "mae_s": row[key]}
        for row in tables.get("mae", [])
        for name in DURATION_RANGES
        if (key := f"mae_{name}_s") in row
    ]
    title = "MAE (s) by duration range"
    charts = [ChartSpec("mae_by_duration_range", title, range_rows, "surgeries", "mae_s")]
    reliability = tables.get("reliability", [])
    for name in dict.fromkeys(row["range"] for row in reliability):
        rows = [row for row in reliability if row["range"] == name]
        title = f"Reliability: MAE (s) by predicted remaining time, {name} surgeries"
        charts.append(
            ChartSpec(f"reliability_{name}", title, rows, "predicted_min", "mae_s", "method")
        )
    rows, title = tables.get("calibration", []), "Calibration of p_ends_soon"
    return [*charts, ChartSpec("calibration", title, rows, "stated", "observed", "method")]
