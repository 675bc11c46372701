"""`lapsight rank`: the frames on which a run's folds disagree most, for annotation."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.errors import UserError
from ..core.files import write_csv_rows, write_directory_atomically
from ..core.manifest import SavedModel
from ..processing.black_borders import FULL_FRAME, detect_crop_box
from ..sources.deduplication.provenance import TrainingProvenance
from ..sources.io.images import is_blank, resize_frame
from ..sources.io.perceptual_hash import compute_thumbnail, decode_thumbnails, is_same_scene
from .anatomy import AnatomyPredictor
from .candidate_frames import CandidateFrame, CandidateFrames
from .runtimes import Runtime

RANKING_FILE = "ranking.csv"


class _ScoredFrame(NamedTuple):
    file_name: str
    thumbnail: np.ndarray
    disagreements: np.ndarray
    """For each class, from 0 to 1."""


def compute_disagreements(masks: np.ndarray) -> np.ndarray:
    """Compute each class's disagreement among the boolean `masks` [members, classes, h, w].

    It is 1 minus the Dice that is pooled over all pairs of members. So a small structure weighs as
    much as a large one, and a class that no member predicts has 0.
    """
    votes, member_count = masks.sum(0), len(masks)
    differing_pairs = (votes * (member_count - votes)).sum((1, 2))
    return differing_pairs / np.maximum(1, (member_count - 1) * votes.sum((1, 2)))


def _iter_distinct_frames(
    frames: Sequence[_ScoredFrame], known_thumbnails: np.ndarray
) -> Iterator[_ScoredFrame]:
    """Yield `frames` in descending disagreement, unless one resembles a known or earlier one."""
    for frame in sorted(frames, key=lambda frame: -frame.disagreements.mean()):
        if not is_same_scene(frame.thumbnail, known_thumbnails):
            known_thumbnails = np.vstack([known_thumbnails, frame.thumbnail])
            yield frame


def rank_frames(
    model: SavedModel,
    provenance: TrainingProvenance,
    runtime: Runtime,
    frames: CandidateFrames,
    count: int,
    output_directory: Path,
) -> int:
    """Write `ranking.csv` and `images/` with up to `count` frames, and return their number.

    Args:
        model: The ensemble of a segmentation run's folds.
        provenance: What it has seen. Near-duplicates of those images are left out.
        runtime: The device and precision.
        frames: The candidates.
        count: The maximum number of frames.
        output_directory: Must be absent or empty.
    """
    manifest = model.manifest
    if not model.members:
        raise UserError(
            "Ranking needs an anatomy run with two or more folds, whose masks it compares. Train "
            "one with split.folds=4."
        )
    predictors = [AnatomyPredictor(member, runtime) for member in model.members]

    def score_frame(frame: CandidateFrame) -> _ScoredFrame | None:
        pixels = frame.read_pixels()
        if is_blank(pixels):
            return None
        crop_box = detect_crop_box(pixels) if manifest.crop else FULL_FRAME
        image = resize_frame(crop_box.crop_frame(pixels), manifest.size)
        logits = [predictor.raw_logits([image])[0] for predictor in predictors]
        masks = np.stack([manifest.masks.postprocess_logits(each) > 0 for each in logits])
        thumbnail = np.frombuffer(compute_thumbnail(pixels), np.uint8)
        return _ScoredFrame(frame.file_name, thumbnail, compute_disagreements(masks))

    scored = list(filter(None, frames.map_frames("Ranking", score_frame)))
    known = [decode_thumbnails(surgery.thumbnails) for surgery in provenance.surgeries]
    distinct = _iter_distinct_frames(scored, np.vstack([decode_thumbnails(""), *known]))
    rows = [
        {"rank": rank, "frame": frame.file_name, "disagreement": frame.disagreements.mean()}
        | {
            f"disagreement/{n}": v
            for n, v in zip(manifest.classes, frame.disagreements, strict=True)
        }
        for rank, frame in enumerate(islice(distinct, count), 1)
    ]
    with write_directory_atomically(output_directory) as directory:
        write_csv_rows(directory / RANKING_FILE, rows)
        for frame in frames.select_frames({row["frame"] for row in rows}):
            frame.save(directory / "images")
    return len(rows)
