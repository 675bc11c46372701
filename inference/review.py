"""`lapsight review`: a page for each video, which plays it beside its predictions."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import av

from ..core.errors import Problems, UserError
from ..core.files import write_file_atomically
from ..core.progress import Progress
from ..reports.review import MaskFrame, ReviewMasks, trace_mask_frame, write_review_page
from ..sources.base import Request
from ..sources.deduplication.fingerprint import SurgeryFingerprint
from ..sources.deduplication.provenance import read_weights_provenance
from ..sources.io.name_lookup import VIDEO_SUFFIXES
from ..sources.video.color_conversion import get_display_pixel_aspect_ratio, to_yuv
from ..sources.video.containers import iter_video_packets, open_video
from ..sources.video.frame_sources import FileFrameSource, TimestampedFrame
from .anatomy import AnatomyPredictor
from .covariate_arguments import CovariateArguments
from .duration import DurationPredictor
from .frame_pipeline import segment_frames
from .inputs import find_input_files
from .output_guard import check_outside_input, guard_outputs
from .outputs import OverlayVideoWriter, Row
from .predict import iter_frames_at_1fps
from .predictor_set import PredictorSet
from .review_tracks import LabelFinder, build_tracks

VIDEO_SUFFIX = ".review.mp4"
MASK_HEIGHT_PX = 270


def _is_playable(source: FileFrameSource) -> bool:
    """Return whether a browser plays the video's packets, with the times that predictions have."""
    with open_video(source.path) as (container, stream):
        frame = next(container.decode(stream))
        return (
            "mp4" in container.format.name.split(",")
            and (source.packet_index.codec, frame.format.name) == ("h264", "yuv420p")
            and not frame.rotation
            and source.packet_index.times_s.min() == 0
            and source.packet_index.origin_pts is not None
        )


def _write_playable_video(source: FileFrameSource, path: Path, title: str) -> None:
    """Write the video as H.264, without its audio and metadata. It is encoded only if needed."""
    if not _is_playable(source):
        with (
            closing(OverlayVideoWriter(path)) as writer,
            Progress(title, len(source), "frames") as progress,
        ):
            for item in progress.track_items(source):
                assert item.frame is not None
                aspect_ratio = get_display_pixel_aspect_ratio(item.frame, item.sample_aspect_ratio)
                writer.write_frame(to_yuv(item.frame), item.time_s, aspect_ratio)
        return
    origin_pts = source.packet_index.origin_pts or 0
    with (
        open_video(source.path) as (container, stream),
        write_file_atomically(path, is_private=True) as temporary_path,
        av.open(str(temporary_path), "w") as output,
    ):
        output_stream = output.add_stream_from_template(stream)
        for packet in iter_video_packets(container, stream):
            packet.pts, packet.dts = (packet.pts or 0) - origin_pts, (packet.dts or 0) - origin_pts
            packet.stream = output_stream
            output.mux(packet)


def _limit_frame_rate(frames: Iterable[TimestampedFrame], fps: float) -> Iterator[TimestampedFrame]:
    """Yield the first frame of each interval of `1 / fps` seconds."""
    previous_interval = None
    for frame in frames:
        if (interval := int(frame.time_s * fps + 1e-6)) != previous_interval:
            previous_interval = interval
            yield frame


@dataclass(frozen=True)
class ReviewJob:
    """The predictors and the options of one `review` command."""

    predictors: PredictorSet
    output_directory: Path
    truth: Request | None
    """The labels. None looks for them in the data set that contains each video."""
    covariate_arguments: CovariateArguments
    mask_fps: float
    overwrite: bool

    def _predict_rows(self, file: Path, title: str) -> list[Row]:
        predictors, iter_frames = self.predictors, partial(iter_frames_at_1fps, file, title)
        if not predictors.per_second:
            return []
        return predictors.predict_offline(iter_frames) or [
            row for second, f in enumerate(iter_frames()) for row in predictors.advance(f, second)
        ]

    def _predict_masks(
        self, predictor: AnatomyPredictor, source: FileFrameSource, title: str
    ) -> ReviewMasks:
        frames: list[MaskFrame] = []
        with Progress(title, len(source), "frames") as progress:
            sampled = _limit_frame_rate(progress.track_items(source), self.mask_fps)
            for time_s, result in segment_frames(predictor, sampled):
                shape = (
                    MASK_HEIGHT_PX,
                    max(1, MASK_HEIGHT_PX * result.shape[1] // result.shape[0]),
                )
                frames.append(trace_mask_frame(time_s, result.masks_at(shape).values()))
        return ReviewMasks(predictor.manifest.classes, frames)

    @cached_property
    def _seen_surgeries(self) -> list[SurgeryFingerprint]:
        return [
            surgery
            for model in self.predictors.models
            for member in model.members or [model]
            for file in member.files.values()
            for surgery in read_weights_provenance(file).surgeries
        ]

    def _describe_models(self, video: Path) -> list[str]:
        """Name the models, and warn if one has seen a surgery with the id of `video`."""
        predictors = self.predictors
        names = [
            f"{predictor.method} ({'offline' if predictor.is_offline else 'online'})"
            if isinstance(predictor, DurationPredictor)
            else predictor.manifest.task
            for predictor in filter(None, (*predictors.per_second, predictors.anatomy))
        ]
        is_seen = any(
            surgery.id_key == SurgeryFingerprint(video.stem, surgery.generated).id_key
            for surgery in self._seen_surgeries
        )
        warning = "A model was trained or validated on a surgery of this id, so it is not held out."
        return [f"Models: {', '.join(names)}.", *([warning] if is_seen else [])]

    def _review_video(self, name: str, file: Path, labels: LabelFinder) -> Path:
        source = FileFrameSource(file, every_frame=True)
        duration_s = source.packet_index.duration_s
        surgery_labels = labels.find_labels(file, duration_s)
        tracks = build_tracks(self.predictors, self._predict_rows(file, name), surgery_labels)
        anatomy = self.predictors.anatomy
        masks = anatomy and self._predict_masks(anatomy, source, f"{name}: masks")
        page_path, video_path = self._list_output_paths(name)
        _write_playable_video(source, video_path, f"{name}: encoding")
        notes = self._describe_models(file)
        write_review_page(page_path, name, video_path.name, duration_s, tracks, masks, notes)
        return page_path

    def _list_output_paths(self, name: str) -> list[Path]:
        return [self.output_directory / f"{name}{suffix}" for suffix in (".html", VIDEO_SUFFIX)]

    def run(self, source: Path) -> None:
        """Write the page of each video in `source`. Errors are raised together at the end."""
        predictors = self.predictors
        if predictors.takes_features:
            raise UserError("A model with inputs='features' cannot review a video. Use predict.")
        check_outside_input(self.output_directory, source)
        files = find_input_files(source, VIDEO_SUFFIXES, "videos")
        covariates = self.covariate_arguments.resolve_per_surgery(
            predictors.covariate_predictor, files
        )
        labels = LabelFinder(self.truth)
        paths = [path for name in files for path in self._list_output_paths(name)]
        command = ["review", str(source.resolve()), *predictors.describe()]
        with (
            guard_outputs(self.output_directory, paths, self.overwrite, command),
            Problems() as errors,
        ):
            for name, file in files.items():
                with errors.collect():
                    predictors.reset(covariates[name])
                    print(f"Review: {self._review_video(name, file, labels)}")
