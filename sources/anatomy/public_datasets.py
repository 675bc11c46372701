"""Public data sets whose masks have one class value per pixel, in their distributed layouts."""

import re
from pathlib import Path, PurePosixPath

from ...core.errors import Problems
from ...core.records import UNLABELLED_PIXEL, MaskDataset, Sample
from ..base import MaskFormat, Request
from ..io.name_lookup import (
    IMAGE_SUFFIXES,
    find_images_recursively,
    find_path_ignoring_case,
    list_files_by_stem,
    list_subdirectories,
)
from ..io.read_log import log_detection, log_skipped_file
from ..io.surgery_ids import get_directory_id
from ..io.tables import find_table

CHOLECSEG8K_CLASSES = {
    11: "abdominal_wall",
    21: "liver",
    13: "gastrointestinal_tract",
    12: "fat",
    31: "grasper",
    23: "connective_tissue",
    24: "blood",
    25: "cystic_duct",
    32: "l_hook",
    22: "gallbladder",
    33: "hepatic_vein",
    5: "liver_ligament",
}
ENDOSCAPES_CLASSES = (
    "cystic_plate",
    "calot_triangle",
    "cystic_artery",
    "cystic_duct",
    "gallbladder",
    "tool",
)
CADIS_CLASSES = (
    "Pupil", "Surgical Tape", "Hand", "Eye Retractors", "Iris", "Skin", "Cornea",
    "Hydrodissection Cannula", "Viscoelastic Cannula", "Capsulorhexis Cystotome", "Rycroft Cannula",
    "Bonn Forceps", "Primary Knife", "Phacoemulsifier Handpiece", "Lens Injector", "I/A Handpiece",
    "Secondary Knife", "Micromanipulator", "I/A Handpiece Handle", "Capsulorhexis Forceps",
    "Rycroft Cannula Handle", "Phacoemulsifier Handpiece Handle", "Capsulorhexis Cystotome Handle",
    "Secondary Knife Handle", "Lens Injector Handle", "Suture Needle", "Needle Holder",
    "Charleux Cannula", "Primary Knife Handle", "Vitrectomy Handpiece", "Mendez Ring", "Marker",
    "Hydrodissection Cannula Handle", "Troutman Forceps", "Cotton", "Iris Hooks",
)  # fmt: skip
CADIS_SPLIT = {5: "val", 7: "val", 16: "val", 2: "test", 12: "test", 22: "test"}


class CholecSeg8k(MaskFormat):
    """CholecSeg8k, which has a directory `videoNN` for each surgery."""

    title = "CholecSeg8k"
    layout = "`video01/video01_00080/frame_80_endo.png`, and its `_watershed_mask.png`"
    met_real_files = "one frame"

    @classmethod
    def detect(cls, root: Path) -> bool:
        is_video_dataset = (
            find_path_ignoring_case(root, "videos").exists() or find_table(root, "cases").exists()
        )
        return not is_video_dataset and any(
            directory.name.lower().startswith("video") for directory in list_subdirectories(root)
        )

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        files = find_images_recursively(request.root)
        class_indices = tuple(range(len(CHOLECSEG8K_CLASSES)))
        samples = []
        for name, image in files.items():
            if name.endswith(("_endo_mask", "_endo_color_mask")):
                log_skipped_file(image, "the watershed mask is the ground truth")
            elif name.endswith("_endo"):
                if mask := files.get(f"{name}_watershed_mask"):
                    surgery = get_directory_id(PurePosixPath(name)) or request.root.name
                    samples.append(Sample(name, surgery, image, (mask,), class_indices))
                else:
                    problems.add(
                        f"{image}: its mask {image.stem}_watershed_mask.png is missing. Add it."
                    )
        values = {value: label for label, value in enumerate(CHOLECSEG8K_CLASSES, start=1)}
        values |= {50: 0, 0: UNLABELLED_PIXEL, 255: UNLABELLED_PIXEL}
        return MaskDataset(tuple(samples), tuple(CHOLECSEG8K_CLASSES.values()), values)


