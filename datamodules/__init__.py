"""LightningDataModules that read a data set, split it by surgery, and shard it across ranks."""

from ..core.batches import ClipBatch, FrameBatch, MaskBatch, SequenceBatch
from .anatomy import AnatomyDataModule
from .anticipation import AnticipationDataModule
from .clips import ClipDataModule
from .frames import FrameDataModule
from .image_augmentation import Transform
from .sequences import SequenceDataModule

__all__ = [
    "AnatomyDataModule",
    "AnticipationDataModule",
    "ClipBatch",
    "ClipDataModule",
    "FrameBatch",
    "FrameDataModule",
    "MaskBatch",
    "SequenceBatch",
    "SequenceDataModule",
    "Transform",
]
