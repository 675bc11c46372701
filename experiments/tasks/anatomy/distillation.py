"""Per-fold distillation inputs: `seg.teacher` and `seg.unlabelled`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....core.errors import UserError, format_truncated_list
from ....core.files import hash_value
from ....core.manifest import RUN_FILE, read_versioned_json
from ....core.records import Fold
from ....inference.teacher import Teacher
from ....sources.deduplication.provenance import TrainingProvenance
from ....sources.prepared.base import SurgerySummary
from ....sources.prepared.images import PreparedImages
from ....sources.prepared.leakage import check_teacher
from ....sources.prepared.unlabelled import UnlabelledImages
from .config import AnatomyConfig

logger = logging.getLogger(__name__)


class DistillationInputs:
    """The teacher model and unlabelled images of each fold.

    A fold distills from the same fold of the teacher run, or else from that run's first fold.

    Args:
        config: The student run's configuration.
        run_directory: The teacher run, `seg.teacher`.
        data: The student's data set.
        class_indices: The data set's index of each student class.
    """

    def __init__(
        self,
        config: AnatomyConfig,
        run_directory: Path,
        data: PreparedImages,
        class_indices: Sequence[int],
    ) -> None:
        if config.run.dir and run_directory.resolve() == Path(config.run.dir).resolve():
            raise UserError(
                f"run.dir: {run_directory} is also seg.teacher. Choose another run.dir.",
                key="run.dir",
            )
        if not (run_directory / RUN_FILE).is_file():
            raise UserError(
                f"seg.teacher: {run_directory} is not a run directory. Pass a directory that "
                "`lapsight run` wrote. A bundle lacks the thumbnails for the leakage check.",
                key="seg.teacher",
            )
        self.config = config
        self.run_directory = run_directory
        self.data = data
        self.class_indices = class_indices
        self.folds = read_versioned_json(run_directory / RUN_FILE).get("folds", [])
        self.load_teacher(0)  # Reject an invalid teacher before any image is read.
        path = config.seg.unlabelled
        self.unlabelled = UnlabelledImages(path, data) if path else None

    def load_teacher(self, fold_index: int, device: str = "cpu") -> Teacher:
        fold = fold_index if fold_index in self.folds else None
        return Teacher(self.run_directory, fold, device, self.config.run.allow_import)

    def _select_unlabelled_surgeries(self, fold: Fold) -> dict[str, SurgerySummary]:
        if self.unlabelled is None:
            return {}
        return self.unlabelled.select_training_surgeries(fold, self.config.data.duplicate_overrides)

    def check_fold(self, fold_index: int, fold: Fold) -> None:
        """Reject a teacher that leaks held-out data, and log excluded unlabelled surgeries."""
        overrides = self.config.data.duplicate_overrides
        check_teacher(self.load_teacher(fold_index), self.data, self.class_indices, fold, overrides)
        summaries = self.unlabelled.surgery_summaries if self.unlabelled else {}
        if held_out := summaries.keys() - self._select_unlabelled_surgeries(fold).keys():
            names = sorted(summaries[key].surgery_fingerprint.name for key in held_out)
            logger.info(
                "Fold %d: validation or test surgeries excluded from seg.unlabelled: %s",
                fold_index,
                format_truncated_list(names),
            )

    def hash_files(self, fold_count: int) -> dict[str, str]:
        """Hash the contents of `seg.teacher` and `seg.unlabelled`, by setting name."""
        hashes = {
            "seg.teacher": hash_value(
                [self.load_teacher(fold_index).digest for fold_index in range(fold_count)]
            )
        }
        if self.unlabelled:
            summaries = self.unlabelled.surgery_summaries.values()
            hashes["seg.unlabelled"] = hash_value(
                sorted(summary.data_hash for summary in summaries)
            )
        return hashes

    def compute_training_key(self, fold_index: int, fold: Fold) -> dict[str, Any]:
        unlabelled = [
            summary.data_hash for summary in self._select_unlabelled_surgeries(fold).values()
        ]
        return {"teacher": self.load_teacher(fold_index).digest, "unlabelled": unlabelled}

    def get_provenance(self, fold_index: int, fold: Fold) -> TrainingProvenance:
        """Return the student's training data outside `fold`: the teacher's and the unlabelled."""
        unlabelled = tuple(
            summary.surgery_fingerprint
            for summary in self._select_unlabelled_surgeries(fold).values()
        )
        teacher_provenance = TrainingProvenance.load(self.load_teacher(fold_index).folder)
        return teacher_provenance | TrainingProvenance(unlabelled)
