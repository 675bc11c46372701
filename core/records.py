"""The format-independent records that data set readers return and all other code consumes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .limits import LENGTH_TOLERANCE_S, MAX_SURGERY_DURATION_S

UNLABELLED_PIXEL = 255
"""The label of a pixel that is not annotated for any class."""

TIME_FORMATS = ("elapsed", "clock", "minutes")
"""The supported formats of the times in a phase table."""

TIMESTAMP_TOLERANCE_S = 2e-3
"""Containers round timestamps to milliseconds."""


def find_phase_boundaries_s(phases: np.ndarray) -> list[int]:
    """Return 0, each second at which the phase changes, and the duration."""
    return [0, *(np.flatnonzero(np.diff(phases)) + 1).tolist(), len(phases)]


def to_whole_seconds(duration_s: float) -> int:
    return int(duration_s + TIMESTAMP_TOLERANCE_S)


def compute_row_index_per_second(row_count: int, fps: float) -> np.ndarray:
    """Compute the index of the row that covers each whole second, for rows sampled at `fps`.

    The result is truncated one second past `MAX_SURGERY_DURATION_S`.
    """
    seconds = np.arange(min(int(row_count / fps), MAX_SURGERY_DURATION_S + 1))
    return (seconds * fps + 1e-6).astype(int)


@dataclass(frozen=True)
class Part:
    """The segment of one video file that belongs to a surgery.

    Args:
        file: The path of the video.
        start_s: The start of the segment, in seconds from the start of the file.
        end_s: The end of the segment, in seconds from the start of the file.
    """

    file: Path
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Surgery:
    """One surgery, sampled at 1 fps. Its frames, if any, come from `parts` or `images`.

    Args:
        name: The surgery's unique name.
        phases: One index into `SurgeryDataset.phases` per second, or `UNLABELLED`, shape [T].
        tools: Tool presence as 0 or 1, shape [T, tools]. None (default) without tool labels.
        parts: The video segments, in order. Empty by default.
        images: The path of each frame's image, by second. Empty by default.
        fps: The rate at which the labels count frames or rows. None (default) if they do not.
        recording_s: The length of the label file in seconds, if it continues with unlabeled rows
            after the surgery. None by default.
        image_names: The name of each of `images`, if they are single images in no known order.
            Their keys and the rows of `phases` then count images, not seconds. Empty by default.
    """

    name: str
    phases: np.ndarray
    tools: np.ndarray | None = None
    parts: tuple[Part, ...] = ()
    images: dict[int, Path] = field(default_factory=dict)
    fps: float | None = None
    recording_s: int | None = None
    image_names: tuple[str, ...] = ()

    @property
    def duration_s(self) -> int:
        """The duration in seconds, T."""
        return len(self.phases)

    def matches_length(self, length_s: float) -> bool:
        """Return whether a length matches that of the surgery or of its whole recording.

        Args:
            length_s: The length in seconds. It may differ by `LENGTH_TOLERANCE_S`.
        """
        lengths_s = (self.duration_s, self.recording_s or self.duration_s)
        return any(abs(length_s - expected_s) <= LENGTH_TOLERANCE_S for expected_s in lengths_s)


@dataclass(frozen=True)
class SurgeryDataset:
    """A data set of whole surgeries.

    Args:
        surgeries: The surgeries, by name.
        phases: The phase names.
        ordered: Whether the format defines the phases and their order. If False, they are
            inferred from each fold's training set.
        tools: The names of the columns of `Surgery.tools`. Empty by default.
        facts_file: The format's covariate table, with one row per surgery, whose columns
            `data.facts` may name. None by default.
        ids: The phase name of each numeric ID, if the files define them. Empty by default.
        splits: The predefined splits, each a mapping of surgery name to subset. Empty by default.
        features_by_column: Whether feature files have shape [width, rows], with one row per label
            row. False by default.
        named_splits: Further published splits, by the name that `split.name` selects. Each maps
            surgery names to subsets. Empty by default.
    """

    surgeries: dict[str, Surgery]
    phases: tuple[str, ...]
    ordered: bool
    tools: tuple[str, ...] = ()
    facts_file: Path | None = None
    ids: dict[int, str] = field(default_factory=dict)
    splits: list[dict[str, str]] = field(default_factory=list)
    features_by_column: bool = False
    named_splits: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def has_single_images(self) -> bool:
        """Whether the surgeries are groups of images without times."""
        return any(surgery.image_names for surgery in self.surgeries.values())

    def files(self) -> list[Path]:
        """List the paths of all videos and frame images."""
        surgeries = self.surgeries.values()
        videos = [part.file for surgery in surgeries for part in surgery.parts]
        return videos + [path for surgery in surgeries for path in surgery.images.values()]


@dataclass(frozen=True)
class ImageAnnotations:
    """The objects in one image."""

    height: int
    width: int
    objects: tuple[tuple[int, Any], ...]
    """Each object's label and COCO `segmentation`."""


