"""The surgeries that a model has seen, and how that record is stored with its files.

A run's model directory holds the full record. Files that get copied or shared, such as weights,
checkpoints, features and bundles, carry an anonymous one.
"""

import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

from ...core.batches import find_provenance_record
from ...core.errors import UserError, format_truncated_list
from ...core.files import read_json, write_json, write_text
from ...core.manifest import MANIFEST_FILE, Manifest, SavedModel
from ...core.network_specs import FrameSpec
from ..splits.files import read_split
from .fingerprint import SurgeryFingerprint

HASHES_FILE = "seen.json"
SURGERIES_FILE = "seen-surgeries.json"
SIDECAR_SUFFIX = ".provenance.json"
EXTERNAL_MARKER_FILE = "external-weights"
MODEL_FILES = (HASHES_FILE, SURGERIES_FILE, EXTERNAL_MARKER_FILE)
PROVENANCE_MEMBER = "lapsight-provenance.json"
SOURCE_MEMBER = "lapsight-source.json"
"""The archive member of a feature file that contains its `FeatureSource`."""


@dataclass(frozen=True)
class TrainingProvenance:
    """The surgeries that a model, or any model or file that it derives from, has seen."""

    train: tuple[SurgeryFingerprint, ...] = ()
    val: tuple[SurgeryFingerprint, ...] = ()
    hashes: frozenset[str] = frozenset()
    """`SurgerySummary.copy_hashes` of surgeries without a fingerprint. Format 1 stored no more."""
    has_external_weights: bool = False
    """Whether it derives from a weights file that does not record what it has seen."""

    @property
    def surgeries(self) -> tuple[SurgeryFingerprint, ...]:
        return self.train + self.val

    def __or__(self, other: TrainingProvenance) -> TrainingProvenance:
        train = {surgery.content_hash: surgery for surgery in self.train + other.train}
        val = {surgery.content_hash: surgery for surgery in self.val + other.val}
        only_val = (surgery for key, surgery in val.items() if key not in train)
        return TrainingProvenance(
            tuple(train.values()),
            tuple(only_val),
            self.hashes | other.hashes,
            self.has_external_weights or other.has_external_weights,
        )

    def _to_rows(self) -> list[dict[str, Any]]:
        subsets = {"train": self.train, "val": self.val}
        return [
            asdict(surgery) | {"subset": key} for key, items in subsets.items() for surgery in items
        ]

    @staticmethod
    def _from_rows(
        rows: Iterable[Mapping[str, Any]], hashes: Iterable[str], has_external_weights: bool
    ) -> TrainingProvenance:
        subsets: dict[str, list[SurgeryFingerprint]] = {"train": [], "val": []}
        remaining_hashes = set(hashes)
        for row in map(dict, rows):
            subsets[row.pop("subset")].append(SurgeryFingerprint(**row))
            remaining_hashes.difference_update(row.get("picture_hashes", ()))
        train, val = map(tuple, subsets.values())
        return TrainingProvenance(train, val, frozenset(remaining_hashes), has_external_weights)

    def to_anonymous_record(self) -> dict[str, Any]:
        """Serialize to JSON's types, without surgery names and thumbnails."""
        train, val = (
            tuple(surgery.to_anonymous() for surgery in subset) for subset in (self.train, self.val)
        )
        return {
            "surgeries": (TrainingProvenance() | TrainingProvenance(train, val))._to_rows(),
            "hashes": sorted(self.hashes),
            "has_external_weights": self.has_external_weights,
        }

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> TrainingProvenance:
        """Deserialize the output of `to_anonymous_record`."""
        return TrainingProvenance._from_rows(
            record["surgeries"], record["hashes"], record["has_external_weights"]
        )

    def save(self, model_directory: Path) -> None:
        """Write the full record into a fold's `model_directory`."""
        write_json(model_directory / HASHES_FILE, sorted(self.hashes))
        write_json(model_directory / SURGERIES_FILE, self._to_rows())
        if self.has_external_weights:
            write_text(model_directory / EXTERNAL_MARKER_FILE, "")

    @staticmethod
    def load(model_directory: Path) -> TrainingProvenance:
        """Read the full record from a run's `models/fold<k>`."""
        path = model_directory / SURGERIES_FILE
        rows = read_json(path) if path.exists() else None
        if rows is None or any("subset" not in row for row in rows):
            rows = _upgrade_rows(rows, model_directory)
        return TrainingProvenance._from_rows(
            rows,
            read_json(model_directory / HASHES_FILE),
            (model_directory / EXTERNAL_MARKER_FILE).exists(),
        )


