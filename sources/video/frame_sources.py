"""Frame iterators over video files and live sources, for prediction."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.error import InvalidDataError

from ...core.concurrency import count_usable_cores
from ...core.errors import UserError
from ...core.records import to_whole_seconds
from .color_conversion import to_rgb
from .containers import build_packet_index, get_frame_rate, get_sample_aspect_ratio, open_video
from .decoding import (
    EPSILON_S,
    PerSecondSampler,
    decode_all_frames,
    decode_frames_at_1fps,
    iter_frames_with_times,
)

LIVE_TIMEOUT_S = 10.0
MAX_TIMESTAMP_JUMP_S = 600.0
"""A larger or backward jump in live timestamps is a clock reset, and is compensated for."""


@dataclass(frozen=True)
class TimestampedFrame:
    """One frame of a source, with the 1 fps samples that became available with it."""

    index: int
    time_s: float
    frame: av.VideoFrame | None
    """The decoded frame. None for a file source without `every_frame`."""
    frames_by_second: dict[int, np.ndarray]
    """The RGB frame for each whole second reached since the previous item."""
    sample_aspect_ratio: Fraction = Fraction(1)
    """The width of a stored pixel over its height."""


class FileFrameSource:
    """An iterable over the frames of a video file.

    Args:
        path: The video file.
        every_frame: Whether to yield every frame. Otherwise it yields one frame per second, which
            is much faster.
    """

    dropped_frame_count = 0

    def __init__(self, path: Path, every_frame: bool) -> None:
        self.path = path
        self.every_frame = every_frame
        self.packet_index = build_packet_index(path)

    def __len__(self) -> int:
        if self.every_frame:
            return int((self.packet_index.times_s >= 0).sum())
        return to_whole_seconds(self.packet_index.duration_s)

    def __iter__(self) -> Iterator[TimestampedFrame]:
        if not self.every_frame:
            frames = decode_frames_at_1fps(
                self.path, thread_count=count_usable_cores(), packet_index=self.packet_index
            )
            for second, frame in enumerate(frames):
                yield TimestampedFrame(second, second, None, {second: frame})
            return
        packet_index = self.packet_index
        sampler = PerSecondSampler[av.VideoFrame]()
        remaining_seconds = iter(range(to_whole_seconds(packet_index.duration_s)))
        last_frame_time_s = packet_index.times_s.max() - EPSILON_S
        timed_frames = decode_all_frames(self.path, packet_index, count_usable_cores())
        for index, (time_s, frame) in enumerate(timed_frames):
            sampled_frames = sampler.push_frame(time_s, frame)
            if time_s >= last_frame_time_s:
                sampled_frames += sampler.push_frame(packet_index.duration_s, frame)
            frames_by_second = {
                second: to_rgb(sampled_frame)
                for sampled_frame, second in zip(sampled_frames, remaining_seconds, strict=False)
            }
            yield TimestampedFrame(
                index, time_s, frame, frames_by_second, packet_index.sample_aspect_ratio
            )


class LiveFrameSource:
    """An iterable over the frames of a live source.

    A thread decodes the source and keeps only the latest frame, so a slow consumer accumulates no
    latency.

    Args:
        source: A URL or device that FFmpeg can open.
        every_frame: Whether to publish every frame, instead of one per second.
        timeout_s: The maximum time in seconds without a valid frame.
    """

    def __init__(self, source: str, every_frame: bool, timeout_s: float = LIVE_TIMEOUT_S) -> None:
        self.source = source
        self.every_frame = every_frame
        self.timeout_s = timeout_s
        self.dropped_frame_count = 0
        self._condition = threading.Condition()
        self._latest_frame: tuple[int, float, av.VideoFrame] | None = None
        self._frames_by_second: dict[int, av.VideoFrame] = {}
        self._has_ended = False
        self._is_closed = False
        self._error: Exception | None = None
        self._time_s: float | None = None
        self._sample_aspect_ratio = Fraction(1)

    def _decode_valid_frames(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        """Decode frames, skipping invalid packets before the first keyframe or after data loss."""
        deadline = time.monotonic() + self.timeout_s
        for packet in container.demux(stream):
            try:
                frames = stream.decode(packet)
            except InvalidDataError:
                frames = []
            if frames:
                deadline = time.monotonic() + self.timeout_s
            elif self._is_closed or time.monotonic() > deadline:
                raise UserError(f"{self.source}: no valid frame for {self.timeout_s:g} s.")
            yield from frames

    def _publish_frames(self, container: InputContainer, stream: av.VideoStream) -> None:
        sampler = PerSecondSampler[av.VideoFrame]()
        offset_s = 0.0
        frames = self._decode_valid_frames(container, stream)
        timed_frames = iter_frames_with_times(frames, stream, None, False)
        for index, (timestamp_s, frame) in enumerate(timed_frames):
            if self._is_closed:
                return
            if (
                self._time_s is not None
                and not 0 <= timestamp_s + offset_s - self._time_s <= MAX_TIMESTAMP_JUMP_S
            ):
                offset_s = self._time_s + 1 / get_frame_rate(stream) - timestamp_s
            self._time_s = timestamp_s + offset_s
            self._sample_aspect_ratio = get_sample_aspect_ratio(stream)
            sampled_frames = sampler.push_frame(self._time_s, frame)
            if sampled_frames or self.every_frame:
                with self._condition:
                    if self._latest_frame is not None:
                        self.dropped_frame_count += 1
                    self._latest_frame = (index, self._time_s, frame)
                    if sampled_frames:
                        self._frames_by_second = {
                            round(sampler.next_sample_s) - 1: sampled_frames[-1]
                        }
                    self._condition.notify()

    def _read_source(self) -> None:
        try:
            with open_video(self.source, self.timeout_s) as (container, stream):
                self._publish_frames(container, stream)
        except Exception as error:  # raised again on the consumer's thread
            self._error = error
        with self._condition:
            self._has_ended = True
            self._condition.notify()

    def __iter__(self) -> Iterator[TimestampedFrame]:
        threading.Thread(target=self._read_source, daemon=True).start()
        try:
            while True:
                with self._condition:
                    self._condition.wait_for(lambda: self._latest_frame or self._has_ended)
                    latest_frame = self._latest_frame
                    pending_frames = self._frames_by_second
                    self._latest_frame = None
                    self._frames_by_second = {}
                if latest_frame is None:
                    break
                frames_by_second = {
                    second: to_rgb(frame) for second, frame in pending_frames.items()
                }
                yield TimestampedFrame(*latest_frame, frames_by_second, self._sample_aspect_ratio)
        finally:
            self._is_closed = True
        if self._error and not isinstance(self._error, UserError):
            raise self._error
        if self._time_s is None:
            raise UserError(
                "The live source gave no frame. Check its address, and that it is sending."
            )
        if self._error:
            raise UserError(
                f"The live source dropped out after {self._time_s:.0f} s (no valid frame for "
                f"{self.timeout_s:g} s, or a broken connection). The rows so far are saved."
            )
