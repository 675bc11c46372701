"""The cache of each surgery's frames at 1 fps."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.concurrency import count_usable_cores
from ...core.files import hash_value
from ...core.limits import LENGTH_TOLERANCE_S
from ...core.progress import Progress
from ...core.records import TIMESTAMP_TOLERANCE_S, Surgery, to_whole_seconds
from ...processing.black_borders import BlackBorderDetector, detect_crop_box
from ..io.images import JPEG_QUALITY, decode_jpeg, encode_jpeg, is_blank, read_rgb, resize_frame
from ..io.perceptual_hash import compute_thumbnail, drop_near_repeats, encode_thumbnails
from ..video.color_conversion import to_rgb
from ..video.containers import build_packet_index
from ..video.decoding import decode_all_frames, decode_frames_at_1fps
from .blob_store import BlobStore, get_or_create_entry, populate_cache


@dataclass(frozen=True)
class CachedFrames:
    """One surgery's cached frames, as RGB uint8 arrays by index."""

    blob_store: BlobStore
    seconds: np.ndarray
    """The time of each frame in seconds. Consecutive, unless the source is sparse images."""

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> np.ndarray:
        """Decode a frame. The last frame is repeated where the labels outlast the video."""
        return decode_jpeg(self.blob_store[min(index, len(self.blob_store) - 1)])


def resize_and_encode_frame(frame: np.ndarray, size: list[int]) -> bytes:
    """Resize and JPEG-encode a frame. Live prediction also calls this, to match the cache."""
    return encode_jpeg(resize_frame(frame, size))


def get_frame_times_s(surgery: Surgery) -> np.ndarray:
    """Return the whole seconds at which `surgery` has a frame."""
    seconds = np.array(sorted(surgery.images))
    is_contiguous = len(seconds) and seconds[-1] == len(seconds) - 1
    if surgery.parts or (is_contiguous and len(seconds) >= surgery.duration_s - LENGTH_TOLERANCE_S):
        return np.arange(surgery.duration_s)
    return seconds


def _iter_source_frames(surgery: Surgery, thread_count: int) -> Iterator[np.ndarray]:
    for second in sorted(surgery.images):
        yield read_rgb(surgery.images[second])
    total_s = to_whole_seconds(sum(segment.end_s - segment.start_s for segment in surgery.parts))
    yielded_count = 0
    elapsed_s = 0.0
    for segment in surgery.parts:
        start_s = segment.start_s + yielded_count - elapsed_s
        elapsed_s += segment.end_s - segment.start_s
        frame_count = min(total_s, int(np.ceil(elapsed_s - TIMESTAMP_TOLERANCE_S))) - yielded_count
        yield from decode_frames_at_1fps(segment.file, start_s, frame_count, thread_count)
        yielded_count += frame_count


def iter_encoded_frames(
    surgery: Surgery, size: list[int], crop: bool, thread_count: int, thumbnails: list[bytes]
) -> Iterator[bytes]:
    """Yield each frame of `surgery` at 1 fps, resized and JPEG-encoded.

    Args:
        surgery: The surgery whose images or video segments are read.
        size: The output [height, width] in pixels.
        crop: Whether to remove black borders before resizing.
        thread_count: The number of decoder threads.
        thumbnails: A list to which the thumbnail of each uncropped frame is appended.
    """
    border_detector = BlackBorderDetector(crop)
    times_s = sorted(surgery.images) or itertools.count()
    for second, frame in zip(times_s, _iter_source_frames(surgery, thread_count), strict=False):
        thumbnails.append(compute_thumbnail(frame))
        yield resize_and_encode_frame(border_detector.remove_borders(frame, second), size)


def encode_single_image(image: np.ndarray, size: list[int], crop: bool) -> bytes:
    """Crop, resize and JPEG-encode an image that belongs to no video."""
    return resize_and_encode_frame(
        detect_crop_box(image).crop_frame(image) if crop else image, size
    )