def _upgrade_rows(rows: list[dict[str, Any]] | None, model_directory: Path) -> list[dict[str, Any]]:
    """Fill in the rows that format 1 lacks, or the subsets that format 2 lacks, from the split."""
    split_file = model_directory.absolute().parents[1] / "splits.csv"
    if rows is not None and not split_file.exists():
        return [row | {"subset": "train"} for row in rows]
    folds = read_split(split_file)
    fold = folds[int(model_directory.name.removeprefix("fold")) if len(folds) > 1 else 0]
    rows = [{"name": name} for name in fold.train_and_val] if rows is None else rows
    return [row | {"subset": "val" if row["name"] in fold.val else "train"} for row in rows]


def embed_record(path: Path, record: Mapping[str, Any], name: str = PROVENANCE_MEMBER) -> None:
    """Add a JSON `record` to a `.pt` or `.npy` file, whose readers ignore it.

    A `.pt` file is a ZIP archive and gains a member. A `.npy` file gains a trailing archive.
    """
    with zipfile.ZipFile(path, "a") as archive:
        directory = next(iter(archive.namelist()), "lapsight").partition("/")[0]
        member = zipfile.ZipInfo(f"{directory}/{name}")  # with a constant timestamp
        archive.writestr(member, json.dumps(record), zipfile.ZIP_DEFLATED)


def read_embedded_record(path: Path, name: str = PROVENANCE_MEMBER) -> dict[str, Any] | None:
    """Read the record that `embed_record` added to a file, if it has one."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [member for member in archive.namelist() if member.endswith(name)]
            return json.loads(archive.read(names[0])) if names else None
    except zipfile.BadZipFile:
        return None


def _read_checkpoint_record(path: Path) -> dict[str, Any] | None:
    import torch

    try:
        return find_provenance_record(torch.load(path, map_location="meta", weights_only=True))
    except Exception:  # not one of lapsight's checkpoints; loading the weights reports any damage
        return None


def read_weights_provenance(path: Path) -> TrainingProvenance:
    """Read what the network in a run's, a bundle's or a checkpoint's file has seen.

    Returns:
        A provenance with `has_external_weights` alone, if the file does not record it.
    """
    path = path.resolve()
    has_manifest = (path.parent / MANIFEST_FILE).exists() and (path.parent / HASHES_FILE).exists()
    spec = Manifest.load(path.parent).networks.get(path.stem) if has_manifest else None
    is_frozen = isinstance(spec, FrameSpec) and spec.frozen
    if spec and not is_frozen:
        return TrainingProvenance.load(path.parent)
    if path.with_suffix(SIDECAR_SUFFIX).exists():
        record = read_json(path.with_suffix(SIDECAR_SUFFIX))
    else:
        record = _read_checkpoint_record(path) if path.suffix == ".ckpt" else None
    if record := record or read_embedded_record(path):
        return TrainingProvenance.from_record(record)
    return TrainingProvenance(has_external_weights=not is_frozen)


def save_anonymous_provenance(model: SavedModel, directory: Path) -> None:
    """Write a record beside each network of a copy of `model` in `directory`."""
    for name in model.files:
        files = (member.files[name] for member in model.members or [model])
        record = reduce(or_, map(read_weights_provenance, files)).to_anonymous_record()
        write_json(directory / f"{name}{SIDECAR_SUFFIX}", record)


class FeatureSource(NamedTuple):
    """How one feature file was made."""

    extractor_id: str
    subset: str | None
    """`train` or `val`, if the extractor has seen the file's video."""


class FeatureProvenance(NamedTuple):
    """What is known about the origin of a data set's feature files."""

    extractors: TrainingProvenance
    """What the models that computed them have seen."""
    has_external_files: bool
    """Whether any file was made elsewhere, and has no record."""


def read_feature_provenance(files: Iterable[tuple[Path, SurgeryFingerprint]]) -> FeatureProvenance:
    """Read the records of feature `files`, each given with its surgery's fingerprint."""
    has_external_files = False
    files_by_extractor: dict[str, Path] = {}
    surgeries: dict[str | None, list[SurgeryFingerprint]] = {"train": [], "val": [], None: []}
    for path, fingerprint in files:
        if record := read_embedded_record(path, SOURCE_MEMBER):
            source = FeatureSource(**record)
            files_by_extractor.setdefault(source.extractor_id, path)
            surgeries[source.subset].append(fingerprint)
        else:
            has_external_files = True
    if len(files_by_extractor) > 1:
        raise UserError(
            f"{format_truncated_list(files_by_extractor.values())} come from different extractors. "
            "Extract all files with one model and one fold."
        )
    provenance = TrainingProvenance(tuple(surgeries["train"]), tuple(surgeries["val"]))
    for record in filter(None, map(read_embedded_record, files_by_extractor.values())):
        provenance = TrainingProvenance.from_record(record) | provenance
    return FeatureProvenance(provenance, has_external_files)
