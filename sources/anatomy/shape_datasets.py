"""Building a data set from the images and shapes that an annotation tool has exported."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import Problems, UserError, format_truncated_list
from ...core.limits import MAX_CLASS_COUNT
from ...core.records import ImageAnnotations, MaskDataset, Sample
from ..base import Request
from ..io.name_lookup import ImageNameMatcher, normalize_name
from ..io.read_log import log_detection, log_skipped_file
from ..io.surgery_ids import assign_surgery_ids
from ..io.tables import find_table, read_table
from ..splits.files import SURGERY_ALIASES, read_optional_subsets
from .value_masks import RESERVED_LABELS, parse_class_list

_CVAT_VIDEO_FRAME = re.compile(r"frame_\d{6}")
_SUBSET_WORD = re.compile(r"(?<![a-z])(train|val|test)[a-z]*")


@dataclass(frozen=True)
class ExportedImage:
    """One image of an export."""

    name: str
    """Its path relative to the data set, without the suffix."""
    path: Path
    label_file: Path
    height: int
    width: int
    objects: Sequence[tuple[str, Any]]
    """Each object's class name and COCO `segmentation`, which is empty for a box or a point."""
    default_surgery: str
    """Its surgery id if its path gives none."""
    classes: Collection[str] | None = None
    """The classes that its label file declares; all by default."""
    video_id: str | None = None
    is_reviewed: bool = True
    """False if it has no object, and the export may list images that were never annotated."""
    subset_path: Path | None = None
    """The path whose name gives its subset, if that is not `label_file`."""


def is_reviewed_image(name: str, object_count: int, empty_fraction: float) -> bool:
    """Return whether an annotator has seen an image, given the export's fraction of empty ones.

    CVAT exports every frame of a video, including those that were never reviewed.
    """
    return object_count > 0 or not (
        empty_fraction > 0.5 or _CVAT_VIDEO_FRAME.fullmatch(Path(name).name)
    )


def _get_subset(label_file: Path) -> str | None:
    """Return the subset that `instances_val.json` or `val/annotations.json` names."""
    match = _SUBSET_WORD.search(f"{label_file.stem} {label_file.parent.name}".lower())
    return match[1] if match else None


def remove_subset_word(name: str) -> str:
    """Remove `train`, `val` or `test` from a file name, which must not separate surgeries."""
    if not _SUBSET_WORD.search(name.lower()):
        return name
    return _SUBSET_WORD.sub("", name.lower()).strip("_- ") or "all"


def select_classes(names: Iterable[str], root: Path) -> tuple[str, ...]:
    """Drop the repeated and the reserved names, and check the number of classes."""
    classes = tuple(
        name for name in dict.fromkeys(names) if normalize_name(name) not in RESERVED_LABELS
    )
    if not 1 <= len(classes) <= MAX_CLASS_COUNT:
        raise UserError(
            f"{root}: its label files have masks of {len(classes)} classes. Expected 1 to "
            f"{MAX_CLASS_COUNT}, as polygons or RLE."
        )
    return classes


@dataclass(frozen=True)
class _ImageAssignment:
    """Each image's surgery and annotated classes (from `frames.csv`), and each surgery's subset."""

    surgeries: Mapping[str, str]
    annotated: Mapping[str, tuple[int, ...]]
    splits: dict[str, str]


def _read_frames_table(
    path: Path,
    images: Sequence[ExportedImage],
    image_matcher: ImageNameMatcher,
    classes: Sequence[str],
) -> _ImageAssignment:
    table = read_table(path, ["frame", "surgery"], ["split", "annotated"], SURGERY_ALIASES)
    surgeries = table.text("surgery")
    names = [image_matcher.match_image(cell, table.path) for cell in table.text("frame")]
    if missing := sorted({image.name for image in images if image.is_reviewed} - set(names)):
        raise UserError(f"{table.path}: has no row for {format_truncated_list(missing)}. Add them.")
    class_lists = table.convert("annotated", lambda cell: parse_class_list(cell, classes), False)
    cells = zip(names, class_lists, table.text("annotated", required=False), strict=True)
    with Problems() as errors:
        splits = read_optional_subsets(table, surgeries, errors)
    annotated = {name: class_list for name, class_list, cell in cells if cell}
    return _ImageAssignment(dict(zip(names, surgeries, strict=True)), annotated, splits)


