"""Reading feature files, each an array with one row per second of a video."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import UserError, format_exception, format_truncated_list
from ...core.limits import MAX_FEATURE_WIDTH, MAX_SURGERY_DURATION_S

FEATURE_SUFFIXES = frozenset({".npy", ".safetensors", ".pt", ".pth", ".h5", ".hdf5"})
DEFAULT_ARRAY_KEY = "features"


def _select_array(path: Path, contents: Any) -> Any:
    """Return the file's only array, or the one named `DEFAULT_ARRAY_KEY`."""
    if not isinstance(contents, Mapping):
        return contents
    if DEFAULT_ARRAY_KEY not in contents and len(contents) != 1:
        raise UserError(
            f"{path}: holds the arrays {format_truncated_list(contents) or 'none'}, expected one "
            f"array or one named '{DEFAULT_ARRAY_KEY}'. Rename the feature array."
        )
    return contents[DEFAULT_ARRAY_KEY if DEFAULT_ARRAY_KEY in contents else next(iter(contents))]


def _validate_shape(path: Path, array: Any) -> Any:
    shape = list(getattr(array, "shape", ()))
    if len(shape) != 2 or 0 in shape:
        raise UserError(f"{path}: has the shape {shape}. Save an array [seconds, width].")
    if max(shape) > MAX_SURGERY_DURATION_S or min(shape) > MAX_FEATURE_WIDTH:
        raise UserError(
            f"{path}: has the shape {shape}, expected at most {MAX_SURGERY_DURATION_S} seconds and "
            f"a width of at most {MAX_FEATURE_WIDTH}. Save one row per second."
        )
    return array


def _load_array(path: Path) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return _validate_shape(path, np.load(path, mmap_mode="r"))
    if suffix in (".h5", ".hdf5"):
        import h5py

        with h5py.File(path) as file:
            return _validate_shape(path, _select_array(path, file))[()]
    import torch
    from safetensors.torch import load_file

    if suffix == ".safetensors":
        contents = load_file(path)
    else:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return _validate_shape(path, _select_array(path, contents)).detach().float().numpy()


def read_features(path: Path) -> np.ndarray:
    """Read a feature file as float32 [rows, width]. A float32 `.npy` file is memory-mapped.

    Raises:
        UserError: If the file does not contain a 2-D array of finite real numbers.
    """
    try:
        array = _load_array(path)
    except UserError:
        raise
    except Exception as error:  # each of the four libraries raises different exception types
        raise UserError(
            f"{path}: cannot be loaded safely as a numeric array "
            f"({format_exception(error)[:120]}). Save it again as a plain array."
        ) from None
    if array.dtype.kind not in "fiub":
        raise UserError(f"{path}: has dtype {array.dtype}. Save real numbers.")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    non_finite_rows = np.flatnonzero(~np.isfinite(array).all(1))
    if len(non_finite_rows):
        raise UserError(
            f"{path}: has NaN or infinite values, first in row {non_finite_rows[0]}. "
            "Extract the features again."
        )
    return array
