"""The DataModule of whole surgeries with the time until each tool and phase."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..core.batches import AnticipationInfo
from ..core.errors import UserError
from ..core.manifest import ANTICIPATION_MODEL, Manifest
from ..core.records import Fold
from ..processing.anticipation import compute_time_to_event_s, find_horizon_error
from ..sources.prepared.custom_labels import LabelSet
from ..sources.prepared.presence import build_presence_labels, select_events
from ..sources.prepared.surgeries import PreparedSurgeries
from .base import StrPath
from .sequences import SequenceDataModule
from .timelines import Timeline


class AnticipationDataModule(SequenceDataModule):
    """Whole surgeries, as `SequenceBatch`es with `time_to_event_s`.

    The targets are computed after the augmentation, which stretches and splices phases.

    Args:
        data: The data set's directory, or `PreparedSurgeries`.
        inputs: The input type: `annotations`, which is phases and tools; `phases`; or `features`.
            Default: `annotations`.
        targets: The tools and phases to anticipate. Default: all phases but the first, and all
            tools or, of Cholec80's, the five of its benchmark.
        horizons_min: The horizons. Default: (2, 3, 5).
        **options: The other arguments of `SequenceDataModule`, except covariates and labels.
    """

    info: AnticipationInfo  # pyright: ignore[reportIncompatibleMethodOverride]

    def __init__(
        self,
        data: StrPath | PreparedSurgeries,
        inputs: str = "annotations",
        *,
        targets: Sequence[str] = (),
        horizons_min: Sequence[float] = (2, 3, 5),
        **options: Any,
    ) -> None:
        if error := find_horizon_error(horizons_min):
            raise UserError.from_setting("horizons_min", list(horizons_min), error)
        for name in ("facts", "label_only", "frame_labels", "video_labels"):
            if options.get(name):
                raise UserError(f"{name}: is not supported in anticipation. Omit it.", key=name)
        super().__init__(data, inputs, **options)

    @property
    def _has_custom_labels(self) -> bool:
        return False

    @cached_property
    def _presence(self) -> LabelSet:
        dataset = self.data.dataset
        events = select_events(dataset, self._classes, self.hparams["targets"])
        return build_presence_labels(dataset, events)

    def _iter_fold_errors(self, fold: Fold) -> Iterator[str]:
        yield from super()._iter_fold_errors(fold)
        phases = self.data.get_phase_names(fold)
        if not select_events(self.data.dataset, phases, self.hparams["targets"]):
            yield f"{self.data.root}: has no tool labels and no second phase to anticipate."

    def _build_timeline(self, name: str, member_mask: np.ndarray) -> Timeline:
        presence = self._presence.values[name] == 1
        return replace(super()._build_timeline(name, member_mask), presence=presence)

    def _compute_info(self) -> AnticipationInfo:
        horizons_min = list(map(float, self.hparams["horizons_min"]))
        presence = (self._presence.values[line.name] == 1 for line in self._train_timelines)
        minutes = np.concatenate([*map(compute_time_to_event_s, presence)])[..., None] / 60
        within_counts = ((minutes > 0) & (minutes < horizons_min)).sum(0)
        ratios = (minutes >= horizons_min).sum(0).clip(1) / within_counts.clip(1)
        return AnticipationInfo(
            **vars(super()._compute_info()),
            events=list(self._presence.columns),
            horizons_min=horizons_min,
            region_ratios=np.where(within_counts, ratios, 1).tolist(),
        )

    def build_manifest(self) -> Manifest:
        return replace(super().build_manifest(), task=ANTICIPATION_MODEL)
