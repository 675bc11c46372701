"""Opening videos, and reading their timing and detecting truncation from packets."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.error import FFmpegError
from av.format import Flags
from av.stream import Disposition

from ...core.errors import UserError
from ...core.limits import MAX_SURGERY_DURATION_S
from ..io.images import check_pixel_count
from ..io.unrecognized_files import check_not_dicom

MAX_FORWARD_JUMP_S = 10.0
MAX_BACKWARD_JUMP_S = 0.1
"""As in ffmpeg, a larger timestamp jump in an MPEG stream starts a concatenated segment."""
MAX_GOP_PACKETS = 2000
"""The maximum number of packets that are buffered to check a stream's last frame."""
TRANSPORT_PACKET_BYTES = (188, 192, 204)
H264_IDR = 5
COVER_IMAGE = Disposition.attached_pic | Disposition.timed_thumbnails


@contextmanager
def open_video(
    source: Path | str, timeout_s: float | None = None
) -> Generator[tuple[InputContainer, av.VideoStream]]:
    """Open a video, and yield its container and first video stream, skipping cover images.

    Args:
        source: A file as a `Path`, or a live source as a `str`.
        timeout_s: The timeout in seconds for opening and reading. None waits indefinitely.

    Raises:
        UserError: If the source is DICOM, has no video stream, exceeds the pixel limit, or FFmpeg
            fails inside the block.
    """
    if isinstance(source, Path) and source.is_file():
        check_not_dicom(source)
    try:
        name = str(source.absolute()) if isinstance(source, Path) else source
        with av.open(name, timeout=timeout_s) as container:
            streams = container.streams.video
            stream = next(
                (candidate for candidate in streams if not candidate.disposition & COVER_IMAGE),
                None,
            )
            if stream is None:
                raise UserError(f"{source}: the video has no frames. Replace it.")
            check_pixel_count(stream.codec_context.width, stream.codec_context.height, source)
            yield container, stream
    except FFmpegError as error:
        raise UserError(
            f"{source}: cannot be decoded ({error.strerror}); it is truncated, damaged, missing or "
            "not a video. Replace it."
        ) from None


def get_frame_rate(stream: av.VideoStream) -> float:
    return float(stream.guessed_rate or stream.average_rate or 25)


def get_sample_aspect_ratio(stream: av.VideoStream) -> Fraction:
    """Return a pixel's width over its height. The container's value overrides the codec's."""
    ratio = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    return Fraction(ratio.numerator, ratio.denominator)


def _is_mpeg_stream(container: InputContainer) -> bool:
    """Return whether the format declares no duration and allows bytewise concatenation."""
    return bool(container.format.flags & Flags.ts_discont.value)


def get_header_duration_s(container: InputContainer, stream: av.VideoStream) -> float | None:
    """Return the declared duration of the video stream, excluding audio, or None if unknown."""
    if _is_mpeg_stream(container) or container.format.name == "asf":
        return None
    if container.format.name == "avi":
        return stream.frames * float(stream.time_base or 0)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if tag := stream.metadata.get("DURATION"):  # Matroska stores the end time, not the duration
        hours, minutes, seconds = map(float, tag.split(":"))
        start_s = float((stream.start_time or 0) * (stream.time_base or 0))
        return 3600 * hours + 60 * minutes + seconds - start_s
    return None


def read_duration_s(path: Path) -> float:
    """Read the duration from the header if it has one, which skips the truncation check."""
    with open_video(path) as (container, stream):
        return get_header_duration_s(container, stream) or build_packet_index(path).duration_s


def iter_video_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the non-empty packets, with timestamps made continuous across concatenated segments."""
    packets = (packet for packet in container.demux(stream) if packet.size)
    if not _is_mpeg_stream(container):
        yield from packets
        return
    time_base_s = float(stream.time_base)
    frame_ticks = round(1 / get_frame_rate(stream) / time_base_s)
    offset = 0
    last_dts = last_pts = None
    for packet in packets:
        if (
            abs((packet.pts or 0) - (packet.dts or packet.pts or 0)) * time_base_s
            > MAX_FORWARD_JUMP_S
        ):
            packet.pts = None  # FFmpeg inferred it from the next segment's timestamps
        if packet.dts is not None and packet.pts is not None:
            if last_dts is not None and last_pts is not None:
                step_s = (packet.dts + offset - last_dts) * time_base_s
                if not -MAX_BACKWARD_JUMP_S <= step_s <= MAX_FORWARD_JUMP_S:
                    offset = last_pts + frame_ticks - packet.pts
            packet.dts += offset
            packet.pts += offset
            last_dts = packet.dts
            last_pts = packet.pts if last_pts is None else max(last_pts, packet.pts)
        yield packet


def _is_idr_packet(packet: av.Packet, stream: av.VideoStream) -> bool:
    """Return whether a keyframe resets the decoder. In H.264, only an IDR frame does."""
    codec = stream.codec_context
    if codec.name != "h264":
        return True
    data = bytes(packet)
    extradata = codec.extradata or b""
    if extradata[:1] != b"\x01":  # Annex B: start codes instead of length prefixes
        return any(header[0] & 31 == H264_IDR for header in re.findall(b"(?s)\0\0\1(.)", data))
    offset = 0
    length_prefix_bytes = (extradata[4] & 3) + 1
    while offset + length_prefix_bytes < len(data):
        if data[offset + length_prefix_bytes] & 31 == H264_IDR:
            return True
        offset += length_prefix_bytes + int.from_bytes(data[offset : offset + length_prefix_bytes])
    return False


@dataclass(frozen=True)
class PacketIndex:
    """A video's timing and keyframes, from one pass over its packets."""

    codec: str
    duration_s: float
    origin_pts: int | None
    """The first frame's timestamp. None if timestamps are unreliable and frames are counted."""
    times_s: np.ndarray
    """The presentation time of each packet, in decoding order."""
    is_idr: np.ndarray
    """For each packet, whether it is a keyframe that depends on no earlier packet."""
    sample_aspect_ratio: Fraction


