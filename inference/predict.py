"""`lapsight predict`: inference on videos, images, feature files or a live source."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..core.concurrency import map_with_progress
from ..core.errors import Problems, RunError, UserError
from ..core.files import to_json, write_bytes, write_csv_rows
from ..core.progress import Progress
from ..reports.overlay import draw_masks
from ..sources.io.feature_files import FEATURE_SUFFIXES, read_features
from ..sources.io.images import encode_jpeg, read_rgb
from ..sources.io.name_lookup import IMAGE_SUFFIXES, VIDEO_SUFFIXES, to_class_directory_name
from ..sources.io.tables import read_table
from ..sources.video.color_conversion import get_display_pixel_aspect_ratio
from ..sources.video.frame_sources import FileFrameSource, LiveFrameSource, TimestampedFrame
from .anatomy_rows import AnatomyRowBuilder
from .covariate_arguments import CovariateArguments
from .frame_pipeline import FrameProcessor, create_yuv_canvas
from .inputs import find_input_files
from .multi_gpu import VideoDistributor
from .output_guard import check_outputs_absent, check_outside_input, guard_outputs
from .outputs import (
    OverlayVideoWriter,
    Row,
    open_phase_segment_csv,
    open_streaming_csv,
    write_masks,
)
from .predictor_set import PredictorSet
from .smoothing import DEFAULT_SMOOTHING_S

logger = logging.getLogger(__name__)

LIVE_SOURCE_NAME = "live"
IMAGE_LABELS_FILE = "images.labels.csv"


def is_live_source(source: str) -> bool:
    return "://" in source or Path(source).is_fifo() or Path(source).is_char_device()


def iter_frames_at_1fps(file: Path, title: str) -> Iterator[np.ndarray]:
    """Yield the RGB frame of each second of the video `file`, with progress under `title`."""
    source = FileFrameSource(file, every_frame=False)
    with Progress(title, len(source), "frames") as progress:
        for source_frame in progress.track_items(source):
            yield from source_frame.frames_by_second.values()


@dataclass(frozen=True)
class PredictionJob:
    """The predictors and output options of one `predict` command."""

    output_directory: Path
    predictors: PredictorSet
    save_overlay: bool = False
    save_masks: bool = False
    overwrite: bool = False
    covariate_arguments: CovariateArguments = CovariateArguments()  # noqa: RUF009
    use_exact_resize: bool = False
    """Whether a video's frames are resized exactly as in training."""
    smoothing_s: float = DEFAULT_SMOOTHING_S
    model_paths: Sequence[str] = ()
    """Identifies the command, which may replace what its own failed attempt wrote."""
    publish_frame: Callable[[av.VideoFrame], None] | None = None
    """Receives each frame of the overlay."""

    @staticmethod
    def load(load_predictors: Callable[[], PredictorSet], **options: Any) -> PredictionJob:
        """Create a job from arguments that can be pickled. `options` are its other fields."""
        return PredictionJob(predictors=load_predictors(), **options)

    @cached_property
    def _row_builder(self) -> AnatomyRowBuilder:
        return AnatomyRowBuilder(self.predictors.anatomy and self.predictors.anatomy.runtime)

    def run(self, source: str, timeout_s: float, distributor: VideoDistributor) -> None:
        """Predict `source` and write the outputs. Per-file errors are raised together at the end.

        Args:
            source: A file, a directory, or the URL, pipe or device of a live source.
            timeout_s: Maximum time to wait for data from a live source.
            distributor: Divides a directory's videos among GPUs.
        """
        path = Path(source)
        if self.predictors.takes_features:
            return self._predict_feature_files(path)
        every_frame = self.save_overlay or self.predictors.anatomy is not None
        if is_live_source(source):
            self.predictors.require_online()
            # A live source cannot be replayed, so even a failed attempt's outputs are protected.
            if not self.overwrite:
                check_outputs_absent(self._list_output_paths(LIVE_SOURCE_NAME, is_image=False))
            covariates = self._resolve_covariates([LIVE_SOURCE_NAME])
            self.predictors.reset(covariates[LIVE_SOURCE_NAME])
            frame_source = LiveFrameSource(source, every_frame, timeout_s)
            try:
                self._predict_and_write_frames(LIVE_SOURCE_NAME, frame_source)
                logger.info("The live source ended. The rows so far are saved.")
            except OSError as error:
                raise RunError(
                    f"{error}. The rows so far are saved in {self.output_directory}. "
                    "Restart with another --out."
                ) from None
            finally:
                logger.warning(f"{frame_source.dropped_frame_count} late frames were dropped.")
            return
        files = self._find_inputs(path)
        images = {
            name: file for name, file in files.items() if file.suffix.lower() in IMAGE_SUFFIXES
        }
        videos = {name: file for name, file in files.items() if name not in images}
        covariates = self._resolve_covariates(videos)
        calls = [
            (name, file, f"{name} (video {number} of {len(videos)})", every_frame, covariates[name])
            for number, (name, file) in enumerate(videos.items(), start=1)
        ]
        with self._guard_outputs(path, videos, images), Problems() as errors:
            with self._row_builder:
                distributor.process_videos(self._predict_video_file, calls, errors)
            rows = map_with_progress(
                "Predicting", "images", self._predict_image, list(images.items()), errors
            )
            if label_rows := list(filter(None, rows)):
                write_csv_rows(self.output_directory / IMAGE_LABELS_FILE, label_rows)

    def _resolve_covariates(self, names: Collection[str]) -> dict[str, dict[str, object]]:
        predictor = self.predictors.covariate_predictor
        return self.covariate_arguments.resolve_per_surgery(predictor, names)

    def _predict_video_file(
        self, name: str, file: Path, title: str, every_frame: bool, covariates: dict[str, object]
    ) -> None:
        """Predict one video. A non-causal model needs a separate pass before any output."""
        self.predictors.reset(covariates)
        offline_rows = self.predictors.predict_offline(partial(iter_frames_at_1fps, file, title))
        if offline_rows and not every_frame:
            return self._predict_and_write_frames(name, (), offline_rows)
        frame_source = FileFrameSource(file, every_frame)
        with Progress(title, len(frame_source), "frames") as progress:
            self._predict_and_write_frames(name, progress.track_items(frame_source), offline_rows)

    def _find_inputs(self, path: Path) -> dict[str, Path]:
        check_outside_input(self.output_directory, path)
        if self.predictors.takes_features:
            return find_input_files(path, FEATURE_SUFFIXES, "feature files, which this model needs")
        if self.predictors.anatomy or self.predictors.classifier:
            return find_input_files(path, VIDEO_SUFFIXES | IMAGE_SUFFIXES, "videos or images")
        return find_input_files(path, VIDEO_SUFFIXES, "videos, which this model needs")

    def _predict_feature_files(self, path: Path) -> None:
        if self.save_overlay or self.predictors.anatomy:
            raise UserError("A model with inputs='features' has no frames for --overlay or --also.")
        files = self._find_inputs(path)
        covariates = self._resolve_covariates(files)
        with self._guard_outputs(path, files), Problems() as errors:
            for name, file in files.items():
                with errors.collect():
                    rows = read_features(file)
                    self.predictors.reset(covariates[name])
                    try:
                        results = self.predictors.predict_features(rows)
                    except UserError as error:
                        raise UserError(f"{file}: {error}") from None
                    self._predict_and_write_frames(name, (), results)

    def _list_output_paths(self, name: str, is_image: bool) -> list[Path]:
        """List the output files and mask directories of the input `name`."""
        classes = (
            list(map(to_class_directory_name, self.predictors.anatomy.manifest.classes))
            if self.predictors.anatomy
            else []
        )
        if is_image:
            names = [f"{structure}/{name}.png" for structure in classes]
            if self.save_overlay:
                names.append(f"{name}.overlay.jpg")
        else:
            names = []
            if self.predictors.per_second:
                names += [f"{name}.csv", f"{name}.segments.csv"]
            if classes:
                names.append(f"{name}.anatomy.csv")
            if self.save_masks:
                names += [f"{structure}/{name}" for structure in classes]
            if self.save_overlay:
                names.append(f"{name}.overlay.mp4")
        return [self.output_directory / relative_path for relative_path in names]

    def _guard_outputs(
        self, source: Path, videos: Iterable[str], images: Iterable[str] = ()
    ) -> AbstractContextManager[None]:
        paths = [path for name in videos for path in self._list_output_paths(name, is_image=False)]
        paths += [path for name in images for path in self._list_output_paths(name, is_image=True)]
        if images and self.predictors.classifier:
            paths.append(self.output_directory / IMAGE_LABELS_FILE)
        command = [str(source.resolve()), self.model_paths, *self.predictors.describe()]
        return guard_outputs(self.output_directory, paths, self.overwrite, command)

    def _remove_video_outputs(self, name: str) -> None:
        """Remove the outputs to be replaced, and the masks and overlay derived from them."""
        replaced = [path for path in self._list_output_paths(name, is_image=False) if path.exists()]
        if not replaced:
            return
        classes = set(self.predictors.anatomy.manifest.classes if self.predictors.anatomy else ())
        table = self.output_directory / f"{name}.anatomy.csv"
        if table in replaced:
            with Problems().collect():  # An earlier model may have had other classes.
                classes.update(read_table(table, ["structure"]).text("structure"))
        for structure in classes:
            directory = self.output_directory / to_class_directory_name(structure) / name
            for mask in directory.glob(f"{'[0-9]' * 6}*.png"):
                mask.unlink()
            with suppress(OSError):
                directory.rmdir()
                directory.parent.rmdir()
        for path in (*replaced, self.output_directory / f"{name}.overlay.mp4"):
            if path.is_file():
                path.unlink()

    def _predict_image(self, named_path: tuple[str, Path]) -> Row | None:
        """Write an image's masks and overlay, and return its row of labels, if there is one."""
        anatomy, classifier = self.predictors.anatomy, self.predictors.classifier
        name, file = named_path
        frame = read_rgb(file)
        if any(path.exists() for path in self._list_output_paths(name, is_image=True)):
            # An existing overlay shows the masks that are about to be replaced.
            (self.output_directory / f"{name}.overlay.jpg").unlink(missing_ok=True)
        if result := anatomy and anatomy.push(frame):
            write_masks(self.output_directory, name, result)
        labels = classifier.predict_image(frame) if classifier else {}
        if self.save_overlay:
            caption = classifier.format_caption(labels) if classifier else []
            masks = result.masks if result else {}
            overlay_image = np.asarray(draw_masks(frame, masks, caption=caption))
            write_bytes(
                self.output_directory / f"{name}.overlay.jpg",
                encode_jpeg(overlay_image),
                is_private=True,
            )
        return {"frame": name} | labels if labels else None

    def _predict_and_write_frames(
        self,
        name: str,
        source_frames: Iterable[TimestampedFrame],
        offline_rows: Sequence[Row] = (),
    ) -> None:
        """Write the outputs of the video `name`.

        Args:
            name: Stem of the output files.
            source_frames: Frames to process.
            offline_rows: One row per second, if the per-second models have already run.
        """
        source_frames = iter(source_frames)
        # Read the first frame now, so that an unreadable source fails before outputs are removed.
        source_frames = chain(list(islice(source_frames, 1)), source_frames)
        self._remove_video_outputs(name)
        with ExitStack() as stack:
            append_second_row = stack.enter_context(
                open_streaming_csv(self.output_directory / f"{name}.csv")
            )
            add_to_segments = stack.enter_context(
                open_phase_segment_csv(self.output_directory / f"{name}.segments.csv")
            )
            append_anatomy_rows = stack.enter_context(
                open_streaming_csv(self.output_directory / f"{name}.anatomy.csv")
            )
            overlay = stack.enter_context(
                closing(OverlayVideoWriter(self.output_directory / f"{name}.overlay.mp4"))
            )

            def write_rows(rows: Sequence[Row]) -> None:
                for row in rows:
                    append_second_row(row)
                    add_to_segments(row)
                    print(json.dumps(to_json({"video": name} | row)), flush=True)

            write_rows(offline_rows)
            latest_row = None
            mask_directory = self.output_directory if self.save_masks else None
            processor = FrameProcessor(
                name,
                self.predictors.anatomy,
                self.save_overlay,
                mask_directory,
                self.use_exact_resize,
                self.smoothing_s,
                self._row_builder,
            )
            for processed in processor.process_frames(source_frames):
                for second, frame in processed.source_frame.frames_by_second.items():
                    if offline_rows:
                        latest_row = offline_rows[min(second, len(offline_rows) - 1)]
                    elif rows := self.predictors.advance(frame, second):
                        write_rows(rows)
                        latest_row = rows[-1]
                append_anatomy_rows(*processed.anatomy_rows)
                if processed.overlay_frame and processed.source_frame.frame:
                    if latest_row and (lines := self.predictors.format_caption(latest_row)):
                        create_yuv_canvas(processed.overlay_frame).draw_caption(lines)
                    aspect_ratio = get_display_pixel_aspect_ratio(
                        processed.source_frame.frame, processed.source_frame.sample_aspect_ratio
                    )
                    overlay.write_frame(
                        processed.overlay_frame, processed.source_frame.time_s, aspect_ratio
                    )
                    if self.publish_frame:
                        self.publish_frame(processed.overlay_frame)
