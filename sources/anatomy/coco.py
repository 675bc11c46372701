"""The `coco` format: JSON files of polygons or RLE masks, and their images."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...core.errors import Problems
from ...core.records import MaskDataset
from ..base import MaskFormat, Request
from ..io.images import check_pixel_count
from ..io.name_lookup import ImageNameMatcher, find_images_recursively, normalize_name
from ..io.read_log import log_skipped_file
from ..io.text import read_file_prefix, read_json, wrap_read_errors
from ..io.unrecognized_files import iter_files_to_depth
from .shape_datasets import (
    ExportedImage,
    build_dataset,
    is_reviewed_image,
    remove_subset_word,
    select_classes,
)
from .value_masks import RESERVED_LABELS

EXPORT_HINT = "Export it as 'COCO 1.0'."


def _find_documents(root: Path) -> Iterator[Path]:
    paths = (path for path in iter_files_to_depth(root, 2) if path.suffix.lower() == ".json")
    key_pattern = re.compile(r'"(file_name|segmentation|supercategory)"\s*:')
    for path in paths:
        prefix = read_file_prefix(path)
        if not prefix.startswith("[") and key_pattern.search(prefix):
            yield path


def get_category_names(document: Mapping[str, Any]) -> dict[Any, str]:
    """Return the name of each category id of a COCO `document`, without placeholders.

    A placeholder has no object, and is a reserved name or the parent of other categories, as
    Roboflow's project is.
    """
    used_ids = {shape["category_id"] for shape in document["annotations"]}
    categories = document["categories"]
    parent_names = {
        category.get("supercategory")
        for category in categories
        if category.get("supercategory") != category["name"]
    }
    names_by_id = {}
    for category in categories:
        name = category["name"]
        may_be_placeholder = name in parent_names or normalize_name(str(name)) in RESERVED_LABELS
        if category["id"] in used_ids or not may_be_placeholder:
            names_by_id[category["id"]] = str(name)
    return names_by_id


class Coco(MaskFormat):
    """COCO exports. An optional `frames.csv`, as in `masks`, assigns surgeries and subsets."""

    title = "COCO"
    layout = "JSON files with polygons or RLE, and their images"
    own_split = "from its files' names"

    @classmethod
    def detect(cls, root: Path) -> bool:
        return any(_find_documents(root))

    def _read_images(
        self, path: Path, document: Any, category_names: Mapping[Any, str]
    ) -> Iterator[ExportedImage]:
        objects: dict[Any, list[Any]] = {image["id"]: [] for image in document["images"]}
        for shape in document["annotations"]:
            class_name = category_names[shape["category_id"]]
            objects[shape["image_id"]].append((class_name, shape.get("segmentation")))
        empty_fraction = sum(not shapes for shapes in objects.values()) / len(objects)
        directory = path.parent.relative_to(self.root).as_posix()
        for image in document["images"]:
            name = self.image_matcher.match_image(image["file_name"], path, directory)
            height, width = int(image["height"]), int(image["width"])
            check_pixel_count(width, height, f"{path}, {name}")
            yield ExportedImage(
                name,
                self.image_paths[name],
                path,
                height,
                width,
                objects[image["id"]],
                default_surgery=remove_subset_word(path.stem),
                classes=category_names.values(),
                video_id=None if image.get("video_id") is None else str(image["video_id"]),
                is_reviewed=is_reviewed_image(name, len(objects[image["id"]]), empty_fraction),
            )

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        self.root = request.root
        self.image_paths = find_images_recursively(self.root)
        self.image_matcher = ImageNameMatcher(self.image_paths, f"is not under {self.root}")
        images: list[ExportedImage] = []
        class_names: list[str] = []
        for path in _find_documents(self.root):
            with problems.collect(), wrap_read_errors(path, EXPORT_HINT):
                document = read_json(path)
                if any(shape.get("segmentation") for shape in document["annotations"]):
                    category_names = get_category_names(document)
                    class_names += category_names.values()
                    images += self._read_images(path, document, category_names)
                else:
                    log_skipped_file(path, "has no polygon and no mask")
        classes = select_classes(class_names, self.root)
        return build_dataset(images, classes, self.image_matcher, request, problems)