def _is_last_frame_truncated(
    previous_gop: list[av.Packet], last_gop: list[av.Packet], stream: av.VideoStream
) -> bool:
    """Decode `last_gop`, the packets from the last keyframe on, and check the last frame."""
    keyframe_pts = last_gop[0].pts
    last_pts = last_gop[-1].pts
    is_leading = keyframe_pts is not None and last_pts is not None and last_pts < keyframe_pts
    if is_leading and len(previous_gop) < MAX_GOP_PACKETS:
        last_gop = previous_gop + last_gop  # a leading frame references the previous GOP
    codec = stream.codec_context
    codec.thread_count = 1
    try:
        frames = [frame for packet in (*last_gop, None) for frame in codec.decode(packet)]
    except FFmpegError:
        return True
    return any(frame.is_corrupt and frame.pts == last_pts for frame in frames)


def _is_container_truncated(path: Path) -> bool:
    """Return whether every stream ends before the container's declared duration."""
    with open_video(path) as (container, _):
        if container.duration is None:
            # FFmpeg reports no duration for an ASF file that is shorter than its header declares.
            return container.format.name == "asf"
        end_times_s = [
            float((packet.pts + (packet.duration or 0)) * packet.time_base)
            for packet in container.demux()
            if packet.pts is not None
        ]
        return bool(end_times_s) and container.duration / av.time_base - max(end_times_s) > 1


def build_packet_index(path: Path) -> PacketIndex:
    """Read a video's timing from its packets.

    Raises:
        UserError: If the video is empty, truncated, or longer than `MAX_SURGERY_DURATION_S`.
    """
    with open_video(path) as (container, stream):
        packet_records = []
        previous_gop = []
        last_gop = []
        is_mpeg_stream = _is_mpeg_stream(container)
        for packet in iter_video_packets(container, stream):
            is_idr = packet.is_keyframe and _is_idr_packet(packet, stream)
            packet_pts = np.nan if packet.pts is None else packet.pts
            packet_records.append((packet_pts, packet.duration or 0, is_idr, packet.is_corrupt))
            if packet.is_keyframe:
                previous_gop = last_gop
                last_gop = [packet]
            elif is_mpeg_stream and 0 < len(last_gop) < MAX_GOP_PACKETS:
                last_gop.append(packet)
        if not packet_records:
            raise UserError(f"{path}: the video has no frames. Replace it.")
        time_base_s = float(stream.time_base or 0)
        frame_rate = get_frame_rate(stream)
        codec = stream.codec_context.name
        sample_aspect_ratio = get_sample_aspect_ratio(stream)
        header_duration_s = get_header_duration_s(container, stream)
        start_pts = stream.start_time
        should_count_frames = container.format.name == "avi" and stream.codec_context.has_b_frames
        can_check_last_frame = is_mpeg_stream and 0 < len(last_gop) < MAX_GOP_PACKETS
        is_truncated = can_check_last_frame and _is_last_frame_truncated(
            previous_gop, last_gop, stream
        )
        if container.format.name == "mpegts":
            is_truncated |= all(path.stat().st_size % size for size in TRANSPORT_PACKET_BYTES)
    pts, packet_durations, idr_flags, corrupt_flags = map(
        np.array, zip(*packet_records, strict=True)
    )
    if should_count_frames or np.isnan(pts).any():
        origin_pts = None
        times_s = np.arange(len(pts)) / frame_rate
        duration_s = len(pts) / frame_rate
    else:
        origin_pts = int(
            pts.min() if start_pts is None else pts[pts >= min(start_pts, pts.max())].min()
        )
        times_s = (pts - origin_pts) * time_base_s
        duration_s = times_s.max() + (
            packet_durations[pts.argmax()] * time_base_s or 1 / frame_rate
        )
    if header_duration_s:
        is_truncated = header_duration_s - duration_s > 1
    elif not is_mpeg_stream:
        is_truncated = _is_container_truncated(path)
    if is_truncated or corrupt_flags[-1]:
        expected_duration_text = f" of {header_duration_s:.0f} s" if header_duration_s else ""
        raise UserError(
            f"{path}: the video is truncated at {duration_s:.0f} s{expected_duration_text}. "
            "Copy it again. If this is the original recording and it contains the whole surgery, "
            "remux it: ffmpeg -i IN -c copy OUT.mkv"
        )
    if duration_s > MAX_SURGERY_DURATION_S:
        raise UserError(
            f"{path}: lasts {duration_s:.0f} s, over the limit of {MAX_SURGERY_DURATION_S} s. "
            "Split it."
        )
    return PacketIndex(
        codec, float(duration_s), origin_pts, times_s, idr_flags, sample_aspect_ratio
    )
