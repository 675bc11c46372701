"""The training of the CNN and the temporal networks, and the check of their settings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....callbacks import MAEByRange
from ....core.network_specs import SequenceSpec
from ....datamodules import ClipDataModule, FrameDataModule, SequenceDataModule
from ....estimators.base import CNN_NETWORK, EstimatorNetworkSpec
from ....estimators.phase import PHASE_NETWORK
from ....estimators.registry import get_temporal_networks
from ....evaluation.phases import compute_accuracy
from ....evaluation.results import compute_mean
from ....lightning_modules import EndToEndLSTM, PhaseCNN, SequenceLSTM
from ....models.losses.duration import DURATION_LOSS
from ....models.losses.phases import PHASE_LOSS
from ....processing.timelines import UNLABELLED
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import StageContext
from ...scoring.phase_tables import PhaseTable
from ..networks.checks import check_frame_encoder
from ..networks.probe import fit_probe
from ..networks.training import BACKBONE_KEYS, FRAME_DATA_KEYS, SEQUENCE_DATA_KEYS, NetworkTraining
from .auxiliary_data import AuxiliaryData
from .config import DurationConfig


def check_network(config: DurationConfig, section_name: str) -> None:
    section, model = getattr(config, section_name), config.model
    if section_name == CNN_NETWORK.config_section:
        check_frame_encoder(config)
        if config.is_end_to_end and model.norm == "batch":
            options = _get_end_to_end_options(config, get_temporal_networks(config.methods)[0])
            options |= model.get_finetuning_options() | {"unit_s": 1, "classes": ["a", "b"]}
            EndToEndLSTM(
                encoder=model.encoder,
                size=config.data.size,
                pretrained=False,
                norm=model.norm,
                **options,
            )
        if section.loss and section.target == "progress":
            DURATION_LOSS.build_component(section.loss, levels=[0.5])
        elif section.loss:
            PHASE_LOSS.build_component(section.loss, class_weights=None)
    elif section.backbone != "lstm" or section.loss:
        networks = get_temporal_networks(config.methods)
        head = next(network.head for network in networks if network.config_section == section_name)
        options = section.model_dump(include=BACKBONE_KEYS | {"loss"})
        SequenceLSTM(8, str(head), unit_s=1, classes=["a", "b"], **options)


def fit_phase_probe(context: StageContext, data: PreparedSurgeries, features: Path | None) -> None:
    classes = context.model.manifest.classes
    phases = {name: data.get_phase_indices(name, classes) for name in context.fold.train_and_val}

    def compute_mean_accuracy(probabilities: Mapping[str, np.ndarray]) -> float:
        is_correct = (
            (rows.argmax(1) == phases[name])[phases[name] != UNLABELLED]
            for name, rows in probabilities.items()
        )
        return compute_mean([*map(compute_accuracy, is_correct)])

    fit_probe(context, data, features, phases, len(classes), compute_mean_accuracy)


def fit_cnn(context: StageContext, surgeries: PreparedSurgeries, target: str) -> None:
    training = NetworkTraining(context, CNN_NETWORK.name, CNN_NETWORK.config_section)
    fold = context.fold
    data = FrameDataModule(
        surgeries,
        fold=replace(fold, train_rest=()) if fold.train_cnn else fold,
        target=target,
        classes=context.model.manifest.classes,
        **training.section.model_dump(include=FRAME_DATA_KEYS),
        **training.get_datamodule_options(),
    )
    module = training.build_module(
        partial(
            PhaseCNN.for_data,
            data,
            name=CNN_NETWORK.name,
            label_weight=training.section.tool_weight,
        )
    )
    training.train(module, data)
    training.save(module)


def fit_temporal(
    context: StageContext,
    surgeries: PreparedSurgeries,
    network: EstimatorNetworkSpec,
    features: Path | None,
    reads_probe: bool,
    auxiliary: AuxiliaryData,
) -> None:
    training = NetworkTraining(context, network.name, network.config_section)
    section, is_phase = training.section, network == PHASE_NETWORK
    data = SequenceDataModule(
        surgeries,
        fold=context.fold,
        features=features,
        totals=section.clock if is_phase else None,
        facts=auxiliary.covariates if network.uses_covariates else (),
        label_only=auxiliary.label_only if network.uses_label_only_data else None,
        classes=context.model.manifest.classes,
        **section.model_dump(include=SEQUENCE_DATA_KEYS | {"class_weighting"}),
        **training.get_datamodule_options(),
    )
    options = section.model_dump(include=BACKBONE_KEYS | {"length_weighting"})
    if is_phase:
        options |= {"edit_score_weight": section.steadiness, "reads_probe": reads_probe}
    module = training.build_module(
        partial(SequenceLSTM.for_data, data, str(network.head), name=network.name, **options)
    )
    training.train(module, data, [MAEByRange()])
    training.save(module, partial(_add_validation_scores, module, data) if is_phase else None)


def _get_end_to_end_options(
    config: DurationConfig, network: EstimatorNetworkSpec
) -> dict[str, Any]:
    section: Any = config.get_temporal_section(network)
    options = section.model_dump(include=BACKBONE_KEYS | {"loss"}) | {"head": str(network.head)}
    return options | ({"edit_score_weight": section.steadiness} if network == PHASE_NETWORK else {})


def fit_end_to_end(
    context: StageContext, surgeries: PreparedSurgeries, network: EstimatorNetworkSpec
) -> None:
    training = NetworkTraining(context, network.name, CNN_NETWORK.config_section, CNN_NETWORK.name)
    config = training.config
    assert isinstance(config, DurationConfig)
    data = ClipDataModule(
        surgeries,
        fold=context.fold,
        classes=context.model.manifest.classes,
        **config.cnn.model_dump(include={"clip_length", "augment"}),
        **config.get_temporal_section(network).model_dump(include={"clock", "class_weighting"}),
        **training.get_datamodule_options(),
    )
    options = _get_end_to_end_options(config, network)
    module = training.build_module(
        partial(EndToEndLSTM.for_data, data, name=network.name, **options)
    )
    training.train(module, data, [MAEByRange()])
    training.save(
        module, partial(_add_validation_scores, module, data) if network == PHASE_NETWORK else None
    )


def _add_validation_scores(
    module: SequenceLSTM, data: SequenceDataModule | ClipDataModule
) -> SequenceSpec:
    """Score the validation surgeries with the phase smoothing that the fit has selected."""
    names = (batch.names[0] for batch in data.held_out_batches())
    pairs = zip(names, module.held_out_phases, strict=True)
    timelines = {name: pair for name, pair in pairs if name in data.fold.val}
    table = PhaseTable.from_timelines(timelines, data.info.classes)
    return replace(module.spec, validation=table.get_metrics(f"val/{PHASE_NETWORK.name}/"))