class Endoscapes(MaskFormat):
    """Endoscapes, in which few images have a mask. An image's directory gives its subset."""

    title = "Endoscapes"
    layout = "`train_seg/4_22450.jpg`, and `semseg/4_22450.png`"
    own_split = "its directories"
    met_real_files = "its images and masks, but not its directories"
    signs = ("semseg",)
    UNDOCUMENTED_MASK_VALUE = 7

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        masks = list_files_by_stem(find_path_ignoring_case(request.root, "semseg"), IMAGE_SUFFIXES)
        class_indices = tuple(range(len(ENDOSCAPES_CLASSES)))
        samples = []
        splits: dict[str, str] = {}
        for subset in ("train", "val", "test"):
            directory = find_path_ignoring_case(request.root, f"{subset}_seg")
            for name, image in list_files_by_stem(directory, IMAGE_SUFFIXES).items():
                surgery = name.partition("_")[0]
                if name not in masks:
                    log_skipped_file(image, "has no mask")
                elif splits.setdefault(surgery, subset) != subset:
                    problems.add(
                        f"{image}: its video is in {splits[surgery]}_seg too. Move all images of "
                        f"video {surgery} into one subset."
                    )
                else:
                    samples.append(Sample(name, surgery, image, (masks[name],), class_indices))
        for name in masks.keys() - {sample.name for sample in samples}:
            log_skipped_file(masks[name], "has no image")
        log_detection(
            "Mask values",
            f"{self.UNDOCUMENTED_MASK_VALUE}, which one mask holds, and 255 are not annotated",
        )
        values = {value: value for value in range(len(ENDOSCAPES_CLASSES) + 1)}
        values |= dict.fromkeys((self.UNDOCUMENTED_MASK_VALUE, 255), UNLABELLED_PIXEL)
        return MaskDataset(tuple(samples), ENDOSCAPES_CLASSES, values, splits)


class CaDIS(MaskFormat):
    """CaDIS, in which every pixel has a class, so mask value 0 is not background."""

    title = "CaDIS"
    layout = "`Video01/Images/Video1_frame000010.png`, and the same under `Labels`"
    own_split = "validation 5, 7, 16; test 2, 12, 22"
    met_real_files = "two masks"

    @staticmethod
    def _find_video_directories(root: Path) -> dict[Path, int]:
        video_numbers = {}
        for directory in list_subdirectories(root):
            if match := re.fullmatch(r"video(\d+)", directory.name, re.IGNORECASE):
                video_numbers[directory] = int(match[1])
        return video_numbers

    @classmethod
    def detect(cls, root: Path) -> bool:
        return any(
            find_path_ignoring_case(directory, "labels").is_dir()
            for directory in cls._find_video_directories(root)
        )

    def read(self, request: Request, problems: Problems) -> MaskDataset:
        video_numbers = self._find_video_directories(request.root)
        class_indices = tuple(range(len(CADIS_CLASSES)))
        samples = []
        for directory in video_numbers:
            masks = list_files_by_stem(find_path_ignoring_case(directory, "labels"), IMAGE_SUFFIXES)
            image_directory = find_path_ignoring_case(directory, "images")
            surgery = directory.name
            for name, image in list_files_by_stem(image_directory, IMAGE_SUFFIXES).items():
                if name in masks:
                    samples.append(
                        Sample(f"{surgery}/{name}", surgery, image, (masks[name],), class_indices)
                    )
                else:
                    problems.add(f"{image}: its mask Labels/{name}.png is missing. Add it.")
        splits = {
            directory.name: CADIS_SPLIT.get(number, "train")
            for directory, number in video_numbers.items()
        }
        return MaskDataset(
            tuple(samples), CADIS_CLASSES, {value: value + 1 for value in class_indices}, splits
        )
