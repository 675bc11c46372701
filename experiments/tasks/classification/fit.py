"""The training of a frame classifier: a fine-tuned CNN, or a probe on features."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ....core.network_specs import CLASSIFIER_NETWORK_NAME, PROBE_NETWORK_NAME
from ....datamodules import FrameDataModule
from ....evaluation.classification import LabelPrediction, compute_mean_average_precision
from ....lightning_modules import FrameClassifier
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import StageContext
from ...pipeline.training import save_fit_record
from ..networks.probe import fit_probe
from ..networks.training import FRAME_DATA_KEYS, NetworkTraining


def fit_classifier(context: StageContext, surgeries: PreparedSurgeries) -> None:
    """Fine-tune the encoder on the `frame_labels` of the fold's `train_cnn`."""
    training = NetworkTraining(context, CLASSIFIER_NETWORK_NAME, "cnn")
    data = FrameDataModule(
        surgeries,
        fold=replace(context.fold, train_rest=()),
        target="labels",
        **training.section.model_dump(include=FRAME_DATA_KEYS),
        **training.get_datamodule_options(),
    )
    module = training.build_module(partial(FrameClassifier.for_data, data))
    training.train(module, data)
    training.save(module)


def fit_label_probe(context: StageContext, data: PreparedSurgeries, features: Path | None) -> None:
    """Fit a linear classifier of the `frame_labels`, and record its cross-fitted `val/map`."""
    targets = {name: data.get_row_labels(name) for name in context.fold.train_and_val}

    def compute_score(probabilities: Mapping[str, np.ndarray]) -> float:
        return compute_mean_average_precision(
            [LabelPrediction(targets[name], rows) for name, rows in probabilities.items()]
        )

    score = fit_probe(context, data, features, targets, len(data.label_names), compute_score)
    save_fit_record(context, PROBE_NETWORK_NAME, "val/map", {"val/map": score})
