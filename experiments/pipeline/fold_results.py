"""The record that each finished fold leaves, and what is read from all of them."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...core.files import copy_file, read_json, write_json
from ...core.manifest import MANIFEST_FILE, Manifest, SavedModel
from ...core.network_specs import SequenceSpec
from ...core.records import Fold
from ...evaluation.results import Results, Rows, compute_mean
from ...evaluation.seed_scores import SeedScores
from ...sources.deduplication.provenance import (
    EXTERNAL_MARKER_FILE,
    MODEL_FILES,
    TrainingProvenance,
)
from ..migrations import upgrade_fit_record
from .source_version import SourceVersion
from .stage import StageContext
from .stage_cache import FIT_FILE, read_source_versions
from .task import FoldOutput, Task

RECORD_FILE = "stages.json"


@dataclass(frozen=True)
class FoldStages:
    """The names of a fold's stage directories. They are relative, so that a run can be moved."""

    fits: list[str]
    test: str | None
    features: Sequence[str] = ()
    """All other stages."""


def save_fold_record(records: Path, context: StageContext, provenance: TrainingProvenance) -> None:
    """Record the model, the provenance and the stages of the finished fold of `context`."""
    outputs = context.outputs.items()
    # A `train` stage replaces an earlier one of the same name.
    fits = list(
        {stage.name: path.name for stage, path in outputs if stage.role == "train"}.values()
    )
    test = next(
        (path.name for stage, path in reversed(list(outputs)) if stage.role == "test"), None
    )
    others = [path.name for _, path in outputs if path.name not in (*fits, test)]
    directory = records / str(context.fold_index)
    context.model.manifest.save(directory)
    provenance.save(directory)
    write_json(directory / RECORD_FILE, asdict(FoldStages(fits, test, others)))


@dataclass(frozen=True)
class TrainingSummary:
    """The content of a training stage's `fit.json`."""

    name: str
    monitor: str | None
    """The validation key that selected the weights."""
    kept: dict[str, float | None]
    """The metrics of those weights."""
    history: Rows
    hardware: str | None = None
    """The count and the name of the devices. Formats 1 and 2 did not record it."""


class FinishedFolds:
    """Those of a run's `folds`, or of the ones in `indices`, that any job has finished."""

    def __init__(
        self,
        records: Path,
        stages_directory: Path,
        folds: Sequence[Fold],
        indices: Iterable[int] | None = None,
    ) -> None:
        self.records = records
        self.stages_directory = stages_directory
        self.folds = folds
        indices = range(len(folds)) if indices is None else indices
        paths = {index: records / str(index) / RECORD_FILE for index in indices}
        self.stages = {i: FoldStages(**read_json(p)) for i, p in paths.items() if p.exists()}
        self.outputs = [
            FoldOutput(i, folds[i], Manifest.load(records / str(i)), stages_directory / names.test)
            for i, names in self.stages.items()
            if names.test
        ]

    def __len__(self) -> int:
        return len(self.stages)

    def _list_training_directories(self, index: int, file_name: str) -> list[Path]:
        directories = (self.stages_directory / name for name in self.stages[index].fits)
        return [directory for directory in directories if (directory / file_name).exists()]

    def _read_summaries(self, index: int) -> dict[Path, TrainingSummary]:
        return {
            directory: TrainingSummary(**upgrade_fit_record(read_json(directory / FIT_FILE)))
            for directory in self._list_training_directories(index, FIT_FILE)
        }

    def has_external_weights(self) -> bool:
        """Return whether any fold derives from weights that have no provenance."""
        return any((self.records / str(i) / EXTERNAL_MARKER_FILE).exists() for i in self.stages)

    def list_training_summaries(self) -> list[TrainingSummary]:
        return [fit for index in self.stages for fit in self._read_summaries(index).values()]

    def compute_results(self, task: Task) -> Results:
        """Score the test, and add the learning curves and the mean of each validation score."""
        results = task.compute_results(self.outputs) if self.outputs else Results()
        results.catalog = task.get_metric_catalog()
        if headline := SeedScores([results.by_case], results.catalog).build_summary_table():
            results.tables["headline"] = headline
        values_by_fold: dict[str, list[float]] = {}
        for index in self.stages:
            values_by_fit: dict[str, list[float]] = {}
            networks = Manifest.load(self.records / str(index)).networks
            for summary in self._read_summaries(index).values():
                results.tables.setdefault("history", []).extend(
                    {"fold": index, "fit": summary.name} | row for row in summary.history
                )
                spec = networks.get(summary.name)
                tuned_scores = spec.validation if isinstance(spec, SequenceSpec) else None
                for key, value in (summary.kept | (tuned_scores or {})).items():
                    if (key.startswith("val") or key == summary.monitor) and value is not None:
                        values_by_fit.setdefault(key, []).append(value)
            for key, values in values_by_fit.items():
                values_by_fold.setdefault(key, []).append(compute_mean(values))
        results.metrics |= {key: compute_mean(values) for key, values in values_by_fold.items()}
        return results

    def list_source_versions(self, previous_state: dict[str, Any]) -> Rows:
        """List each source version with the stages that it ran.

        Args:
            previous_state: The run's last `run.json`, which names the version of any stage that
                does not record its own.
        """
        previous = [SourceVersion(**row["code"]) for row in previous_state.get("produced_by", [])]
        fallback = next((version for version in previous if not version.source), SourceVersion())
        rows: Rows = []
        for names in self.stages.values():
            for name in filter(None, (*names.fits, *names.features, names.test)):
                for version in read_source_versions(self.stages_directory / name):
                    fields = asdict(version if version.source else fallback)
                    if not any(row["code"] == fields for row in rows):
                        rows.append({"code": fields, "stages": []})
                    next(row for row in rows if row["code"] == fields)["stages"].append(name)
        return rows

    def copy_models(self, destination: Path) -> None:
        """Copy each fold's model into `destination`."""
        for index in self.stages:
            record, model_directory = self.records / str(index), destination / f"fold{index}"
            files = {}
            for directory in self._list_training_directories(index, MANIFEST_FILE):
                files |= SavedModel.load(directory).files
            SavedModel(Manifest.load(record), files).save(model_directory)
            for name in MODEL_FILES:
                if (record / name).exists():
                    copy_file(record / name, model_directory / name)

    def copy_predictions(self, destination: Path) -> None:
        """Copy each tested fold's `predictions` directory into `destination`."""
        for output in self.outputs:
            for file in (output.directory / "predictions").rglob("*"):
                if file.is_file():
                    copy_file(file, destination / file.relative_to(output.directory))
