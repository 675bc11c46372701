"""The result files of a run directory: tables, metrics, the report and `run.json`."""

from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...core.files import write_csv_rows, write_json
from ...core.manifest import MODELS_DIRECTORY, get_seed_directory
from ...evaluation.results import Results, Rows
from ...evaluation.seed_aggregation import aggregate_seed_results
from ...evaluation.seed_scores import SeedScores
from ...reports.caveats import RunCaveats
from ...reports.page import Section
from ...reports.run import RunMetadata, write_run_page
from ...reports.seeds import build_seed_sections
from ...sources.io.name_lookup import is_synthetic_dataset
from ...sources.splits.files import write_split
from ..config.schema import TaskConfig
from ..config.serialization import get_public_settings
from ..loading import get_result_settings
from ..tracking.runs import RunDescription
from .fold_results import FinishedFolds
from .run_description import describe_run, format_report_header
from .source_version import get_source_version
from .task import Task

RunState = dict[str, Any]
"""The content of `run.json`."""


def build_caveats(state: RunState, config: TaskConfig) -> RunCaveats:
    return RunCaveats(
        is_synthetic=state["generated"],
        input_type=state["inputs"],
        noncausal_networks=state["noncausal_networks"],
        finished_folds=state["folds"],
        fold_count=state["fold_count"],
        tuned_on_fold=config.run.tuned_on_fold,
        external_inputs=state["external_inputs"],
        task_caveats=state.get("caveats", ()),
        distinct_surgeries=config.data.distinct_surgeries,
    )


@dataclass(frozen=True)
class ResultWriter:
    """Each `write` method fills an empty directory, and returns the results and the new state."""

    config: TaskConfig
    task: Task

    def _build_state(self, finished: FinishedFolds, source_versions: Rows) -> RunState:
        task, outputs = self.task, finished.outputs
        only_version = source_versions[0]["code"] if len(source_versions) == 1 else {}
        is_external = {
            "features": task.data.feature_provenance.has_external_files,
            "weights": finished.has_external_weights(),
        }
        noncausal_networks = outputs[0].manifest.non_causal_networks if outputs else []
        tested = [name for output in outputs for name in output.fold.test]
        return {
            "folds": list(finished.stages),
            "fold_count": len(finished.folds),
            "task": self.config.get_model_type(),
            "is_evaluation": task.is_evaluation,
            "inputs": task.data.input_type,
            "description": asdict(describe_run(task, finished.folds)),
            "generated": is_synthetic_dataset(task.data.root),
            "external_inputs": [name for name, value in is_external.items() if value],
            "caveats": task.list_caveats(),
            "protocol": task.describe_protocol(outputs) if outputs else "",
            "offline": bool(noncausal_networks),
            "noncausal_networks": noncausal_networks,
            "test_cases": {name: task.data.surgery_summaries[name].label_hash for name in tested},
            "versions": only_version.get("versions"),
            "commit": only_version.get("commit"),
            "produced_by": source_versions,
            "settings": get_result_settings(self.config),
            "catalog": task.get_metric_catalog().to_dict(),
        }

    def _build_metadata(self, by_seed: Mapping[int, FinishedFolds], state: RunState) -> RunMetadata:
        finished = next(iter(by_seed.values()))
        fits = [fit for folds in by_seed.values() for fit in folds.list_training_summaries()]
        hardware = list(dict.fromkeys(fit.hardware for fit in fits if fit.hardware))
        header = format_report_header(
            self.task,
            RunDescription(**state["description"]),
            finished.folds,
            len(state["test_cases"]),
            list(by_seed),
            hardware,
            state["produced_by"],
        )
        return RunMetadata(
            header=header,
            settings=get_public_settings(self.config),
            caveats=build_caveats(state, self.config),
            protocol=state["protocol"],
            folds=finished.folds,
            monitored_metrics={fit.name: fit.monitor for fit in fits},
            source_versions=state["produced_by"],
            source_hash=get_source_version().source,
            read_summary=self.task.data.read_log.summarize_by_topic(),
            is_evaluation=self.task.is_evaluation,
        )

    def _write_tables(self, directory: Path, results: Results, finished: FinishedFolds) -> None:
        for name, rows in results.tables.items():
            write_csv_rows(directory / "tables" / f"{name}.csv", rows)
        if self.task.data.surgery_summaries:
            write_split(directory / "splits.csv", finished.folds)
        write_json(directory / "metrics.json", results.metrics)

    def write_fold_results(
        self, finished: FinishedFolds, directory: Path, previous_state: RunState
    ) -> tuple[Results, RunState]:
        if not self.config.run.trial:
            finished.copy_models(directory / MODELS_DIRECTORY)
        finished.copy_predictions(directory)
        results = finished.compute_results(self.task)
        self._write_tables(directory, results, finished)
        write_json(directory / "scores.json", results.by_case)
        state = self._build_state(finished, finished.list_source_versions(previous_state))
        if finished.outputs:
            sections = self.task.build_report_sections(results, finished.outputs)
            metadata = self._build_metadata({self.config.seed: finished}, state)
            scores = SeedScores([results.by_case], results.catalog)
            write_run_page(directory / "report.html", metadata, results, scores, sections)
        # A task's subclass of `Results` may hold predictions, which other ranks do not need.
        return Results(results.metrics, results.tables, results.by_case, results.catalog), state

    def write_seed_results(
        self, by_seed: Mapping[int, FinishedFolds], directory: Path, previous_state: RunState
    ) -> tuple[Results, RunState]:
        """Write the results over seeds, which all have the same folds finished."""
        results_by_seed = {seed: each.compute_results(self.task) for seed, each in by_seed.items()}
        results = aggregate_seed_results(results_by_seed)
        first = next(iter(by_seed.values()))
        self._write_tables(directory, results, first)
        source_versions = [
            row for folds in by_seed.values() for row in folds.list_source_versions(previous_state)
        ]
        state = self._build_state(first, source_versions) | {"seeds": list(by_seed)}
        if first.outputs:
            metadata = self._build_metadata(by_seed, state)
            metadata = replace(metadata, settings={**metadata.settings, "seed": None})
            scores = SeedScores([r.by_case for r in results_by_seed.values()], results.catalog)
            links = {s: (get_seed_directory(Path(), s) / "report.html").as_posix() for s in by_seed}
            task_sections = self._build_task_sections(results_by_seed, first)
            sections = build_seed_sections(results, scores, task_sections, links)
            write_run_page(directory / "report.html", metadata, results, scores, sections)
        return results, state

    def _build_task_sections(
        self, results_by_seed: Mapping[int, Results], first: FinishedFolds
    ) -> list[Section]:
        """Build the task's sections over all seeds, and the first seed's where it has no other."""
        task, (seed, results) = copy(self.task), next(iter(results_by_seed.items()))
        report = self.config.report.model_copy(update={"images": False})  # each seed has its own
        task.config = self.config.model_copy(update={"report": report})
        sections = task.build_seed_sections(results_by_seed)
        titles = {section.title for section in sections}
        return sections + [
            replace(section, title=f"{section.title} (seed {seed})")
            for section in task.build_report_sections(results, first.outputs)
            if section.title not in titles
        ]
