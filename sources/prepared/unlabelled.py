"""Images and videos without masks, on which a teacher's soft masks train another network."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError, format_truncated_list
from ...core.records import Fold, MaskDataset, Part, Surgery, to_whole_seconds
from ...processing.timelines import UNLABELLED
from ..base import MaskFormat, Request
from ..cache.frames import CachedFrames, cache_frames, cache_subsecond_thumbnails
from ..cache.layout import find_cache_root, resolve_cache_directory
from ..deduplication.duplicates import DuplicateOverrides
from ..deduplication.fingerprint import SurgeryFingerprint, hash_video_segments
from ..formats import detect_format, filter_formats, read_mask_dataset
from ..io.name_lookup import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    find_path_ignoring_case,
    is_synthetic_dataset,
    list_files_recursively,
)
from ..io.surgery_ids import assign_surgery_ids
from ..surgeries.recordings import measure_video_durations_s
from .base import SurgerySummary
from .images import PreparedImages

_IMAGE_DIRECTORIES = ("videos", "frames", "images")
"""The directories of a data set that are searched. Its other directories may contain masks."""
_MASK_NAME = re.compile(
    r"(?<![a-z])(masks?|labels?|labelids|semseg|insseg|gt|ground_?truth|anno_\d+|merged)(?![a-z])"
    r"|segmentation(class|object)",
    re.IGNORECASE,
)


def _find_files(path: Path) -> list[Path]:
    """Find the videos and the images, without the images that are named as masks."""
    if not path.exists():
        raise UserError(f"seg.unlabelled: {path}: no such file or directory.", key="seg.unlabelled")
    if path.is_file():
        return [path]
    candidates = [find_path_ignoring_case(path, name) for name in _IMAGE_DIRECTORIES]
    directory = next((candidate for candidate in candidates if candidate.is_dir()), path)
    files = [
        file
        for file in list_files_recursively(directory, VIDEO_SUFFIXES | IMAGE_SUFFIXES)
        if file.suffix.lower() in VIDEO_SUFFIXES
        or not _MASK_NAME.search(file.relative_to(directory).as_posix())
    ]
    if not files:
        raise UserError(
            f"seg.unlabelled: {directory}: holds no videos or images other than masks.",
            key="seg.unlabelled",
        )
    return files


def _read_labelled_dataset(root: Path, surgery_pattern: str | None) -> MaskDataset | None:
    """Read `root` as a data set of masks, if it is a valid one."""
    if detect_format(root) in filter_formats(MaskFormat):
        with Problems().collect():
            return read_mask_dataset(root, surgery_pattern=surgery_pattern)
    return None


def _group_images(root: Path, images: Sequence[Path], pattern: str | None) -> dict[str, list[Path]]:
    """Group images by surgery id. The ids that a data set states take precedence over names."""
    dataset = _read_labelled_dataset(root, pattern) if images else None
    samples = dataset.samples if dataset else ()
    stated_ids = {sample.image: sample.surgery for sample in samples}
    masks = {mask for sample in samples for mask in sample.masks}
    paths = {
        image: image.relative_to(root.parent).as_posix() for image in images if image not in masks
    }
    default_ids = {path: root.stem for image, path in paths.items() if image not in stated_ids}
    assigned_ids = assign_surgery_ids(default_ids, pattern)
    groups: dict[str, list[Path]] = {}
    for image, path in paths.items():
        groups.setdefault(stated_ids.get(image) or assigned_ids[path], []).append(image)
    return groups


class UnlabelledImages:
    """Unlabelled images, and videos sampled at 1 fps.

    A surgery is a video, or a group of images by the rule of `assign_surgery_ids`.

    Args:
        root: A directory of videos and images, or one such file.
        primary_data: The labelled data set, whose cache root, size, cropping and surgery pattern
            are used.
    """

    def __init__(self, root: str | PathLike[str], primary_data: PreparedImages) -> None:
        self.root = Path(root).expanduser().absolute()
        self.primary_data = primary_data
        self.cache = resolve_cache_directory(find_cache_root(primary_data.cache), self.root)
        files = _find_files(self.root)
        images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        videos = [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
        with Problems() as errors:
            durations_s = measure_video_durations_s(
                videos, Request(self.root, True, self.cache), errors
            )
        self.surgeries = {
            name: Surgery(name, np.full(len(group), UNLABELLED), images=dict(enumerate(group)))
            for name, group in _group_images(
                self.root, images, primary_data.surgery_pattern
            ).items()
        }
        for path, duration_s in durations_s.items():
            phases = np.full(max(1, to_whole_seconds(duration_s)), UNLABELLED)
            parts = (Part(path, 0.0, max(1.0, duration_s)),)
            self.surgeries[str(path)] = Surgery(str(path), phases, parts=parts)

    def load_frames(self, size: list[int]) -> dict[str, CachedFrames]:
        surgeries = list(self.surgeries.values())
        return cache_frames(surgeries, self.cache, size, self.primary_data.crop)

    @cached_property
    def surgery_summaries(self) -> dict[str, SurgerySummary]:
        videos = [part.file for surgery in self.surgeries.values() for part in surgery.parts]
        subsecond_thumbnails = cache_subsecond_thumbnails(videos, self.cache)
        summaries = {}
        for key, frames in self.load_frames(self.primary_data.size).items():
            thumbnails = frames.blob_store.metadata["thumbnails"]
            fingerprint = SurgeryFingerprint(
                key, is_synthetic_dataset(self.root), thumbnails=thumbnails
            )
            if parts := self.surgeries[key].parts:
                fingerprint = replace(
                    fingerprint,
                    name=parts[0].file.stem,
                    stretches=hash_video_segments(parts),
                    subsecond_thumbnails=subsecond_thumbnails[parts[0].file],
                )
            summaries[key] = SurgerySummary(
                len(frames),
                frames.blob_store.digest,
                "",
                (),
                replace(fingerprint, stills=not parts),
            )
        return summaries

    def select_training_surgeries(
        self, fold: Fold, overrides: DuplicateOverrides
    ) -> dict[str, SurgerySummary]:
        """Select the surgeries, by key, that match no validation or test surgery of `fold`."""
        fingerprints = [summary.surgery_fingerprint for summary in self.surgery_summaries.values()]
        held_out_names = {*fold.val, *fold.test}
        held_out = [
            duplicate
            for duplicate in self.primary_data.find_duplicates(fingerprints, overrides)
            if duplicate.first.name in held_out_names
        ]
        excluded = {duplicate.second.content_hash for duplicate in held_out}
        selected = {
            key: summary
            for key, summary in sorted(self.surgery_summaries.items())
            if summary.surgery_fingerprint.content_hash not in excluded
        }
        if not selected:
            names = sorted(fingerprint.name for fingerprint in fingerprints)
            raise UserError(
                f"seg.unlabelled: all of {self.root} ({format_truncated_list(names)}) is of "
                "validation or test surgeries, by its images or its names. "
                f"{held_out[0].format_override_hint()}",
                key="seg.unlabelled",
            )
        return selected
