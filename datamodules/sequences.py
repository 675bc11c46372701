"""The DataModule of whole surgeries. Padding is on the right, so no causal output depends on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.batches import SequenceBatch, SequenceInfo
from ..core.components import ComponentSpec
from ..core.errors import UserError
from ..core.manifest import Manifest
from ..core.records import Fold
from ..processing.anticipation import compute_time_to_event_s
from ..processing.covariates import Covariate, encode_covariates
from ..processing.input_features import InputBuilder, InputSpec
from ..processing.timelines import UNLABELLED, compute_remaining_s
from ..sources.deduplication.duplicates import DuplicateOverrides
from ..sources.deduplication.provenance import TrainingProvenance, read_feature_provenance
from ..sources.prepared.base import ReaderOptions
from ..sources.prepared.custom_labels import LabelSet, LabelSource
from ..sources.prepared.label_only import LabelOnlySurgeries
from ..sources.prepared.leakage import check_feature_leakage
from ..sources.prepared.manifests import build_surgery_manifest
from ..sources.prepared.surgeries import PreparedSurgeries
from ..sources.surgeries.covariates import CovariateTable
from .base import (
    BaseDataModule,
    DataSelection,
    StrPath,
    compute_inverse_frequency_weights,
    stack_labels,
)
from .sequence_augmentation import SequenceAugmentation
from .timelines import Timeline


@dataclass(frozen=True)
class SequenceBatchSource:
    """One item for each surgery: one second of each stride, or all seconds with `every_second`."""

    timelines: Sequence[Timeline]
    input_spec: InputSpec
    augmentation: SequenceAugmentation | None = None
    every_second: bool = False
    frame_labels: LabelSet | None = None
    video_labels: LabelSet | None = None

    def __len__(self) -> int:
        return len(self.timelines)

    def _build_item_tensors(
        self, timeline: Timeline, rng: np.random.Generator | None
    ) -> list[Tensor]:
        rows = timeline.read_rows()
        stride_s = 1 if self.every_second else self.input_spec.stride_s
        offset_count = min(stride_s, len(rows))
        selection = slice(
            offset_count // 2 if rng is None else rng.integers(offset_count), None, stride_s
        )
        return [
            torch.from_numpy(
                InputBuilder(self.input_spec, timeline.covariates).build_inputs(rows, selection)
            ),
            torch.from_numpy(compute_remaining_s(len(rows))[selection].astype(np.float32)),
            torch.from_numpy(timeline.phases[selection].astype(np.int64)),
            torch.arange(len(rows))[selection],
        ]

    def build_batch(
        self, indices: list[int], rngs: list[np.random.Generator] | None
    ) -> SequenceBatch:
        timelines = []
        items = []
        for index, rng in zip(indices, rngs or [None] * len(indices), strict=True):
            timeline = self.timelines[index]
            if rng is not None and self.augmentation:
                timeline = self.augmentation.augment_timeline(index, rng)
            timelines.append(timeline)
            items.append(self._build_item_tensors(timeline, rng))
        inputs, remaining_s, phases, seconds = map(list, zip(*items, strict=True))
        names = [timeline.name for timeline in timelines]
        frame_labels = self.frame_labels and pad_sequence(
            [
                torch.from_numpy(self.frame_labels.values[name])[selected_seconds]
                for name, selected_seconds in zip(names, seconds, strict=True)
            ],
            batch_first=True,
        )
        time_to_event_s = [
            torch.from_numpy(compute_time_to_event_s(timeline.presence)[selected.numpy()])
            for timeline, selected in zip(timelines, seconds, strict=True)
            if timeline.presence is not None
        ]
        return SequenceBatch(
            inputs,  # most of the batch's bytes, so they are padded on the device
            remaining_s=pad_sequence(remaining_s, batch_first=True),
            phases=pad_sequence(phases, batch_first=True, padding_value=UNLABELLED),
            duration_s=torch.tensor([len(timeline.phases) for timeline in timelines]),
            members=torch.from_numpy(np.stack([timeline.member_mask for timeline in timelines], 1)),
            interleaved=self.input_spec.stride_s if self.every_second else None,
            second=pad_sequence(seconds, batch_first=True, padding_value=-1),
            time_to_event_s=pad_sequence(time_to_event_s, True, -1) if time_to_event_s else None,
            names=names,
            frame_labels=frame_labels,
            video_labels=stack_labels(self.video_labels, names),
        )


class SequenceDataModule(BaseDataModule[PreparedSurgeries]):
    """Whole surgeries, in batches of type `SequenceBatch`.

    Training and validation take one second of each stride. The test takes every second.
    With custom labels, which would no longer match, `stretch`, `splice` and `refill` are off.

    Args:
        data: The data set's directory, or `PreparedSurgeries`, which then determines `inputs`,
            `format`, `cache`, `fps`, `times` and `tier`.
        inputs: The input type: `phases`; `annotations`, which is phases and tools; or `features`,
            the data set's feature files. Default: `phases`.
        split_file: A table of surgeries and their subsets. Default: the split that a recipe
            creates with `split.folds=1`.
        split_name: A published split, such as Cholec80's `40-40`. Default: none.
        fold: The index of a fold, required if `split_file` has several, or a custom `Fold`.
        batch_size: Surgeries in a batch, summed over all ranks. Default: 8.
        features: A directory of `<surgery>.npy` files, float32 [seconds, width], which replace
            `inputs`. Default: none.
        totals: Whether to add each column's cumulative sum as an input. Default: the value of
            `clock`, or False with features.
        steps: The number of steps in a surgery of median duration, which sets the stride. None
            is a stride of one second. Default: 100.
        windows: Window lengths in steps. Each adds trailing means as inputs. Default: none.
        clock: Whether to add the elapsed time as an input. Default: True.
        stretch: The standard deviation of the log scale factor applied to each phase's duration
            in training. None estimates it for each phase from the training set. Default: 0.3.
        splice: The probability of replacing a phase with the same phase of another training
            surgery. Default: 0.5.
        refill: The probability of replacing a phase's input rows with those of another training
            surgery, while keeping its duration. Default: 0.
        keep_pace: Whether to rescale a spliced phase to the duration predicted for the receiving
            surgery from its covariates and other phases. Default: True.
        facts: The covariates: column names of `facts.csv`, each with an optional `:number` or
            `:category`, or a `CovariateTable`. Default: none.
        label_only: The directory of further training surgeries that have labels but no video, or
            `LabelOnlySurgeries`. Default: none.
        members: The ensemble size. Each member holds out a fraction of the surgeries, for
            calibration. Default: 1.
        class_weighting: The exponent of a phase's inverse frequency that gives its weight.
            Default: 0, equal weights.
        classes: The phase names, in the order of a trained module. Default: from the training
            surgeries.
        median_s: The median duration in seconds that a trained module was given. Default: that
            of the training surgeries.
        frame_labels: Custom labels for each frame, which batches carry as `frame_labels`: arrays
            [seconds, ...] by surgery name, or a table with the columns `video` and `second` and
            a numeric column for each label. Default: none.
        video_labels: Custom labels for each surgery, which batches carry as `video_labels`: a
            number or an array by surgery name, or a table with the column `video` and a numeric
            column for each label. Default: none.
        workers: Loader processes for each rank. Default: 0 on a CPU, and otherwise the rank's
            cores minus one, up to 12.
        seed: The seed for shuffling and augmentation. Default: that of `seed_everything`, or 0.
        format: The directory layout: a built-in name or a custom class. Default: detected.
        cache: The cache directory. Default: `~/.cache/lapsight`.
        fps: The frame rate of the frame numbers in label files. Default: from the label files or
            their videos.
        times: How to parse an ambiguous time such as 2:35: hours `elapsed` since the start, a
            `clock` time of day, or `minutes`. Default: inferred from the table or a video.
        tier: The tier, track or subject that holds the phases, if label files have several.
        unrelated_ids: Whether surgeries with equal ids and no other evidence of duplication count
            as different. Default: False.
        distinct_surgeries: Pairs of surgery names that are not duplicates. Default: none.

    Raises:
        UserError: On first use, if the data or the split is invalid, the data has neither phase
            labels nor features, or the feature extractor leaks held-out surgeries.
    """

    item_unit = "surgeries"

    def __init__(
        self,
        data: StrPath | PreparedSurgeries,
        inputs: str = "phases",
        *,
        split_file: StrPath | None = None,
        split_name: str | None = None,
        fold: int | Fold | None = None,
        batch_size: int = 8,
        features: StrPath | None = None,
        totals: bool | None = None,
        steps: int | None = 100,
        windows: Sequence[float] = (),
        clock: bool = True,
        stretch: float | None = 0.3,
        splice: float = 0.5,
        refill: float = 0.0,
        keep_pace: bool = True,
        facts: Sequence[str] | CovariateTable = (),
        label_only: StrPath | LabelOnlySurgeries | None = None,
        members: int = 1,
        class_weighting: float = 0.0,
        classes: Sequence[str] | None = None,
        median_s: float | None = None,
        frame_labels: LabelSource | None = None,
        video_labels: LabelSource | None = None,
        workers: int | None = None,
        seed: int | None = None,
        format: ComponentSpec | None = None,
        cache: StrPath | None = None,
        fps: float | None = None,
        times: str | None = None,
        tier: str | None = None,
        unrelated_ids: bool = False,
        distinct_surgeries: Sequence[Sequence[str]] = (),
    ) -> None:
        if inputs == "video" and features is None:
            raise UserError(
                "inputs=video: a sequence needs a CNN's features, not frames. Use inputs=features.",
                key="inputs",
            )
        options = ReaderOptions(format, cache, fps, times, tier)
        selection = DataSelection(
            data
            if isinstance(data, PreparedSurgeries)
            else partial(PreparedSurgeries, data, inputs, options=options),
            split_file,
            split_name,
            fold,
            DuplicateOverrides(unrelated_ids, distinct_surgeries),
            frame_labels,
            video_labels,
        )
        super().__init__(selection, batch_size, workers, seed)
        self.save_hyperparameters(logger=False)
        # Checkpoints store the covariates' names, and must never store their values.
        if isinstance(facts, CovariateTable):
            self.hparams["facts"] = facts.format_specs()
        if isinstance(label_only, LabelOnlySurgeries):
            self.hparams["label_only"] = label_only.data.root
        self._convert_hparams_to_primitives()
        self._covariate_source = facts
        self._label_only_source = label_only

    @property
    def _uses_features(self) -> bool:
        return self.hparams["features"] is not None or self.data.has_features

    @cached_property
    def _covariate_table(self) -> CovariateTable:
        source = self._covariate_source
        if isinstance(source, CovariateTable):
            return source
        return CovariateTable.from_dataset(self.data.root, self.data.dataset, source)

    @cached_property
    def _label_only(self) -> LabelOnlySurgeries | None:
        source = self._label_only_source
        if source is None or isinstance(source, LabelOnlySurgeries):
            return source
        covariate_types = self._covariate_table.covariate_types
        return LabelOnlySurgeries(source, self.data, covariate_types, self._duplicate_overrides)

    @cached_property
    def _covariates(self) -> list[Covariate]:
        other_table = self._label_only.covariates if self._label_only else None
        return self._covariate_table.fit_covariates(self.fold.original_train, other_table)

    @cached_property
    def _classes(self) -> list[str]:
        return list(self.hparams["classes"] or self.data.get_phase_names(self.fold))

    @property
    def _has_custom_labels(self) -> bool:
        return bool(self.data.frame_labels or self.data.video_labels)

    def _iter_fold_errors(self, fold: Fold) -> Iterator[str]:
        if not self._uses_features and not self.data.dataset.phases:
            yield f"{self.data.root}: has no phase labels to use as inputs. Pass features."
        if not fold.train:
            yield "fold: has no training surgeries, which determine the inputs' stride and unit."
        if self._has_custom_labels and self._label_only:
            yield "label_only: its surgeries have no custom labels. Omit it."
        yield from self.data.iter_fold_errors(fold)

    def _check_other_inputs(self) -> TrainingProvenance:
        summaries = self._label_only.surgery_summaries.values() if self._label_only else ()
        provenance = TrainingProvenance(tuple(summary.surgery_fingerprint for summary in summaries))
        extractors = self.data.feature_provenance.extractors
        if directory := self.hparams["features"]:
            feature_files = (
                (Path(directory, f"{name}.npy"), summary.surgery_fingerprint)
                for name, summary in self.data.surgery_summaries.items()
            )
            extractors, _ = read_feature_provenance(
                (path, fingerprint) for path, fingerprint in feature_files if path.exists()
            )
        check_feature_leakage(extractors, self.data, self.fold, self._duplicate_overrides)
        return provenance | extractors

    def _build_timeline(self, name: str, member_mask: np.ndarray) -> Timeline:
        data = self.data
        if directory := self.hparams["features"]:
            rows = Path(directory, f"{name}.npy")
        elif data.has_features:
            rows = data.features[name].path
        else:
            rows = data.build_annotation_features(name, self._classes)
        covariates = encode_covariates(self._covariates, self._covariate_table.values[name])
        phases = data.get_phase_indices(name, self._classes)
        return Timeline(rows, phases, member_mask, name, covariates)

    @cached_property
    def _member_masks(self) -> dict[str, np.ndarray]:
        return _build_training_member_masks(self.data, self.fold, self.hparams["members"])

    @cached_property
    def _train_timelines(self) -> list[Timeline]:
        masks = self._member_masks.items()
        return [self._build_timeline(name, mask) for name, mask in masks if mask.any()]

    @cached_property
    def _held_out_timelines(self) -> dict[str, Timeline]:
        masks = self._member_masks.items()
        return {name: self._build_timeline(name, ~mask) for name, mask in masks if not mask.all()}

    @cached_property
    def _label_only_timelines(self) -> list[Timeline]:
        if self._label_only is None:
            return []
        return list(
            _iter_label_only_timelines(
                self._label_only, self._classes, self._covariates, self.hparams["members"]
            )
        )

    @cached_property
    def info(self) -> SequenceInfo:
        """The classes, input width and input spec, derived from the training surgeries."""
        return self._compute_info()

    def _compute_info(self) -> SequenceInfo:
        hparams, timelines, classes = self.hparams, self._train_timelines, self._classes
        durations_s = [len(timeline.phases) for timeline in timelines]
        median_s = float(hparams["median_s"] or np.median(durations_s))
        stride_s = max(1, round(median_s / hparams["steps"])) if hparams["steps"] else 1
        windows_s = [max(2, round(window * stride_s)) for window in hparams["windows"]]
        totals = hparams["totals"]
        if totals is None:
            totals = hparams["clock"] and not self._uses_features
        covariate_width = sum(map(len, timelines[0].covariates))
        input_spec = InputSpec(
            stride_s, median_s, hparams["clock"], totals, windows_s or None, covariate_width
        )
        class_weights = None
        if hparams["class_weighting"] and classes:
            labels = np.concatenate([timeline.phases for timeline in timelines])
            class_weights = compute_inverse_frequency_weights(
                labels, len(classes), hparams["class_weighting"]
            )
        return SequenceInfo(
            classes,
            input_spec.compute_input_width(timelines[0].read_rows().shape[1]),
            input_spec,
            from_features=self._uses_features,
            class_weights=class_weights,
            members=hparams["members"],
            train_durations_s=durations_s,
            all_durations_s=self.data.get_durations_s(list(self.data.dataset.surgeries)),
        )

    def build_manifest(self) -> Manifest:
        """Describe the inputs and the training surgeries, for a module's checkpoints."""
        manifest = build_surgery_manifest(self.data, self.fold, self._classes)
        statistics = replace(manifest.statistics, facts=self._covariates or None)
        if self.hparams["features"]:
            width = self._train_timelines[0].read_rows().shape[1]
            statistics = replace(statistics, tools=[], feature_width=width)
            manifest = replace(manifest, inputs="features", crop=False)
        return replace(manifest, statistics=statistics)

    def _build_source(self, subset: str) -> SequenceBatchSource:
        """Build the items of `train`, `val`, `test` or `held-out`."""
        hparams = self.hparams
        augmentation = None
        if subset == "train":
            timelines = self._train_timelines + self._label_only_timelines
            if not self._has_custom_labels:
                names = ("stretch", "splice", "refill", "keep_pace")
                augmentation = SequenceAugmentation(timelines, *(hparams[name] for name in names))
        elif subset == "test":
            all_members = np.ones(hparams["members"], bool)
            timelines = [self._build_timeline(name, all_members) for name in self.fold.test]
        else:
            names = self.fold.val if subset == "val" else self._held_out_timelines
            timelines = [self._held_out_timelines[name] for name in names]
        return SequenceBatchSource(
            timelines,
            self.info.input_spec,
            augmentation,
            every_second=subset in ("test", "held-out"),
            frame_labels=self.data.frame_labels if self._has_custom_labels else None,
            video_labels=self.data.video_labels,
        )

    def train_phases(self) -> list[np.ndarray]:
        """Return the phase indices [seconds] of each training surgery."""
        timelines = self._train_timelines + self._label_only_timelines
        return [timeline.phases for timeline in timelines]

    def held_out_batches(self) -> Iterator[SequenceBatch]:
        """Yield a batch with every second of each non-test surgery that some member holds out.

        A batch's `members` marks the members that did not train on its surgery.
        """
        source = self._build_source("held-out")
        return (source.build_batch([index], None) for index in range(len(source)))


