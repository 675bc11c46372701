"""The `masks` format, for custom images whose masks have one class value per pixel."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import Problems, UserError, format_truncated_list, suggest_closest_name
from ...core.limits import MAX_CLASS_COUNT
from ...core.records import UNLABELLED_PIXEL, MaskDataset, Sample
from ..base import MaskFormat, Request
from ..io.name_lookup import (
    NameMatcher,
    find_images_recursively,
    find_path_ignoring_case,
    normalize_name,
    normalize_to_first_spelling,
)
from ..io.read_log import log_skipped_file
from ..io.surgery_ids import read_surgery_ids
from ..io.tables import find_table, read_table
from ..splits.files import SURGERY_ALIASES, read_optional_subsets

logger = logging.getLogger(__name__)

RESERVED_LABELS = {"background": 0, "ignore": UNLABELLED_PIXEL}
"""Labels by normalized name, which also covers `_background_` and `__ignore__`."""


def read_class_table(path: Path) -> tuple[tuple[str, ...], dict[int, int]]:
    """Read a table with the columns `value` and `name`.

    Several values may have the same name. Value 0 is background unless the table names it.

    Returns:
        The class names, and the label of each mask value: 0 for background, `UNLABELLED_PIXEL`
        for `ignore`, and otherwise 1 + the class index.
    """
    table = read_table(path, ["value", "name"], aliases={"class": "name", "id": "value"})
    values = table.integers("value")
    table.refuse((values < 0) | (values > 255), "the mask value must be in [0, 255].")
    labels_by_name = dict(RESERVED_LABELS)
    classes = []
    labels_by_value = {}
    names = normalize_to_first_spelling(table.text("name"))
    for row in values.argsort(kind="stable"):
        name = names[row]
        normalized_name = normalize_name(name)
        if normalized_name not in labels_by_name:
            classes.append(name)
            labels_by_name[normalized_name] = len(classes)
        label = labels_by_name[normalized_name]
        if labels_by_value.setdefault(int(values[row]), label) != label:
            raise UserError(f"{table.where(row)}: value {values[row]} has two names. Remove one.")
    if not 1 <= len(classes) <= MAX_CLASS_COUNT:
        raise UserError(f"{path}: lists {len(classes)} classes. Expected 1 to {MAX_CLASS_COUNT}.")
    return tuple(classes), {0: 0} | labels_by_value


def parse_class_list(cell: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Parse names joined by `|` into indices into `classes`. An empty cell means all."""
    if not cell:
        return tuple(range(len(classes)))
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    ignored = ("", *RESERVED_LABELS)
    names = [name for name in cell.split("|") if normalize_name(name) not in ignored]
    if unknown := [name for name in names if normalize_name(name) not in indices]:
        raise ValueError(f"has an unknown class. {suggest_closest_name(unknown[0], classes)}")
    return tuple(sorted({indices[normalize_name(name)] for name in names}))


class MaskDirectory(MaskFormat):
    """`images/` and `masks/`, with `classes.csv` and `frames.csv`."""

    title = "Your own masks"
    layout = "`images/`, `masks/`, `classes.csv` and `frames.csv`"
    own_split = "the column `split`"
    met_real_files = "yes"

    @classmethod
    def detect(cls, root: Path) -> bool:
        has_masks = (
            find_table(root, "frames").exists() and find_path_ignoring_case(root, "masks").exists()
        )
        return has_masks or find_table(root, "classes").exists()

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        root = request.root
        classes, values = read_class_table(find_table(root, "classes"))
        required_columns = ["frame"] if request.surgery_pattern else ["frame", "surgery"]
        optional_columns = ["surgery", "split", "annotated", "visible"][len(required_columns) - 1 :]
        table = read_table(
            find_table(root, "frames"), required_columns, optional_columns, SURGERY_ALIASES
        )
        images = find_images_recursively(find_path_ignoring_case(root, "images"))
        masks = find_images_recursively(find_path_ignoring_case(root, "masks"))
        class_indices = tuple(range(len(classes)))
        annotated, visible = (
            table.convert(column, lambda cell: parse_class_list(cell, classes), False)
            for column in ("annotated", "visible")
        )
        surgeries = read_surgery_ids(table, request.surgery_pattern)
        visible_cells = table.text("visible", required=False)
        image_matcher = NameMatcher(images)
        samples: dict[str, Sample] = {}
        for row, frame_name in enumerate(table.text("frame")):
            name = image_matcher.match_name(frame_name.replace("\\", "/"))
            if name is None:
                problems.add(
                    f"{table.where(row)}: no image '{frame_name}' in {root / 'images'}. Add it."
                )
            elif name not in masks:
                problems.add(f"{images[name]}: its mask masks/{name}.png is missing. Add it.")
            elif name in samples:
                problems.add(f"{table.where(row)}: frame '{name}' has two rows. Remove one.")
            else:
                listed_indices = visible[row] + annotated[row]
                absent = tuple(index for index in class_indices if index not in listed_indices)
                unmasked = set(visible[row] if visible_cells[row] else ()) - set(annotated[row])
                samples[name] = Sample(
                    name,
                    surgeries[row],
                    images[name],
                    (masks[name],),
                    annotated[row],
                    absent,
                    visible=tuple(sorted(unmasked)),
                )
        unlisted = sorted((masks.keys() & images.keys()) - samples.keys())
        if unlisted and not problems.messages:
            logger.warning(
                f"Not in {table.path}, and so left out: {format_truncated_list(unlisted)}"
            )
            for name in unlisted:
                for path in (images[name], masks[name]):
                    log_skipped_file(path, f"has no row in {table.path.name}")
        splits = read_optional_subsets(table, surgeries, problems)
        return MaskDataset(
            tuple(samples[name] for name in sorted(samples)), classes, values, splits
        )