@dataclass(frozen=True)
class Sample:
    """One image and its annotations.

    Args:
        name: The image's relative path without the suffix.
        surgery: The name of the surgery that the image comes from.
        image: The path of the image.
        masks: The path of one label map, or of one binary mask per class in `annotated`.
        annotated: The indices of the classes that `masks` annotates.
        absent: The indices of classes without a mask that a weak label marks as not visible.
            Empty by default.
        shapes: The objects from which the label map is rasterized, if `masks` is a COCO file.
            None by default.
        visible: The indices of classes without a mask that a weak label marks as visible. Empty
            by default.
    """

    name: str
    surgery: str
    image: Path
    masks: tuple[Path, ...]
    annotated: tuple[int, ...]
    absent: tuple[int, ...] = ()
    shapes: ImageAnnotations | None = None
    visible: tuple[int, ...] = ()


@dataclass(frozen=True)
class MaskDataset:
    """A data set of images with masks.

    Args:
        samples: The annotated images.
        classes: The class names, without the background.
        values: The label of each pixel value, where 0 is the background and class c is c + 1.
            None if the masks are binary.
        splits: The predefined split, as a mapping of surgery name to subset. Empty by default.
    """

    samples: tuple[Sample, ...]
    classes: tuple[str, ...]
    values: dict[int, int] | None
    splits: dict[str, str] = field(default_factory=dict)

    def files(self) -> list[Path]:
        """List the paths of all images and masks."""
        return [path for sample in self.samples for path in (sample.image, *sample.masks)]

    def by_surgery(self) -> dict[str, list[Sample]]:
        """Group the samples by surgery name."""
        grouped: dict[str, list[Sample]] = {}
        for sample in self.samples:
            grouped.setdefault(sample.surgery, []).append(sample)
        return grouped


@dataclass(frozen=True)
class Fold:
    """The names of the surgeries in each subset. The paper calls the four T1, T2, V and E."""

    train_cnn: tuple[str, ...]
    """The training surgeries of a CNN whose features train later networks."""
    train_rest: tuple[str, ...]
    """The other training surgeries."""
    val: tuple[str, ...]
    test: tuple[str, ...]
    val_borrowed: bool = False
    """Whether `val` was split off from the `train` subset of the user's split."""

    @property
    def train(self) -> tuple[str, ...]:
        return tuple(sorted(self.train_cnn + self.train_rest))

    @property
    def train_and_val(self) -> tuple[str, ...]:
        return tuple(sorted(self.train + self.val))

    @property
    def val_or_train(self) -> tuple[str, ...]:
        """The surgeries on which two variants of a model are compared, even without `val`."""
        return self.val or self.train

    @property
    def original_train(self) -> tuple[str, ...]:
        """The `train` subset of the user's split."""
        return self.train_and_val if self.val_borrowed else self.train

    def get_subsets(self) -> dict[str, tuple[str, ...]]:
        subsets = (self.train_cnn, self.train_rest, self.val, self.test)
        return dict(zip(SUBSET_NAMES, subsets, strict=True))


SUBSET_NAMES = ("train-cnn", "train", "val", "test")
