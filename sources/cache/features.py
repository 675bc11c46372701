"""User-supplied features, validated against the labels, as memory-mappable `.npy` files."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import Problems, UserError, format_truncated_list
from ...core.files import write_file_atomically
from ...core.limits import LENGTH_TOLERANCE_S
from ...core.progress import Progress
from ...core.records import Surgery, SurgeryDataset, compute_row_index_per_second
from ..io.feature_files import FEATURE_SUFFIXES, read_features
from ..io.name_lookup import (
    NameMatcher,
    find_path_ignoring_case,
    list_files_by_stem,
    map_names_to_paths,
)
from .blob_store import get_blob_store_path, get_or_create_entry


@dataclass(frozen=True)
class FeatureFile:
    """One surgery's features."""

    path: Path
    """A float32 `.npy` file [seconds, width]: `source_path`, or a converted copy in the cache."""
    source_path: Path
    """The user's file."""
    width: int
    digest: str
    is_constant: bool
    """Whether the rows are all equal or too few, and so cannot identify a surgery."""


def _align_to_duration(path: Path, rows: np.ndarray, surgery: Surgery) -> np.ndarray:
    """Trim `rows` or repeat the last row, as for frames, if the length is within tolerance."""
    duration_s = surgery.duration_s
    if surgery.matches_length(len(rows)):
        if len(rows) == duration_s:
            return rows
        return rows[np.minimum(np.arange(duration_s), len(rows) - 1)]
    if abs(rows.shape[1] - duration_s) <= LENGTH_TOLERANCE_S:
        raise UserError(
            f"{path}: is transposed, as {list(rows.shape)} for {duration_s} s. Save it as "
            "[seconds, width]."
        )
    raise UserError(
        f"{path}: has {len(rows)} rows, but its labels last {duration_s} s. "
        "Save one row per second."
    )


def _prepare_feature_file(
    path: Path, surgery: Surgery, by_column: bool, cache_directory: Path
) -> FeatureFile:
    duration_s = surgery.duration_s
    fps = surgery.fps if by_column else None
    settings = ["own features", duration_s, fps]
    copy_path = get_blob_store_path(cache_directory, [path], settings).with_name("features.npy")

    def write_entry(metadata: dict[str, Any]) -> list[bytes]:
        rows = read_features(path)
        # `lapsight extract` writes one row per second, regardless of the label format.
        if fps and abs(rows.shape[1] / fps - duration_s) <= LENGTH_TOLERANCE_S:
            rows = np.asarray(rows.T[compute_row_index_per_second(rows.shape[1], fps)])
        rows = _align_to_duration(path, rows, surgery)
        can_use_source = isinstance(rows, np.memmap) and rows.filename and rows.flags.c_contiguous
        rows = np.ascontiguousarray(rows)
        if not can_use_source:
            with write_file_atomically(copy_path) as partial_path:
                np.save(partial_path, rows)
        metadata["as_stored"] = bool(can_use_source)
        metadata["width"] = rows.shape[1]
        metadata["digest"] = hashlib.sha256(rows.data).hexdigest()[:16]
        metadata["is_constant"] = len(rows) < 10 or not (rows != rows[0]).any()
        return []

    metadata = dict(get_or_create_entry(cache_directory, [path], settings, write_entry).metadata)
    return FeatureFile(path if metadata.pop("as_stored") else copy_path, path, **metadata)


def prepare_features(
    root: Path, dataset: SurgeryDataset, cache_directory: Path
) -> dict[str, FeatureFile]:
    """Validate the files in `root/features`, and return them by surgery name.

    Raises:
        UserError: With one message for each missing, unlabeled or invalid file.
    """
    directory = find_path_ignoring_case(root, "features")
    path_by_stem = list_files_by_stem(directory, FEATURE_SUFFIXES)
    if not path_by_stem:
        raise UserError(
            f"{directory}: holds no .npy, .safetensors, .pt or .h5 file. Add one for each surgery, "
            "as `lapsight extract` writes them."
        )
    surgeries = dataset.surgeries
    matcher = NameMatcher(surgeries)
    path_by_surgery = map_names_to_paths(
        path_by_stem.values(), (matcher.match_name(name) or name for name in path_by_stem)
    )
    with Problems() as errors:
        if missing_names := [name for name in surgeries if name not in path_by_surgery]:
            errors.add(
                f"{directory}: has no file for {format_truncated_list(missing_names)}. "
                "Add the file, or remove the labels."
            )
        for name in path_by_surgery.keys() - surgeries.keys():
            errors.add(f"{path_by_surgery[name]}: has no labels. Add them, or move the file.")
        names = [name for name in surgeries if name in path_by_surgery]
        features = {}
        with Progress("Checking", len(names), "files") as progress:
            for name in progress.track_items(names):
                with errors.collect():
                    features[name] = _prepare_feature_file(
                        path_by_surgery[name],
                        surgeries[name],
                        dataset.features_by_column,
                        cache_directory,
                    )
        width_counts = Counter(feature_file.width for feature_file in features.values())
        for name, feature_file in features.items():
            expected_width = width_counts.most_common(1)[0][0]
            if feature_file.width != expected_width:
                errors.add(
                    f"{path_by_surgery[name]}: has a width of {feature_file.width}, expected "
                    f"{expected_width} as in the other files. Extract all features with one model."
                )
    return features
