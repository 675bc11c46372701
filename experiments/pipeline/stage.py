"""A stage of a task, and what the pipeline gives it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...core.manifest import SavedModel
from ...core.records import Fold
from ...sources.deduplication.provenance import TrainingProvenance
from ...sources.prepared.base import SurgerySummary
from ..config.schema import TaskConfig
from ..tracking.runs import Tracker
from .distributed import DistributedContext


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a fold. It writes into a directory that is named by a hash of its inputs.

    That gives resume, reuse by other seeds and trials, and dry runs. By default the hash covers
    `settings`, the dependencies, the seed, the source of the user's classes, and the data of the
    fold's training and validation surgeries, or for a `test` stage of its test surgeries.

    Args:
        name: Names the directory and the progress messages.
        run: Writes the results into its context's `directory`, which may hold the files of an
            interrupted attempt.
        settings: The JSON values that decide its result, beside those above.
        dependencies: The earlier stages whose results it reads.
        role: `train` for a stage that writes a network or a training record; `tune` for one that
            fits post-processing, which a sweep's trial skips; `test` for one that reads the test
            surgeries, which a trial skips and `evaluate` runs alone; otherwise `prepare`. The
            `predictions` directory of the last `test` stage is copied into the run directory.
        is_distributed: Whether every rank calls `run`. Default: only rank 0 does.
        condition: Decides from the finished dependencies whether the stage runs. Default: it does.
        select_fold: Gives the view of the fold that the stage works on. Default: the whole fold.
        reserves_training_subset: Whether it needs half of the training surgeries as the fold's
            `train_cnn`, so that later stages see its errors on the rest. Default: False.
        compute_key: Returns every value that the hash covers, in place of the default.
        update_model: Applies the results in the stage's directory to the fold's model. The
            networks in a `train` stage's manifest are added without it.
    """

    name: str
    run: Callable[[StageContext], None]
    settings: Mapping[str, Any] = field(default_factory=dict)
    dependencies: Sequence[Stage] = ()
    role: Literal["prepare", "train", "tune", "test"] = "prepare"
    is_distributed: bool = False
    condition: Callable[[StageContext], bool] | None = None
    select_fold: Callable[[Fold], Fold] | None = None
    reserves_training_subset: bool = False
    compute_key: Callable[[StageContext], dict[str, Any]] | None = None
    update_model: Callable[[SavedModel, Path], SavedModel] | None = None


@dataclass(frozen=True)
class StageContext:
    """What a stage knows about its run and its fold.

    Attributes:
        config: The run's settings, with this seed.
        ranks: The processes of the job.
        tracker: Starts W&B runs.
        surgeries: The summary of each surgery of the data set.
        fold_index: The fold's index.
        fold: The training, validation and test surgeries.
        source_hashes: A hash of the source of each custom class, by the setting that names it.
        provenance: What the fold's features and initial weights have seen.
        initial_model: The stored model that initializes this fold's networks, if any.
        model: The fold's model, as the earlier stages left it.
        network_ids: For each network of `model`, a string that changes whenever its weights do.
        outputs: The directory of each finished stage.
        directory: The directory of the running stage.
    """

    config: TaskConfig
    ranks: DistributedContext
    tracker: Tracker
    surgeries: Mapping[str, SurgerySummary]
    fold_index: int
    fold: Fold
    source_hashes: Mapping[str, str]
    provenance: TrainingProvenance
    initial_model: SavedModel | None
    model: SavedModel
    network_ids: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[Stage, Path] = field(default_factory=dict)
    directory: Path = Path()

    def hash_surgeries(self, names: Iterable[str]) -> list[str]:
        """Identify the surgeries `names` by their name and their content, for a stage's key."""
        return [f"{name} {self.surgeries[name].data_hash}" for name in names]

    def format_title(self, stage_name: str) -> str:
        """Format the title of the progress messages of the stage `stage_name`."""
        return f"Fold {self.fold_index}: {stage_name}"
