"""The settings of the duration and phase tasks."""

from collections.abc import Iterator
from typing import Any

from ....core.manifest import DURATION_MODEL, Manifest
from ....estimators.base import CNN_NETWORK, EstimatorNetworkSpec
from ....estimators.elapsed_time_baselines import ElapsedMedian
from ....estimators.registry import (
    ESTIMATORS,
    SELECTABLE_ESTIMATOR_NAMES,
    get_temporal_networks,
    requires_training,
)
from ....sources.surgeries.covariates import find_surgeon_covariate, parse_covariate_specs
from ...config.fields import config_field, iter_settings, override_default
from ...config.keys import list_keys
from ...config.schema import TrainingConfig
from ..networks.config import (
    FrameTrainingConfig,
    NetworkTaskConfig,
    SequenceTrainingConfig,
    Windows,
)

END_TO_END_KEYS = {
    *("backbone", "hidden", "layers", "dropout", "loss"),
    *("clock", "class_weighting", "steadiness", "horizon_s"),
}
"""The keys of a temporal section that apply when it trains with the CNN."""
_TWO_STEP_CNN_KEYS = (
    *("every_s", "class_weighting", "loss", "target", "tool_weight", "train_on", "frozen_below"),
)


class CnnConfig(FrameTrainingConfig):
    """The network that learns from single frames."""

    target: str = config_field(
        "auto",
        "`auto` is `phase`, or `progress` without labels; `none` leaves the pretrained encoder "
        "frozen.",
        choices=("auto", "phase", "progress", "none"),
    )
    clip_length: int | None = config_field(
        None,
        "If set, the CNN trains end to end with the temporal network, on clips of this many "
        "frames. `batch_size` then counts clips.",
        ge=2,
        le=4096,
    )
    tool_weight: float = config_field(
        0.0, "If positive, a second head learns the tool labels, with this weight.", ge=0
    )
    train_on: str = config_field(
        "half",
        "With `half` of the training surgeries, as in the paper, the temporal networks also see "
        "its errors on others. With `all`, only validation surgeries show them.",
        choices=("half", "all"),
    )
    frozen_below: int = config_field(
        0,
        "With `target=auto`, a data set of fewer surgeries than this leaves the encoder frozen.",
        ge=0,
    )


class TemporalConfig(SequenceTrainingConfig):
    """A temporal network that predicts the phase or the remaining duration."""

    class_weighting: float = override_default(CnnConfig, "class_weighting", 0.0)
    length_weighting: float = config_field(
        0.0,
        "Long surgeries weigh more, by their duration to this power. 0 suits the mean over "
        "surgeries, and 1 the pooled MAE.",
        ge=0,
        le=1,
    )
    in_turn: bool = config_field(
        False,
        "Cross-fit the ensemble on the surgeries that no CNN trained on. Without a "
        "`split.file` that includes the validation surgeries, which then train the other members.",
    )


class ForecastConfig(TemporalConfig):
    """The temporal network of the method `forecast`."""

    batch_size: int = override_default(TrainingConfig, "batch_size", 8)
    lr: float = override_default(TrainingConfig, "lr", 1e-2)
    schedule: Any = override_default(TrainingConfig, "schedule", "cosine")
    patience: int | None = override_default(TrainingConfig, "patience", None)
    keep_best: bool = override_default(TrainingConfig, "keep_best", False)
    hidden: int = override_default(TemporalConfig, "hidden", 64)
    steps: int | None = override_default(TemporalConfig, "steps", 50)
    clock: bool = override_default(TemporalConfig, "clock", True)
    stretch: float | None = override_default(TemporalConfig, "stretch", None)
    splice: float = override_default(TemporalConfig, "splice", 0.8)
    refill: float = override_default(TemporalConfig, "refill", 0.8)
    keep_pace: bool = override_default(TemporalConfig, "keep_pace", True)
    members: int = override_default(TemporalConfig, "members", 5)
    in_turn: bool = override_default(TemporalConfig, "in_turn", True)
    horizon_s: float | None = config_field(
        None,
        '"Soon" in `p_ends_soon` and in the call of the next patient. If null, 1500, or less where '
        "most training surgeries are shorter.",
        affects_training=False,
        gt=0,
    )


