"""The model manifest, which holds everything that inference needs except the weights."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ..processing.covariates import Covariate
from ..processing.mask_postprocessing import MaskPostprocessor
from .errors import UserError
from .files import copy_file, find_changed_files, hash_file, hash_value, read_json, write_json
from .network_specs import FrameSpec, NetworkSpec, get_non_default_fields
from .precision import FLOAT32, INT8, PrecisionCheck

FORMAT_VERSION = 3
"""The format of runs, stages, manifests and bundles. See `experiments/migrations.py`."""
HASH_VERSION = 1
"""Part of every stage's hash. Incrementing it makes stored runs train again."""
MANIFEST_FILE = "manifest.json"
CHECKSUMS_FILE = "checksums.json"
RUN_FILE = "run.json"
MODELS_DIRECTORY = "models"
ENSEMBLE_FILE = "ensemble.json"
"""Counts the members of a bundle that holds a bundle for each fold."""
ALL_FOLDS = "all"
type FoldSelection = int | Literal["all"] | None
"""A fold's index, the ensemble of all folds, or None for the first fold."""
DURATION_MODEL = "duration"
"""The `Manifest.task` of a model that predicts the phase or the remaining duration."""
SEGMENTATION_MODEL = "anatomy"
CLASSIFICATION_MODEL = "classification"
ANTICIPATION_MODEL = "anticipation"
CHECKPOINT_SUFFIX = ".ckpt"
CHECKPOINT_MANIFEST_KEY = "lapsight_manifest"
"""The key under which a built-in LightningModule stores its manifest in a checkpoint."""


@dataclass(frozen=True)
class TrainingStatistics:
    """Statistics of a model's training surgeries that are stored outside its networks."""

    durations_s: list[int] | None = None
    phase_mean_s: list[float] | None = None
    phase_median_s: list[float] | None = None
    horizon_s: float | None = None
    """The horizon of `p_ends_soon`."""
    tools: list[str] | None = None
    """The tools among the model's inputs."""
    feature_width: int | None = None
    """The input width, if the inputs are user-supplied features."""
    facts: list[Covariate] | None = None
    """The covariates among the forecast's inputs."""
    surgeon_fact: str | None = None
    """The name of the covariate that identifies the surgeon."""
    surgeon_durations_s: dict[str, list[int]] | None = None
    """`durations_s`, grouped by the category of that covariate."""
    alarm_areas: list[float] | None = None
    """For each class, the image fraction above which a false positive mask is a false alarm."""
    event_histograms: dict[str, Any] | None = None
    """For each anticipation baseline, the ranges of relative time in which an event is expected."""

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> TrainingStatistics:
        covariates = [Covariate(**covariate) for covariate in stored.get("facts", ())]
        return replace(TrainingStatistics(**stored), facts=covariates or None)

    def compute_salt(self) -> str:
        """Compute a salt for `to_anonymous` that differs between data sets, but not over epochs."""
        return hash_value([self.durations_s, self.phase_mean_s])

    def to_anonymous(self, salt: str) -> TrainingStatistics:
        """Hash the covariates' categories, which may be people's names, for a bundle.

        The durations by surgeon are dropped. Only a baseline reads them, and bundles run none.
        """
        covariates = [covariate.hash_categories(salt) for covariate in self.facts or ()]
        return replace(self, facts=covariates or None, surgeon_durations_s=None)


