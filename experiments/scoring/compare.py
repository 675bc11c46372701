"""Comparison of runs, with paired differences over surgeries and seeds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...evaluation.metric_specs import MetricKey
from ...evaluation.results import Results
from ...evaluation.significance import INSUFFICIENT_DATA_PREFIX, compute_paired_difference
from ...reports.page import Section
from ..config.serialization import ARCHITECTURE_SETTINGS, rank_setting
from .comparison_figures import build_prediction_sections
from .comparison_inputs import ComparisonEntry, read_comparison_entries
from .external_predictions import ExternalOptions

NOT_USED = "not used"
MAX_LISTED_SETTINGS = 4


@dataclass
class Comparison(Results):
    """The tables of a comparison, and what they were computed from."""

    entries: Sequence[ComparisonEntry] = ()
    options: ExternalOptions = field(default_factory=ExternalOptions)

    def build_prediction_sections(self) -> list[Section]:
        """Read the entries' predictions, and plot them side by side."""
        return build_prediction_sections(self.entries, self.options)


def _select_metric_keys(
    entry: ComparisonEntry, metric_names: Sequence[str]
) -> dict[str, MetricKey]:
    """Map the requested metric names, or else the summary metrics, to the primary method's keys."""
    scores = entry.scores
    if not metric_names:
        return {
            key.name: key
            for primary_key in scores.primary_keys
            for key in scores.get_summary_keys(primary_key)
        }
    methods = [primary_key.method for primary_key in scores.primary_keys]
    available_keys = {str(key): key for key in scores.metric_keys}
    available_keys |= {key.name: key for key in scores.metric_keys if key.method in methods}
    return {
        available_keys[name].name: available_keys[name]
        for name in metric_names
        if name in available_keys
    }


def _check_metric_names(entries: Sequence[ComparisonEntry], metric_names: Sequence[str]) -> None:
    for name in metric_names:
        if not any(_select_metric_keys(entry, [name]) for entry in entries):
            available_keys = dict.fromkeys(
                key.name for entry in entries for key in entry.scores.metric_keys
            )
            raise UserError(
                f"--metric {name}: no run has it. {suggest_closest_name(name, available_keys)}"
            )


def _add_scores(results: Results, entry: ComparisonEntry, metric_names: Sequence[str]) -> None:
    scores = entry.scores
    selected_keys = _select_metric_keys(entry, metric_names).values()
    seed_count = len(scores.totals_by_seed)
    counts = {"seeds": seed_count, "surgeries": len(entry.labels)}
    results.add_row(
        "side_by_side",
        run=entry.title,
        **scores.compute_mean_and_sd_columns(selected_keys),
        **counts,
    )
    for key in scores.metric_keys:
        method = scores.catalog.methods.get(key.method)
        results.add_row(
            "runs",
            metric=str(key),
            run=entry.title,
            fed=(method and method.input_type) or entry.inputs,
            surgeries=int(scores.get_metric_samples(key).valid_surgery_mask.sum()),
            seeds=seed_count,
            **asdict(scores.compute_estimate(key)),
        )


def _list_class_names(entry: ComparisonEntry, key: MetricKey) -> set[str]:
    """List the classes over which the metric `key` is a mean."""
    return {
        class_key.class_name
        for class_key in entry.scores.metric_keys
        if replace(class_key, class_name="") == key
    } - {""}


def _compute_difference_row(
    baseline: ComparisonEntry,
    candidate: ComparisonEntry,
    baseline_key: MetricKey,
    candidate_key: MetricKey,
) -> dict[str, Any] | None:
    """Compute a row of paired differences, or None if no shared surgery has the metric."""
    scored_surgeries = set(baseline.scores.list_surgeries(baseline_key)) & set(
        candidate.scores.list_surgeries(candidate_key)
    )
    surgeries = [
        name for name in baseline.list_shared_surgeries(candidate) if name in scored_surgeries
    ]
    samples = (
        baseline.scores.get_metric_samples(baseline_key, surgeries),
        candidate.scores.get_metric_samples(candidate_key, surgeries),
    )
    if not surgeries:
        return None
    surgery_count = int((samples[0].valid_surgery_mask & samples[1].valid_surgery_mask).sum())
    if not surgery_count:
        return None
    difference = compute_paired_difference(
        *samples, candidate.scores.catalog.get_spec(str(candidate_key)).higher_is_better
    )
    baseline_classes = _list_class_names(baseline, baseline_key)
    candidate_classes = _list_class_names(candidate, candidate_key)
    if not candidate_key.class_name and baseline_classes != candidate_classes:
        difference = replace(difference, verdict=f"{INSUFFICIENT_DATA_PREFIX}different classes")
    return {
        "run": candidate.title,
        "against": baseline.title,
        "metric": str(candidate_key),
        "against_metric": "" if baseline_key == candidate_key else str(baseline_key),
        "surgeries": surgery_count,
    } | asdict(difference)


