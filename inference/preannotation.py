"""`predict --format`: a data set of images and predicted masks, for an annotation tool."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import UserError
from ..core.files import write_csv, write_directory_atomically
from ..core.manifest import SavedModel
from ..sources.io.surgery_ids import assign_surgery_ids
from .anatomy import AnatomyPredictor
from .annotation_files import ANNOTATION_WRITERS, LabelMapWriter
from .candidate_frames import CandidateFrame, CandidateFrames
from .runtimes import Runtime

logger = logging.getLogger(__name__)

UNKNOWN_SURGERY = "/"
"""No file or directory has this name."""


class _EncodedFrame(NamedTuple):
    file_name: str
    video: str | None
    has_mask: bool
    annotations: Any


def _find_surgery_ids(videos: Mapping[str, str | None]) -> list[str] | None:
    """Return the surgery of each file name in `videos`, or None if the names do not show it."""
    default_ids = {name: video or UNKNOWN_SURGERY for name, video in videos.items()}
    try:
        surgery_ids = list(assign_surgery_ids(default_ids, None).values())
    except UserError:
        return None
    return None if UNKNOWN_SURGERY in surgery_ids else surgery_ids


def write_preannotations(
    model: SavedModel,
    runtime: Runtime,
    frames: CandidateFrames,
    output_directory: Path,
    format_name: str,
    uses_polygons: bool,
) -> None:
    """Write `frames` into `images/`, their masks in `format_name`, and `frames.csv`.

    Args:
        model: The segmentation model.
        runtime: Its device and precision.
        frames: The images and video frames to segment.
        output_directory: Must be absent or empty. Nothing is written if a frame fails.
        format_name: A key of `ANNOTATION_WRITERS`.
        uses_polygons: Whether COCO and CVAT get polygons instead of run lengths.
    """
    predictor, classes = AnatomyPredictor(model, runtime), model.manifest.classes
    with write_directory_atomically(output_directory) as directory:
        writer = ANNOTATION_WRITERS[format_name](directory, classes, uses_polygons)

        def process_frame(frame: CandidateFrame) -> _EncodedFrame:
            masks = predictor.push(frame.read_pixels()).masks
            frame.save(directory / "images")
            has_mask = any(mask.any() for mask in masks.values())
            encoded = writer.encode_image(frame.file_name, masks)
            return _EncodedFrame(frame.file_name, frame.video, has_mask, encoded)

        results = frames.map_frames("Predicting", process_frame)
        writer.save([result.annotations for result in results])
        videos = {result.file_name: result.video for result in results}
        # A list makes an image without a mask a negative, and not an unreviewed one. An empty cell
        # also covers any class that the annotator adds.
        annotated = ["" if result.has_mask else "|".join(classes) for result in results]
        table = {"frame": list(videos), "annotated": annotated}
        if surgery_ids := _find_surgery_ids(videos):
            write_csv(directory / "frames.csv", table | {"surgery": surgery_ids})
            return
        logger.warning("The images' names show no surgery. To train, set data.surgery_pattern.")
        if isinstance(writer, LabelMapWriter):
            write_csv(directory / "frames.csv", table)
