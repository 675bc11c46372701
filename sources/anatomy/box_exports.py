"""Box readers for CVAT for images 1.1 and COCO JSON, plain or zipped. No metadata is read."""

import json
import math
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ...core.errors import UserError
from ...core.limits import MAX_TEXT_BYTES
from ..io.name_lookup import is_ignored_name, normalize_name
from ..io.text import decode_text, parse_xml, read_text, wrap_read_errors
from .coco import get_category_names

EXPORT_SUFFIXES = frozenset({".xml", ".json", ".zip"})


@dataclass
class BoxAnnotations:
    """Boxes by image and label, in normalized coordinates that hold for a resized image too."""

    images: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    """Every label that the export uses or declares, by `normalize_name`."""
    warning_counts: Counter[str] = field(default_factory=Counter)
    """The number of shapes that were skipped or made axis-aligned, by warning message."""
    coco_index: dict[str, Any] | None = None
    """The `images` and `categories` of a COCO file, whose ids a results list refers to."""
    is_coco_results: bool = False

    def add_box(
        self,
        image: str,
        label: str,
        box: list[float],
        image_size: list[float],
        rotation_degrees: float,
    ) -> None:
        """Add a box, normalized and clipped to [0, 1].

        Args:
            image: A key of `images`.
            label: The label as the export spells it.
            box: Left, top, right and bottom, in pixels.
            image_size: Width and height, in pixels.
            rotation_degrees: Rotation about the center. A rotated box is replaced by the
                axis-aligned box that encloses it.

        Raises:
            ValueError: If `box` is not finite or is inverted, or `image_size` is not positive.
        """
        left, top, right, bottom = box
        is_valid_box = all(map(math.isfinite, box)) and left <= right and top <= bottom
        if not (is_valid_box and min(image_size) > 0):
            raise ValueError(
                f"{image} has the box {box} in an image of size {image_size}; expected finite "
                "coordinates with left <= right and top <= bottom, and a positive size"
            )
        half_size = np.array([right - left, bottom - top]) / 2
        if rotation_degrees % 180:
            cos = abs(math.cos(math.radians(rotation_degrees)))
            sin = abs(math.sin(math.radians(rotation_degrees)))
            half_size = np.array([[cos, sin], [sin, cos]]) @ half_size
            self.warning_counts["rotated box(es) replaced by the enclosing upright box"] += 1
        center = np.array([left + right, top + bottom]) / 2
        corners = np.concatenate(
            [(center - half_size) / image_size, (center + half_size) / image_size]
        ).clip(0, 1)
        self.labels.setdefault(normalize_name(label), label)
        self.images[image].setdefault(normalize_name(label), []).append(corners.tolist())

    def get_boxes(self, image: str, label: str) -> np.ndarray:
        """Return the normalized left, top, right and bottom of each box, shape [boxes, 4]."""
        return np.array(self.images[image].get(normalize_name(label), [])).reshape(-1, 4)


def _read_cvat(root: Element, export: BoxAnnotations) -> None:
    if root.find("track") is not None:
        raise ValueError("it contains video tracks, but per-image shapes are expected")
    images = root.findall("image")
    export.labels |= {
        normalize_name(element.text): element.text
        for element in root.iterfind(".//label/name")
        if element.text
    }
    name_counts = Counter(image.attrib["name"] for image in images)
    for image in images:
        name = image.attrib["name"]
        if name_counts[name] > 1:
            name = f"{image.get('subset', '')}/{name}"
        _register_image(export, name)
        image_size = [float(image.attrib[key]) for key in ("width", "height")]
        for shape in image:
            if shape.tag == "box":
                box = [float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
                rotation_degrees = float(shape.get("rotation", 0))
                export.add_box(name, shape.attrib["label"], box, image_size, rotation_degrees)
            else:
                export.warning_counts[f"{shape.tag} shape(s) skipped"] += 1


def _convert_results_to_coco(
    results: list[Any], ground_truth: BoxAnnotations | None, min_score: float
) -> dict[str, Any]:
    """Complete a results list, which has only ids and omits the images without a detection."""
    if ground_truth is None or ground_truth.coco_index is None:
        raise ValueError("a results list has only ids, so --truth must be the COCO file with them")
    detections = [result for result in results if result.get("score", 1) >= min_score]
    return ground_truth.coco_index | {"annotations": detections}


def _read_coco(coco: dict[str, Any], export: BoxAnnotations) -> None:
    export.coco_index = {key: coco[key] for key in ("images", "categories")}
    labels = {category["id"]: category["name"] for category in coco["categories"]}
    images = {image["id"]: image for image in coco["images"]}
    export.labels |= {normalize_name(label): label for label in get_category_names(coco).values()}
    for image in images.values():
        _register_image(export, image["file_name"])
    for shape in coco["annotations"]:
        image = images[shape["image_id"]]
        x, y, width, height = map(float, shape["bbox"])
        export.add_box(
            image["file_name"],
            labels[shape["category_id"]],
            [x, y, x + width, y + height],
            [float(image["width"]), float(image["height"])],
            float(shape.get("attributes", {}).get("rotation", 0)),
        )


def _register_image(export: BoxAnnotations, name: str) -> None:
    if name in export.images:
        raise ValueError(f"it lists the image {name} twice")
    export.images[name] = {}


def _read_zipped_documents(path: Path) -> dict[str, str]:
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.lower().endswith((".xml", ".json"))
            and not any(map(is_ignored_name, member.filename.split("/")))
        ]
        if sum(member.file_size for member in members) > MAX_TEXT_BYTES:
            raise UserError(
                f"{path}: unpacks to over {MAX_TEXT_BYTES >> 20} MiB, the limit for label files. "
                "Export fewer images."
            )
        return {member.filename: decode_text(archive.read(member)) for member in members}


def read_box_annotations(
    path: Path, ground_truth: BoxAnnotations | None = None, min_score: float = 0.0
) -> BoxAnnotations:
    """Read the boxes of a CVAT or COCO export, or of a COCO results list.

    Args:
        path: An XML or JSON file, or a ZIP archive of such files.
        ground_truth: For a results list, the COCO export that defines its image and category ids.
        min_score: For a results list, the score below which a detection is dropped.

    Raises:
        UserError: If the file is malformed or lists no images.
    """
    export = BoxAnnotations()
    with wrap_read_errors(path, "Export it as 'CVAT for images 1.1' or 'COCO 1.0'."):
        texts = (
            _read_zipped_documents(path)
            if path.suffix.lower() == ".zip"
            else {path.name: read_text(path)}
        )
        for name, text in texts.items():
            if name.lower().endswith(".xml"):
                _read_cvat(parse_xml(text), export)
                continue
            coco = json.loads(text)
            export.is_coco_results = isinstance(coco, list)
            if export.is_coco_results:
                coco = _convert_results_to_coco(coco, ground_truth, min_score)
            _read_coco(coco, export)
        if not export.images:
            raise ValueError("it lists no images")
    return export
