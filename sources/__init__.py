"""Readers, video decoding, the cache and splits. The exports serve custom formats and tasks."""

from ..core.errors import Problems
from ..core.records import MaskDataset, Part, Sample, Surgery, SurgeryDataset
from ..processing.timelines import UNLABELLED
from .base import MaskFormat, Request, SurgeryFormat
from .io.tables import read_table
from .prepared.base import ReaderOptions
from .prepared.images import PreparedImages
from .prepared.surgeries import PreparedSurgeries

__all__ = [
    "UNLABELLED",
    "MaskDataset",
    "MaskFormat",
    "Part",
    "PreparedImages",
    "PreparedSurgeries",
    "Problems",
    "ReaderOptions",
    "Request",
    "Sample",
    "Surgery",
    "SurgeryDataset",
    "SurgeryFormat",
    "read_table",
]
