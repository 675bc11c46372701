"""The per-frame work of `predict` on a video, batched on a thread pool."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path

import av
import numpy as np

from ..core.concurrency import imap_ordered
from ..processing.black_borders import FULL_FRAME, BlackBorderDetector, CropBox
from ..reports.label_placement import PLACEMENT_MASK_HEIGHT, LabelPlacer, LabelPositions
from ..reports.overlay import Canvas
from ..sources.video.color_conversion import (
    get_display_shape,
    get_plane_views,
    to_rgb,
    to_yuv,
)
from ..sources.video.frame_sources import TimestampedFrame
from .anatomy import AnatomyPredictor, AnatomyResult
from .anatomy_rows import AnatomyRowBuilder, AnatomyRows
from .outputs import write_masks
from .smoothing import Smoother

BORDER_DETECTION_INTERVAL_S = 0.2
"""Border detection converts the frame at full resolution, so it does not run on every frame."""


@dataclass(frozen=True)
class _SegmentedFrame:
    """A frame between segmentation and output."""

    source_frame: TimestampedFrame
    result: AnatomyResult | None = None
    input_image: np.ndarray | None = None
    """The cropped RGB image that was segmented."""
    anatomy_rows: AnatomyRows = field(default_factory=list)
    smoothed_result: AnatomyResult | None = None
    """The result that the overlay draws, with class names at `label_positions`."""
    label_positions: LabelPositions = field(default_factory=dict)


@dataclass(frozen=True)
class ProcessedFrame:
    """A frame with all outputs that do not depend on a duration model."""

    source_frame: TimestampedFrame
    anatomy_rows: AnatomyRows
    overlay_frame: av.VideoFrame | None
    """The frame with its contours drawn, or None without an overlay."""


def create_yuv_canvas(overlay_frame: av.VideoFrame) -> Canvas:
    return Canvas(get_plane_views(overlay_frame), is_yuv=True)


def _attach_crop_boxes(
    source_frames: Iterable[TimestampedFrame], crop: bool
) -> Iterator[tuple[TimestampedFrame, CropBox]]:
    border_detector = BlackBorderDetector(crop)
    next_detection_s = -np.inf
    for source_frame in source_frames:
        if crop and source_frame.frame and source_frame.time_s >= next_detection_s:
            border_detector.update_crop_box(to_rgb(source_frame.frame), source_frame.time_s)
            next_detection_s = source_frame.time_s + BORDER_DETECTION_INTERVAL_S
        yield source_frame, border_detector.crop_box


def _scale_and_crop_frame(
    frame: av.VideoFrame, crop_box: CropBox, size: Sequence[int]
) -> np.ndarray:
    """Scale `frame` in the decoder so that `crop_box` has `size`, then crop it."""
    fractions = crop_box.bottom - crop_box.top, crop_box.right - crop_box.left
    scaled_size = [round(side / fraction) for side, fraction in zip(size, fractions, strict=True)]
    return crop_box.crop_frame(to_rgb(frame, scaled_size))


def _segment_batch(
    predictor: AnatomyPredictor,
    use_exact_resize: bool,
    batch: Sequence[tuple[TimestampedFrame, CropBox]],
) -> list[_SegmentedFrame]:
    def prepare_image(frame: av.VideoFrame, crop_box: CropBox) -> np.ndarray:
        if use_exact_resize:
            return crop_box.crop_frame(to_rgb(frame))
        return _scale_and_crop_frame(frame, crop_box, predictor.manifest.size)

    decoded_frames = [(item, item.frame, crop_box) for item, crop_box in batch if item.frame]
    images = [prepare_image(frame, crop_box) for _, frame, crop_box in decoded_frames]
    return [
        _SegmentedFrame(item, predictor.result(logits, get_display_shape(frame), crop_box), image)
        for (item, frame, crop_box), image, logits in zip(
            decoded_frames, images, predictor.raw_logits(images), strict=True
        )
    ]


def _map_batches(
    process_batch: Callable[[Sequence[tuple[TimestampedFrame, CropBox]]], list[_SegmentedFrame]],
    predictor: AnatomyPredictor,
    source_frames: Iterable[TimestampedFrame],
) -> Iterator[_SegmentedFrame]:
    frames_with_boxes = _attach_crop_boxes(source_frames, predictor.manifest.crop)
    batches = batched(frames_with_boxes, predictor.batch_size, strict=False)
    return chain.from_iterable(imap_ordered(process_batch, batches, predictor.runtime.worker_count))


def segment_frames(
    predictor: AnatomyPredictor, source_frames: Iterable[TimestampedFrame]
) -> Iterator[tuple[float, AnatomyResult]]:
    """Yield the time in seconds and the result of each of `source_frames`."""
    frames = _map_batches(partial(_segment_batch, predictor, False), predictor, source_frames)
    return ((frame.source_frame.time_s, frame.result) for frame in frames if frame.result)


@dataclass(frozen=True)
class FrameProcessor:
    """The segmentation, overlay drawing and mask writing for one video."""

    video_name: str
    anatomy_predictor: AnatomyPredictor | None
    draw_overlay: bool
    mask_directory: Path | None
    use_exact_resize: bool
    """Whether to resize frames as in training instead of with the decoder's faster scaler."""
    smoothing_s: float
    row_builder: AnatomyRowBuilder

    def _segment_and_build_rows(
        self, predictor: AnatomyPredictor, batch: Sequence[tuple[TimestampedFrame, CropBox]]
    ) -> list[_SegmentedFrame]:
        frames = _segment_batch(predictor, self.use_exact_resize, batch)
        rows = self.row_builder.build_rows(
            [(f.source_frame.index, f.source_frame.time_s, f.result) for f in frames if f.result]
        )
        return [replace(f, anatomy_rows=each) for f, each in zip(frames, rows, strict=True)]

    def _smooth_and_position_labels(
        self, frames: Iterable[_SegmentedFrame]
    ) -> Iterator[_SegmentedFrame]:
        """Run the sequential part of the overlay, which depends on previous frames."""
        smoother = Smoother(self.smoothing_s)
        placer = LabelPlacer()
        for segmented in frames:
            assert segmented.result and segmented.input_image is not None
            cropped_result = replace(segmented.result, window=FULL_FRAME)
            smoothed = smoother.push(
                cropped_result, segmented.input_image, segmented.source_frame.time_s
            )
            smoothed = replace(smoothed, window=segmented.result.window)
            height, width = smoothed.shape
            placement_masks = smoothed.masks_at(
                (PLACEMENT_MASK_HEIGHT, max(1, PLACEMENT_MASK_HEIGHT * width // height))
            )
            yield replace(
                segmented,
                smoothed_result=smoothed,
                label_positions=placer.update_positions(placement_masks),
            )

    def _postprocess_frame(self, segmented: _SegmentedFrame) -> ProcessedFrame:
        source_frame = segmented.source_frame
        result = segmented.result
        overlay_frame = (
            to_yuv(source_frame.frame) if self.draw_overlay and source_frame.frame else None
        )
        if segmented.smoothed_result and overlay_frame:
            canvas = create_yuv_canvas(overlay_frame)
            canvas.draw_contours(
                segmented.smoothed_result.masks_at(canvas.mask_shape), segmented.label_positions
            )
        if result and self.mask_directory:
            write_masks(self.mask_directory, f"{self.video_name}/{source_frame.index:06}", result)
        return ProcessedFrame(source_frame, segmented.anatomy_rows, overlay_frame)

    def process_frames(self, source_frames: Iterable[TimestampedFrame]) -> Iterator[ProcessedFrame]:
        """Process `source_frames` in order. Live frames are not batched, to avoid latency."""
        predictor = self.anatomy_predictor
        if predictor is None:
            return (
                self._postprocess_frame(_SegmentedFrame(source_frame))
                for source_frame in source_frames
            )
        worker_count = predictor.runtime.worker_count
        frames = _map_batches(
            partial(self._segment_and_build_rows, predictor), predictor, source_frames
        )
        if self.draw_overlay:
            frames = self._smooth_and_position_labels(frames)
        has_output_work = self.draw_overlay or self.mask_directory
        return imap_ordered(self._postprocess_frame, frames, worker_count if has_output_work else 1)
