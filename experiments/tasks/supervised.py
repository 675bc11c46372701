"""The task of one LightningModule, which is trained and tested on each fold."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ...core.files import read_json, write_json
from ...core.manifest import SavedModel
from ...core.records import Fold
from ...evaluation.bootstrap import stack_sums_and_counts
from ...evaluation.results import Results, compute_mean
from ...sources.deduplication.provenance import TrainingProvenance, read_weights_provenance
from ...sources.prepared.surgeries import PreparedSurgeries
from ..config.fields import Section, config_field
from ..config.schema import TaskConfig
from ..config.serialization import list_active_settings, select_result_settings
from ..pipeline.stage import Stage, StageContext
from ..pipeline.task import FoldOutput, Task

if TYPE_CHECKING:
    from lightning import LightningDataModule, LightningModule

NETWORK_NAME = "model"
SCORES_FILE = "scores.json"


class MonitorConfig(Section):
    """The validation metric that selects the weights."""

    name: str | None = config_field(
        None, "The logged key whose best epoch is kept; the last epoch is kept if null."
    )
    goal: Literal["minimize", "maximize"] = config_field("minimize", "Which direction is better.")
    patience: int | None = config_field(
        None, "Stop after this many validations without improvement; never if null.", ge=1
    )


def _copy_trained_classes(model: SavedModel, directory: Path) -> SavedModel:
    classes = SavedModel.load(directory).manifest.classes
    return model.update_manifest(classes=classes)


class SupervisedTask[ConfigT: TaskConfig](Task[ConfigT]):
    """A task that fits one LightningModule on each fold, and tests its best epoch.

    A subclass declares `metrics`, and implements `build_datamodule` and `build_module`. The
    module's `validation_step` and `test_step` return a dict of tensors with a row for each item,
    as `lapsight.callbacks.SurgeryScores` describes. `score_surgery` turns one surgery's rows into
    its metrics, whose means over surgeries are `val/<metric>` and `test/<metric>`. The test's rows
    are written to `predictions/<surgery>.csv`. Whatever else the test logs is averaged over folds.
    """

    public_tables = ("test_scores",)
    data: Any

    def load_data(self) -> Any:
        """Read the surgeries that the `data` settings describe. `add_labels` adds your labels."""
        data = self.config.data
        return PreparedSurgeries(
            data.root_path, data.inputs, data.size, data.crop, data.reader_options
        )

    @abstractmethod
    def build_datamodule(self, fold: Fold) -> LightningDataModule:
        """Build the DataModule of `fold`, on `self.data`. It must use the subsets of that fold."""

    @abstractmethod
    def build_module(self, datamodule: Any) -> LightningModule:
        """Build an untrained module for `datamodule`. The run's seed is set."""

    def score_surgery(self, columns: Mapping[str, np.ndarray]) -> Mapping[str, float]:
        """Compute one surgery's metrics. The default is the mean of each metric's own column.

        Args:
            columns: What the steps returned for its items, each of shape [items, ...].
        """
        names = self.get_metric_catalog().metrics
        return {name: compute_mean(columns[name]) for name in names if name in columns}

    def get_monitor(self) -> MonitorConfig:
        """Return what selects the epoch. The default is the primary metric, without early stop."""
        catalog = self.get_metric_catalog()
        for name in catalog.summaries:
            goal = "maximize" if catalog.metrics[name].higher_is_better else "minimize"
            return MonitorConfig(name=f"val/{name}", goal=goal)
        return MonitorConfig()

    @classmethod
    def check_settings(cls, config: Any) -> None:
        from ..pipeline.trainer_factory import check_trainer

        check_trainer(config, config.trainer)

    def _fit(self, context: StageContext) -> None:
        from .supervised_steps import fit_module  # imports Lightning

        fit_module(self, context, NETWORK_NAME)

    def _test(self, context: StageContext) -> None:
        from .supervised_steps import test_module

        scores = test_module(self, context, NETWORK_NAME)
        context.ranks.run_on_rank_zero(lambda: write_json(context.directory / SCORES_FILE, scores))

    def build_stages(self) -> Sequence[Stage]:
        settings = select_result_settings(list_active_settings(self.config))
        settings |= {"seed": None} | self.hash_input_files(fold_count=1)  # the context has the seed
        fit = Stage(
            "fit",
            self._fit,
            settings,
            role="train",
            is_distributed=True,
            update_model=_copy_trained_classes,
        )
        return [fit, Stage("test", self._test, settings, [fit], "test", is_distributed=True)]

    def get_external_provenance(self, context: StageContext) -> TrainingProvenance:
        return read_weights_provenance(context.model.files[NETWORK_NAME])

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        return "A score with an interval is the mean over test surgeries of each one's own score."

    def compute_results(self, outputs: Sequence[FoldOutput]) -> Results:
        results = Results()
        stored = [read_json(output.directory / SCORES_FILE) for output in outputs]
        for key in dict.fromkeys(key for scores in stored for key in scores["logged"]):
            values = np.array([scores["logged"].get(key) for scores in stored], float)
            results.metrics[key] = compute_mean(values)
        rows = [
            {"case": name, "fold": output.index} | metrics
            for output, scores in zip(outputs, stored, strict=True)
            for name, metrics in scores["by_surgery"].items()
        ]
        for name in self.get_metric_catalog().metrics:
            if any(name in row for row in rows):
                values = np.array([row.get(name) for row in rows], float)
                results.metrics[f"test/{name}"] = compute_mean(values)
                surgeries = [row["case"] for row in rows]
                results.add_totals("test/", surgeries, {name: stack_sums_and_counts(values)})
        for key, value in results.metrics.items():
            results.add_row("test_scores", metric=key, value=value)
        if results.by_case:
            results.tables["per_video"] = sorted(rows, key=lambda row: row["case"])
        return results
