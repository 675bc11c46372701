"""Loading of tensor files, with an integrity check and without code execution."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..core.errors import UserError, format_truncated_list
from ..core.manifest import CHECKPOINT_SUFFIX

_LORA_KEY = re.compile(r"(.+)\.lora_([AB])\.default\.weight")
_DATA_TYPES: list[Any] = [
    type(Path()),
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64().__reduce__()[0],
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]


def read_tensors(path: Path, hint: str = "Copy it again.") -> Any:
    """Load a `torch.save` file onto the CPU, without executing code that it references.

    The archive's checksums are verified first, because `torch.load` ignores them.

    Args:
        path: The file to load.
        hint: The fix that ends the error message for a damaged file.

    Raises:
        UserError: If the file is damaged, or requires arbitrary Python objects to load.
    """
    unsafe_globals: list[str] = []
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile
            unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals(
            [(_PlaceholderObject, name) for name in unsafe_globals]
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the exception type depends on the corruption
        if unsafe_globals and isinstance(error, pickle.UnpicklingError):
            raise UserError(
                f"{path}: contains pickled Python objects "
                f"({format_truncated_list(sorted(unsafe_globals), 3)}), and loading them could "
                "run code. If you trust the file, save only its state_dict to a new file."
            ) from None
        raise UserError(f"{path}: is damaged ({type(error).__name__}). {hint}") from None


def read_checkpoint(path: Path, hint: str) -> dict[str, Any]:
    """Load a Lightning checkpoint like `read_tensors`, with its NumPy values and paths.

    Raises:
        UserError: Also if state other than the hyperparameters cannot be restored.
    """
    with torch.serialization.safe_globals(_DATA_TYPES):
        checkpoint = read_tensors(path, hint)
    for key, state in checkpoint.items():
        is_incomplete = any(isinstance(leaf, _PlaceholderObject) for leaf in tree_leaves(state))
        if is_incomplete and not key.endswith("hyper_parameters"):
            raise UserError(
                f"{path}: its {key} contains Python objects, and loading them could run code. "
                "Pass their classes to torch.serialization.add_safe_globals in your module."
            )
    return checkpoint


def to_unadapted_key(key: str) -> str:
    """Return the key that a tensor has in the same network without LoRA adapters."""
    return key.replace(".base_layer.", ".")


def merge_lora_weights(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Add each LoRA update to its layer's weight, which gives the plain network's state dict."""
    merged = {to_unadapted_key(key): v for key, v in state.items() if not _LORA_KEY.fullmatch(key)}
    for match in filter(None, map(_LORA_KEY.fullmatch, state)):
        if match[2] == "A":
            key, up = f"{match[1]}.weight", state[f"{match[1]}.lora_B.default.weight"]
            update = up.flatten(1) @ state[match.string].flatten(1)
            merged[key] = merged[key] + update.view(merged[key].shape)
    return merged


def read_network_weights(path: Path, takes_images: bool = False) -> dict[str, torch.Tensor]:
    """Read a network's state dict, from its own file or from a built-in module's checkpoint.

    Args:
        path: The file.
        takes_images: Whether to read the CNN, if the checkpoint also has a temporal network.
    """
    stored = read_tensors(path)
    if path.suffix != CHECKPOINT_SUFFIX:
        return stored
    state = merge_lora_weights(stored["state_dict"])
    prefix = "cnn." if takes_images and any(key.startswith("cnn.") for key in state) else "net."
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


class _PlaceholderObject:
    """An inert substitute for objects pickled with the weights, such as script arguments."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
