"""Warm start from the corresponding network of another run (`model.init_from`)."""

import logging
from collections.abc import Sequence

from torch import Tensor, nn

from ....core.errors import UserError
from ....core.manifest import SavedModel
from ....core.network_specs import AnticipationSpec, FrameSpec, NetworkSpec, SegmentationSpec
from ....models.weights import read_network_weights, to_unadapted_key
from ....sources.io.name_lookup import find_name_indices

logger = logging.getLogger(__name__)

ARCHITECTURE_KEYS = (
    "encoder",
    "norm",
    "decoder",
    "width",
    "stride",
    "backbone",
    "hidden",
    "layers",
    "members",
)


def _remap_class_heads(
    weights: dict[str, Tensor], source_classes: list[str], classes: list[str]
) -> dict[str, Tensor]:
    """Move each head to its class's index in `classes`, and drop the heads of other classes."""
    class_indices = find_name_indices(source_classes, classes)
    remapped = {}
    for key, value in weights.items():
        if key.startswith("presence.") and class_indices != list(range(len(classes))):
            continue
        if not key.startswith("decoders."):
            remapped[key] = value
            continue
        _, index, suffix = key.split(".", 2)
        if (class_index := class_indices[int(index)]) is not None:
            remapped[f"decoders.{class_index}.{suffix}"] = value
    return remapped


def load_initial_weights(
    network: nn.Module,
    spec: NetworkSpec,
    classes: Sequence[str],
    source_model: SavedModel,
    source_name: str,
) -> None:
    """Copy the tensors with matching names and shapes from a saved network.

    The saved network is never instantiated, so no custom code is imported.

    Args:
        network: The network to initialize in place.
        spec: The specification of `network`.
        classes: The class names of `network`.
        source_model: The model that `model.init_from` names.
        source_name: The name of the network to copy from `source_model`.

    Raises:
        UserError: If the two networks differ in one of `ARCHITECTURE_KEYS`.
    """
    source_spec = source_model.manifest.networks[source_name]
    for key in ARCHITECTURE_KEYS:
        source_value = source_spec.get_constructor_arguments().get(key)
        expected_value = spec.get_constructor_arguments().get(key)
        if source_value != expected_value:
            raise UserError(
                f"model.init_from: its {source_name} has {key}={source_value}, but this run has "
                f"{expected_value}. The values must match.",
                key="model.init_from",
            )
    weights = read_network_weights(source_model.files[source_name], isinstance(spec, FrameSpec))
    if isinstance(spec, SegmentationSpec) and isinstance(source_spec, SegmentationSpec):
        weights = _remap_class_heads(weights, source_spec.structures, spec.structures)
    elif find_name_indices(source_model.manifest.classes, classes) != list(range(len(classes))):
        # The head's outputs do not correspond if the phases differ, even with equal class counts.
        weights = {key: value for key, value in weights.items() if not key.startswith("head")}
    if isinstance(spec, AnticipationSpec) and isinstance(source_spec, AnticipationSpec):
        targets = [(each.events, each.horizons_min) for each in (spec, source_spec)]
        # The other tensors are statistics of the training data, and must be this run's.
        prefixes = ("backbones", "heads") if targets[0] == targets[1] else "backbones"
        weights = {key: value for key, value in weights.items() if key.startswith(prefixes)}
    state_dict = network.state_dict()
    compatible = {
        key: weights[source_key]
        for key, value in state_dict.items()
        if (source_key := to_unadapted_key(key)) in weights
        and weights[source_key].shape == value.shape
    }
    network.load_state_dict(compatible, strict=False)
    logger.info(
        "%s: loaded %d of %d tensors from model.init_from",
        source_name,
        len(compatible),
        len(state_dict),
    )
