"""Inference from a run or a bundle: `load` a predictor, then `push` frames to it."""

from ..processing.mask_results import AnatomyResult
from .anatomy import AnatomyPredictor
from .duration import DurationPredictor, DurationResult
from .frame_labels import AnticipationPredictor, ClassificationPredictor
from .loading import load
from .row_predictor import RowPredictor, RowResult
from .smoothing import Smoother
from .teacher import Teacher

__all__ = [
    "AnatomyPredictor",
    "AnatomyResult",
    "AnticipationPredictor",
    "ClassificationPredictor",
    "DurationPredictor",
    "DurationResult",
    "RowPredictor",
    "RowResult",
    "Smoother",
    "Teacher",
    "load",
]
