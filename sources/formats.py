"""The format registry, and reading of data sets in built-in or custom formats."""

from dataclasses import replace
from pathlib import Path

from ..core.components import Component, ComponentFactory, ComponentSpec
from ..core.errors import Problems, UserError, format_truncated_list
from ..core.records import MaskDataset, SurgeryDataset
from ..core.setting_names import format_setting
from .anatomy.coco import Coco
from .anatomy.cvat import Cvat
from .anatomy.dsad import DSAD
from .anatomy.labelme import Labelme
from .anatomy.public_datasets import CaDIS, CholecSeg8k, Endoscapes
from .anatomy.value_masks import MaskDirectory
from .base import Format, MaskFormat, Request, SurgeryFormat
from .dataset_checks import check_mask_dataset, check_surgery_dataset
from .io.name_lookup import list_subdirectories
from .io.read_log import log_detection, record_read_log
from .io.unrecognized_files import check_not_dicom, find_label_file_candidates, iter_files_to_depth
from .surgeries import annotation_tools, frame_labels, public_datasets
from .surgeries.cataract101 import Cataract101
from .surgeries.cholec80 import Cholec80
from .surgeries.span_format import SpanFormat
from .surgeries.timelines import Timelines, UnlabelledVideos

FORMATS: dict[str, type[Format]] = {
    "heichole": public_datasets.HeiChole,
    "cholec80": Cholec80,
    "cataract101": Cataract101,
    "masks": MaskDirectory,
    "dsad": DSAD,
    "endoscapes": Endoscapes,
    "cadis": CaDIS,
    "timelines": Timelines,
    "m2cai16": public_datasets.M2CAI16,
    "autolaparo": public_datasets.AutoLaparo,
    "multibypass140": public_datasets.MultiBypass140,
    "cholect50": public_datasets.CholecT50,
    "cataract1k": public_datasets.Cataract1K,
    "pitvis": public_datasets.PitVis,
    "action-segmentation": public_datasets.ActionSegmentation,
    "elan": annotation_tools.Elan,
    "elan-text": annotation_tools.ElanText,
    "boris": annotation_tools.Boris,
    "anvil": annotation_tools.Anvil,
    "label-studio": annotation_tools.LabelStudio,
    "coco": Coco,
    "labelme": Labelme,
    "cvat": Cvat,
    "cholecseg8k": CholecSeg8k,
    frame_labels.FORMAT_NAME: frame_labels.FrameLabels,
    "videos": UnlabelledVideos,
}
"""Built-in formats in detection order. The config choices and docs/formats.md derive from it."""
MAX_PROBED_SUBDIRECTORIES = 10
"""Number of subdirectories searched for a data set when the root matches no format."""


def check_root_exists(root: Path) -> None:
    if not root.exists():
        raise UserError(f"{root}: no such directory. Check the path.")


def detect_format(root: Path) -> str | None:
    """Return the name of the first format that matches `root`, or None.

    A single file is tested against the span formats only.
    """
    check_root_exists(root)
    candidates = filter_formats(SpanFormat) if root.is_file() else FORMATS
    with record_read_log():  # discarded, so that probed files are not logged as used
        return next(
            (name for name, format_class in candidates.items() if format_class.detect(root)), None
        )


def filter_formats[FormatT: Format](base: type[FormatT]) -> dict[str, type[FormatT]]:
    return {
        name: format_class
        for name, format_class in FORMATS.items()
        if issubclass(format_class, base)
    }


def _find_nested_datasets(root: Path) -> list[str]:
    """Find the subdirectories of `root` that match a format, as after extracting an archive."""
    directories = list_subdirectories(root)[:MAX_PROBED_SUBDIRECTORIES] if root.is_dir() else []
    return [str(directory) for directory in directories if detect_format(directory)]


