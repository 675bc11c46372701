"""The `cataract101` format: three tables, with one annotation row per phase start."""

from pathlib import Path

import numpy as np

from ...core.errors import Problems
from ...core.limits import MAX_SURGERY_DURATION_S
from ...core.records import Surgery, SurgeryDataset
from ...processing.timelines import UNLABELLED
from ..base import Request, SurgeryFormat
from ..io.name_lookup import NameMatcher
from ..io.tables import find_table, mark_repeated_rows, read_table
from ..io.unrecognized_files import find_videos
from .recordings import find_video_directory, match_full_video, measure_video_durations_s


class Cataract101(SurgeryFormat):
    """Cataract-101 in its original layout."""

    title = "Cataract-101"
    layout = "`annotations.csv`, `phases.csv` and `videos.csv`"
    met_real_files = "yes"

    @classmethod
    def detect(cls, root: Path) -> bool:
        return all(find_table(root, stem).exists() for stem in ("annotations", "videos"))

    def read(self, request: Request, problems: Problems) -> SurgeryDataset:
        root = request.root
        phase_table = read_table(find_table(root, "phases"), ["Phase", "Meaning"])
        video_table = read_table(find_table(root, "videos"), ["VideoID", "Frames", "FPS"])
        annotations = read_table(find_table(root, "annotations"), ["VideoID", "FrameNo", "Phase"])
        phase_names_by_id = dict(
            sorted(
                zip(
                    phase_table.integers("Phase").tolist(), phase_table.text("Meaning"), strict=True
                )
            )
        )
        video_ids = video_table.integers("VideoID")
        frame_rates = video_table.numbers("FPS")
        frame_counts = video_table.integers("Frames")
        video_table.refuse(
            (frame_rates <= 0)
            | (frame_counts < frame_rates)
            | (frame_counts > frame_rates * MAX_SURGERY_DURATION_S),
            f"Frames / FPS must be in 1 to {MAX_SURGERY_DURATION_S} s.",
        )
        video_table.refuse(mark_repeated_rows(video_ids), "this VideoID has two rows. Remove one.")
        row_video_ids, start_frames, phase_ids = (
            annotations.integers(name) for name in ("VideoID", "FrameNo", "Phase")
        )
        with problems.collect():
            annotations.refuse(
                ~np.isin(phase_ids, list(phase_names_by_id)),
                f"unknown phase. Add it to {phase_table.path}.",
            )
        with problems.collect():
            annotations.refuse(
                ~np.isin(row_video_ids, video_ids),
                f"unknown VideoID. Add it to {video_table.path}.",
            )
        videos = find_videos(find_video_directory(root), problems) if request.pictures else {}
        if request.pictures and not videos:
            problems.add(f"{root / 'videos'}: no such video directory. Add it, or use rsd-labels.")
        matcher = NameMatcher(f"case_{video_id}" for video_id in video_ids)
        for name, path in videos.items():
            if not matcher.match_name(name):
                problems.add(
                    f"{path}: has no row in {video_table.path}. Add one, or move the video."
                )
        video_durations_s = (
            measure_video_durations_s(videos.values(), request, problems) if videos else {}
        )
        surgeries = {}
        for video_id, frame_count, fps in zip(video_ids, frame_counts, frame_rates, strict=True):
            with problems.collect():
                name = f"case_{video_id}"
                is_video_row = row_video_ids == video_id
                annotations.refuse(
                    is_video_row & (start_frames > frame_count),
                    f"FrameNo is past the end of {name} ({frame_count} frames).",
                )
                order = np.argsort(start_frames[is_video_row], kind="stable")
                phase_indices = np.append(
                    UNLABELLED,
                    np.searchsorted(list(phase_names_by_id), phase_ids[is_video_row][order]),
                )
                sampled_frames = np.arange(int(frame_count / fps)) * fps
                labels = phase_indices[
                    np.searchsorted(start_frames[is_video_row][order], sampled_frames, side="right")
                ]
                parts = (
                    match_full_video(
                        name, videos, video_durations_s, len(sampled_frames), video_table.path
                    )
                    if videos
                    else ()
                )
                surgeries[name] = Surgery(name, labels, parts=parts)
        names = tuple(phase_names_by_id.values())
        return SurgeryDataset(
            surgeries, names, ordered=True, ids=phase_names_by_id, facts_file=video_table.path
        )
