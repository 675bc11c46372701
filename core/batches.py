"""The interface between a DataModule and a LightningModule: batches and data set metadata.

A custom DataLoader may yield a batch as one of these classes, as a dict of its fields, or as a
tuple of its fields in order.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import numpy as np

from ..processing.black_borders import CropBox
from ..processing.input_features import InputSpec
from .errors import UserError
from .manifest import Manifest

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Batch:
    """The base class of all batches. B is the batch size.

    Args:
        weight: Shape [B]. 1 for a real item, or 0 for a padding item, which keeps a rank that has
            run out of data synchronized with the others. None means that all items are real.
        names: The name of each item's surgery, or of each image. Empty by default.
        frame_labels: The DataModule's `frame_labels` of each item, shape [B, ...], or in a
            `SequenceBatch` [B, T, ...]. None without such labels.
        video_labels: The DataModule's `video_labels` of each item's surgery, shape [B, ...]. None
            without such labels.
    """

    weight: Tensor | None = None
    names: list[str] = field(default_factory=list)
    frame_labels: Tensor | None = None
    video_labels: Tensor | None = None

    @property
    def surgery_names(self) -> list[str]:
        """The name of each item's surgery."""
        return self.names

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Convert a DataLoader's batch to this class.

        Args:
            batch: An instance of this class, a mapping of its fields, or a tuple of its
                positional fields.

        Raises:
            UserError: If a required field is missing, or an unknown one is given.
        """
        if isinstance(batch, cls):
            return batch
        try:
            return cls(**batch) if isinstance(batch, Mapping) else cls(*batch)
        except TypeError as error:
            raise UserError(
                f"Cannot convert a batch of type {type(batch).__name__} ({error}). Expected the "
                f"fields of {__name__}.{cls.__name__}."
            ) from None

    def real_items(self, count: int) -> int:
        """Count the items that are not padding. Padding items come last.

        Args:
            count: The batch size, which is returned if `weight` is None.
        """
        return count if self.weight is None else int((self.weight > 0).sum())

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Self:
        def map_value(value: Any) -> Any:
            if isinstance(value, list):
                return [map_value(item) for item in value]
            return transform(value) if hasattr(value, "pin_memory") else value

        return replace(self, **{name: map_value(value) for name, value in vars(self).items()})

    def to(self, device: Any) -> Self:
        """Return a copy with every tensor on `device`. Lightning calls this hook.

        Args:
            device: The target device. Pinned tensors are copied asynchronously.
        """
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()))

    def share_memory(self) -> Self:
        """Move the tensors to shared memory."""
        return self._map_tensors(lambda tensor: tensor.share_memory_())

    def pin_memory(self) -> Self:
        """Return a copy with every tensor in pinned memory. A DataLoader calls this hook."""
        return self._map_tensors(lambda tensor: tensor.pin_memory())


@dataclass
class FrameBatch(Batch):
    """A batch of single frames. Every field but `images` defaults to None.

    Args:
        images: RGB values from 0 to 255, shape [B, H, W, 3].
        phases: Class indices, shape [B].
        progress: The elapsed fraction of the surgery, shape [B].
        surgery: An integer ID of each frame's surgery, shape [B]. If None, all frames are scored
            as one surgery.
        second: Each frame's time in its surgery, in seconds, shape [B].
        transforms: The augmentation that the DataModule applies on the device, shape [B, 4, 3].
    """

    images: Tensor
    phases: Tensor | None = None
    progress: Tensor | None = None
    surgery: Tensor | None = None
    second: Tensor | None = None
    transforms: Tensor | None = None


@dataclass
class SequenceBatch(Batch):
    """A batch of whole surgeries. Every field but `inputs` defaults to None.

    Targets are right-padded to T, the length of the longest surgery.

    Args:
        inputs: One tensor of shape [steps, width] per surgery, or a padded [B, T, width].
        remaining_s: The remaining time in seconds, shape [B, T]. It is 0 in the padding only.
        phases: Class indices, shape [B, T]. -1 marks unlabeled steps and the padding.
        duration_s: Each surgery's duration in seconds, shape [B]. If None, it is the maximum of
            `remaining_s`.
        members: Which ensemble members use each surgery, shape [members, B]. If None, all do.
        interleaved: If set, `inputs` holds every second, and this is the network's stride in
            seconds.
        second: Each step's time in its surgery, shape [B, T]. It is -1 in the padding.
        time_to_event_s: The seconds until each tool or phase is next present, shape
            [B, T, events]. It is -1 in the padding.
    """

    inputs: list[Tensor] | Tensor
    remaining_s: Tensor | None = None
    phases: Tensor | None = None
    duration_s: Tensor | None = None
    members: Tensor | None = None
    interleaved: int | None = None
    second: Tensor | None = None
    time_to_event_s: Tensor | None = None


@dataclass(kw_only=True)
class ClipBatch(SequenceBatch):
    """Consecutive frames of several surgeries in training, and otherwise whole surgeries.

    `inputs` has only the columns that follow a frame's features, such as the elapsed time.

    Args:
        images: In training, RGB values from 0 to 255, shape [B, T, H, W, 3].
        stream: For each clip, the index of the sequence of clips that it continues, shape [B].
            A clip whose first `second` is not positive starts from a zero state.
        stream_count: The number of such sequences, over all ranks.
        frame_counts: The number of frames in each clip, before its padding.
        transforms: The augmentation that the DataModule applies on the device, shape [B, T, 4, 3].
        frames: Outside training, each surgery's frames by second, which are decoded on access.
    """

    images: Tensor | None = None
    stream: Tensor | None = None
    stream_count: int = 1
    frame_counts: list[int] = field(default_factory=list)
    transforms: Tensor | None = None
    frames: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class MaskTarget:
    """The annotation against which a test image's masks are scored."""

    labels: np.ndarray
    """The label map of the whole frame, at the size at which it is scored."""
    label_states: np.ndarray
    """The target of each label for each class, shape [256, classes]: 1, 0, or -1 for unknown."""


