"""The `dsad` format: the Dresden Surgical Anatomy Dataset."""

import re
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError
from ...core.records import MaskDataset, Sample
from ..base import MaskFormat, Request
from ..io.name_lookup import (
    IMAGE_SUFFIXES,
    find_path_ignoring_case,
    get_relative_stem,
    list_files_by_stem,
    list_subdirectories,
)
from ..io.read_log import log_skipped_file
from ..io.tables import read_table

ORGANS = (
    "abdominal_wall",
    "colon",
    "inferior_mesenteric_artery",
    "intestinal_veins",
    "liver",
    "pancreas",
    "small_intestine",
    "spleen",
    "stomach",
    "ureter",
    "vesicular_glands",
)
MULTILABEL_ORGANS = (
    "abdominal_wall",
    "colon",
    "liver",
    "pancreas",
    "small_intestine",
    "spleen",
    "stomach",
)
PAPER_SPLIT: dict[int, str] = {
    **dict.fromkeys((3, 21, 26), "val"),
    **dict.fromkeys((2, 7, 11, 13, 14, 18, 20, 32), "test"),
}


def _read_absent_organs(directory: Path) -> dict[int, set[int]]:
    """Read the indices of the organs that are not visible, by image number."""
    path = find_path_ignoring_case(directory, "weak_labels.csv")
    if not path.exists():
        return {}
    if directory.parent.name.lower() == ORGANS[-1]:
        log_skipped_file(path, "it marks only that organ, even if others are visible")
        return {}

    def infer_column_names(cells: list[str]) -> list[str] | None:
        is_data_row = len(cells) > len(ORGANS) and cells[1].isdigit()
        return ["image", *ORGANS, "twelfth"] if is_data_row else None

    def parse_image_number(cell: str) -> int:
        if not (match := re.search(r"(\d+)(\.\w+)?$", cell)):
            raise ValueError("has no image number. Expected a name such as images000.png.")
        return int(match[1])

    table = read_table(path, ["image", *ORGANS], headerless=infer_column_names)
    visible = np.stack([table.integers(organ) for organ in ORGANS], axis=1) != 0
    visible[:, -1] |= table.numbers("twelfth", required=False) > 0
    absent = (set(np.flatnonzero(~row).tolist()) for row in visible)
    return dict(zip(table.convert("image", parse_image_number), absent, strict=True))


class DSAD(MaskFormat):
    """DSAD as distributed. `multilabel` images replace their duplicates in `stomach`."""

    title = "DSAD"
    layout = "`<organ>/01/image00.png`, `mask00.png` and `weak_labels.csv`, and `multilabel/`"
    own_split = "the paper's"
    signs = (*ORGANS, "multilabel")

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        root = request.root
        samples: dict[tuple[str, str, int], Sample] = {}
        for group in (*ORGANS, "multilabel") if request.multilabel else ORGANS:
            organs = (group,) if group in ORGANS else MULTILABEL_ORGANS
            annotated = tuple(ORGANS.index(organ) for organ in organs)
            group_directory = find_path_ignoring_case(root, group)
            if not group_directory.is_dir():
                continue
            for directory in list_subdirectories(group_directory):
                with problems.collect():
                    if not directory.name.isdigit():
                        raise UserError(
                            f"{directory}: the directory name must be a surgery number, such as "
                            "01. Rename or move it."
                        )
                    paths_by_stem = list_files_by_stem(directory, IMAGE_SUFFIXES)
                    files = {stem.lower(): path for stem, path in paths_by_stem.items()}
                    surgery = f"{int(directory.name):02}"
                    absent_by_number = _read_absent_organs(directory)
                    for stem, image in files.items():
                        if not (match := re.fullmatch(r"image(\d+)", stem)):
                            continue
                        mask_stems = [
                            f"mask{match[1]}" + ("" if organ == group else f"_{organ}")
                            for organ in organs
                        ]
                        if missing := [mask for mask in mask_stems if mask not in files]:
                            problems.add(f"{image}: its mask {missing[0]}.png is missing. Add it.")
                            continue
                        image_number = int(match[1])
                        key = (group if group in ORGANS else "stomach", surgery, image_number)
                        absent: set[int] = set()
                        visible: set[int] = set()
                        if key in samples:
                            duplicate = samples[key]
                            absent, visible = set(duplicate.absent), set(duplicate.visible)
                            for path in (duplicate.image, *duplicate.masks):
                                log_skipped_file(path, "its duplicate under multilabel is read")
                        if image_number in absent_by_number:
                            absent = absent_by_number[image_number]
                            visible = set(range(len(ORGANS))) - absent
                        samples[key] = Sample(
                            get_relative_stem(image, root),
                            surgery,
                            image,
                            tuple(files[mask] for mask in mask_stems),
                            annotated,
                            tuple(sorted(absent - set(annotated))),
                            visible=tuple(sorted(visible - set(annotated))),
                        )
        splits = {surgery: PAPER_SPLIT.get(int(surgery), "train") for _, surgery, _ in samples}
        return MaskDataset(tuple(samples.values()), ORGANS, None, splits)
