"""The `labelme` format: a JSON file of shapes for each image."""

import base64
import io
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...core.errors import Problems
from ...core.records import MaskDataset
from ..base import MaskFormat, Request
from ..io.coco_shapes import approximate_ellipse, encode_coco_mask
from ..io.images import check_pixel_count
from ..io.name_lookup import ImageNameMatcher, find_images_recursively, normalize_to_first_spelling
from ..io.read_log import log_skipped_file
from ..io.text import read_file_prefix, read_json, wrap_read_errors
from ..io.unrecognized_files import iter_files_to_depth
from .shape_datasets import ExportedImage, build_dataset, select_classes


def _find_documents(root: Path) -> Iterator[Path]:
    paths = (path for path in iter_files_to_depth(root, 3) if path.suffix.lower() == ".json")
    key_pattern = re.compile(r'\s*\{.*?"(shapes|imagePath|imageData)"\s*:', re.DOTALL)
    return (path for path in paths if key_pattern.match(read_file_prefix(path)))


def _decode_mask(shape: Mapping[str, Any], height: int, width: int) -> np.ndarray:
    """Decode a `mask` shape, a PNG of its bounding box, to a boolean array [height, width]."""
    with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
        check_pixel_count(*patch.size, f"A mask of {shape['label']}")
        canvas = Image.new("L", (width, height))
        left, top = map(int, shape["points"][0])
        canvas.paste(patch.convert("L"), (left, top))
    return np.asarray(canvas) > 0


def _convert_to_segmentation(shape: Mapping[str, Any], height: int, width: int) -> Any:
    """Convert a shape to a COCO `segmentation`. A line or a point has no area, and gives None."""
    points = np.array(shape["points"], float).reshape(-1, 2)
    match shape.get("shape_type") or "polygon":
        case "mask":
            return encode_coco_mask(_decode_mask(shape, height, width))
        case "rectangle":
            (left, top), (right, bottom) = points.min(0), points.max(0)
            points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        case "circle":
            points = approximate_ellipse(points[0].tolist(), [math.dist(*points)] * 2)
        case "line" | "linestrip" | "point" | "points":
            return None
    return [points.ravel().tolist()]


class Labelme(MaskFormat):
    """Labelme files. An image without one is unannotated, and one with no shape is a negative."""

    title = "Labelme"
    layout = "`<image>.json` for each image"
    own_split = "from its directories' names"

    @classmethod
    def detect(cls, root: Path) -> bool:
        return any(_find_documents(root))

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        root = request.root
        image_paths = find_images_recursively(root)
        image_matcher = ImageNameMatcher(image_paths, f"is not under {root}")
        documents = {}
        labels: list[str] = []
        for path in _find_documents(root):
            with problems.collect(), wrap_read_errors(path, "Save it again in Labelme."):
                document = read_json(path)
                labels += [str(shape["label"]) for shape in document["shapes"]]
                documents[path] = document | {"imageData": None}
        # Labels are free text, so one class may have several spellings.
        spellings = dict(zip(labels, normalize_to_first_spelling(labels), strict=True))
        images = []
        for path, document in documents.items():
            with problems.collect(), wrap_read_errors(path, "Save it again in Labelme."):
                # Files that were renamed together keep an outdated `imagePath`.
                name = path.relative_to(root).with_suffix("").as_posix()
                if name not in image_paths:
                    directory = name.rpartition("/")[0]
                    name = image_matcher.match_image(document["imagePath"], path, directory)
                height, width = int(document["imageHeight"]), int(document["imageWidth"])
                check_pixel_count(width, height, path)
                objects = [
                    (spellings[str(shape["label"])], _convert_to_segmentation(shape, height, width))
                    for shape in document["shapes"]
                ]
                images.append(
                    ExportedImage(name, image_paths[name], path, height, width, objects, "all")
                )
        for name in image_paths.keys() - {image.name for image in images}:
            log_skipped_file(image_paths[name], "has no JSON file")
        classes = select_classes(sorted(spellings.values()), root)
        return build_dataset(images, classes, image_matcher, request, problems)
