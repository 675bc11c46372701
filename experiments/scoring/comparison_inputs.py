"""The inputs of `compare`: runs, single methods of runs, and external predictions."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.errors import UserError, suggest_closest_name
from ...core.files import read_json
from ...core.manifest import (
    RUN_FILE,
    list_seed_directories,
)
from ...evaluation.metric_specs import MetricCatalog
from ...evaluation.seed_scores import SeedScores
from ...evaluation.significance import TWO_SEEDS_CAVEAT
from ...sources.io.name_lookup import is_synthetic_dataset
from ..config.schema import TaskConfig
from ..loading import load_common_config, read_run_state
from ..pipeline.run_results import build_caveats
from .external_predictions import ExternalOptions, score_external_predictions

EXTERNAL_PREDICTIONS_CAVEAT = (
    "These predictions come from elsewhere. lapsight cannot know what their model was trained or "
    "tuned on, or whether it is causal. They count as one seed, with the other side's variance "
    "between seeds."
)


@dataclass(frozen=True)
class ComparisonEntry:
    """A run or a set of external predictions in a comparison, with all its seeds."""

    name: str
    inputs: str
    scores: SeedScores
    labels: dict[str, str | None]
    """For each test surgery, the hash of its labels where that is known."""
    caveats: list[str]
    directory: Path
    """The run directory of its first seed, or the external predictions."""
    method: str | None = None
    """The requested method, as in `RUN:time-lstm`."""
    seeds: list[int] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that affect results, except the seed. Files and classes appear as hashes."""
    protocol: str | None = None
    is_offline: bool = False
    sources: frozenset[str] = frozenset()
    """The hashes of the source code that produced its stages."""
    config: TaskConfig | None = None
    """A run's settings that every task has."""

    @property
    def title(self) -> str:
        return self.name + (" (offline)" if self.is_offline else "")

    def list_caveats(self) -> list[str]:
        """List `caveats`, plus a caveat if a trained method has exactly two seeds."""
        is_trained = any(self.scores.catalog.is_trained(key) for key in self.scores.primary_keys)
        if len(self.seeds) == 2 and is_trained:
            return [*self.caveats, TWO_SEEDS_CAVEAT]
        return list(self.caveats)

    def list_shared_surgeries(self, other: ComparisonEntry) -> list[str]:
        """List the test surgeries of both entries, except those whose label hashes differ."""
        names = []
        for name in sorted(self.labels.keys() & other.labels.keys()):
            label_hash, other_hash = self.labels[name], other.labels[name]
            if not label_hash or not other_hash or label_hash == other_hash:
                names.append(name)
        return names


def _select_method(scores: SeedScores, method: str, run: Path) -> SeedScores:
    methods = {str(key): key.method for key in scores.metric_keys}
    if method not in methods.values():
        valid_methods = dict.fromkeys(filter(None, methods.values()))
        raise UserError(
            f"{run}: has no scores of the method '{method}'. "
            f"{suggest_closest_name(method, valid_methods)}"
        )
    totals = {
        key: value for key, value in scores.totals_by_seed[0].items() if methods[key] == method
    }
    return replace(scores, totals_by_seed=[totals])