def _iter_key_pairs(
    baseline: ComparisonEntry, candidate: ComparisonEntry
) -> Iterator[tuple[MetricKey, MetricKey]]:
    """Yield the shared metric keys, then the key pairs of the primary methods if they differ."""
    available_keys = set(baseline.scores.metric_keys)
    yield from ((key, key) for key in candidate.scores.metric_keys if key in available_keys)
    baseline_methods = {key.quantity: key.method for key in baseline.scores.primary_keys}
    for primary_key in candidate.scores.primary_keys:
        baseline_method = baseline_methods.get(primary_key.quantity, primary_key.method)
        if baseline_method == primary_key.method:
            continue
        for key in candidate.scores.metric_keys:
            baseline_key = replace(key, method=baseline_method)
            if key.method == primary_key.method and baseline_key in available_keys:
                yield baseline_key, key


def _describe_setting_differences(
    baseline: ComparisonEntry, candidate: ComparisonEntry, pair: tuple[MetricKey, MetricKey]
) -> str:
    if not (baseline.settings and candidate.settings):
        return "the settings of outside predictions are not known"
    baseline_method, method = (key.method for key in pair)
    differences = []
    if baseline_method != method:
        differences.append(f"the method ({method} against {baseline_method})")
    differences += [
        f"{key} ({candidate.settings[key]} against {value})"
        for key, value in sorted(baseline.settings.items(), key=lambda item: rank_setting(item[0]))
        if candidate.settings.get(key, value) != value and not (key == "methods" and differences)
    ]
    return (
        f"they differ in {format_truncated_list(differences, MAX_LISTED_SETTINGS)}"
        if differences
        else "no setting differs"
    )


def _add_differences(
    results: Results,
    baseline: ComparisonEntry,
    candidate: ComparisonEntry,
    metric_names: Sequence[str],
) -> None:
    for pair in _iter_key_pairs(baseline, candidate):
        if row := _compute_difference_row(baseline, candidate, *pair):
            results.add_row("differences", **row)
    baseline_keys = _select_metric_keys(baseline, metric_names)
    candidate_keys = _select_metric_keys(candidate, metric_names)
    rows = []
    for name in (name for name in baseline_keys if name in candidate_keys):
        if row := _compute_difference_row(
            baseline, candidate, baseline_keys[name], candidate_keys[name]
        ):
            rows.append(row | {"metric": name, "against_metric": ""})
    if rows:
        results.tables.setdefault("main_differences", []).extend(rows)
        name = rows[0]["metric"]
        what_differs = _describe_setting_differences(
            baseline, candidate, (baseline_keys[name], candidate_keys[name])
        )
        results.add_row("verdicts", **rows[0], what_differs=what_differs)