def _create_reader[FormatT: Format](
    root: Path, spec: ComponentSpec | None, base: type[FormatT]
) -> FormatT:
    supported_formats = filter_formats(base)
    detected = detect_format(root)
    spec = spec or detected
    name = spec and Component.from_spec(spec).name
    if spec is None or name in FORMATS.keys() - supported_formats.keys():
        if not name and (nested_datasets := _find_nested_datasets(root)):
            raise UserError(
                f"{root}: is not a data set root. Did you mean {' or '.join(nested_datasets)}?"
            )
        if not name and root.is_dir():
            for path in iter_files_to_depth(root, 1):
                check_not_dicom(path)
        reason = f"holds the '{name}' format" if name else "has no layout that lapsight knows"
        raise UserError(
            f"{root}: {reason}, and one of {', '.join(sorted(supported_formats))} is needed. "
            "Check the path, or set data.format to see what is missing."
        )
    log_detection("Format", str(name))
    return ComponentFactory("data.format", base, supported_formats).build_component(spec)


def read_surgery_dataset(request: Request, spec: ComponentSpec | None = None) -> SurgeryDataset:
    """Read and validate a data set of surgeries.

    Args:
        request: Root path and read options.
        spec: Value of `data.format`. None detects the format.

    Raises:
        UserError: With all errors in the data set.
    """
    reader = _create_reader(request.root, spec, SurgeryFormat)
    assumed_unlabelled = spec is None and type(reader) is UnlabelledVideos
    with Problems() as errors:
        if assumed_unlabelled and (label_files := find_label_file_candidates(request.root)):
            errors.add(
                f"{request.root}: no labels were found, but "
                f"{format_truncated_list(path.name for path in label_files)} "
                "may contain labels in an unsupported format. Save them as phases.csv "
                f"(video,start_s,end_s,phase), or set {format_setting('data.format', 'videos')} "
                "to continue without labels."
            )
        dataset = reader.read(request, errors)
        if type(reader) not in FORMATS.values():
            check_surgery_dataset(dataset, request, errors)
    if request.tier and not isinstance(reader, SpanFormat) and type(reader) in FORMATS.values():
        raise UserError.from_setting(
            "data.tier", request.tier, "this format has no tiers. Remove it."
        )
    if not dataset.surgeries:
        raise UserError(f"{request.root}: no surgeries found. Check the path and data.format.")
    if dataset.phases:
        positional_ids = dict(enumerate(dataset.phases)) if dataset.ordered else {}
        ids = sorted((dataset.ids or positional_ids).items())
        log_detection(
            "Phases", ", ".join([f"{phase_id} {name}" for phase_id, name in ids] or dataset.phases)
        )
    return dataset


def read_mask_dataset(
    root: Path,
    spec: ComponentSpec | None = None,
    multilabel: bool = True,
    surgery_pattern: str | None = None,
    checks_surgery_ids: bool = True,
) -> MaskDataset:
    """Read and validate a data set of images with masks.

    Args:
        root: Directory of the data set.
        spec: Value of `data.format`. None detects the format.
        multilabel: Whether to use DSAD's `multilabel` masks.
        surgery_pattern: Regular expression whose first group is the surgery id in an image name.
        checks_surgery_ids: Whether to reject image names without a surgery id.

    Raises:
        UserError: With all errors in the data set.
    """
    request = Request(
        root,
        pictures=True,
        multilabel=multilabel,
        surgery_pattern=surgery_pattern,
        checks_surgery_ids=checks_surgery_ids,
    )
    reader = _create_reader(root, spec, MaskFormat)
    with Problems() as errors:
        dataset = reader.read(request, errors)
        if type(reader) not in FORMATS.values():
            check_mask_dataset(dataset, errors)
            dataset = replace(dataset, values=dataset.values and {0: 0} | dataset.values)
    log_detection("Classes", ", ".join(dataset.classes))
    if not dataset.samples:
        raise UserError(f"{root}: no images found. Check the path and data.format.")
    if dataset.splits and "test" not in dataset.splits.values():
        log_detection("Split", "the official split is not used, since it has no test subset")
        return replace(dataset, splits={})
    return dataset
