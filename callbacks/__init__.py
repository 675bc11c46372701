"""Callbacks for any Trainer. Those that need a metric or its key read it from the module."""

from .early_stopping import EarlyStopping
from .gradient_clipping import GradientClipping
from .history import History
from .mae_by_range import MAEByRange
from .prediction_image_logger import Previews
from .preemption_checkpoint import Checkpoints
from .progress import FitProgress
from .step_compilation import StepCompilation
from .step_monitor import StepMonitor
from .surgery_scores import SurgeryScores
from .weight_averaging import WeightAveraging

__all__ = [
    "Checkpoints",
    "EarlyStopping",
    "FitProgress",
    "GradientClipping",
    "History",
    "MAEByRange",
    "Previews",
    "StepCompilation",
    "StepMonitor",
    "SurgeryScores",
    "WeightAveraging",
]
