"""`task: lightning`: any LightningModule and LightningDataModule, named in a YAML file."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.components import Component, ComponentFactory
from ...core.errors import Problems, UserError
from ...core.files import hash_file
from ...core.manifest import Manifest
from ...core.records import Fold
from ...evaluation.metric_specs import MetricCatalog, MetricSpec
from ...sources.deduplication.provenance import TrainingProvenance
from ...sources.io.read_log import ReadLog
from ...sources.prepared.base import PreparedData, SplitOptions
from ..config.fields import config_field
from ..config.schema import TaskConfig
from ..pipeline.stage import StageContext
from ..pipeline.task import FoldOutput, iter_paths
from .supervised import MonitorConfig, SupervisedTask

if TYPE_CHECKING:
    from lightning import LightningDataModule, LightningModule


class LightningConfig(TaskConfig):
    """Every setting of a run of a user's module and DataModule."""

    module: Any = config_field(None, "Your LightningModule.", is_component=True)
    datamodule: Any = config_field(None, "Your LightningDataModule.", is_component=True)
    monitor: MonitorConfig = MonitorConfig()

    def get_inactive_sections(self) -> set[str]:
        return {"data", "split", "report"}

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        raise UserError("A run of task=lightning cannot be evaluated. Use trainer.test instead.")

    def iter_conflicts(self) -> Iterator[str]:
        for key in ("module", "datamodule"):
            if getattr(self, key) is None:
                yield f"{key}: is required. Write {key}: {{name: 'module:Class', args: {{...}}}}."


class _ExternalData(PreparedData):
    """The data of a DataModule that reads and splits it by itself."""

    def __init__(self) -> None:
        self.root = self.cache = Path("/nonexistent")
        self.read_log = ReadLog()
        self.input_type = "the DataModule's batches"
        self.size, self.crop = [], False
        self.surgery_summaries = {}

    @property
    def files(self) -> list[Path]:
        return []

    def is_cached(self) -> bool:
        return True

    def choose_folds(self, options: SplitOptions) -> list[Fold]:
        return [Fold((), (), (), ())]


def _get_factories() -> dict[str, ComponentFactory[Any]]:
    from lightning import LightningDataModule, LightningModule

    classes = {"module": LightningModule, "datamodule": LightningDataModule}
    return {key: ComponentFactory(key, base_class) for key, base_class in classes.items()}


class LightningTask(SupervisedTask[LightningConfig]):
    """A run of a module and a DataModule that need not know of lapsight."""

    config_class = LightningConfig

    @classmethod
    def check_settings(cls, config: LightningConfig) -> None:
        with Problems() as errors:
            for key, factory in _get_factories().items():
                with errors.collect():
                    factory.check_arguments(getattr(config, key))
            super().check_settings(config)

    def load_data(self) -> PreparedData:
        return _ExternalData()

    def list_cache_directories(self) -> list[Path]:
        return []

    def build_datamodule(self, fold: Fold) -> LightningDataModule:
        return _get_factories()["datamodule"].build_component(self.config.datamodule)

    def build_module(self, datamodule: Any) -> LightningModule:
        return _get_factories()["module"].build_component(self.config.module)

    def get_monitor(self) -> MonitorConfig:
        return self.config.monitor

    def get_metric_catalog(self) -> MetricCatalog:
        """Declare the monitored metric: `val/mae` and `val_mae` both give `mae`."""
        monitor = self.config.monitor
        name = re.sub(r"^val[a-z]*[/_]", "", monitor.name or "")
        return MetricCatalog({name: MetricSpec(monitor.goal == "maximize")} if name else {})

    def hash_input_files(self, fold_count: int) -> dict[str, str | None]:
        """Hash each file that an argument names. A DataModule may write into its directories."""
        return {
            f"{key}.args.{name}": "".join(hashes)
            for key in ("module", "datamodule")
            for name, value in Component.from_spec(getattr(self.config, key)).args.items()
            if (hashes := [hash_file(path) for path in iter_paths(value) if os.path.isfile(path)])  # noqa: PTH113
        }

    def get_external_provenance(self, context: StageContext) -> TrainingProvenance:
        return TrainingProvenance()

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        return (
            "The split is the DataModule's own. lapsight has not checked it for leakage, and does "
            "not notice changes to the directories that it reads."
        )
