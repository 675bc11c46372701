"""Construction of a network from the spec in its manifest."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from torch import nn

from ..core.components import is_module_in_packages, restrict_imports
from ..core.errors import UserError, format_exception
from ..core.manifest import SavedModel
from ..core.network_specs import (
    AnticipationSpec,
    FrameSpec,
    NetworkSpec,
    ProbeSpec,
    SegmentationSpec,
    SequenceSpec,
)
from .frame import FrameNet
from .probe import Probe
from .segmentation.averaging import AveragedSegmentationNet
from .segmentation.network import SegmentationNet
from .temporal.anticipation import AnticipationNet
from .temporal.network import SequenceNet
from .weights import read_network_weights

_NETWORK_CLASSES = {
    AnticipationSpec: AnticipationNet,
    FrameSpec: FrameNet,
    ProbeSpec: Probe,
    SegmentationSpec: SegmentationNet,
    SequenceSpec: SequenceNet,
}


def build_network(spec: NetworkSpec) -> nn.Module:
    """Build the network that `spec` describes, with random weights."""
    return _NETWORK_CLASSES[type(spec)](**spec.get_constructor_arguments())


def load_network(spec: NetworkSpec, weights: Path, allow_import: tuple[str, ...] = ()) -> nn.Module:
    """Load a trained network in eval mode, without gradients or downloads.

    Args:
        spec: The network's architecture.
        weights: Path of its saved state dict.
        allow_import: Packages from which custom components may be imported.

    Raises:
        UserError: If `weights` is damaged or does not match `spec`.
    """
    with restrict_imports(lambda module: is_module_in_packages(module, allow_import)):
        network = build_network(spec)
    load_weights(network, weights)
    return network.eval().requires_grad_(False)


def scale_size(size: Sequence[int], scale: float) -> list[int]:
    return [round(scale * length) for length in size]


def load_model_network(model: SavedModel, name: str) -> nn.Module:
    """Load the network `name`. A segmentation network averages the model's members and scales."""
    spec = model.manifest.networks[name]
    if not isinstance(spec, SegmentationSpec):
        return load_network(spec, model.files[name], model.allow_import)
    networks = []
    for member, scale in product(model.members or [model], model.manifest.scales or [1.0]):
        scaled_spec = replace(spec, size=scale_size(spec.size, scale))
        network = load_network(scaled_spec, member.files[name], model.allow_import)
        assert isinstance(network, SegmentationNet)
        network.set_gate_thresholds(spec.structures, member.manifest.gate_thresholds)
        networks.append(network)
    return AveragedSegmentationNet(networks).eval() if len(networks) > 1 else networks[0]


def load_weights(network: nn.Module, weights: Path) -> None:
    """Load a state dict, or the network in a built-in module's checkpoint, into `network`."""
    try:
        network.load_state_dict(read_network_weights(weights, isinstance(network, FrameNet)))
    except RuntimeError as error:
        raise UserError(
            f"{weights}: does not match the network in its manifest ({format_exception(error)}). "
            "If the network has a custom class, use the version that it was trained with."
        ) from None
