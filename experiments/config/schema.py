"""The settings that every task has. Each field's description is its entry in the reference."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ...core.errors import UserError
from ...core.manifest import Manifest
from ...core.records import TIME_FORMATS
from ...sources.deduplication.duplicates import DuplicateOverrides
from ...sources.formats import FORMATS
from ...sources.prepared.base import ReaderOptions
from ...sources.prepared.surgeries import INPUT_TYPES
from ..task_registry import BUILTIN_TASKS, DEFAULT_TASK
from .fields import Section, config_field
from .keys import get_section_class
from .trainer import TrainerConfig

Seed = Annotated[int, Field(ge=0, lt=2**31)]


class DataConfig(Section):
    """Where the data is, and how it is read."""

    root: str | None = config_field(
        None, "The data set's directory.", is_path=True, affects_results=False
    )
    name: str | None = config_field(
        None,
        "The data set's name in reports, model cards and W&B. If null, that of a public data set "
        "which the directory's name contains.",
        affects_results=False,
    )
    format: Any = config_field(
        None,
        "The directory's layout; detected from its files if null.",
        is_component=True,
        choices=tuple(FORMATS),
        affects_results=False,
    )
    cache: str | None = config_field(
        None,
        "Where decoded frames go; `~/.cache/lapsight` if null.",
        is_path=True,
        affects_results=False,
    )
    size: list[Annotated[int, Field(ge=16, le=4096)]] = config_field(
        [224, 224], "Frames are resized to [height, width]."
    )
    crop: bool = config_field(
        True,
        "Crop a frame's black borders before it is resized.",
    )
    inputs: str = config_field(
        "video",
        "The input of a model of whole surgeries. `features` are your own, and `annotations` is "
        "every label of the data set, tools included.",
        choices=INPUT_TYPES,
        selects_stages=True,
    )
    facts: list[str] = config_field(
        [],
        "Covariates: the columns of `facts.csv` to use as inputs. Add `:number` or `:category` to "
        "one to state its type.",
    )
    label_only: str | None = config_field(
        None,
        "A data set of surgeries with labels but no video, as further training data.",
        is_path=True,
    )
    fps: float | None = config_field(
        None,
        "The rate at which label files count frames; from them or their videos if null.",
        gt=0,
        le=1000,
    )
    times: str | None = config_field(
        None,
        "What a time such as 2:35 or 2:35:00 is, where neither the table nor a video shows it: "
        "hours `elapsed` since the start, a `clock` time of day, or `minutes`.",
        choices=TIME_FORMATS,
        affects_results=False,
    )
    tier: str | None = config_field(
        None,
        "The tier, track or subject that holds the labels, where the files have several.",
        affects_results=False,
    )
    unrelated_ids: bool = config_field(
        False,
        "Allow id collisions: surgeries that share only an id, such as `01`, are different ones.",
        affects_results=False,
    )
    distinct_surgeries: list[list[str]] = config_field(
        [],
        "Pairs of surgeries, as in `[[op1,op2]]`, that you have reviewed and that are not "
        "duplicates. The report lists them.",
        affects_results=False,
        is_private=True,
    )
    surgery_pattern: str | None = config_field(
        None,
        "A regular expression whose first group is the surgery id in an image's name. `(.*)` "
        "declares all images independent.",
        affects_results=False,
        is_private=True,
    )
    multilabel: bool = config_field(True, "Use DSAD's `multilabel` masks.")
    classes: list[str] = config_field([], "The structures to segment; all if empty.")
    workers: int | None = config_field(
        None,
        "Loader processes for each rank; from the cores if null.",
        ge=0,
        le=256,
        affects_results=False,
    )

    @property
    def root_path(self) -> Path:
        """`root`, which raises `UserError` if it is not set."""
        if self.root is None:
            raise UserError(
                "data.root: is not set. Add data.root=<the data set's directory>.", key="data.root"
            )
        return Path(self.root)

    @property
    def reader_options(self) -> ReaderOptions:
        """The settings with which the files are read."""
        names = ReaderOptions.__dataclass_fields__
        return ReaderOptions(**{name: getattr(self, name) for name in names})

    @property
    def duplicate_overrides(self) -> DuplicateOverrides:
        return DuplicateOverrides(self.unrelated_ids, self.distinct_surgeries)


class SplitConfig(Section):
    """Which surgeries train, validate and test."""

    file: str | None = config_field(
        None, "A split table, used in place of `split.folds`.", is_path=True, affects_results=False
    )
    name: str | None = config_field(
        None,
        "A published split, used in place of `split.folds`. `lapsight inspect` lists them.",
        affects_results=False,
    )
    folds: int = config_field(
        4,
        "Cross-validation folds; 1 is a single split, the data set's own if it has one.",
        ge=1,
        le=100,
    )
    train_on_all: bool = config_field(
        False,
        "Train one final model, without a test, on every surgery that the split lists.",
    )
    seed: int = config_field(
        0,
        "The split's own seed, so that runs with another `seed` test the same surgeries.",
        ge=0,
        lt=2**31,
    )
    diversity: str = config_field(
        "weighted",
        "The balancing's second objective: the `sum` of the subsets' SDs, or that sum `weighted` "
        "by their sizes.",
        choices=("weighted", "sum"),
    )

    @property
    def is_explicit(self) -> bool:
        """Whether the user chose the subsets, so that no model may train on their `val`."""
        return bool(self.file or self.name) and not self.train_on_all


class RunConfig(Section):
    """Where a run writes, and which part of it this job does."""

    dir: str | None = config_field(
        None,
        "The run directory; `runs/<name>-<hash of config and data>` if null.",
        is_path=True,
        affects_results=False,
    )
    folds: list[Annotated[int, Field(ge=0)]] = config_field(
        [], "Work on these folds only.", affects_results=False
    )
    overwrite: bool = config_field(
        False,
        "Replace finished results of another config or other data, and rerun stages that are "
        "damaged or that other code produced.",
        affects_results=False,
    )
    allow_import: list[str] = config_field(
        [],
        "Your modules that a stored run may import, when it is evaluated.",
        affects_results=False,
    )
    trial: str | None = config_field(
        None,
        "Set by sweeps: train one fold and skip its test.",
        affects_results=False,
    )
    tuned_on_fold: int | None = config_field(
        None,
        "Set by sweeps: the fold whose validation set chose these settings.",
        ge=0,
        affects_results=False,
    )


class WandbConfig(Section):
    """Logging to W&B."""

    mode: str = config_field(
        "auto",
        "`auto` follows W&B's own setting, and is otherwise `online` if logged in.",
        choices=("auto", "online", "offline", "disabled"),
        affects_results=False,
    )
    project: str = config_field("lapsight", "The W&B project.", affects_results=False)
    entity: str | None = config_field(None, "The W&B team or user.", affects_results=False)
    log_model: bool = config_field(
        False, "Upload each fold's weights and manifest as an artifact.", affects_results=False
    )
    previews: bool = config_field(
        False,
        "Send overlays of validation images. These are patient images.",
        affects_results=False,
    )


class ReportConfig(Section):
    """What the report shows."""

    images: bool = config_field(
        True,
        "Write `images.html`, with the best and worst overlays. These are patient images.",
        affects_results=False,
    )
    worst: int = config_field(
        12, "How many of the worst test images it shows.", ge=0, le=200, affects_results=False
    )


class TrainingConfig(Section):
    """The settings of a stage that trains a network."""

    batch_size: int = config_field(4, "Over all ranks together.", ge=1)
    optimiser: Any = config_field("adamw", "The optimiser.", is_component=True)
    lr: float = config_field(1e-3, "Its learning rate.", gt=0)
    weight_decay: float = config_field(0.01, "Its weight decay.", ge=0)
    schedule: Any = config_field(
        "constant",
        "`cosine` follows a warm-up; `step` is times 0.9 every 10 epochs.",
        is_component=True,
    )
    loss: Any = config_field(None, "The network's own loss if null.", is_component=True)
    patience: int | None = config_field(
        20, "Stop after this many validations without improvement; never if null.", ge=1
    )
    keep_best: bool = config_field(True, "Keep the best epoch on validation, and not the last.")
    trainer: TrainerConfig = TrainerConfig()


class TaskConfig(Section):
    """The settings of a run. A task subclasses it to add its own, as pydantic fields.

    Attributes:
        evaluation_keys: The keys, or prefixes of keys, that `lapsight evaluate` accepts.
        training_run_keys: The keys that describe the data or the machine of a training run.
            `evaluate` unsets them.
    """

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *(f"data.{name}" for name in ReaderOptions.__dataclass_fields__),
        *("data.root", "data.name", "data.classes"),
        *("data.unrelated_ids", "data.distinct_surgeries"),
        *("split.file", "split.name", "run.dir", "run.overwrite", "run.allow_import", "name"),
        *("trainer.devices", "trainer.accelerator", "trainer.num_nodes", "wandb.", "report."),
    )
    training_run_keys: ClassVar[tuple[str, ...]] = (
        *(f"data.{name}" for name in ("root", "name", "format", "fps", "times", "tier", "classes")),
        *("data.label_only", "data.distinct_surgeries", "data.surgery_pattern", "split.file"),
        *(
            "split.name",
            "split.train_on_all",
            "seeds",
            "run.dir",
            "run.folds",
            "run.allow_import",
            "run.tuned_on_fold",
        ),
        *("trainer.devices", "trainer.num_nodes", "trainer.accelerator"),
    )

    name: str = config_field(
        "run", "Names the run directory and the W&B group.", affects_results=False
    )
    task: str = config_field(
        DEFAULT_TASK,
        f"The task: one of `{'`, `'.join(BUILTIN_TASKS)}`, or your own as `module:Class`.",
        selects_stages=True,
    )
    seed: Seed = config_field(0, "For weights, order and augmentation.")
    seeds: list[Seed] = config_field(
        [],
        "Run with each of these in place of `seed`, and report the mean and SD over them.",
        affects_results=False,
    )
    data: DataConfig = DataConfig()
    split: SplitConfig = SplitConfig()
    run: RunConfig = RunConfig()
    trainer: TrainerConfig = TrainerConfig()
    callbacks: dict[str, Any] = config_field(
        {}, "Lightning callbacks for every fit.", is_component_map=True
    )
    loggers: dict[str, Any] = config_field(
        {},
        "Lightning loggers for every fit, beside W&B.",
        is_component_map=True,
        affects_results=False,
    )
    wandb: WandbConfig = WandbConfig()
    report: ReportConfig = ReportConfig()

    @classmethod
    def list_training_sections(cls) -> list[str]:
        """List the names of the sections that are a `TrainingConfig`."""
        sections = {
            name: get_section_class(field.annotation) for name, field in cls.model_fields.items()
        }
        return [
            name for name, inner in sections.items() if inner and issubclass(inner, TrainingConfig)
        ]

    def get_model_type(self) -> str:
        """Return the task's name in manifests and hashes. Tasks that share models share it."""
        return self.task

    def get_inactive_sections(self) -> set[str]:
        """Return the sections that no stage of this run reads. Setting their keys is an error."""
        return set()

    def is_active(self, key: str) -> bool:
        """Return whether a run stores, hashes and shows a setting.

        Args:
            key: The setting's dotted key.
        """
        return key.partition(".")[0] not in self.get_inactive_sections()

    def get_unused_keys(self) -> set[str]:
        """Return the active keys that training does not read, which a sweep must not search."""
        return set()

    def iter_conflicts(self) -> Iterator[str]:
        """Yield a message for each combination of settings that is invalid."""
        yield from ()

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        """Return the settings with which `evaluate` reads data for a model, by dotted key.

        Args:
            manifest: The model's manifest.
            is_checkpoint: Whether the model has no stored config for these settings to override.
        """
        return {}
