"""The `cholec80` format: a phase file for each video, with videos, frames or neither."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError
from ...core.limits import LENGTH_TOLERANCE_S
from ...core.records import Surgery, SurgeryDataset
from ..base import Request, SurgeryFormat
from ..io.images import read_rgb, resize_frame
from ..io.name_lookup import (
    IMAGE_SUFFIXES,
    TABLE_SUFFIXES,
    VIDEO_SUFFIXES,
    NameMatcher,
    find_path_ignoring_case,
    list_files,
    list_subdirectories,
    map_names_to_paths,
)
from ..io.read_log import log_detection
from ..io.tables import Table, read_table
from ..io.unrecognized_files import find_label_file_candidates, find_videos
from ..splits.published import build_numbered_splits
from .phase_files import (
    DEFAULT_LABEL_FPS,
    find_label_tables,
    find_matching_fps,
    infer_table_fps,
    parse_phase_column,
    parse_surgery_name,
    read_phase_table,
    select_row_per_second,
)
from .recordings import find_video_directory, match_full_video, measure_video_durations_s

PHASES = (
    "Preparation",
    "CalotTriangleDissection",
    "ClippingCutting",
    "GallbladderDissection",
    "GallbladderPackaging",
    "CleaningCoagulation",
    "GallbladderRetraction",
)
M2CAI16_PHASES = ("TrocarPlacement", *PHASES)
RELAXED_PROTOCOL_PHASE_SETS = (PHASES, M2CAI16_PHASES)
"""Phase lists of the data sets for which the legacy relaxed protocol is defined."""
TOOLS = ("Grasper", "Bipolar", "Hook", "Scissors", "Clipper", "Irrigator", "SpecimenBag")
TOOL_DIRECTORY = "tool_annotations"
ANTICIPATED_TOOLS = ("Bipolar", "Scissors", "Clipper", "Irrigator", "SpecimenBag")
"""The tools of the anticipation benchmark. The other two are present most of the time."""
PHASE_IDS = dict(enumerate(PHASES))
_TEST_20 = (7, 8, 11, 14, 19, 23, 26, 27, 28, 30, 33, 35, 40, 54, 57, 59, 63, 65, 67, 68)
PUBLISHED_SPLITS = {
    "40-40": {"train": range(1, 41), "test": range(41, 81)},
    "32-8-40": {"train": range(1, 33), "val": range(33, 41), "test": range(41, 81)},
    "40-8-32": {"train": range(1, 41), "val": range(41, 49), "test": range(49, 81)},
    "60-20": {"train": set(range(1, 81)) - set(_TEST_20), "test": _TEST_20},
}


def _infer_label_fps(table: Table, video: Path | None) -> float:
    """Choose 25 fps, the video's frame rate or 1 fps, whichever matches the video's duration."""
    if video is None or "frame" not in table:
        return infer_table_fps(table)
    from ..video.containers import get_frame_rate, open_video, read_duration_s

    with Problems().collect(), open_video(video) as (_, stream):
        if fps := find_matching_fps(
            table, read_duration_s(video), (DEFAULT_LABEL_FPS, get_frame_rate(stream), 1)
        ):
            return fps
    # A corrupt video or a duration mismatch is reported later, if frames are required.
    return infer_table_fps(table)


def _read_tools(path: Path, fps: float, duration_s: int) -> tuple[tuple[str, ...], np.ndarray]:
    table = read_table(path, ["frame"], TOOLS)
    tools = tuple(tool for tool in TOOLS if tool in table)
    tools = tools or tuple(sorted(set(table.columns) - {"frame"}))
    if not tools:
        raise UserError(f"{path}: no tool columns. Add them, or remove the file.")
    presence = np.stack([table.integers(tool) for tool in tools], axis=1)
    table.refuse(((presence != 0) & (presence != 1)).any(1), "a tool is neither 0 nor 1.")
    rows = select_row_per_second(table, fps)
    if abs(len(rows) - duration_s) > LENGTH_TOLERANCE_S:
        raise UserError(
            f"{path} lasts {len(rows)} s, but its phase file {duration_s} s. Check that both "
            "belong to this video."
        )
    return tools, presence[rows[np.minimum(np.arange(duration_s), len(rows) - 1)]].astype(np.uint8)


def _is_first_frame_duplicated(images: dict[int, Path]) -> bool:
    """Return whether frames 1 and 2 differ no more than frames 2 and 3 do."""
    first, second, third = (
        resize_frame(read_rgb(images[key]), [32, 32]).astype(int) for key in sorted(images)[:3]
    )
    return bool(np.abs(first - second).mean() <= np.abs(second - third).mean())


def _index_frame_files(directory: Path, label_file: Path, duration_s: int) -> dict[int, Path]:
    """Map seconds to frame files. File N is second N - 1, or second N if there is a file 0."""
    paths = list_files(directory, IMAGE_SUFFIXES)
    matches = [re.search(r"\d+$", path.stem) for path in paths]
    if not paths or None in matches:
        reason = f"{paths[matches.index(None)].name} has no number" if paths else "no images"
        raise UserError(f"{directory}: {reason}. Name frames like {directory.name}_000001.png.")
    paths_by_number = map_names_to_paths(paths, (str(int(match[0])) for match in matches if match))
    first_number = 0 if "0" in paths_by_number else 1
    images = {int(number) - first_number: path for number, path in paths_by_number.items()}
    if len(images) - duration_s in (2, 3) and _is_first_frame_duplicated(images):
        raise UserError(
            f"{directory}: has {len(images)} frames for {duration_s} s, and the first two are "
            "duplicates. `ffmpeg -r 1` writes second 0 twice. Give the videos, or extract with "
            "`-vf fps=1:round=up`."
        )
    if max(images) >= duration_s + LENGTH_TOLERANCE_S:
        raise UserError(
            f"{images[max(images)]} is past the end of {label_file} ({duration_s} s). Check that "
            "frames are numbered at 1 fps and that the labels belong to this video."
        )
    return {second: path for second, path in images.items() if second < duration_s}


def _find_colocated_phase_files(directory: Path) -> dict[str, Path]:
    """Find the phase files in `directory`, if it also contains videos."""
    paths = list_files(directory, TABLE_SUFFIXES) if list_files(directory, VIDEO_SUFFIXES) else []
    paths = [path for path in paths if path.stem.lower().endswith("-phase")]
    return map_names_to_paths(paths, map(parse_surgery_name, paths))


class Cholec80(SurgeryFormat):
    """Cholec80 in its original layout, or with frame files instead of videos."""

    title = "Cholec80"
    layout = "`phase_annotations/video01-phase.txt`"
    own_split = "by name: `40-40`, `32-8-40`, `40-8-32`, `60-20`"
    met_real_files = "yes"
    signs = ("phase_annotations",)

    @classmethod
    def detect(cls, root: Path) -> bool:
        return super().detect(root) or bool(_find_colocated_phase_files(root))

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        root = request.root
        label_directory = find_path_ignoring_case(root, "phase_annotations")
        colocated_files = {} if label_directory.exists() else _find_colocated_phase_files(root)
        video_errors = problems if request.pictures else Problems()
        videos = find_videos(find_video_directory(root), video_errors) or find_videos(
            label_directory, Problems()
        )
        frame_directory = find_path_ignoring_case(root, "frames")
        tool_directory = find_path_ignoring_case(root, TOOL_DIRECTORY)
        reads_frames = request.pictures and bool(videos or frame_directory.is_dir())
        if request.pictures and not reads_frames:
            problems.add(
                f"{root}: no 'videos' directory with videos and no 'frames' directory. Add one, or "
                "use a recipe that needs labels only (rsd-baselines, rsd-labels)."
            )
        video_durations_s = (
            measure_video_durations_s(videos.values(), request, problems) if reads_frames else {}
        )
        label_files = colocated_files or find_label_tables(label_directory)
        matcher = NameMatcher(label_files)
        for path in () if colocated_files else find_label_file_candidates(label_directory):
            if not matcher.match_name(parse_surgery_name(path)):
                problems.add(
                    f"{path}: unsupported label file type or location. Save it as CSV next to the "
                    "other phase files, or remove it."
                )
        for directory in (
            list_subdirectories(frame_directory)
            if reads_frames and frame_directory.is_dir()
            else ()
        ):
            if directory.name not in label_files and not matcher.match_name(directory.name):
                problems.add(
                    f"{directory}: has no phase file. Add {directory.name}-phase.txt, or move it."
                )
        videos = map_names_to_paths(
            videos.values(), (matcher.match_name(name) or name for name in videos)
        )
        tool_files = (
            find_label_tables(tool_directory)
            if tool_directory.is_dir() and (request.requires_tools or not reads_frames)
            else {}
        )
        for name in videos.keys() - label_files.keys() if reads_frames else ():
            problems.add(
                f"{videos[name]}: has no phase file. Add {name}-phase.txt, or move the video."
            )
        surgeries = {}
        tool_column_sets = set()
        for name, path in label_files.items():
            with problems.collect():
                table = read_phase_table(path)
                fps = request.fps or _infer_label_fps(table, videos.get(name))
                phases = parse_phase_column(table, PHASES, PHASE_IDS)
                log_detection("Rate", f"labels count frames at {fps:g} fps")
                surgery = Surgery(name, phases[select_row_per_second(table, fps)], fps=fps)
                if name in tool_files:
                    tool_names, tools = _read_tools(tool_files[name], fps, surgery.duration_s)
                    tool_column_sets.add(tool_names)
                    surgery = replace(surgery, tools=tools)
                elif tool_files:
                    raise UserError(
                        f"{tool_directory}: has no file for {name}. "
                        "Add it, or remove the directory."
                    )
                if reads_frames and name not in videos and (frame_directory / name).is_dir():
                    surgery = replace(
                        surgery,
                        images=_index_frame_files(frame_directory / name, path, surgery.duration_s),
                    )
                elif reads_frames:
                    parts = match_full_video(
                        name, videos, video_durations_s, surgery.duration_s, path
                    )
                    surgery = replace(surgery, parts=parts)
                surgeries[name] = surgery
        if len(tool_column_sets) > 1:
            problems.add(
                f"{tool_directory}: the files have different tool columns. Make them the same."
            )
        return SurgeryDataset(
            surgeries,
            PHASES,
            ordered=True,
            tools=next(iter(tool_column_sets), ()),
            named_splits=build_numbered_splits(PUBLISHED_SPLITS, surgeries, "video{:02}"),
        )