def _iter_encoded_images(
    surgery: Surgery, size: list[int], crop: bool, thumbnails: list[bytes], hashes: list[str]
) -> Iterator[bytes]:
    """Yield each single image. Blank ones get no hash, because unrelated ones are often equal."""
    for image in map(read_rgb, surgery.images.values()):
        thumbnails.append(compute_thumbnail(image))
        if not is_blank(image):
            hashes.append(hash_value(image.tobytes()))
        yield encode_single_image(image, size, crop)


def build_frames_cache_key(
    surgery: Surgery, size: list[int], crop: bool
) -> tuple[list[Path], list[Any]]:
    """Return the source files and settings that form the cache key of a surgery's frames."""
    sources = [segment.file for segment in surgery.parts] + list(surgery.images.values())
    segment_ranges_s = [(segment.start_s, segment.end_s) for segment in surgery.parts]
    settings = ["frames", size, JPEG_QUALITY, segment_ranges_s, crop]
    return sources, [*settings, "single images"] if surgery.image_names else settings


def cache_frames(
    surgeries: list[Surgery], cache_directory: Path, size: list[int], crop: bool
) -> dict[str, CachedFrames]:
    """Decode the surgeries that are not cached yet, one per core and the longest first.

    Args:
        surgeries: The surgeries to cache.
        cache_directory: The data set's cache directory.
        size: The cached [height, width] in pixels.
        crop: Whether to remove black borders before resizing.

    Returns:
        The cached frames, by surgery name.
    """
    surgeries = sorted(surgeries, key=lambda surgery: -surgery.duration_s)
    thread_count = max(1, count_usable_cores() // len(surgeries))

    def load_frames(surgery: Surgery, wait: bool) -> CachedFrames:
        def write_entry(metadata: dict[str, Any]) -> Iterator[bytes]:
            thumbnails: list[bytes] = []
            if surgery.image_names:
                metadata["images"] = []
                blobs = _iter_encoded_images(surgery, size, crop, thumbnails, metadata["images"])
            else:
                blobs = iter_encoded_frames(surgery, size, crop, thread_count, thumbnails)
            for encoded in blobs:
                yield encoded
                advance(1)
            metadata["thumbnails"] = encode_thumbnails(thumbnails)

        seconds = get_frame_times_s(surgery)
        with progress.track_subtask(len(seconds)) as advance:
            sources, settings = build_frames_cache_key(surgery, size, crop)
            blob_store = get_or_create_entry(cache_directory, sources, settings, write_entry, wait)
            return CachedFrames(blob_store, seconds)

    total_frame_count = sum(len(get_frame_times_s(surgery)) for surgery in surgeries)
    with Progress("Decoding", total_frame_count, "frames") as progress:
        cached_frames = populate_cache(load_frames, surgeries)
    return {surgery.name: frames for surgery, frames in zip(surgeries, cached_frames, strict=True)}


def cache_subsecond_thumbnails(videos: Sequence[Path], cache_directory: Path) -> dict[Path, str]:
    """Compute encoded thumbnails that cover every frame of each video, unless they are cached."""

    def load_thumbnails(video: Path, wait: bool) -> str:
        def write_entry(metadata: dict[str, Any]) -> Iterator[bytes]:
            frames = decode_all_frames(
                video, build_packet_index(video), max(1, count_usable_cores() // len(videos))
            )
            thumbnails = (compute_thumbnail(to_rgb(frame, (64, 64))) for _, frame in frames)
            yield encode_thumbnails(drop_near_repeats(thumbnails)).encode()

        encoded = get_or_create_entry(cache_directory, [video], ["thumbnails"], write_entry, wait)[
            0
        ]
        progress.advance()
        return encoded.decode()

    with Progress("Fingerprinting", len(videos), "videos") as progress:
        return dict(zip(videos, populate_cache(load_thumbnails, videos), strict=True))
