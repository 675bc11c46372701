"""Grouping of images into surgeries by name, for data sets that do not specify a grouping."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from ...core.errors import UserError, format_truncated_list
from ...core.setting_names import format_setting
from .name_lookup import UPLOAD_PREFIX_PATTERN, normalize_to_first_spelling
from .read_log import log_detection
from .tables import Table

PATTERN_KEY = "data.surgery_pattern"
PATTERN_GROUPING_MESSAGE = "from data.surgery_pattern"
INDEPENDENT_PATTERN = "(.*)"
"""As `data.surgery_pattern`, it makes each image a surgery."""

_SEPARATOR = r"[ _.\-]"
_EXPORT_AFFIX_PATTERN = re.compile(
    rf"{UPLOAD_PREFIX_PATTERN}|(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.\w+$"  # Label Studio, Roboflow
    rf"|({_SEPARATOR}+(copy( ?\(?\d+\)?)?|aug(mented)?_?\d*))+$",
    re.IGNORECASE,
)
_FRAME_WORD = re.compile(rf"(^|{_SEPARATOR}+|(?<=\d))frame{_SEPARATOR}*\d.*", re.IGNORECASE)
_TIME = re.compile(rf"{_SEPARATOR}+\d\d?([-_:.])\d\d\1\d\d([._]\d+)?\D*$")
_LAST_NUMBER = re.compile(rf"({_SEPARATOR}+\d+\.(?=\d)|{_SEPARATOR}*\(?)\d+\D*$")
_CLIP = r"(clip|part|segment|chunk)[ _\-]*\d+"
_VIDEO_SUFFIX = re.compile(
    rf"({_SEPARATOR}+(mp4|m4v|mov|mkv|avi|webm|mpe?g))+$"
    rf"|(?<=\d)({_SEPARATOR}+({_CLIP}|t|f|img|image|s|sec))+$",
    re.IGNORECASE,
)
_SURGERY_NAME = re.compile(
    r"((?:patient|case|op|surgery|procedure|subject|video|vid)[ _\-]*\d+)"
    r"(?:[_-](?:0\d{3}|\d{5,}))?",  # a clip's first frame, as in video01_00080
    re.IGNORECASE,
)
_BATCH_NAME = re.compile(r"(task|job|batch|fold|split)[ _\-]*\d+", re.IGNORECASE)
_GENERIC_NAME_PATTERN = re.compile(
    r"(jpeg|raw|rgb|colou?r|left|right)?[ _]?(images?|imgs?|frames?)?|default|annotations?"
    r"|(un)?labell?ed|(train(ing|val)?|val(id(ation)?)?|test(ing)?)(20\d\d|_seg|[ _\-]?set)?",
    re.IGNORECASE,
)


def _remove_clip_suffix(name: str) -> str:
    name = _VIDEO_SUFFIX.sub("", name)
    return match[1] if (match := _SURGERY_NAME.fullmatch(name)) else name


def _get_name_prefixes(paths: Sequence[PurePosixPath]) -> list[str]:
    """Return `162` for `162_5850.jpg`, and nothing for `frame_000025.png` or `liver.png`."""
    stems = [_EXPORT_AFFIX_PATTERN.sub("", path.stem) for path in paths]
    endings = {stem.rpartition("_")[2] for stem in stems}
    if len(endings) == 1 < len(set(stems)) and not endings.pop().isdecimal():
        stems = [stem.rpartition("_")[0] for stem in stems]  # such as _v2 or _1920x1080
    frame_number = _TIME if all(map(_TIME.search, stems)) else _LAST_NUMBER
    matches = (_FRAME_WORD.search(stem) or frame_number.search(stem) for stem in stems)
    prefixes = (
        _remove_clip_suffix(match.string[: match.start()]) if match else "" for match in matches
    )
    return ["" if _GENERIC_NAME_PATTERN.fullmatch(prefix) else prefix for prefix in prefixes]


def get_directory_id(path: PurePosixPath) -> str:
    """Return the outermost directory that is named like a surgery, or else the innermost one."""
    names = [
        _remove_clip_suffix(name)
        for name in path.parent.parts
        if not _GENERIC_NAME_PATTERN.fullmatch(name)
    ]
    if surgery := next(filter(_SURGERY_NAME.fullmatch, names), None):
        return surgery
    while len(names) > 1 and (
        re.match(rf"{re.escape(names[-2])}{_SEPARATOR}", names[-1])
        or (re.fullmatch(rf"{_CLIP}|cam(era)?_?\d*", names[-1]) and re.search(r"\d", names[-2]))
    ):
        names.pop()
    return names[-1] if names else ""


def _should_use_directory_id(prefix: str, directory_id: str, is_constant: bool) -> bool:
    """Return true for `op1/liver_1.png` and `case1/GH02_1.png`, but not `liver/op1_1.png`."""
    if _BATCH_NAME.fullmatch(directory_id) or _SURGERY_NAME.fullmatch(prefix):
        return bool(_SURGERY_NAME.fullmatch(directory_id))
    has_digits = [bool(re.search(r"\d", text)) for text in (prefix, directory_id)]
    return is_constant or has_digits == [False, True] or bool(_SURGERY_NAME.fullmatch(directory_id))


def _apply_pattern(paths: Sequence[PurePosixPath], pattern: str) -> list[str]:
    setting = format_setting(PATTERN_KEY, pattern)
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(
            f"{setting} is not a regular expression: {error}.", key=PATTERN_KEY
        ) from None
    if not compiled.groups:
        raise UserError(
            f"{setting} has no group. Put the surgery id in parentheses.", key=PATTERN_KEY
        )
    surgery_ids = []
    for path in paths:
        matches = map(compiled.search, (path.stem, path.name, path.as_posix()))
        surgery_ids.append(next((match[1] for match in matches if match and match[1]), ""))
    unmatched_paths = [
        path for path, surgery_id in zip(paths, surgery_ids, strict=True) if not surgery_id
    ]
    if unmatched_paths:
        raise UserError(
            f"{setting} must match every image, but finds no surgery id in "
            f"{format_truncated_list(unmatched_paths, 3)}.",
            key=PATTERN_KEY,
        )
    return surgery_ids


def _check_grouping(paths: Sequence[PurePosixPath], surgery_ids: Sequence[str]) -> None:
    counts = Counter(surgery_ids)
    singleton_paths = [
        path for path, surgery_id in zip(paths, surgery_ids, strict=True) if counts[surgery_id] == 1
    ]
    if len(singleton_paths) > max(2, len(paths) / 2):
        example = format_setting(PATTERN_KEY, shlex.quote(r"(op\d+)_"))
        independent = format_setting(PATTERN_KEY, shlex.quote(INDEPENDENT_PATTERN))
        raise UserError(
            f"The names of {len(singleton_paths)} of {len(paths)} images, such as "
            f"{format_truncated_list(singleton_paths, 3)}, do not show which surgery they are "
            "from, so a split could leak. Set data.surgery_pattern to a regular expression whose "
            "first group is the surgery id, as in "
            f"{example}; or {independent} if no two images are from one surgery.",
            key=PATTERN_KEY,
        )


def assign_surgery_ids(
    default_ids: Mapping[str, str], pattern: str | None, is_checked: bool = True
) -> dict[str, str]:
    """Assign a surgery id to each image.

    Without a `pattern`, the id is the file name before its frame number, or else the directory.

    Args:
        default_ids: For each image's relative POSIX path, its id if neither of those gives one.
        pattern: A regular expression whose first group is the id in a file name or path.
        is_checked: Whether to reject names that put most images in single-image surgeries.

    Returns:
        The surgery id for each path.
    """
    paths = list(map(PurePosixPath, default_ids))
    if pattern is not None:
        log_detection("Surgeries", PATTERN_GROUPING_MESSAGE)
        return dict(zip(default_ids, _apply_pattern(paths, pattern), strict=True))
    prefixes = _get_name_prefixes(paths)
    directory_ids = list(map(get_directory_id, paths))
    has_directories = len(set(directory_ids)) > 1
    is_constant = len(set(prefixes)) == 1  # such as a camera's name
    surgery_ids = []
    for prefix, directory_id, default_id in zip(
        prefixes, directory_ids, default_ids.values(), strict=True
    ):
        is_uninformative = has_directories and _should_use_directory_id(
            prefix, directory_id, is_constant
        )
        candidates = {
            "from each image's name, without its frame number": "" if is_uninformative else prefix,
            "from the images' directories": directory_id,
            "one for all images whose name shows none (see data.surgery_pattern)": default_id,
        }
        method = next(method for method, surgery_id in candidates.items() if surgery_id)
        log_detection("Surgeries", method)
        surgery_ids.append(candidates[method])
    if is_checked:
        _check_grouping(paths, surgery_ids)
    return dict(zip(default_ids, surgery_ids, strict=True))


def read_surgery_ids(table: Table, pattern: str | None) -> list[str]:
    """Read each row's surgery id from the column `surgery`, or else by `pattern` from `frame`."""
    if "surgery" in table:
        return normalize_to_first_spelling(table.text("surgery"))
    frames = [cell.replace("\\", "/") for cell in table.text("frame")]
    surgery_ids = assign_surgery_ids(dict.fromkeys(frames, ""), pattern)
    return [surgery_ids[frame] for frame in frames]
