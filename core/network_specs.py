"""The manifest's description of each network type: constructor arguments and decoding settings."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, ClassVar, Self

from ..processing.input_features import InputSpec
from ..processing.phase_smoothing import PhaseSmoothingSpec
from .components import ComponentSpec

PROBE_NETWORK_NAME = "probe"
"""The name of the network that a `ProbeSpec` describes."""
CLASSIFIER_NETWORK_NAME = "cnn"
ANTICIPATION_NETWORK_NAME = "anticipation"


def get_non_default_fields(record: Any) -> dict[str, Any]:
    """Serialize a dataclass without its default values, so that a new field changes no hash."""
    values = {}
    for record_field in fields(record):
        value = getattr(record, record_field.name)
        if value != record_field.default:
            values[record_field.name] = _serialize_value(value)
    return values


def _serialize_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    return get_non_default_fields(value) if is_dataclass(value) else value


def make_decoding_field(stored_as: str | None = None, **options: Any) -> Any:
    """Declare a field that controls input building or output decoding.

    All other fields of a spec are arguments of the network's constructor.

    Args:
        stored_as: The field's key in the manifest. None uses the field's name.
        **options: Passed to `dataclasses.field`.
    """
    return field(metadata={"stored_as": stored_as}, **options)


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """The base class of network specs, serialized as `kind`, `arguments` and `decoding`."""

    kind: ClassVar[str]

    @classmethod
    def _get_decoding_keys(cls) -> dict[str, str]:
        return {
            spec_field.name: spec_field.metadata["stored_as"] or spec_field.name
            for spec_field in fields(cls)
            if spec_field.metadata
        }

    @property
    def is_offline(self) -> bool:
        """Whether the network is non-causal, and so needs the whole surgery."""
        return False

    def get_constructor_arguments(self) -> dict[str, Any]:
        """Return the non-default fields that are arguments of the network's constructor."""
        decoding_keys = self._get_decoding_keys()
        return {
            name: value
            for name, value in get_non_default_fields(self).items()
            if name not in decoding_keys
        }

    def strip_component_args(self) -> Self:
        """Return a copy in which each component is reduced to its name.

        A bundle instantiates no class, and a component's `args` may contain a local path.
        """
        values = self.get_constructor_arguments()
        component_names = {
            name: value["name"] for name, value in values.items() if isinstance(value, dict)
        }
        return replace(self, **component_names)

    def to_dict(self) -> dict[str, Any]:
        decoding_keys = self._get_decoding_keys()
        decoding = {
            decoding_keys[name]: value
            for name, value in get_non_default_fields(self).items()
            if name in decoding_keys
        }
        return {
            "kind": self.kind,
            "arguments": self.get_constructor_arguments(),
            "decoding": decoding,
        }

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> NetworkSpec:
        spec_class = _SPEC_CLASSES[stored["kind"]]
        field_names = {key: name for name, key in spec_class._get_decoding_keys().items()}
        decoding = {field_names[key]: value for key, value in stored["decoding"].items()}
        values = stored["arguments"] | decoding
        if "input_spec" in values:
            values["input_spec"] = InputSpec(**values["input_spec"])
        if "phase_decoding" in values:
            values["phase_decoding"] = PhaseSmoothingSpec.from_dict(values["phase_decoding"])
        return spec_class(**values)


@dataclass(frozen=True, kw_only=True)
class ImageSpec(NetworkSpec):
    """The spec of a network that starts with an image encoder."""

    encoder: ComponentSpec
    size: list[int]
    norm: str


@dataclass(frozen=True, kw_only=True)
class FrameSpec(ImageSpec):
    """The spec of a `FrameNet`."""

    kind = "frame"
    outputs: int
    frozen: bool = make_decoding_field(default=False)
    """Whether it was never trained, so that its features are the same in every fold."""
    label_count: int = make_decoding_field(default=0)
    """The number of leading outputs that are logits of binary labels, such as tools."""


@dataclass(frozen=True, kw_only=True)
class SegmentationSpec(ImageSpec):
    """The spec of a `SegmentationNet`."""

    kind = "segmentation"
    decoder: ComponentSpec
    classes: int
    width: int
    stride: int
    activation: str = "sigmoid"
    has_presence_head: bool = False
    structures: list[str] = make_decoding_field("classes")


@dataclass(frozen=True, kw_only=True)
class ProbeSpec(NetworkSpec):
    """The spec of a `Probe`."""

    kind = "probe"
    inputs: int
    outputs: int
    is_multilabel: bool = False


@dataclass(frozen=True, kw_only=True)
class SequenceSpec(NetworkSpec):
    """The spec of a `SequenceNet`."""

    kind = "sequence"
    inputs: int
    phases: int
    head: str
    backbone: ComponentSpec
    hidden: int
    layers: int
    dropout: float
    members: int
    facts: int = 0
    input_spec: InputSpec = make_decoding_field("context")
    unit_s: float = make_decoding_field()
    """The unit of the remaining time that the head outputs."""
    state_size: int = make_decoding_field()
    looks_ahead: bool = make_decoding_field(default=False)
    smoothing_s: int = make_decoding_field(default=1)
    """The window of the trailing mean over the predicted remaining time."""
    hold_s: dict[str, int] | None = make_decoding_field(default=None)
    """The debounce time by estimator: how long a predicted phase must last to be accepted."""
    validation: dict[str, float] | None = make_decoding_field(default=None)
    """The validation scores of the settings that were tuned after training."""
    reads_probe: bool = make_decoding_field(default=False)
    """Whether the input rows are the probe's probabilities instead of the features."""
    phase_decoding: PhaseSmoothingSpec | None = make_decoding_field(default=None)
    levels: list[float] | None = make_decoding_field(default=None)
    """The quantile levels of the output."""
    interval_scale: list[float] | None = make_decoding_field("stretch", default=None)
    """The scale factors of the quantiles below and above the median."""
    interval_slopes: list[list[float]] | None = make_decoding_field(default=None)
    """For each factor, its slopes in the predicted remaining time and the elapsed time."""
    calibrated_on: int | None = make_decoding_field(default=None)
    """The number of surgeries on which `interval_scale` was fitted."""

    @property
    def is_offline(self) -> bool:
        return self.looks_ahead


@dataclass(frozen=True, kw_only=True)
class AnticipationSpec(SequenceSpec):
    """The spec of an `AnticipationNet`."""

    kind = "anticipation"
    events: list[str]
    horizons_min: list[float]
    phases: int = 0
    head: str = "phase"
    unit_s: float = make_decoding_field(default=1.0)


@dataclass(frozen=True, kw_only=True)
class ModuleSpec(NetworkSpec):
    """The spec of a user's LightningModule, which only its task can build."""

    kind = "module"


_SPEC_CLASSES = {
    cls.kind: cls
    for cls in (AnticipationSpec, FrameSpec, ModuleSpec, ProbeSpec, SegmentationSpec, SequenceSpec)
}


def resolve_norm(norm: str, pretrained: bool) -> str:
    """Resolve `auto` to `frozen`, which keeps pretrained statistics, or `group`, which has none."""
    if norm != "auto":
        return norm
    return "frozen" if pretrained else "group"
