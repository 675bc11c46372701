"""The interface between the pipeline and a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ...core.errors import UserError
from ...core.files import compute_checksums, hash_file, hash_value
from ...core.manifest import Manifest, SavedModel
from ...core.records import Fold
from ...evaluation.metric_specs import MethodSpec, MetricCatalog, MetricSpec
from ...evaluation.results import Results
from ...reports.page import Section
from ...reports.tables import format_table
from ...sources.deduplication.provenance import TrainingProvenance
from ...sources.prepared.base import PreparedData
from ..config.schema import TaskConfig
from ..config.serialization import list_active_settings
from ..tracking.panels import ChartSpec
from .stage import Stage, StageContext

if TYPE_CHECKING:
    from ...inference.row_predictor import RowPredictor


def iter_paths(value: Any) -> Iterator[Path]:
    """Yield each string or path in `value`, which may be nested in lists and mappings."""
    if isinstance(value, str | Path):
        yield Path(value)
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iter_paths(item)


def _hash_content(path: Path) -> str:
    return hash_file(path) if path.is_file() else hash_value(compute_checksums(path))


@dataclass(frozen=True)
class FoldOutput:
    """A fold whose test stage is done.

    Attributes:
        index: The fold's index.
        fold: Its surgeries.
        manifest: The description of its model.
        directory: The directory of its last `test` stage.
    """

    index: int
    fold: Fold
    manifest: Manifest
    directory: Path


class Task[ConfigT: TaskConfig](ABC):
    """What a run does: its settings, data, stages, metrics, report sections and predictor.

    The setting `task` selects a subclass as `module:Class`. The pipeline adds folds by surgery,
    leakage checks, seeds, resume, ranks, W&B, sweeps and the report. An instance is pickled for
    the other ranks. For one LightningModule, `SupervisedTask` implements the abstract methods.

    Args:
        config: The run's settings.
        is_evaluation: Whether the run only tests a stored model.

    Attributes:
        config_class: The subclass of `TaskConfig` that declares the task's settings.
        metrics: The metrics that it reports by surgery, by name. The first is primary.
        methods: Its methods and baselines, if its keys are `test/<method>/<metric>`.
        public_tables: The result tables that name no surgery, and so may be sent to W&B.
        final_fit_needs_validation: Whether `split.train_on_all` still draws validation surgeries,
            to select an epoch or to calibrate. Otherwise the fold has none.
        evaluates_ensembles: Whether its test stages take a `SavedModel` that has `members`.
        data: The result of `load_data`.
    """

    config_class: ClassVar[type[TaskConfig]] = TaskConfig
    metrics: ClassVar[Mapping[str, MetricSpec]] = {}
    methods: ClassVar[Mapping[str, MethodSpec]] = {}
    public_tables: ClassVar[Sequence[str]] = ()
    final_fit_needs_validation: ClassVar[bool] = True
    evaluates_ensembles: ClassVar[bool] = False

    def __init__(self, config: ConfigT, is_evaluation: bool = False) -> None:
        self.config = config
        self.is_evaluation = is_evaluation
        self.data = self.load_data()

    @abstractmethod
    def load_data(self) -> PreparedData:
        """Read and check the data set's labels. Nothing is decoded until the cache is filled."""

    @abstractmethod
    def build_stages(self) -> Sequence[Stage]:
        """Declare the stages of a fold, each after its dependencies."""

    @abstractmethod
    def compute_results(self, outputs: Sequence[FoldOutput]) -> Results:
        """Score the tested folds. `Results.add_totals` gives a metric intervals and `compare`.

        Args:
            outputs: The folds that are finished, by this job or by any other.
        """

    def build_report_sections(
        self, results: Results, outputs: Sequence[FoldOutput]
    ) -> list[Section]:
        """Build the task's part of the report. The default shows each table.

        Args:
            results: The result of `compute_results`.
            outputs: Its argument.
        """
        return [
            Section(name.replace("_", " ").capitalize(), tables=[format_table(rows)])
            for name, rows in results.tables.items()
            if rows and name not in ("headline", "history")
        ]

    def build_seed_sections(self, results_by_seed: Mapping[int, Results]) -> list[Section]:
        """Build the sections that show several seeds together, for the report over seeds.

        Each replaces the first seed's section of the same title. The default replaces none.

        Args:
            results_by_seed: Each seed's result of `compute_results`.
        """
        return []

    @classmethod
    def build_predictor(cls, model: SavedModel, device: str) -> RowPredictor:
        """Build the predictor that `lapsight predict` and `load` use. The default raises.

        Args:
            model: One fold's manifest and weight files.
            device: `cpu`, `cuda` or `cuda:N`.
        """
        raise UserError(f"task={model.manifest.task}: has no predictor. Add build_predictor to it.")

    @classmethod  # noqa: B027
    def check_settings(cls, config: Any) -> None:
        """Raise `UserError` for a component of `config` that fails, before any data is read."""

    @classmethod
    def describe_precision(cls, config: Any, device: str) -> str | None:
        """Describe the precisions of training with `config` on `device`; None if nothing trains."""
        return ""

    def get_metric_catalog(self) -> MetricCatalog:
        """Return the declarations of this run's metrics."""
        return MetricCatalog(self.metrics, self.methods)

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        """Describe how the folds `outputs` were scored, for the report and for `compare`."""
        return ""

    def list_caveats(self) -> list[str]:
        """List warnings about the scores, which the report and `compare` show first."""
        return []

    def build_charts(self, results: Results) -> list[ChartSpec]:
        """Declare charts of `results` for W&B, beside those by method and by class."""
        return []

    def build_manifest(self, fold: Fold) -> Manifest:
        """Describe the model of `fold` before any stage has added to it."""
        data = self.data
        return Manifest(
            self.config.get_model_type(), [], data.input_type, data.size, crop=data.crop
        )

    def list_cache_directories(self) -> list[Path]:
        """List the caches that the run reads, which `lapsight cache` must not remove meanwhile."""
        return [self.data.cache]

    def has_single_core_fits(self) -> bool:
        """Return whether a fold takes one core for long, so that several should run at once."""
        return False

    def validate_fold(self, fold: Fold) -> Iterable[str]:
        """Yield a message for each reason why `fold` cannot be trained."""
        return ()

    def check_model(self, manifest: Manifest) -> None:  # noqa: B027
        """Raise `UserError` if the model of `manifest` cannot be evaluated on this data."""

    def find_initial_models(self, folds: Sequence[Fold]) -> dict[int, Path]:
        """Find the stored model that initializes each of `folds`, by index. It is checked."""
        return {}

    def check_inputs(self, fold_index: int, fold: Fold) -> TrainingProvenance:
        """Check other files for leakage into a fold, and return what its initial weights saw.

        Args:
            fold_index: The fold's index.
            fold: Its surgeries.
        """
        return TrainingProvenance()

    def get_external_provenance(self, context: StageContext) -> TrainingProvenance:
        """Return what the finished fold of `context` has learned from, outside the data set."""
        return TrainingProvenance()

    def get_derived_settings(self, folds: Sequence[Fold]) -> dict[str, Any]:
        """Return values that identify the run beside its settings, given all its `folds`."""
        return {}

    def hash_input_files(self, fold_count: int) -> dict[str, str | None]:
        """Hash the content of the files and directories that each path setting names, by key.

        Args:
            fold_count: The number of folds.
        """
        return {
            key: "".join(map(_hash_content, iter_paths(value)))
            for key, value, flags, _ in list_active_settings(self.config)
            if flags.is_path and flags.affects_results and value
        }
