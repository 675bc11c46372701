"""Extraction of an encoder's weights from a state dict or a full training checkpoint."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...core.errors import UserError
from ...core.manifest import CHECKPOINT_MANIFEST_KEY
from ..weights import merge_lora_weights, read_tensors

StateDict = dict[str, Tensor]

STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "teacher")
"""Keys under which Lightning and training scripts save a model. DINO evaluates `teacher`."""
_WRAPPER_PREFIX_PATTERN = re.compile(r"(?<![^.])(module|_orig_mod)\.")
"""Prefixes that DistributedDataParallel and `torch.compile` add to keys."""
_DINOV2_CHUNK_PATTERN = re.compile(r"(?<=\bblocks\.)\d+\.(?=\d+\.)")
"""DINOv2's training script groups its blocks, as in `blocks.1.3.`."""
_DINOV2_TOKENS = ("mask_token", "register_tokens")
"""Keys by which timm detects and converts a checkpoint with register tokens."""


def read_state_dict(path: Path) -> StateDict:
    """Read the named tensors of a `.safetensors`, `.pth` or `.ckpt` file."""
    try:
        checkpoint = load_file(path) if path.suffix == ".safetensors" else read_tensors(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path}: cannot be read ({error}). Copy it again.") from None
    stored_keys = set(checkpoint) if isinstance(checkpoint, Mapping) else set()
    for key in STATE_DICT_KEYS:
        if isinstance(checkpoint, Mapping) and isinstance(checkpoint.get(key), Mapping):
            checkpoint = checkpoint[key]
    if not isinstance(checkpoint, Mapping):
        raise UserError(
            f"{path}: contains a {type(checkpoint).__name__}, expected a mapping of names to "
            "tensors. Save the model's state_dict()."
        )
    tensors = {key: value for key, value in checkpoint.items() if isinstance(value, Tensor)}
    tensors = {_WRAPPER_PREFIX_PATTERN.sub("", key): value for key, value in tensors.items()}
    if CHECKPOINT_MANIFEST_KEY in stored_keys:  # another library's adapters may have another scale
        tensors = merge_lora_weights(tensors)
    if any(key.endswith("mask_token") for key in tensors):
        return {_DINOV2_CHUNK_PATTERN.sub("", key): value for key, value in tensors.items()}
    return tensors


def _list_key_variants(key: str) -> list[str]:
    """List the forms in which a lapsight network may have saved `key`.

    timm's feature extractors flatten `stages.0` to `stages_0`, and `FrozenBatchNorm` adds `.norm`.
    """
    flat_key = re.sub(r"^(\w+)\.(\w+)\.(?=.)", r"\1_\2.", key)
    return [key, flat_key, *(".norm.".join(variant.rsplit(".", 1)) for variant in (key, flat_key))]


def remap_state_dict(expected_keys: Iterable[str], state: StateDict) -> StateDict:
    """Extract the encoder's tensors from `state`, under the names in `expected_keys`.

    A larger model stores the encoder under a prefix, such as `net.encoder.` or `backbone.`.

    Returns:
        The encoder's state dict, or `state` unchanged if it follows another library's naming,
        because timm converts many of those.

    Raises:
        UserError: If several prefixes match equally well.
    """
    canonical_keys = {variant: key for key in expected_keys for variant in _list_key_variants(key)}
    canonical_keys |= {key: key for key in canonical_keys.values()}
    match_counts: Counter[str] = Counter()
    for key in state:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            match_counts[key[:start]] += key[start:] in canonical_keys
    max_match_count = max(match_counts.values(), default=0)
    # A network that was trained with GroupNorm has none of BatchNorm's buffers.
    parameter_keys = {
        key for key in canonical_keys.values() if not re.search("running_|_tracked", key)
    }
    if 2 * max_match_count < len(parameter_keys):
        return state
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_match_count]
    prefixes = [prefix for prefix in prefixes if "teacher" in prefix] or prefixes
    if len(prefixes) > 1:
        raise UserError(
            f"model.weights: contains several encoders, under "
            f"{' and '.join(map(repr, prefixes))}, expected one. Save one to a separate file.",
            key="model.weights",
        )
    encoder_state = {
        key.removeprefix(prefixes[0]): tensor
        for key, tensor in state.items()
        if key.startswith(prefixes[0])
    }
    if "storage_tokens" in encoder_state:  # DINOv3's own names, which timm converts
        return encoder_state
    if "register_tokens" in encoder_state:
        canonical_keys |= {key: key for key in _DINOV2_TOKENS}
    return {
        canonical_keys[key]: value for key, value in encoder_state.items() if key in canonical_keys
    }
