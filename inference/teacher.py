"""A trained anatomy run as the source of soft targets for distillation."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from ..core.errors import UserError
from ..core.files import hash_value
from ..core.manifest import SEGMENTATION_MODEL, SavedModel, find_fold_directory
from ..core.precision import AUTO
from .anatomy import AnatomyPredictor
from .runtimes import Runtime


class Teacher:
    """One fold of an anatomy run, for the `teacher` argument of `AnatomyDataModule`.

    Args:
        run: Run directory. Bundles are not supported.
        fold: Fold of the run. Defaults to its first.
        device: `cpu`, `cuda` or `cuda:N`. The default, `auto`, selects a GPU if there is one.
        allow_import: Modules from which the model's custom classes may be imported. Defaults to
            none.

    Attributes:
        folder: Directory of the fold's model.
        digest: Hash of the weights and the settings that determine the logits.

    Raises:
        UserError: If `run` is not a finished anatomy run, or has no such `fold`.
    """

    def __init__(
        self,
        run: str | PathLike[str],
        fold: int | None = None,
        device: str = AUTO,
        allow_import: Sequence[str] = (),
    ) -> None:
        self.folder = find_fold_directory(Path(run).expanduser().absolute(), fold)
        self.model = SavedModel.load(self.folder, tuple(allow_import))
        self.device = device
        manifest = self.model.manifest
        if manifest.task != SEGMENTATION_MODEL:
            raise UserError(
                f"The teacher {run} must be an anatomy run, but its task is {manifest.task!r}."
            )
        self.classes = manifest.classes
        self.size = manifest.size
        weight_hashes = self.model.hash_weight_files()
        settings = [*manifest.scales, *manifest.gate_thresholds.items()]
        self.digest = hash_value([weight_hashes, self.classes, self.size, *settings])

    @cached_property
    def _predictor(self) -> AnatomyPredictor:
        return AnatomyPredictor(
            self.model,
            Runtime.from_options(self.model, self.device, AUTO, optimize_throughput=True),
        )

    @property
    def batch_size(self) -> int:
        """The maximum number of images per call of `logits`."""
        return self._predictor.batch_size

    def logits(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Compute the raw logits of a batch of images.

        Args:
            images: At most `batch_size` RGB uint8 images [H, W, 3] of any size.

        Returns:
            Logits, shape [images, classes, h, w].
        """
        return self._predictor.raw_logits(images)