def _iter_label_only_timelines(
    surgeries: LabelOnlySurgeries,
    classes: Sequence[str],
    covariates: Sequence[Covariate],
    member_count: int,
) -> Iterator[Timeline]:
    """Yield timelines that train every member. Their rows come from donors, so none calibrates."""
    for name in surgeries.surgery_summaries:
        encoded_covariates = encode_covariates(covariates, surgeries.covariates.values[name])
        yield Timeline(
            None,
            surgeries.get_phase_indices(name, classes),
            np.ones(member_count, bool),
            name,
            encoded_covariates,
        )


def _build_training_member_masks(
    data: PreparedSurgeries, fold: Fold, member_count: int
) -> dict[str, np.ndarray]:
    """Map each surgery to a mask [members] of the ensemble members that train on it.

    Each member holds out a fraction of the surgeries, so nearly all surgeries serve for
    calibration, and not only the few validation surgeries. Those that trained the CNN are excluded,
    as it overfits them. All members hold out the validation surgeries, unless these were split off
    the user's training set.
    """
    member_masks = {
        name: np.full(member_count, name not in fold.val) for name in fold.train_and_val
    }
    unseen_by_cnn = fold.train if data.has_features else fold.train_rest
    cross_fit_names = unseen_by_cnn + (fold.val if fold.val_borrowed else ())
    if member_count > 1 and len(cross_fit_names) > 1:
        for position, name in enumerate(
            sorted(cross_fit_names, key=lambda name: data.surgery_summaries[name].size)
        ):
            member_masks[name] = np.arange(member_count) != position % member_count
    return member_masks