def _omit_encoder_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Omit the settings of the built-in encoder, for a run on features or labels."""
    if "model.encoder" not in settings:
        return settings
    return {
        key: value
        for key, value in settings.items()
        if key == "model.init_from" or not key.startswith(("model.", "data.size"))
    }


def _read_seed(run: Path, name: str, method: str | None) -> ComparisonEntry:
    state = read_run_state(run)
    if not state.get("folds") or not (state["test_cases"] or state["protocol"]):
        raise UserError(f"{run}: has no test results. It is unfinished, a trial or a final model.")
    scores = SeedScores([read_json(run / "scores.json")], MetricCatalog.from_dict(state["catalog"]))
    if not scores.primary_keys:
        raise UserError(
            f"{run}: has no scores by surgery, which a paired comparison needs. Return them from "
            "test_step, as docs/tasks.md describes."
        )
    config = load_common_config(run)
    settings = {
        key: value for key, value in (state["settings"] | state["hashes"]).items() if key != "seed"
    }
    if state.get("description") and "model.encoder" not in state["description"]["model"]:
        settings = _omit_encoder_settings(settings)
    scored_surgeries = dict.fromkeys(scores.list_surgeries(scores.primary_keys[0]))
    return ComparisonEntry(
        name=name,
        inputs=state["inputs"],
        scores=_select_method(scores, method, run) if method else scores,
        labels=state["test_cases"] or scored_surgeries,
        caveats=list(build_caveats(state, config).iter_messages()),
        method=method,
        seeds=[config.seed],
        settings=settings,
        protocol=state["protocol"],
        is_offline=bool(state["noncausal_networks"]),
        sources=frozenset(str(row["code"]["source"]) for row in state["produced_by"]),
        directory=run,
        config=config,
    )


def _is_another_seed(group: ComparisonEntry, run: ComparisonEntry) -> bool:
    def serialize_identity(entry: ComparisonEntry) -> str:
        return json.dumps(
            [entry.settings, entry.labels, entry.protocol, entry.method], sort_keys=True
        )

    is_same_experiment = serialize_identity(group) == serialize_identity(run)
    return is_same_experiment and bool(run.seeds) and run.seeds[0] not in group.seeds


def _merge_seeds(group: ComparisonEntry, run: ComparisonEntry) -> ComparisonEntry:
    return replace(
        group,
        scores=replace(
            group.scores, totals_by_seed=[*group.scores.totals_by_seed, *run.scores.totals_by_seed]
        ),
        seeds=group.seeds + run.seeds,
        sources=group.sources | run.sources,
        caveats=list(dict.fromkeys(group.caveats + run.caveats)),
    )


def _read_external_entry(path: Path, name: str, options: ExternalOptions) -> ComparisonEntry:
    scores = score_external_predictions(path, options)
    labels = dict.fromkeys(
        surgery for by_surgery in scores.totals_by_seed[0].values() for surgery in by_surgery
    )
    caveats = [EXTERNAL_PREDICTIONS_CAVEAT]
    if options.surgeries:
        caveats.append("Only their predictions for the runs' test surgeries are scored.")
    if options.truth and is_synthetic_dataset(options.truth):
        caveats.append("The truth is generated. These scores say nothing about real surgery.")
    return ComparisonEntry(name, "not known", scores, labels, caveats, path)


def _parse_run_argument(argument: str) -> tuple[Path, str | None]:
    directory, colon, method = argument.rpartition(":")
    if colon and not Path(argument).exists() and (Path(directory) / RUN_FILE).is_file():
        return Path(directory), method
    if not Path(argument).exists():
        raise UserError(f"{argument}: no such run or prediction directory.")
    return Path(argument), None


def read_comparison_entries(
    arguments: Sequence[str | Path], options: ExternalOptions
) -> tuple[list[ComparisonEntry], ExternalOptions]:
    """Read the entries in argument order, merging runs that differ only in their seed.

    Returns:
        The entries, and `options` completed from the first run's settings.
    """
    parsed_arguments = [_parse_run_argument(str(argument)) for argument in arguments]
    names = [
        ":".join(filter(None, (path.resolve().name, method))) for path, method in parsed_arguments
    ]
    names = [
        name if names.count(name) == 1 else f"{name} ({position})"
        for position, name in enumerate(names, 1)
    ]
    runs = {
        index: [_read_seed(seed, names[index], method) for seed in list_seed_directories(path)]
        for index, (path, method) in enumerate(parsed_arguments)
        if (path / RUN_FILE).is_file()
    }
    if runs:
        first = next(iter(runs.values()))[0]
        assert first.config is not None
        data = first.config.data
        options = replace(
            options,
            truth=options.truth or (Path(data.root) if data.root else None),
            surgeries={name for seeds in runs.values() for name in seeds[0].labels},
            reader=replace(options.reader, surgery_pattern=data.surgery_pattern),
            nsd_tolerance_px=first.settings.get("seg.nsd_tolerance_px"),
        )
    entries: list[ComparisonEntry] = []
    for index, (path, _) in enumerate(parsed_arguments):
        for run in runs.get(index) or [_read_external_entry(path, names[index], options)]:
            matches = (i for i, group in enumerate(entries) if _is_another_seed(group, run))
            group_index = next(matches, None)
            if group_index is not None:
                entries[group_index] = _merge_seeds(entries[group_index], run)
            elif any(group.name == run.name for group in entries):
                raise UserError(
                    f"{path}: its seeds differ in their folds or settings. Run its command again "
                    "without run.folds, or pass each seed directory separately."
                )
            else:
                entries.append(run)
    return entries, options
