"""The training of the anticipation network."""

from functools import partial
from pathlib import Path

from ....core.network_specs import ANTICIPATION_NETWORK_NAME
from ....datamodules import AnticipationDataModule
from ....lightning_modules import AnticipationLSTM
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import StageContext
from ..networks.training import BACKBONE_KEYS, SEQUENCE_DATA_KEYS, NetworkTraining
from .config import AnticipationNetworkConfig


def check_backbone_settings(section: AnticipationNetworkConfig) -> None:
    AnticipationLSTM(8, ["event"], **section.model_dump(include=BACKBONE_KEYS))


def fit_anticipation(
    context: StageContext, surgeries: PreparedSurgeries, features: Path | None, reads_probe: bool
) -> None:
    """Train on the rows in the directory `features`, or else on the data set's own inputs."""
    training = NetworkTraining(context, ANTICIPATION_NETWORK_NAME, "anticipation")
    section = training.section
    data = AnticipationDataModule(
        surgeries,
        fold=context.fold,
        features=features,
        totals=section.clock,
        classes=context.model.manifest.classes,
        **context.config.data.model_dump(include={"targets"}),
        **section.model_dump(include=SEQUENCE_DATA_KEYS | {"horizons_min"}),
        **training.get_datamodule_options(),
    )
    options = section.model_dump(include=BACKBONE_KEYS) | {"reads_probe": reads_probe}
    module = training.build_module(partial(AnticipationLSTM.for_data, data, **options))
    training.train(module, data)
    training.save(module)