def _assign_from_export(images: Sequence[ExportedImage], request: Request) -> _ImageAssignment:
    has_pattern = request.surgery_pattern is not None
    surgeries = {
        image.name: image.video_id for image in images if image.video_id and not has_pattern
    }
    if surgeries:
        log_detection("Surgeries", "from the images' video_id")
    images_by_path = {
        image.name + image.path.suffix: image for image in images if image.name not in surgeries
    }
    default_ids = {path: image.default_surgery for path, image in images_by_path.items()}
    assigned_ids = assign_surgery_ids(
        default_ids, request.surgery_pattern, request.checks_surgery_ids
    )
    surgeries |= {images_by_path[path].name: surgery for path, surgery in assigned_ids.items()}
    surgery_subset_pairs = {
        (
            surgeries[image.name],
            _get_subset(image.subset_path or image.label_file.relative_to(request.root)) or "",
        )
        for image in images
    }
    splits = dict(surgery_subset_pairs)
    if len(splits) < len(surgery_subset_pairs):
        log_detection("Split", "the export's split is not used: it has a surgery in two subsets")
    is_usable = len(splits) == len(surgery_subset_pairs) and all(splits.values())
    return _ImageAssignment(surgeries, {}, splits if is_usable else {})


def _build_sample(
    image: ExportedImage, classes: Sequence[str], assignment: _ImageAssignment
) -> Sample:
    # A box shows that its class is present, but does not identify the pixels.
    box_classes = {name for name, segmentation in image.objects if not segmentation}
    annotated = tuple(
        index
        for index, name in enumerate(classes)
        if name not in box_classes
        and name in (image.classes or classes)
        and index in assignment.annotated.get(image.name, [index])
    )
    objects = []
    for name, segmentation in image.objects:
        if not segmentation:
            continue
        if name in classes:
            label = classes.index(name) + 1
        else:
            label = RESERVED_LABELS[normalize_name(name)]
        objects.append((label, segmentation))
    return Sample(
        image.name,
        assignment.surgeries[image.name],
        image.path,
        (image.label_file,),
        annotated,
        shapes=ImageAnnotations(image.height, image.width, tuple(objects)),
    )


def build_dataset(
    images: Sequence[ExportedImage],
    classes: tuple[str, ...],
    image_matcher: ImageNameMatcher,
    request: Request,
    errors: Problems,
) -> MaskDataset:
    """Assign surgeries and subsets to `images`, from `frames.csv` or else from the export.

    Args:
        images: All images of the export. Unreviewed ones are omitted unless `frames.csv` lists
            their annotated classes.
        classes: The result of `select_classes`.
        image_matcher: Resolves the image names in `frames.csv`.
        request: The data set's root and the options for surgery ids.
        errors: Collects an error for each image that is listed twice.
    """
    first_listed: dict[str, ExportedImage] = {}
    for image in images:
        other = first_listed.setdefault(image.name, image)
        if other is not image:
            errors.add(f"{image.label_file} and {other.label_file} list the same images. Keep one.")
    table_path = find_table(request.root, "frames")
    if table_path.exists():
        assignment = _read_frames_table(table_path, images, image_matcher, classes)
    else:
        assignment = _assign_from_export([image for image in images if image.is_reviewed], request)
    samples = []
    for image in images:
        if image.is_reviewed or image.name in assignment.annotated:
            samples.append(_build_sample(image, classes, assignment))
        else:
            log_skipped_file(image.path, "has no shape, so it counts as not annotated")
    if skipped_count := len(images) - len(samples):
        log_detection(
            "Not annotated",
            f"{skipped_count} of {len(images)} images have no shape and are left out. To use one "
            "as a negative, list its classes in the column `annotated` of frames.csv",
        )
    if negative_count := sum(not (sample.shapes and sample.shapes.objects) for sample in samples):
        log_detection("Negatives", f"{negative_count} of {len(samples)} images show no class")
    log_detection("Overlaps", "the smaller object lies on top")
    values = {label: label for label in range(len(classes) + 1)}
    used_surgeries = {sample.surgery for sample in samples}
    splits = {
        surgery: subset
        for surgery, subset in assignment.splits.items()
        if surgery in used_surgeries
    }
    return MaskDataset(tuple(samples), classes, values, splits)