@dataclass
class MaskBatch(Batch):
    """A batch of images with label maps. Every field but `images` defaults to None.

    A pair is a (class, image) combination for which the image has an annotation. Without the
    pair fields, label 0 is the background, c + 1 is class c, and 255 is not annotated.

    Args:
        images: RGB values from 0 to 255, shape [B, H, W, 3].
        labels: Label maps, shape [B, h, w], at the images' size or smaller.
        pair_class: Each pair's class index, in ascending order, shape [pairs].
        pair_image: Each pair's index into the batch, shape [pairs].
        pair_states: The target of each label for the pair's class, shape [pairs, 256]: 1 for
            positive, 0 for negative, or -1 for unknown.
        pairs_per_class: The pair count of each class, shape [classes]. It stays on the host, so
            that reading it never synchronizes with the device.
        transforms: The augmentation that the DataModule applies on the device, shape [B, 4, 3].
        teacher_logits: Distillation targets of any resolution, shape [B, classes, h, w]. They
            replace every unknown state, except where the label is 255.
        crop_boxes: The region of its original frame that each image shows. If None, each shows
            the full frame.
        surgeries: The name of each image's surgery.
        targets: For a test, the annotation of each original frame. If None, `labels` is scored.
        pair_weight: 0 for a pair that is padding, and otherwise 1, shape [pairs].
        is_visible: Whether a weak label says that a class without a mask is in view, shape
            [B, classes]. The presence head learns from it.
    """

    images: Tensor
    labels: Tensor | None = None
    pair_class: Tensor | None = None
    pair_image: Tensor | None = None
    pair_states: Tensor | None = None
    pairs_per_class: np.ndarray | None = None
    transforms: Tensor | None = None
    teacher_logits: Tensor | None = None
    crop_boxes: list[CropBox] | None = None
    surgeries: list[str] | None = None
    targets: list[MaskTarget] | None = None
    pair_weight: Tensor | None = None
    is_visible: Tensor | None = None

    @property
    def surgery_names(self) -> list[str]:
        return self.surgeries or []


@dataclass(frozen=True)
class FrameInfo:
    """The data set metadata of a `FrameDataModule`."""

    classes: list[str]
    size: list[int]
    target: str
    """`phase`, `progress` or `labels`."""
    class_weights: list[float] | None
    labels: list[str] = field(default_factory=list)
    """The names of the `frame_labels`, if they are binary."""
    positive_weights: list[float] | None = None
    """For each label, the loss weight of a positive frame relative to a negative one."""


@dataclass(frozen=True)
class SequenceInfo:
    """The data set metadata of a `SequenceDataModule`."""

    classes: list[str]
    width: int
    """The width of the network's input."""
    input_spec: InputSpec
    from_features: bool
    members: int
    class_weights: list[float] | None
    train_durations_s: list[int]
    all_durations_s: list[int]
    """All surgeries' durations, used only to group test surgeries into short, medium and long."""


@dataclass(frozen=True)
class ClipInfo(SequenceInfo):
    """The data set metadata of a `ClipDataModule`. `width` excludes the frames' features."""

    size: list[int]


@dataclass(frozen=True)
class AnticipationInfo(SequenceInfo):
    """The data set metadata of an `AnticipationDataModule`."""

    events: list[str]
    """The anticipated tools, then the anticipated phases."""
    horizons_min: list[float]
    region_ratios: list[list[float]]
    """For each event and horizon, the training seconds beyond it for each second within it."""


@dataclass(frozen=True)
class MaskInfo:
    """The data set metadata of an `AnatomyDataModule`."""

    classes: list[str]
    size: list[int]
    positive_weights: list[float]
    """For each class, the loss weight of its positive pixels relative to its negative pixels."""


class HasInfo[Info](Protocol):
    """A DataModule from which `for_data` can fill in a module's arguments."""

    @cached_property
    def info(self) -> Info: ...


@runtime_checkable
class DescribesModel(Protocol):
    """A DataModule that knows the preprocessing and the training statistics of a model."""

    def build_manifest(self) -> Manifest | None: ...


@runtime_checkable
class HasHeldOutSurgeries(Protocol):
    """A DataModule with the surgeries on which a temporal network is calibrated after its fit."""

    def train_phases(self) -> list[np.ndarray]: ...

    def held_out_batches(self) -> Iterator[SequenceBatch]: ...


@runtime_checkable
class TracksProvenance(Protocol):
    """A DataModule that checks a module's initial weights against its held-out surgeries."""

    def register_initial_weights(self, path: str | PathLike[str]) -> None: ...

    def register_checkpoint(self, record: Mapping[str, Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...


PROVENANCE_KEY = "lapsight_provenance"
"""The key, in a `TracksProvenance` DataModule's state, of the surgeries its module has seen."""


def find_provenance_record(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Find the provenance that a DataModule has stored in a Lightning `checkpoint`, if any."""
    states = (state for state in checkpoint.values() if isinstance(state, dict))
    return next((state[PROVENANCE_KEY] for state in states if PROVENANCE_KEY in state), None)