class PhaseNetworkConfig(TemporalConfig):
    """The temporal network of the method `phase`, with its probe and its smoothing."""

    batch_size: int = override_default(TrainingConfig, "batch_size", 3)
    lr: float = override_default(TrainingConfig, "lr", 1e-2)
    weight_decay: float = override_default(TrainingConfig, "weight_decay", 0.2)
    schedule: Any = override_default(TrainingConfig, "schedule", "cosine")
    patience: int | None = override_default(TrainingConfig, "patience", None)
    keep_best: bool = override_default(TrainingConfig, "keep_best", False)
    hidden: int = override_default(TemporalConfig, "hidden", 64)
    steps: int | None = override_default(TemporalConfig, "steps", 64)
    windows: Windows = override_default(TemporalConfig, "windows", [0.125, 0.5, 4.0])
    clock: bool = override_default(TemporalConfig, "clock", True)
    stretch: float | None = override_default(TemporalConfig, "stretch", 0.3)
    splice: float = override_default(TemporalConfig, "splice", 0.5)
    members: int = override_default(TemporalConfig, "members", 5)
    in_turn: bool = override_default(TemporalConfig, "in_turn", True)
    probe_above: int | None = config_field(
        64,
        "Wider features, and those from video, reach it as a linear classifier's probabilities; "
        "never if null.",
        ge=0,
    )
    steadiness: float | None = config_field(
        0.05,
        "The edit score's weight beside accuracy when the smoothing is selected. With null there "
        "is no smoothing, and each second has its most likely phase.",
        ge=0,
    )


