"""LightningModules that train, test and predict under any Trainer, and their metrics."""

from .anticipation_lstm import AnticipationLSTM, AnticipationPrediction
from .base import BaseModule, compute_global_mean
from .end_to_end_lstm import EndToEndLSTM
from .frame_classifier import FrameClassifier
from .frame_module import FramePrediction
from .metrics import AnticipationMAE, ImageIoU, LabelAveragePrecision, SurgeryAccuracy, SurgeryMAE
from .multi_decoder_seg import MaskPrediction, MultiDecoderSeg
from .phase_cnn import PhaseCNN
from .sequence_lstm import SequenceLSTM, SequencePrediction

__all__ = [
    "AnticipationLSTM",
    "AnticipationMAE",
    "AnticipationPrediction",
    "BaseModule",
    "EndToEndLSTM",
    "FrameClassifier",
    "FramePrediction",
    "ImageIoU",
    "LabelAveragePrecision",
    "MaskPrediction",
    "MultiDecoderSeg",
    "PhaseCNN",
    "SequenceLSTM",
    "SequencePrediction",
    "SurgeryAccuracy",
    "SurgeryMAE",
    "compute_global_mean",
]