@dataclass(frozen=True)
class Manifest:
    """The description of one fold's model."""

    task: str
    """One of the `*_MODEL` constants, or the `task` setting of any other run."""
    classes: list[str]
    """Phases in their usual order, anatomical structures, or the labels of a classifier."""
    inputs: str
    """`video`, `features`, `phases`, `phases and tools`, or `images`."""
    size: list[int]
    """Frames are resized to this [height, width] as RGB uint8. Networks normalize them."""
    networks: dict[str, NetworkSpec] = field(default_factory=dict)
    """The specs by name. The weights are `<name>.pt` in a run and `<name>.onnx` in a bundle."""
    methods: list[str] = field(default_factory=list)
    statistics: TrainingStatistics = field(default_factory=TrainingStatistics)
    precision_check: PrecisionCheck | None = None
    crop: bool = False
    """Whether a frame's black borders are cropped before it is resized."""
    masks: MaskPostprocessor = field(default_factory=MaskPostprocessor)
    scales: list[float] = field(default_factory=list)
    """The multiples of `size` over which a segmentation network's output is averaged."""
    gate_thresholds: dict[str, float] = field(default_factory=dict)
    """By class, the presence score below which a segmentation network suppresses the mask."""

    @property
    def precision(self) -> str:
        """The lowest precision in which the image networks scored within tolerance of float32."""
        check = self.precision_check
        return check.precision if check and check.is_within_tolerance else FLOAT32

    @property
    def non_causal_networks(self) -> list[str]:
        """The networks whose output at a second depends on later seconds."""
        return [name for name, spec in self.networks.items() if spec.is_offline]

    @property
    def frame_network(self) -> str | None:
        """The name of the network that computes a frame's features, if there is one."""
        names = (name for name, spec in self.networks.items() if isinstance(spec, FrameSpec))
        return next(names, None)

    def get_image_processing_settings(self) -> dict[str, Any]:
        """Return the non-default preprocessing and postprocessing settings, except the resize."""
        steps = {
            "crop": self.crop,
            "masks": get_non_default_fields(self.masks),
            "scales": self.scales,
            "gate_thresholds": self.gate_thresholds,
        }
        return {name: step for name, step in steps.items() if step}

    def to_dict(self, version: int = FORMAT_VERSION) -> dict[str, Any]:
        precision_fields = (
            {"precision_check": asdict(self.precision_check)} if self.precision_check else {}
        )
        return {
            "task": self.task,
            "classes": self.classes,
            "inputs": self.inputs,
            "size": self.size,
            "networks": {name: spec.to_dict() for name, spec in self.networks.items()},
            "methods": self.methods,
            "settings": get_non_default_fields(self.statistics),
            **precision_fields,
            **self.get_image_processing_settings(),
            "format_version": version,
        }

    def compute_hash(self) -> str:
        return hash_value(self.to_dict(HASH_VERSION))

    def save(self, directory: Path) -> None:
        write_json(directory / MANIFEST_FILE, self.to_dict())

    @staticmethod
    def load(directory: Path) -> Manifest:
        path = directory / MANIFEST_FILE
        return Manifest.from_dict(read_versioned_json(path), path)

    @staticmethod
    def from_dict(stored: dict[str, Any], source: object) -> Manifest:
        """Deserialize the output of `to_dict`. `source` names it in an error message."""
        _check_format_version(stored["format_version"], source)
        precision_check = stored.get("precision_check")
        try:
            return Manifest(
                stored["task"],
                stored["classes"],
                stored["inputs"],
                stored["size"],
                {name: NetworkSpec.from_dict(spec) for name, spec in stored["networks"].items()},
                stored["methods"],
                TrainingStatistics.from_dict(stored["settings"]),
                PrecisionCheck(**precision_check) if precision_check else None,
                stored.get("crop", False),
                MaskPostprocessor(**stored.get("masks", {})),
                stored.get("scales", []),
                stored.get("gate_thresholds", {}),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{source}: is damaged (missing or invalid field: {error}). Export the model again."
            ) from None


