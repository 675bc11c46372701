"""Pixel format conversion of decoded frames, with the display matrix applied."""

import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from ...core.errors import UserError

IDENTITY_DISPLAY_MATRIX = (1, 0, 0, 1)
AVCOL_SPC_BT709 = 1
AVCOL_SPC_SMPTE170M = 6
_thread_local = threading.local()


def _reformat_frame(frame: av.VideoFrame, **options: Any) -> av.VideoFrame:
    """Convert `frame` with a thread-local reformatter, whose setup costs three conversions."""
    cache_key = " ".join([options["format"], *options])
    reformatter = vars(_thread_local).setdefault(cache_key, VideoReformatter())
    return reformatter.reformat(frame, threads=1, **options)


def _get_display_matrix(frame: av.VideoFrame) -> tuple[int, ...]:
    """Return (a, b, c, d) such that pixel (x, y) is displayed at (ax + cy, bx + dy)."""
    # `frame.side_data` creates a reference cycle, which keeps the frame until garbage collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # pyright: ignore[reportCallIssue]
    if matrix is None:
        return IDENTITY_DISPLAY_MATRIX
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    if a and b:
        raise UserError(
            "The video's display rotation is not a multiple of 90 degrees. Re-encode it upright."
        )
    return a, b, c, d


def get_display_shape(frame: av.VideoFrame) -> tuple[int, int]:
    """Return (height, width) after the frame is rotated for display."""
    return (
        (frame.width, frame.height)
        if _get_display_matrix(frame)[1]
        else (frame.height, frame.width)
    )


def to_rgb(frame: av.VideoFrame, size: Sequence[int] | None = None) -> np.ndarray:
    """Convert a frame to RGB uint8 [H, W, 3] in display orientation.

    Args:
        frame: The decoded frame.
        size: The output [height, width], or None for the display size. Scaling here is fast, but
            its result differs slightly from that of `resize_frame`.
    """
    a, b, c, d = _get_display_matrix(frame)
    scale_options = {}
    if size:
        height, width = reversed(size) if b else size
        scale_options = {"width": width, "height": height, "interpolation": "AREA"}
    rgb = _reformat_frame(frame, format="rgb24", **scale_options).to_ndarray()
    if b:
        return np.ascontiguousarray(rgb.transpose(1, 0, 2)[::b, :: c or 1])
    return np.ascontiguousarray(rgb[:: d or 1, :: a or 1])


def get_display_pixel_aspect_ratio(frame: av.VideoFrame, sample_aspect_ratio: Fraction) -> Fraction:
    """Return the aspect ratio of a pixel after the frame is rotated for display."""
    return 1 / sample_aspect_ratio if _get_display_matrix(frame)[1] else sample_aspect_ratio


def to_yuv(frame: av.VideoFrame) -> av.VideoFrame:
    """Copy a frame for drawing and encoding, as `yuv420p` with an even height and width."""
    is_even = frame.width % 2 == frame.height % 2 == 0
    if (
        frame.format.name == "yuv420p"
        and is_even
        and _get_display_matrix(frame) == IDENTITY_DISPLAY_MATRIX
    ):
        yuv_frame = av.VideoFrame.from_numpy_buffer(frame.to_ndarray(), "yuv420p")
        yuv_frame.colorspace = frame.colorspace
        yuv_frame.color_range = frame.color_range
    else:
        rgb = av.VideoFrame.from_ndarray(to_rgb(frame), "rgb24")
        width, height = (side + side % 2 for side in (rgb.width, rgb.height))
        is_bt709 = frame.colorspace == AVCOL_SPC_BT709
        yuv_frame = _reformat_frame(
            rgb,
            format="yuv420p",
            width=width,
            height=height,
            dst_colorspace="ITU709" if is_bt709 else "ITU601",
            dst_color_range="MPEG",
        )
        yuv_frame.colorspace = AVCOL_SPC_BT709 if is_bt709 else AVCOL_SPC_SMPTE170M
    yuv_frame.color_primaries = frame.color_primaries
    yuv_frame.color_trc = frame.color_trc
    return yuv_frame


def get_plane_views(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return a uint8 view [height, width] of each plane, without copying."""
    return [
        np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]
