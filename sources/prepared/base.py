"""The task-independent base of prepared data: surgery fingerprints and leakage-free folds."""

import logging
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

from ...core.components import ComponentSpec
from ...core.errors import Problems, UserError, format_truncated_list
from ...core.files import hash_value
from ...core.records import Fold
from ..deduplication.duplicates import Duplicate, DuplicateOverrides, find_duplicates
from ..deduplication.fingerprint import SurgeryFingerprint
from ..deduplication.provenance import FeatureProvenance, TrainingProvenance
from ..io.read_log import ReadLog
from ..splits.files import build_fold_from_subsets, read_split
from ..splits.folds import complete_fold, make_folds
from ..splits.genetic import BalancingOptions
from ..splits.published import NamedSplits, select_named_split
from .custom_labels import LabelSet, LabelSource, read_item_labels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SurgerySummary:
    """The size and hashes of a surgery, for splits, stage hashes and duplicate detection."""

    size: float
    """The weight for balancing splits: the duration, or the image count if images are sparse."""
    data_hash: str
    """A hash of all of the surgery's data that is read."""
    label_hash: str
    """A hash of the labels alone."""
    copy_hashes: tuple[str, ...]
    """The hashes by which a model of format 1 recognizes an exact copy under any name."""
    surgery_fingerprint: SurgeryFingerprint


@dataclass(frozen=True)
class SplitOptions:
    """Options of `PreparedData.choose_folds`. The defaults give the single split of a recipe."""

    file: Path | None = None
    folds: int = 1
    balancing: BalancingOptions = BalancingOptions()  # noqa: RUF009
    needs_val: bool = True
    trains_cnn_first: bool = False
    """Whether a split file's training surgeries are halved between a CNN and later stages."""
    overrides: DuplicateOverrides = DuplicateOverrides()  # noqa: RUF009
    name: str | None = None
    """The name of a published split."""
    train_on_all: bool = False
    """Whether the result is one fold without a test, with all surgeries of that split."""


@dataclass(frozen=True)
class ReaderOptions:
    """How a data set is read. Each field is the setting of the same name under `data`."""

    format: ComponentSpec | None = None
    """The `Format` to read it with. None detects it from the files."""
    cache: str | PathLike[str] | None = None
    """The cache root. None uses the default."""
    fps: float | None = None
    """The rate at which label files count frames. None takes it from them or their videos."""
    times: str | None = None
    """How to read an ambiguous time such as 2:35: `elapsed`, `clock` or `minutes`."""
    tier: str | None = None
    """The tier that contains the phases, if the label files have several."""
    multilabel: bool = True
    """Whether to use DSAD's `multilabel` masks."""
    surgery_pattern: str | None = None
    """A regular expression whose first group is the surgery id in an image's name."""


