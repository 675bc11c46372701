"""The `cvat` format: CVAT for images 1.1, with polygons, ellipses and masks."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ...core.errors import Problems
from ...core.records import MaskDataset
from ..base import MaskFormat, Request
from ..io.coco_shapes import approximate_ellipse, encode_coco_mask
from ..io.images import check_pixel_count
from ..io.name_lookup import ImageNameMatcher, find_images_recursively
from ..io.text import read_file_prefix, read_xml, wrap_read_errors
from ..io.unrecognized_files import iter_files_to_depth
from .shape_datasets import ExportedImage, build_dataset, is_reviewed_image, select_classes

EXPORT_HINT = "Export it as 'CVAT for images 1.1'."
AREA_TAGS = ("polygon", "ellipse", "mask")


def _find_documents(root: Path) -> Iterator[Path]:
    paths = (path for path in iter_files_to_depth(root, 2) if path.suffix.lower() == ".xml")
    return (path for path in paths if "<annotations>" in read_file_prefix(path))


def _decode_mask(shape: Element, height: int, width: int) -> np.ndarray:
    """Decode the row-major run lengths of a mask's bounding box, starting with background."""
    top, left, box_height, box_width = (
        int(shape.attrib[key]) for key in ("top", "left", "height", "width")
    )
    lengths = np.array(shape.attrib["rle"].split(","), int)
    is_inside = 0 <= top <= height - box_height and 0 <= left <= width - box_width
    if not is_inside or min(box_height, box_width) < 1 or lengths.sum() != box_height * box_width:
        raise ValueError(f"a mask of {shape.attrib['label']} does not fit its box or its image")
    mask = np.zeros((height, width), bool)
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    mask[top : top + box_height, left : left + box_width] = pixels.reshape(box_height, box_width)
    return mask


def _convert_to_segmentation(shape: Element, height: int, width: int) -> Any:
    """Convert a shape to a COCO `segmentation`. A box, a line, a point or a tag gives None."""
    match shape.tag:
        case "mask":
            return encode_coco_mask(_decode_mask(shape, height, width))
        case "polygon":
            return [list(map(float, shape.attrib["points"].replace(";", ",").split(",")))]
        case "ellipse":
            x, y, *radii = (float(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry"))
            angle = math.radians(float(shape.get("rotation", 0)))
            return [approximate_ellipse((x, y), radii, angle).ravel().tolist()]
    return None


class Cvat(MaskFormat):
    """CVAT exports. An optional `frames.csv`, as in `masks`, assigns surgeries and subsets."""

    title = "CVAT"
    layout = "`annotations.xml` of CVAT for images 1.1, and its images"
    own_split = "from its images' subsets"

    @classmethod
    def detect(cls, root: Path) -> bool:
        return any(_find_documents(root))

    def _read_images(
        self, path: Path, document: Element, class_names: list[str]
    ) -> Iterator[ExportedImage]:
        if document.find("track") is not None:
            raise ValueError("it contains video tracks, but per-image shapes are expected")
        images = document.findall("image")
        empty_fraction = sum(not len(image) for image in images) / max(1, len(images))
        directory = path.parent.relative_to(self.root).as_posix()
        for image in images:
            subset_directory = f"{directory}/images/{image.get('subset', '')}".strip("/")
            name = self.image_matcher.match_image(image.attrib["name"], path, subset_directory)
            height, width = int(image.attrib["height"]), int(image.attrib["width"])
            check_pixel_count(width, height, f"{path}, {name}")
            # A box may be a further object without a mask. A tag or a point only marks one.
            masked_labels = {shape.get("label") for shape in image if shape.tag in AREA_TAGS}
            objects = [
                (shape.attrib["label"], _convert_to_segmentation(shape, height, width))
                for shape in image
                if shape.tag in (*AREA_TAGS, "box") or shape.get("label") not in masked_labels
            ]
            yield ExportedImage(
                name,
                self.image_paths[name],
                path,
                height,
                width,
                objects,
                default_surgery="all",
                classes=class_names,
                subset_path=Path(image.attrib["subset"]) if image.get("subset") else None,
                is_reviewed=is_reviewed_image(name, len(objects), empty_fraction),
            )

    @staticmethod
    def _list_class_names(document: Element) -> list[str]:
        """List the declared labels that can have an area, then any other that has one."""
        declared = [
            label.findtext("name", "")
            for label in document.iterfind("meta//label")
            if label.findtext("type", "any") in ("any", *AREA_TAGS)
        ]
        shapes = (shape for tag in AREA_TAGS for shape in document.iterfind(f"image/{tag}"))
        return list(dict.fromkeys([*declared, *(shape.attrib["label"] for shape in shapes)]))

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        self.root = request.root
        self.image_paths = find_images_recursively(self.root)
        self.image_matcher = ImageNameMatcher(self.image_paths, f"is not under {self.root}")
        images: list[ExportedImage] = []
        class_names: list[str] = []
        for path in _find_documents(self.root):
            with problems.collect(), wrap_read_errors(path, EXPORT_HINT):
                document = read_xml(path)
                declared_names = self._list_class_names(document)
                class_names += declared_names
                images += self._read_images(path, document, declared_names)
        classes = select_classes(class_names, self.root)
        return build_dataset(images, classes, self.image_matcher, request, problems)