@dataclass(frozen=True)
class SavedModel:
    """A manifest, and the path of each network's weight file."""

    manifest: Manifest
    files: dict[str, Path] = field(default_factory=dict)
    allow_import: tuple[str, ...] = ()
    """The user modules that may be imported to build the networks."""
    members: tuple[SavedModel, ...] = ()
    """For an ensemble, the model of each fold. `files` are then those of the first."""

    @staticmethod
    def load(directory: Path, allow_import: tuple[str, ...] = ()) -> SavedModel:
        """Read the manifest in `directory`, locate the weight files, and verify their checksums.

        Raises:
            UserError: If a file is missing or damaged, or has a newer format.
        """
        manifest = Manifest.load(directory)
        files = {}
        for name in manifest.networks:
            candidates = [
                directory / f"{name}{suffix}" for suffix in (".onnx", ".pt", CHECKPOINT_SUFFIX)
            ]
            existing_paths = [path for path in candidates if path.is_file()]
            if not existing_paths:
                raise UserError(
                    f"{directory}: the network '{name}' is missing. Expected {name}.onnx or "
                    f"{name}.pt. Copy the whole directory."
                )
            files[name] = existing_paths[0]
        checksums_path = directory / CHECKSUMS_FILE
        expected_checksums = read_json(checksums_path) if checksums_path.exists() else {}
        if changed_files := find_changed_files(directory, expected_checksums):
            raise UserError(
                f"{directory / changed_files[0]}: is damaged (its checksum does not match "
                f"{CHECKSUMS_FILE}). Copy it again, or repeat the command that wrote it."
            )
        return SavedModel(manifest, files, allow_import)

    @property
    def is_bundle(self) -> bool:
        return any(file.suffix == ".onnx" for file in self.files.values())

    @cached_property
    def frame_models(self) -> tuple[SavedModel, ...]:
        """The models whose frame networks must run: one, unless the members' weights differ."""
        name = self.manifest.frame_network
        hashes = {hash_file(member.files[name]) for member in self.members} if name else ()
        return self.members if len(hashes) > 1 else (replace(self, members=()),)

    def get_int8_path(self, name: str) -> Path:
        """Return the path of a network's int8 file, which an int8 bundle has beside the float32."""
        return self.files[name].with_name(f"{name}.{INT8}.onnx")

    def update_manifest(self, **changes: Any) -> SavedModel:
        """Return a copy of this model whose manifest has these fields replaced."""
        return replace(self, manifest=replace(self.manifest, **changes))

    def merge_networks(self, other: SavedModel) -> SavedModel:
        """Return a copy of this model with the networks of `other` added."""
        manifest = replace(self.manifest, networks=self.manifest.networks | other.manifest.networks)
        return replace(self, manifest=manifest, files=self.files | other.files)

    def hash_weights(self, name: str) -> str:
        """Hash the weights of the network `name`, or those of every member."""
        return "".join(hash_file(model.files[name]) for model in self.members or [self])

    def hash_weight_files(self) -> dict[str, str]:
        return {name: self.hash_weights(name) for name in self.files}

    def get_anonymous_manifest(self) -> Manifest:
        """Return the manifest with hashed covariate categories, which may be people's names."""
        statistics = self.manifest.statistics.to_anonymous(hash_value(self.hash_weight_files()))
        return replace(self.manifest, statistics=statistics)

    def save(self, directory: Path) -> None:
        files = list(self.files.values())
        if self.manifest.precision == INT8:
            files += [self.get_int8_path(name) for name in self.files]
        for file in files:
            copy_file(file, directory / file.name)
        write_json(directory / CHECKSUMS_FILE, {file.name: hash_file(file) for file in files})
        self.manifest.save(directory)


def get_member_directory(bundle_directory: Path, index: int) -> Path:
    """Return the directory in which the bundle of an ensemble holds that of one member."""
    return bundle_directory / f"member{index}"


def get_seed_directory(run_directory: Path, seed: int) -> Path:
    """Return the directory in which a multi-seed run stores the complete run of `seed`."""
    return run_directory / "seeds" / str(seed)


def list_seed_directories(run_directory: Path) -> list[Path]:
    """List the run directory of each seed, or only `run_directory` if it has no `seeds`."""
    seeds = read_versioned_json(run_directory / RUN_FILE).get("seeds", [])
    return [get_seed_directory(run_directory, seed) for seed in seeds] or [run_directory]


def resolve_fold_index(run_directory: Path, fold: int | None) -> int:
    """Return `fold`, or for None the first fold that a run has finished.

    Raises:
        UserError: If the run is unfinished, or has no such fold.
    """
    run_directory = list_seed_directories(run_directory)[0]
    folds = read_versioned_json(run_directory / RUN_FILE).get("folds")
    if not folds:
        raise UserError(
            f"{run_directory}: this run has not finished. Rerun its command to resume it."
        )
    if fold is not None and fold not in folds:
        raise UserError(f"{run_directory}: has no fold {fold}. Choose one of {folds}.")
    return folds[0] if fold is None else fold


def find_fold_directory(run_directory: Path, fold: int | None) -> Path:
    """Return the model directory of `resolve_fold_index`, in the run's first seed."""
    index = resolve_fold_index(run_directory, fold)
    return list_seed_directories(run_directory)[0] / MODELS_DIRECTORY / f"fold{index}"


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read a JSON file that has a `format_version`.

    Raises:
        UserError: If the file is missing or invalid, or its version exceeds `FORMAT_VERSION`.
    """
    try:
        stored = read_json(path)
        version = int(stored["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path}: missing or not written by lapsight ({error}). Check the path."
        ) from None
    _check_format_version(version, path)
    return stored


def _check_format_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source}: format version {version} is newer than the latest supported version "
            f"({FORMAT_VERSION}). Upgrade lapsight."
        )
