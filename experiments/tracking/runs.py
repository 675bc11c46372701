"""The pipeline's W&B runs. They receive no frame, path or surgery name unless previews are on."""

import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.files import to_json, write_text
from ...core.manifest import MODELS_DIRECTORY
from ...evaluation.results import Results
from ..config.schema import TaskConfig
from ..config.serialization import get_public_settings
from .async_wandb_client import AsyncWandbClient, QueuedRun, generate_run_id
from .model_artifact import log_model_artifact
from .panels import ChartSpec, build_panels, iter_metric_charts
from .wandb_settings import is_under_agent

FINAL_METRIC_PREFIX = "final/"
"""The key prefix of a trial's final validation metrics. Unprefixed keys also log each epoch."""


MAX_TAG_LENGTH = 64
MAX_GROUP_LENGTH = 128


@dataclass(frozen=True)
class RunDescription:
    """A description of a run that contains no path, surgery name or host name."""

    dataset: str
    data_hash: str | None
    """A hash of the data set's content. None if lapsight does not read the data."""
    inputs: str
    split: str
    model: dict[str, Any]
    """The settings that select the architecture, by key."""

    @property
    def encoder(self) -> str | None:
        return self.model.get("model.encoder")

    def format_model(self) -> str:
        """Format `model` as in `encoder resnet50, size 224 x 384`."""
        return ", ".join(
            f"{key.removeprefix('model.').removeprefix('data.').replace('.', ' ')} "
            + (" x ".join(map(str, value)) if isinstance(value, list) else str(value))
            for key, value in self.model.items()
        )


@dataclass
class Tracker:
    """A factory of W&B runs: one per training stage, and one for the summary.

    A sweep trial logs everything to a single run, which ends when this context manager exits.
    """

    config: TaskConfig
    run_id: str
    """The hash that all W&B runs of this run share, or `sweep`."""
    directory: Path
    description: RunDescription
    commit: str
    client: AsyncWandbClient
    trial_run: QueuedRun | None = field(init=False, default=None)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self.trial_run is not None:
            self.trial_run.end(error)

    def _get_labels(self) -> dict[str, str]:
        description = self.description
        labels = {
            "name": self.config.name,
            "dataset": description.dataset,
            "data_hash": description.data_hash,
            "split_name": description.split,
            "encoder": description.encoder,
            "commit": self.commit,
        }
        return {key: value for key, value in labels.items() if value}

    def _format_group(self) -> str:
        """Format the group. It omits what may differ between resumed jobs or a sweep's trials."""
        description = self.description
        dataset = "@".join(filter(None, (description.dataset, description.data_hash)))
        encoder = None if self.config.run.trial else description.encoder
        text = " ".join(filter(None, (self.config.name, dataset, description.split, encoder)))
        return f"{text[: MAX_GROUP_LENGTH - len(self.run_id) - 1]} {self.run_id}"

    def _start_run(self, name: str, tags: list[str], id_file: Path | None) -> QueuedRun:
        self.directory.mkdir(parents=True, exist_ok=True)
        destination = {"project": self.config.wandb.project, "entity": self.config.wandb.entity}
        labels = self._get_labels()
        return self.client.start(
            id_file,
            **{} if is_under_agent() else destination,
            name=f"{self.config.name} {self.description.dataset} {name}",
            group=self._format_group(),
            job_type=tags[0],
            tags=[*tags, *(f"{key}:{value}"[:MAX_TAG_LENGTH] for key, value in labels.items())],
            config=get_public_settings(self.config) | labels | {"fed": self.description.inputs},
            dir=self.directory,
        )

    @contextmanager
    def open_run(self, stage: str, fold: int | None, id_file: Path) -> Generator[QueuedRun | None]:
        """Yield a W&B run, or None if W&B is disabled.

        Args:
            stage: The stage name, used in the run's name, tags and job type.
            fold: The fold index, or None if the stage is not specific to a fold.
            id_file: Stores the run ID, so that a restart resumes the run. Unused in a trial.
        """
        if self.client.mode == "disabled":
            yield None
        elif trial := self.config.run.trial:
            self.trial_run = self.trial_run or self._start_run(f"trial {trial}", ["trial"], None)
            yield self.trial_run
        else:
            if not id_file.exists():
                write_text(id_file, generate_run_id())
            tags = [stage]
            if fold is not None:
                tags.append(f"fold{fold}")
            if self.config.seeds and stage != "seeds":
                tags.append(f"seed{self.config.seed}")
            run = self._start_run(" ".join(tags), tags, id_file)
            try:
                yield run
            except BaseException as error:
                run.end(error)
                raise
            run.end(None)

    def log_results(
        self,
        results: Results,
        table_names: Sequence[str],
        charts: Sequence[ChartSpec],
        id_file: Path,
        stage: str,
    ) -> None:
        """Log metrics, tables and charts to the run of `stage`.

        Args:
            results: The source of the metrics and tables.
            table_names: The tables to log. Names that `results` lacks are skipped.
            charts: The charts to build from those tables.
            id_file: Stores the run ID, so that a restart resumes the run.
            stage: The stage name, used in the run's name, tags and job type.
        """
        tables = {name: results.tables[name] for name in table_names if name in results.tables}
        metrics = {
            key: value for key, value in to_json(results.metrics).items() if value is not None
        }
        if self.config.run.trial:
            metrics |= {FINAL_METRIC_PREFIX + key: value for key, value in metrics.items()}
        with self.open_run(stage, None, id_file) as run:
            if run is not None:
                run.log(metrics)
                charts = [*iter_metric_charts(results), *charts]
                run.submit(lambda wandb_run: wandb_run.log(build_panels(tables, charts)))
                if self.config.wandb.log_model and (self.directory / MODELS_DIRECTORY).is_dir():
                    run.submit(self._log_model)

    def _log_model(self, wandb_run: Any) -> None:
        seed = f"-seed{self.config.seed}" if self.config.seeds else ""
        name = re.sub(r"[^\w.-]+", "-", self.config.name[:64], flags=re.ASCII)
        name = f"{name}-{self.run_id}{seed}"
        log_model_artifact(wandb_run, name, self.directory, self._get_labels())
