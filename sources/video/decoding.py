"""Video decoding by timestamp.

The frame of second s is the one displayed at s: the last frame whose time since the first frame is
at most s. This definition is causal, and applies to constant and variable frame rates.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, cast

import av
import numpy as np

from ...core.errors import UserError
from ...core.records import to_whole_seconds
from .color_conversion import to_rgb
from .containers import (
    PacketIndex,
    build_packet_index,
    get_frame_rate,
    iter_video_packets,
    open_video,
)

EPSILON_S = 1e-4
_SKIPPABLE_CODECS = {"h264", "mpeg2video", "mpeg4"}
"""Codecs in which no frame depends on a frame that is marked as non-reference."""


def iter_frames_with_times(
    frames: Iterable[av.VideoFrame],
    stream: av.VideoStream,
    origin_pts: int | None,
    should_count_frames: bool,
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yield each frame with its time in seconds, as (time_s, frame).

    Args:
        frames: Decoded frames in display order.
        stream: The stream, which provides the time base and the frame rate.
        origin_pts: The timestamp of time 0. None uses that of the first frame.
        should_count_frames: Whether to derive times from the frame rate instead of timestamps.
    """
    time_base_s = float(stream.time_base or 0)
    frame_rate = get_frame_rate(stream)
    time_s = -1 / frame_rate
    for frame in frames:
        if should_count_frames or frame.pts is None:
            time_s += 1 / frame_rate
        else:
            origin_pts = frame.pts if origin_pts is None else origin_pts
            time_s = (frame.pts - origin_pts) * time_base_s
        yield time_s, frame


class PerSecondSampler[Frame]:
    """A sampler of the frames displayed at `start_s`, `start_s + 1`, and so on."""

    def __init__(self, start_s: float = 0.0) -> None:
        self.next_sample_s = start_s
        self.last_frame: Frame | None = None

    def push_frame(self, time_s: float, frame: Frame) -> list[Frame]:
        """Add the next frame, and return one frame for each new sample time up to `time_s`."""
        sampled_frames = []
        while self.next_sample_s <= time_s + EPSILON_S:
            is_exact_match = self.next_sample_s >= time_s - EPSILON_S
            sampled_frames.append(
                frame if is_exact_match or self.last_frame is None else self.last_frame
            )
            self.next_sample_s += 1
        self.last_frame = frame
        return sampled_frames


def decode_all_frames(
    path: Path, packet_index: PacketIndex, thread_count: int, skip_modes: np.ndarray | None = None
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Decode a file, and yield (time_s, frame) in display order.

    Args:
        path: The video file.
        packet_index: The file's packet index.
        thread_count: The number of decoder threads.
        skip_modes: For each packet, which frames the decoder skips: DEFAULT (none), NONREF or ALL.
            None decodes every frame.
    """
    with open_video(path) as (container, stream):
        codec = stream.codec_context
        codec.thread_count = thread_count
        codec.thread_type = "AUTO"

        def decode_packets() -> Iterator[av.VideoFrame]:
            packet_skip_modes = repeat("DEFAULT") if skip_modes is None else skip_modes.tolist()
            for packet, skip_mode in zip(
                iter_video_packets(container, stream), packet_skip_modes, strict=False
            ):
                if skip_mode != "ALL":
                    codec.skip_frame = cast(Any, skip_mode)
                    yield from codec.decode(packet)
            yield from codec.decode(None)

        yield from iter_frames_with_times(
            decode_packets(), stream, packet_index.origin_pts, packet_index.origin_pts is None
        )


def decode_frames_at_1fps(
    path: Path,
    start_s: float = 0.0,
    frame_count: int | None = None,
    thread_count: int = 1,
    packet_index: PacketIndex | None = None,
) -> Iterator[np.ndarray]:
    """Yield the RGB uint8 frames [H, W, 3] displayed at `start_s`, `start_s + 1`, and so on.

    Args:
        path: The video file.
        start_s: The first sample time, in seconds since the first frame.
        frame_count: The number of frames. None gives one for each remaining whole second.
        thread_count: The number of decoder threads.
        packet_index: The file's packet index. None builds it.
    """
    packet_index = packet_index or build_packet_index(path)
    if frame_count is None:
        frame_count = to_whole_seconds(packet_index.duration_s - start_s)
    yielded_count = 0
    can_skip = packet_index.origin_pts is not None and packet_index.codec in _SKIPPABLE_CODECS
    if frame_count > 0 and can_skip:
        sample_times_s = start_s + np.arange(frame_count)
        for frame in _decode_with_skipping(path, packet_index, sample_times_s, thread_count):
            yield to_rgb(frame)
            yielded_count += 1
    if yielded_count < frame_count:
        remaining_frames = _decode_without_skipping(
            path, packet_index, start_s + yielded_count, frame_count - yielded_count, thread_count
        )
        yield from map(to_rgb, remaining_frames)


def _decode_without_skipping(
    path: Path, packet_index: PacketIndex, start_s: float, frame_count: int, thread_count: int
) -> Iterator[av.VideoFrame]:
    sampler = PerSecondSampler[av.VideoFrame](start_s)
    for time_s, frame in decode_all_frames(path, packet_index, thread_count):
        sampled_frames = sampler.push_frame(time_s, frame)[:frame_count]
        yield from sampled_frames
        frame_count -= len(sampled_frames)
        if not frame_count:
            return
    if sampler.last_frame is None:
        raise UserError(f"{path}: no frame of the video can be decoded. Replace it.")
    yield from repeat(sampler.last_frame, frame_count)


def _decode_with_skipping(
    path: Path, packet_index: PacketIndex, sample_times_s: np.ndarray, thread_count: int
) -> Iterator[av.VideoFrame]:
    """Yield the frames at `sample_times_s`, decoding only them and their reference frames.

    Each frame is verified by its timestamp. Iteration stops at the first requested frame that the
    decoder does not output.
    """
    display_order = np.argsort(packet_index.times_s, kind="stable")
    sorted_times_s = packet_index.times_s[display_order]
    display_indices = np.searchsorted(sorted_times_s, sample_times_s + EPSILON_S, side="right") - 1
    requested_packets = display_order[np.maximum(display_indices, 0)]
    # In a closed GOP, the packets after the last requested one need not be decoded.
    min_remaining_times_s = np.minimum.accumulate(packet_index.times_s[::-1])[::-1]
    gop_indices = np.cumsum(packet_index.is_idr & (min_remaining_times_s >= packet_index.times_s))
    last_requested_packets = np.full(gop_indices[-1] + 1, -1)
    np.maximum.at(last_requested_packets, gop_indices[requested_packets], requested_packets)
    is_needed = (
        np.arange(len(display_order)) <= last_requested_packets[gop_indices]
    ) | packet_index.is_idr
    skip_modes = np.where(is_needed, "NONREF", "ALL").astype(object)
    skip_modes[requested_packets] = "DEFAULT"
    pending_times_s = deque(packet_index.times_s[requested_packets].tolist())
    for time_s, frame in decode_all_frames(path, packet_index, thread_count, skip_modes):
        while pending_times_s and abs(time_s - pending_times_s[0]) < 1e-6:
            pending_times_s.popleft()
            yield frame
        if not pending_times_s or time_s > pending_times_s[0]:
            return