class DurationConfig(NetworkTaskConfig):
    """Every setting of a run of duration and phase methods. Each network has a section."""

    methods: list[str] = config_field(
        [],
        "The duration and phase methods to fit and score.",
        choices=SELECTABLE_ESTIMATOR_NAMES,
        selects_stages=True,
    )
    cnn: CnnConfig = CnnConfig()
    phase_lstm: TemporalConfig = TemporalConfig()
    phase: PhaseNetworkConfig = PhaseNetworkConfig()
    time_lstm: TemporalConfig = TemporalConfig()
    forecast: ForecastConfig = ForecastConfig()

    def get_temporal_section(self, network: EstimatorNetworkSpec) -> TemporalConfig:
        return getattr(self, network.config_section)

    def get_model_type(self) -> str:
        return DURATION_MODEL

    @property
    def has_cnn(self) -> bool:
        return self.data.inputs == "video" and requires_training(self.methods)

    @property
    def has_frozen_cnn(self) -> bool:
        """Whether the settings alone leave the CNN untrained."""
        is_frozen = self.model.is_frozen and CNN_NETWORK.name not in self.methods
        return is_frozen or self.cnn.target == "none"

    @property
    def is_end_to_end(self) -> bool:
        return self.has_cnn and self.cnn.clip_length is not None

    def _list_two_step_keys(self) -> set[str]:
        """List the keys that end-to-end training does not read."""
        keys = {f"cnn.{name}" for name in _TWO_STEP_CNN_KEYS}
        sections = [network.config_section for network in get_temporal_networks(self.methods)]
        for setting in iter_settings(self):
            section, _, name = setting.key.partition(".")
            if section in sections and name not in END_TO_END_KEYS:
                keys.add(setting.key)
        return keys

    def _iter_end_to_end_conflicts(self) -> Iterator[str]:
        if len(get_temporal_networks(self.methods)) != 1 or CNN_NETWORK.name in self.methods:
            yield "cnn.clip_length: trains one temporal network, so methods must have exactly one."
        if self.model.is_frozen:
            yield "model.frozen_stages=all: leaves no encoder to train. Use phase or rsd."
        if self.data.facts or self.data.label_only:
            yield "cnn.clip_length: takes neither data.facts nor data.label_only. Use rsd."
        defaults = {setting.key: setting.value for setting in iter_settings(type(self)())}
        unused = self._list_two_step_keys()
        for key, value, *_ in iter_settings(self):
            if key in unused and value != defaults.get(key):
                yield f"{key}: has no effect with cnn.clip_length. Remove it."

    def list_active_sections(self) -> list[str]:
        temporal = [network.config_section for network in get_temporal_networks(self.methods)]
        return ["cnn", *temporal] if self.has_cnn else temporal

    def is_active(self, key: str) -> bool:
        if key == "data.crop":
            return self.has_cnn
        return key == "forecast.horizon_s" or super().is_active(key)  # baselines have a horizon

    def get_unused_keys(self) -> set[str]:
        keys = list_keys(type(self))
        unused = {"data.classes", "data.multilabel"}
        if not self.has_cnn:
            unused |= {"data.size", *(key for key in keys if key.startswith("model."))}
        if self.is_end_to_end:
            unused |= self._list_two_step_keys()
        if self.has_frozen_cnn:
            unused |= {key for key in keys if key.startswith("cnn.")} - {"cnn.target"}
        return unused

    def iter_conflicts(self) -> Iterator[str]:
        yield from super().iter_conflicts()
        data = self.data
        if self.is_end_to_end:
            yield from self._iter_end_to_end_conflicts()
        if not self.methods:
            yield "methods: is empty. List some, or start the recipe with 'base: rsd'."
        for method in (ESTIMATORS[name] for name in self.methods):
            needs_cnn = method.network == CNN_NETWORK and len(self.methods) == 1
            valid_inputs = ["video"] if needs_cnn else ["video", "features"]
            if method.is_phase_recognizer() and data.inputs not in valid_inputs:
                yield (
                    f"methods: {method.name} recognizes phases, so it needs "
                    f"data.inputs={' or '.join(valid_inputs)}."
                )
        if self.cnn.target not in ("auto", "phase") and CNN_NETWORK.name in self.methods:
            yield "methods: phase-cnn needs cnn.target=phase."
        if self.cnn.tool_weight and self.has_frozen_cnn:
            yield "cnn.tool_weight: the CNN is frozen, so it learns no tools. Remove it."
        networks = get_temporal_networks(self.methods)
        if data.label_only and not any(network.uses_label_only_data for network in networks):
            yield "data.label_only: only the method forecast trains on it. Add that, or remove it."
        has_surgeon = find_surgeon_covariate(parse_covariate_specs(data.facts)) is not None
        has_baseline = has_surgeon and ElapsedMedian.name in self.methods
        if data.facts and not (has_baseline or any(n.uses_covariates for n in networks)):
            yield "data.facts: no method of this run uses them. Add forecast, or remove them."
        if data.surgery_pattern:
            yield (
                "data.surgery_pattern groups single images, but this run reads surgeries. "
                "Remove it."
            )

    @classmethod
    def get_model_settings(cls, manifest: Manifest, is_checkpoint: bool) -> dict[str, Any]:
        inputs = "annotations" if manifest.inputs == "phases and tools" else manifest.inputs
        settings: dict[str, Any] = {"data.inputs": inputs} if inputs == "phases" else {}
        if inputs == "video":
            settings |= {"cnn.target": "auto", "cnn.frozen_below": 0, "cnn.tool_weight": 0}
        if is_checkpoint:
            covariates = manifest.statistics.facts or ()
            settings |= {
                "methods": manifest.methods,
                "data.inputs": inputs,
                "data.facts": [
                    f"{covariate.name}:{covariate.value_type}" for covariate in covariates
                ],
            }
            if inputs == "video":
                settings |= {"data.size": manifest.size, "data.crop": manifest.crop}
        return settings


class PhaseConfig(DurationConfig):
    """Every setting of a run of phase recognition."""

    methods: list[str] = override_default(DurationConfig, "methods", ["phase"])
