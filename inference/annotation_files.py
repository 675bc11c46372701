"""Writers of predicted masks in the formats of annotation tools."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from ..core.files import write_bytes, write_csv, write_text
from ..processing.mask_geometry import split_components
from ..processing.run_length_encoding import find_mask_edges
from ..sources.io.coco_shapes import flatten_masks, trace_polygon
from ..sources.io.images import encode_label_map

DESCRIPTION = "Model-labelled by lapsight. Review the masks before you train on them."
Masks = Mapping[str, np.ndarray]
"""An image's boolean mask [height, width] by class name."""


def _iter_objects(masks: Masks) -> Iterator[tuple[str, np.ndarray, tuple[slice, slice]]]:
    """Yield the class, the mask and the row and column range of each connected component."""
    for name, mask in masks.items():
        yield from ((name, *component) for component in split_components(mask))


def _trace_component(mask: np.ndarray, box: tuple[slice, slice]) -> np.ndarray:
    return trace_polygon(mask[box]) + np.array([box[1].start, box[0].start])


class AnnotationWriter:
    """The base of the writers. `encode_image` is thread-safe, and `save` takes its results.

    Args:
        directory: The root of the data set, whose images are in `images/`.
        classes: The model's class names.
        uses_polygons: Whether to write polygons instead of run lengths.
    """

    def __init__(self, directory: Path, classes: Sequence[str], uses_polygons: bool) -> None:
        self.directory = directory
        self.classes = list(classes)
        self.uses_polygons = uses_polygons

    def encode_image(self, file_name: str, masks: Masks) -> Any:
        """Encode the masks of the image `images/<file_name>`."""
        raise NotImplementedError

    def save(self, encoded_images: Sequence[Any]) -> None:
        raise NotImplementedError


class LabelMapWriter(AnnotationWriter):
    """A writer of the `masks` format. Where two masks overlap, the smaller one is kept."""

    def encode_image(self, file_name: str, masks: Masks) -> None:
        labels = flatten_masks(list(enumerate(masks.values(), 1)), next(iter(masks.values())).shape)
        path = self.directory / "masks" / Path(file_name).with_suffix(".png")
        write_bytes(path, encode_label_map(labels))

    def save(self, encoded_images: Sequence[Any]) -> None:
        names = ["background", *self.classes]
        write_csv(self.directory / "classes.csv", {"value": range(len(names)), "name": names})


class CocoWriter(AnnotationWriter):
    """A writer of COCO JSON, with an annotation for each connected component."""

    def _encode_object(self, name: str, mask: np.ndarray, box: tuple[slice, slice]) -> Any:
        rows, columns = box
        if self.uses_polygons:
            segmentation = [_trace_component(mask, box).ravel().tolist()]
        else:  # CVAT imports only uncompressed run lengths, which are column-major
            counts = np.diff(find_mask_edges(mask.T), prepend=0, append=mask.size)
            segmentation = {"size": mask.shape, "counts": np.trim_zeros(counts, "b").tolist()}
        size = [columns.stop - columns.start, rows.stop - rows.start]
        return {
            "category_id": self.classes.index(name) + 1,
            "segmentation": segmentation,
            "iscrowd": int(not self.uses_polygons),
            "area": int(mask[box].sum()),
            "bbox": [columns.start, rows.start, *size],
        }

    def encode_image(self, file_name: str, masks: Masks) -> Any:
        height, width = next(iter(masks.values())).shape
        objects = [self._encode_object(*item) for item in _iter_objects(masks)]
        return {"file_name": file_name, "height": height, "width": width}, objects

    def save(self, encoded_images: Sequence[Any]) -> None:
        images, annotations = [], []
        for image_id, (image, objects) in enumerate(encoded_images, 1):
            images.append({"id": image_id} | image)
            for annotation in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id} | annotation)
        document = {
            "info": {"description": DESCRIPTION},
            "images": images,
            "categories": [{"id": i, "name": name} for i, name in enumerate(self.classes, 1)],
            "annotations": annotations,
        }
        write_text(self.directory / "annotations.json", json.dumps(document))


class CvatWriter(AnnotationWriter):
    """A writer of CVAT for images 1.1, with a shape for each connected component."""

    def _encode_object(self, name: str, mask: np.ndarray, box: tuple[slice, slice]) -> Element:
        common = {"label": name, "source": "auto", "occluded": "0", "z_order": "0"}
        if self.uses_polygons:
            points = ";".join(f"{x:g},{y:g}" for x, y in _trace_component(mask, box))
            return Element("polygon", common, points=points)
        patch, (rows, columns) = mask[box], box
        lengths = np.trim_zeros(np.diff(find_mask_edges(patch), prepend=0, append=patch.size), "b")
        geometry = {"left": columns.start, "top": rows.start}
        geometry |= {"width": patch.shape[1], "height": patch.shape[0]}
        attributes = common | {key: str(value) for key, value in geometry.items()}
        return Element("mask", attributes, rle=", ".join(map(str, lengths)))

    def encode_image(self, file_name: str, masks: Masks) -> Element:
        height, width = next(iter(masks.values())).shape
        image = Element("image", name=file_name, width=str(width), height=str(height))
        image.extend([self._encode_object(*item) for item in _iter_objects(masks)])
        return image

    def save(self, encoded_images: Sequence[Element]) -> None:
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        task = SubElement(SubElement(root, "meta"), "task")
        SubElement(task, "name").text = DESCRIPTION
        labels = SubElement(task, "labels")
        for name in self.classes:
            SubElement(SubElement(labels, "label"), "name").text = name
        for index, image in enumerate(encoded_images):
            image.set("id", str(index))
            root.append(image)
        indent(root)
        text = tostring(root, "utf-8", xml_declaration=True)
        write_bytes(self.directory / "annotations.xml", text)


ANNOTATION_WRITERS = {"coco": CocoWriter, "cvat": CvatWriter, "label-map": LabelMapWriter}
