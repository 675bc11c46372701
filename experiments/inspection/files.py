"""The unused files in a dataset directory, with the reason for each."""

from collections.abc import Iterable
from pathlib import Path

from ...evaluation.results import Rows
from ...sources.formats import FORMATS
from ...sources.io.name_lookup import (
    IMAGE_SUFFIXES,
    SYNTHETIC_MARKER_FILE,
    VIDEO_SUFFIXES,
    list_files_recursively,
)
from ...sources.io.read_log import ReadLog
from ...sources.io.unrecognized_files import LABEL_SUFFIXES

UNREFERENCED_REASON = "no label names it"


def _infer_unused_reason(path: Path) -> str:
    suffix = path.suffix.lower()
    if path.parent.name.lower() == "features":
        return "read only with data.inputs=features"
    if path.parent.name.lower() == "tool_annotations":
        return "read only with data.inputs=annotations"
    if path.parent.name.lower().startswith("anno_"):
        return "one annotator's mask, and the merged one is read"
    if path.stem.lower() == "facts":
        return "read only with data.facts"
    if suffix in VIDEO_SUFFIXES | IMAGE_SUFFIXES:
        return UNREFERENCED_REASON
    if suffix in LABEL_SUFFIXES:
        return "not one of this format's files"
    return "neither labels nor pictures"


def list_unused_files(root: Path, read_log: ReadLog, media_files: Iterable[Path]) -> Rows:
    """List unused files in one row per directory and reason, ignoring hidden and system files.

    A custom format does not log the label files that it opens, so only its videos and images are
    checked.

    Args:
        root: The dataset directory.
        read_log: The log of the files that the reader opened or skipped.
        media_files: The videos and images that the dataset references.
    """
    is_built_in = read_log.summarize_by_topic()["Format"] in FORMATS
    suffixes = None if is_built_in else VIDEO_SUFFIXES | IMAGE_SUFFIXES
    used_files = read_log.opened_files.union(media_files, [root / SYNTHETIC_MARKER_FILE])
    name_groups: dict[tuple[Path, str], list[str]] = {}
    for path in list_files_recursively(root, suffixes):
        if path not in used_files or path in read_log.skipped_files:
            reason = read_log.skipped_files.get(path) or _infer_unused_reason(path)
            name_groups.setdefault((path.parent.relative_to(root), reason), []).append(path.name)
    return [
        {"folder": directory.as_posix(), "why": reason, "count": len(names), "files": names}
        for (directory, reason), names in name_groups.items()
    ]