class PreparedData:
    """The base of `PreparedSurgeries` and `PreparedImages`."""

    root: Path
    cache: Path
    official_splits: list[dict[str, str]]
    """For each split that the data set defines, the subset of every surgery."""
    named_splits: NamedSplits
    read_log: ReadLog
    reserves_cnn_subset: bool
    """Whether drawn folds have `train_cnn`. It is fixed per task, so recipes share their folds."""
    input_type: str
    """A model's input: `video`, `features`, `phases`, `phases and tools`, or `images`."""
    size: list[int]
    crop: bool
    frame_labels: LabelSet | None = None
    video_labels: LabelSet | None = None

    def add_labels(
        self,
        frame_labels: LabelSource | LabelSet | None = None,
        video_labels: LabelSource | None = None,
    ) -> Self:
        """Return a copy with custom labels, which batches carry and stage hashes include.

        Each is a mapping of names to arrays, or the path of a table with a numeric column for each
        label. NaN, or an empty cell, marks a missing label.

        Args:
            frame_labels: For videos, arrays [seconds, ...] by surgery, or a table with the columns
                `video` and `second`. For images, arrays by image, or a table with `frame`.
            video_labels: An array or number by surgery, or a table with the column `video`.
        """
        labeled = copy(self)
        vars(labeled).pop("surgery_summaries", None)
        if isinstance(frame_labels, LabelSet):
            labeled.frame_labels = frame_labels
        elif frame_labels is not None:
            labeled.frame_labels = self._read_frame_labels(frame_labels)
        if video_labels is not None:
            labeled.video_labels = read_item_labels(
                video_labels, self.list_surgery_names(), "video", "video_labels"
            )
        return labeled

    def list_surgery_names(self) -> list[str]:
        raise NotImplementedError

    def _read_frame_labels(self, source: LabelSource) -> LabelSet:
        raise NotImplementedError

    def _add_label_hashes(
        self, summary: SurgerySummary, surgery: str, frame_label_keys: Sequence[str]
    ) -> SurgerySummary:
        """Return `summary` with hashes that include the surgery's custom labels, if any."""
        hashes = [
            self.frame_labels and self.frame_labels.compute_hash(frame_label_keys),
            self.video_labels and self.video_labels.compute_hash([surgery]),
        ]
        if not any(hashes):
            return summary
        return replace(
            summary,
            data_hash=hash_value([summary.data_hash, hashes]),
            label_hash=hash_value([summary.label_hash, hashes]),
        )

    @property
    def files(self) -> list[Path]:
        """The paths of the videos, images and masks."""
        raise NotImplementedError

    @cached_property
    def surgery_summaries(self) -> dict[str, SurgerySummary]:
        """The summary of each surgery, by name. The first access populates the cache."""
        raise NotImplementedError

    @cached_property
    def feature_provenance(self) -> FeatureProvenance:
        """The origin of its feature files, if it is read as features."""
        return FeatureProvenance(TrainingProvenance(), has_external_files=False)

    def is_cached(self) -> bool:
        """Return whether `surgery_summaries` is available without decoding."""
        raise NotImplementedError

    def list_blank_images(self) -> list[str]:
        return []

    def populate_cache(self) -> None:
        """Decode all uncached data. Concurrent processes divide the work."""
        if not self.is_cached():
            _ = self.surgery_summaries

    def find_duplicates(
        self, others: Sequence[SurgeryFingerprint] | None, overrides: DuplicateOverrides
    ) -> list[Duplicate]:
        """Find the surgeries that match one of `others`, or each other if `others` is None."""
        fingerprints = [summary.surgery_fingerprint for summary in self.surgery_summaries.values()]
        return find_duplicates(fingerprints, others, overrides, self.cache)

    def select_official_folds(self, fold_count: int) -> list[Fold]:
        """Return the official folds if there are `fold_count` of them, or the first for 1."""
        official = self.official_splits[:1] if fold_count == 1 else self.official_splits
        return [*map(build_fold_from_subsets, official)] if len(official) == fold_count else []

    def choose_folds(self, options: SplitOptions) -> list[Fold]:
        """Return the folds that `options` names, else the official folds, else newly drawn ones.

        Raises:
            UserError: If the split is invalid, or has duplicate surgeries in different subsets.
        """
        sizes = {name: summary.size for name, summary in self.surgery_summaries.items()}
        predefined_folds = self.select_official_folds(options.folds)
        if options.name:
            predefined_folds = [select_named_split(self.named_splits, options.name, sizes)]
        elif options.file:
            predefined_folds = read_split(options.file, self.surgery_summaries)
        listed_names = {name for f in predefined_folds for name in f.train_and_val + f.test}
        if (options.file or options.name) and (unused := sorted(sizes.keys() - listed_names)):
            setting = "split.file" if options.file else f"split.name={options.name}"
            logger.warning(f"Not in {setting}, and so left out: {format_truncated_list(unused)}")
        if options.train_on_all:
            names = listed_names if options.file or options.name else sizes
            predefined_folds = [Fold((), tuple(sorted(names)), (), ())]
        elif not all(fold.test for fold in predefined_folds):
            raise UserError(
                "The split has no test surgery. Correct split.file, or set split.train_on_all.",
                key="split.file",
            )
        balancing = options.balancing
        folds = [
            complete_fold(fold, sizes, balancing, options.needs_val, options.trains_cnn_first)
            for fold in predefined_folds
        ]
        folds = folds or make_folds(sizes, options.folds, balancing, self.reserves_cnn_subset)
        self._check_no_duplicates(folds, options.overrides)
        return folds

    def _check_no_duplicates(self, folds: Sequence[Fold], overrides: DuplicateOverrides) -> None:
        """Check that no surgery is in two subsets of a fold under two names."""
        subsets_by_fold = [
            dict.fromkeys(fold.train, "training")
            | dict.fromkeys(fold.val, "validation")
            | dict.fromkeys(fold.test, "test")
            for fold in folds
        ]
        with Problems() as errors:
            for duplicate in self.find_duplicates(None, overrides):
                first, second = duplicate.first.name, duplicate.second.name
                pairs = [(subsets.get(first), subsets.get(second)) for subsets in subsets_by_fold]
                if conflicts := [(a, b) for a, b in pairs if a and b and a != b]:
                    first_subset, second_subset = conflicts[0]
                    errors.add(
                        f"'{first}' ({first_subset}) and '{second}' ({second_subset}) have "
                        f"{duplicate.evidence}, so held-out data would leak. Remove one, or put "
                        f"both in one subset with split.file. {duplicate.format_override_hint()}"
                    )