def _iter_comparability_caveats(
    baseline: ComparisonEntry, candidate: ComparisonEntry
) -> Iterator[str]:
    """Yield a caveat for each difference that limits the comparability of two entries."""
    pair_name = f"{baseline.name} and {candidate.name}"
    shared_count = len(baseline.list_shared_surgeries(candidate))
    if not shared_count == len(baseline.labels) == len(candidate.labels):
        yield (
            f"{pair_name} used different test cases "
            f"({len(baseline.labels)} and {len(candidate.labels)}), so their means are not like "
            f"for like. Paired differences use the {shared_count} that they share."
        )
    class_names = [
        {key.class_name for key in entry.scores.metric_keys if key.class_name}
        for entry in (baseline, candidate)
    ]
    if all(class_names) and class_names[0] != class_names[1]:
        yield (
            f"Only one of {pair_name} has scores for "
            f"{format_truncated_list(sorted(class_names[0] ^ class_names[1]))}, so "
            "their means over classes are not like for like."
        )
    if baseline.scores.is_external or candidate.scores.is_external:
        return
    if baseline.sources != candidate.sources:
        yield f"{pair_name} were produced by different code. Each one's report says which."
    if baseline.inputs != candidate.inputs:
        yield f"{pair_name} had different inputs: {baseline.inputs}, against {candidate.inputs}."
    if baseline.is_offline != candidate.is_offline:
        yield (
            f"Of {pair_name}, one is offline and saw each surgery whole. "
            "They are not like for like."
        )
    for entry, counterpart in ((baseline, candidate), (candidate, baseline)):
        sentences = re.split(r"(?<=\.) ", entry.protocol or "")
        unique = [text for text in sentences if text not in (counterpart.protocol or "")]
        if unique:
            yield f"Of {pair_name}, only the protocol of {entry.name} says: “{' '.join(unique)}”"


def _iter_entry_caveats(entries: Sequence[ComparisonEntry]) -> Iterator[str]:
    """Yield each distinct caveat, prefixed with the names of the entries that it applies to."""
    caveats = [(entry.name, entry.list_caveats()) for entry in entries]
    for caveat in dict.fromkeys(text for _, texts in caveats for text in texts):
        names = [name for name, texts in caveats if caveat in texts]
        yield f"{'All runs' if len(names) == len(entries) else ', '.join(names)}: {caveat}"


def _add_settings(results: Results, runs: Sequence[ComparisonEntry]) -> None:
    by_run = {run.title: {"seed": ", ".join(map(str, run.seeds))} | run.settings for run in runs}
    keys = dict.fromkeys(key for settings in by_run.values() for key in settings)
    for key in sorted(keys, key=rank_setting):
        values = {title: str(settings.get(key, NOT_USED)) for title, settings in by_run.items()}
        is_architecture = key.rpartition(".")[2] in ARCHITECTURE_SETTINGS
        if len(set(values.values()) - (set() if is_architecture else {NOT_USED})) > 1:
            results.tables.setdefault("settings", []).append({"key": key} | values)


def compare(
    runs: Sequence[str | Path],
    metrics: Sequence[str] = (),
    external_options: ExternalOptions | None = None,
) -> tuple[Comparison, list[str]]:
    """Compare each run with the first, which is the baseline.

    Args:
        runs: Run directories, `RUN:METHOD` strings, or directories of external predictions.
        metrics: Metric names to show instead of the summary metrics. The first one determines
            the significance result.
        external_options: Options for scoring external predictions. None uses the defaults.

    Returns:
        The result tables, and the caveats that limit the comparison.

    Raises:
        UserError: If the runs belong to different tasks, or no run has a requested metric.
    """
    entries, options = read_comparison_entries(runs, external_options or ExternalOptions())
    baseline, *candidates = entries
    primary_metrics = baseline.scores.catalog.summaries.keys()
    mismatched = [
        entry for entry in candidates if primary_metrics.isdisjoint(entry.scores.catalog.summaries)
    ]
    if mismatched:
        raise UserError(
            f"{baseline.name} and {mismatched[0].name} are runs of different tasks. "
            "Compare runs of the same task."
        )
    _check_metric_names(entries, metrics)
    results = Comparison(catalog=baseline.scores.catalog, entries=entries, options=options)
    caveats = list(_iter_entry_caveats(entries))
    for entry in entries:
        _add_scores(results, entry, metrics)
    results.tables["runs"].sort(key=lambda row: row["metric"])
    for candidate in candidates:
        _add_differences(results, baseline, candidate, metrics)
        caveats += _iter_comparability_caveats(baseline, candidate)
        if not any(row["run"] == candidate.title for row in results.tables.get("verdicts", [])):
            caveats.append(
                f"{candidate.name} and {baseline.name} have no metric on the same surgeries."
            )
    _add_settings(results, [entry for entry in entries if entry.settings])
    return results, caveats
