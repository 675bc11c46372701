"""A data set of whole surgeries, ready for training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...core.files import hash_value
from ...core.records import Fold, find_phase_boundaries_s
from ...processing.input_features import encode_annotations
from ...processing.timelines import UNLABELLED, forward_fill_phases, infer_phase_order
from ..base import Request
from ..cache.blob_store import is_cached
from ..cache.features import FeatureFile, prepare_features
from ..cache.frames import CachedFrames, build_frames_cache_key, cache_frames, get_frame_times_s
from ..cache.layout import resolve_cache_directory
from ..deduplication.fingerprint import SurgeryFingerprint, hash_video_segments
from ..deduplication.provenance import FeatureProvenance, read_feature_provenance
from ..deduplication.timeline_matching import is_distinctive
from ..formats import read_surgery_dataset
from ..io.name_lookup import build_phase_index_map, is_synthetic_dataset
from ..io.read_log import record_read_log
from ..splits.published import list_named_splits
from .base import PreparedData, ReaderOptions, SurgerySummary
from .custom_labels import LabelSet, LabelSource, read_item_labels, read_second_labels

INPUT_TYPES = ("video", "features", "phases", "annotations")


class PreparedSurgeries(PreparedData):
    """Surgeries with validated labels, whose frames are decoded and cached on first access.

    Args:
        root: The data set's directory.
        inputs: The model's input: `video`, `features` (files in `features/`), `phases`, or
            `annotations` (phases, and tools where present).
        size: The height and width to which frames are resized, in pixels.
        crop: Whether to remove black borders before resizing.
        options: How the files are read.
        requires_tools: Whether to read tool labels also if `inputs` is `video`.
    """

    reserves_cnn_subset = True

    def __init__(
        self,
        root: str | PathLike[str],
        inputs: str = "video",
        size: Sequence[int] = (224, 224),
        crop: bool = True,
        options: ReaderOptions = ReaderOptions(),  # noqa: B008
        requires_tools: bool = False,
    ) -> None:
        if inputs not in INPUT_TYPES:
            hint = suggest_closest_name(inputs, INPUT_TYPES)
            raise UserError(f"inputs={inputs}: unknown input type. {hint}", key="inputs")
        self.root = Path(root).expanduser().absolute()
        self.has_video = inputs == "video"
        self.has_features = inputs == "features"
        self.size = list(size)
        self.crop = crop and self.has_video
        self.cache = resolve_cache_directory(options.cache, self.root)
        request = Request(
            self.root,
            self.has_video,
            self.cache,
            options.fps,
            options.times,
            tier=options.tier,
            surgery_pattern=options.surgery_pattern,
            requires_tools=requires_tools,
        )
        with record_read_log() as self.read_log:
            self.dataset = read_surgery_dataset(request, options.format)
        self.official_splits = self.dataset.splits
        self.named_splits = list_named_splits(self.dataset)
        self.tools = list(self.dataset.tools) if inputs == "annotations" else []
        annotation_type = "phases and tools" if self.tools else "phases"
        self.input_type = inputs if self.has_video or self.has_features else annotation_type
        if self.has_video and self.dataset.has_single_images:
            self.input_type = "images"

    def list_surgery_names(self) -> list[str]:
        return list(self.dataset.surgeries)

    def _read_frame_labels(self, source: LabelSource) -> LabelSet:
        surgeries = self.dataset.surgeries.values()
        if not self.dataset.has_single_images:
            return read_second_labels(source, {s.name: s.duration_s for s in surgeries})
        names = [name for surgery in surgeries for name in surgery.image_names]
        labels = read_item_labels(source, names, "frame", "frame_labels")
        stacked = {s.name: np.stack([labels.values[n] for n in s.image_names]) for s in surgeries}
        return replace(labels, values=stacked)

    def check_frames_are_dense(self, alternative: str) -> None:
        """Raise `UserError` if a second has no frame, and suggest the recipe `alternative`."""
        surgeries = self.dataset.surgeries.values() if self.has_video else ()
        if sparse := [s.name for s in surgeries if len(get_frame_times_s(s)) < s.duration_s]:
            raise UserError(
                f"{self.root}: the frames of {format_truncated_list(sparse)} are sparse, and a "
                "sequence model needs one for every second. Add the rest, or use the recipe "
                f"{alternative}."
            )

    def check_has_times(self) -> None:
        """Raise `UserError` if the data is single images, which have no times."""
        if self.dataset.has_single_images:
            raise UserError(
                f"{self.root}: has single images, but this recipe needs the time of each frame. "
                "Use videos, or the recipe classification."
            )

    @cached_property
    def frames(self) -> dict[str, CachedFrames]:
        return cache_frames(list(self.dataset.surgeries.values()), self.cache, self.size, self.crop)

    @cached_property
    def features(self) -> dict[str, FeatureFile]:
        """The precomputed feature files in the directory `features`, by surgery name."""
        return prepare_features(self.root, self.dataset, self.cache)

    @cached_property
    def feature_provenance(self) -> FeatureProvenance:
        features = self.features.items() if self.has_features else ()
        return read_feature_provenance(
            (file.source_path, self.surgery_summaries[name].surgery_fingerprint)
            for name, file in features
        )

    @property
    def feature_width(self) -> int | None:
        return next(iter(self.features.values())).width if self.has_features else None

    @cached_property
    def surgery_summaries(self) -> dict[str, SurgerySummary]:
        return {
            name: self._add_label_hashes(self._summarize_surgery(name), name, [name])
            for name in self.dataset.surgeries
        }

    def is_cached(self) -> bool:
        surgeries = self.dataset.surgeries.values() if self.has_video else ()
        keys = (build_frames_cache_key(surgery, self.size, self.crop) for surgery in surgeries)
        return all(is_cached(self.cache, *key) for key in keys)

    @property
    def files(self) -> list[Path]:
        return self.dataset.files()

    def _summarize_surgery(self, name: str) -> SurgerySummary:
        surgery = self.dataset.surgeries[name]
        boundaries_s = find_phase_boundaries_s(surgery.phases)
        phase_names = [*self.dataset.phases, None]
        segments = [
            (start_s, phase_names[surgery.phases[start_s]]) for start_s in boundaries_s[:-1]
        ]
        label_hash = hash_value([surgery.duration_s, segments])
        content_hashes = [label_hash]
        phase_starts_s = find_phase_boundaries_s(forward_fill_phases(surgery.phases))
        copy_hashes = [label_hash] if is_distinctive(phase_starts_s) else []
        if self.tools and surgery.tools is not None:
            content_hashes.append(hash_value(surgery.tools.tobytes()))
        fingerprint = SurgeryFingerprint(
            name,
            is_synthetic_dataset(self.root),
            boundaries_s,
            hash_video_segments(surgery.parts),
            phase_starts_s=phase_starts_s,
        )
        size = surgery.duration_s
        if self.has_video:
            frames = self.frames[name]
            size = len(frames)
            content_hashes += [frames.blob_store.digest, hash_value(frames.seconds.tobytes())]
            copy_hashes.append(frames.blob_store.digest)
            fingerprint = replace(
                fingerprint,
                picture_hashes=[frames.blob_store.digest],
                thumbnails=frames.blob_store.metadata["thumbnails"],
                seconds=sorted(surgery.images) or None,
            )
        if self.has_video and surgery.image_names:
            content_hashes.append(hash_value(surgery.image_names))
            copy_hashes = self.frames[name].blob_store.metadata["images"]
            fingerprint = SurgeryFingerprint(
                name,
                fingerprint.generated,
                picture_hashes=copy_hashes,
                thumbnails=fingerprint.thumbnails,
                stills=True,
            )
        if self.has_features:
            features = self.features[name]
            content_hashes.append(features.digest)
            feature_hashes = [] if features.is_constant else [features.digest]
            copy_hashes += feature_hashes
            fingerprint = replace(fingerprint, picture_hashes=feature_hashes)
        return SurgerySummary(
            size, hash_value(content_hashes), label_hash, tuple(copy_hashes), fingerprint
        )

    @property
    def label_names(self) -> list[str]:
        """The columns of `frame_labels`."""
        return list(self.frame_labels.columns if self.frame_labels else ())

    def get_row_seconds(self, name: str) -> np.ndarray:
        """Return the second of each frame, or of each row of features, of a surgery."""
        surgery = self.dataset.surgeries[name]
        return get_frame_times_s(surgery) if self.has_video else np.arange(surgery.duration_s)

    def get_row_labels(self, name: str) -> np.ndarray:
        """Return a surgery's `frame_labels` at its `get_row_seconds`."""
        assert self.frame_labels is not None
        return self.frame_labels.values[name][self.get_row_seconds(name)]

    def get_durations_s(self, names: Sequence[str]) -> list[int]:
        return [self.dataset.surgeries[name].duration_s for name in names]

    def get_phase_names(self, fold: Fold) -> list[str]:
        """Return the phases in the format's order, or else in that of `fold`'s training subset."""
        if self.dataset.ordered:
            return list(self.dataset.phases)
        timelines = [self.dataset.surgeries[name].phases for name in fold.original_train]
        return [self.dataset.phases[phase] for phase in infer_phase_order(timelines)]

    def get_phase_indices(self, name: str, classes: Sequence[str]) -> np.ndarray:
        """Return a surgery's phase labels as indices into `classes`, shape [seconds]."""
        index_map = build_phase_index_map(self.dataset.phases, classes)
        return index_map[self.dataset.surgeries[name].phases]

    def build_annotation_features(self, name: str, classes: Sequence[str]) -> np.ndarray:
        """Encode labels as a substitute for CNN features, shape [seconds, phases + tools]."""
        tools = self.dataset.surgeries[name].tools if self.tools else None
        return encode_annotations(self.get_phase_indices(name, classes), len(classes), tools)

    def iter_fold_errors(self, fold: Fold) -> Iterator[str]:
        """Yield an error if the training or validation subset of `fold` has no phase labels."""
        for subset, names in (("training", fold.train_cnn or fold.train), ("validation", fold.val)):
            has_labels = any(
                (self.dataset.surgeries[name].phases != UNLABELLED).any() for name in names
            )
            if self.dataset.phases and names and not has_labels:
                yield (
                    f"The {subset} surgeries ({format_truncated_list(names)}) have no phase "
                    "labels. Change the split."
                )
