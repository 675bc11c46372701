"""What a fold's networks take from the model in `model.init_from`, beside its weights."""

from collections.abc import Sequence

from ....core.manifest import Manifest, SavedModel
from ....core.network_specs import ImageSpec, SegmentationSpec, resolve_norm
from ....sources.io.name_lookup import find_name_indices
from .config import NetworkTaskConfig


def find_source_network(initial: Manifest, name: str, structures: Sequence[str]) -> str | None:
    """Find the network of `model.init_from` that initializes `name`, which has `structures`."""
    specs = {n: spec for n, spec in initial.networks.items() if isinstance(spec, SegmentationSpec)}
    if not specs:
        return name if name in initial.networks else None
    for source, spec in specs.items():
        if len(specs) == 1 or None not in find_name_indices(structures, spec.structures):
            return source
    return None


def resolve_encoder_norm(config: NetworkTaskConfig, initial_model: SavedModel | None) -> str:
    """Resolve `model.norm`. With `model.init_from`, `auto` is what that model has."""
    specs = initial_model.manifest.networks.values() if initial_model else ()
    inherited = [spec.norm for spec in specs if isinstance(spec, ImageSpec)]
    if inherited and config.model.norm == "auto":
        return inherited[0]
    return resolve_norm(config.model.norm, config.model.pretrained)
