"""The settings of anticipation."""

from collections.abc import Iterator
from typing import Any

from ....core.manifest import Manifest
from ....core.network_specs import ANTICIPATION_NETWORK_NAME, AnticipationSpec
from ....processing.anticipation import find_horizon_error
from ...config.fields import config_field, override_default
from ..classification.config import LabelTaskConfig, TargetDataConfig
from ..networks.config import SequenceTrainingConfig, Windows


def get_anticipation_spec(manifest: Manifest) -> AnticipationSpec:
    spec = manifest.networks[ANTICIPATION_NETWORK_NAME]
    assert isinstance(spec, AnticipationSpec)
    return spec


class AnticipationNetworkConfig(SequenceTrainingConfig):
    """The temporal network of anticipation."""

    batch_size: int = override_default(SequenceTrainingConfig, "batch_size", 8)
    lr: float = override_default(SequenceTrainingConfig, "lr", 1e-2)
    weight_decay: float = override_default(SequenceTrainingConfig, "weight_decay", 0.1)
    schedule: Any = override_default(SequenceTrainingConfig, "schedule", "cosine")
    patience: int | None = override_default(SequenceTrainingConfig, "patience", None)
    keep_best: bool = override_default(SequenceTrainingConfig, "keep_best", False)
    backbone: Any = override_default(SequenceTrainingConfig, "backbone", "residual-lstm")
    hidden: int = override_default(SequenceTrainingConfig, "hidden", 64)
    dropout: float = override_default(SequenceTrainingConfig, "dropout", 0.2)
    steps: int | None = override_default(SequenceTrainingConfig, "steps", 50)
    windows: Windows = override_default(SequenceTrainingConfig, "windows", [0.125, 0.4, 3.0])
    clock: bool = override_default(SequenceTrainingConfig, "clock", True)
    stretch: float | None = override_default(SequenceTrainingConfig, "stretch", 0.3)
    splice: float = override_default(SequenceTrainingConfig, "splice", 0.8)
    refill: float = override_default(SequenceTrainingConfig, "refill", 0.5)
    keep_pace: bool = override_default(SequenceTrainingConfig, "keep_pace", True)
    members: int = override_default(SequenceTrainingConfig, "members", 5)
    horizons_min: list[float] = config_field(
        [2.0, 3.0, 5.0], "The horizons, in minutes. One model predicts them all."
    )
    probe_above: int | None = config_field(
        64,
        "Wider features, and those from video, reach it as a linear classifier's probabilities; "
        "never if null.",
        ge=0,
    )


class AnticipationConfig(LabelTaskConfig):
    """Every setting of a run of anticipation."""

    data: TargetDataConfig = TargetDataConfig()
    anticipation: AnticipationNetworkConfig = AnticipationNetworkConfig()

    def list_active_sections(self) -> list[str]:
        return [*super().list_active_sections(), "anticipation"]

    def iter_conflicts(self) -> Iterator[str]:
        yield from super().iter_conflicts()
        if error := find_horizon_error(horizons_min := self.anticipation.horizons_min):
            yield f"anticipation.horizons_min={horizons_min}: {error}"

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        spec = get_anticipation_spec(manifest)
        settings = super().get_model_settings(manifest, is_checkpoint)
        return settings | {"anticipation.horizons_min": spec.horizons_min}
