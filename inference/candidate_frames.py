"""The frames that are candidates for annotation: images, and sampled frames of videos."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from ..core.concurrency import count_usable_cores, imap_ordered
from ..core.files import write_bytes
from ..core.progress import Progress
from ..sources.io.images import encode_jpeg, read_rgb
from ..sources.io.name_lookup import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from ..sources.video.frame_sources import FileFrameSource
from .inputs import find_input_files
from .output_guard import check_outside_input


@dataclass(frozen=True)
class CandidateFrame:
    """An image file, or a frame of a video."""

    file_name: str
    """The relative path under which it is saved: an image's own, or `<video>/<second>.jpg`."""
    content: Path | np.ndarray
    """The image file, or the RGB pixels of a video frame."""
    video: str | None = None

    def read_pixels(self) -> np.ndarray:
        return read_rgb(self.content) if isinstance(self.content, Path) else self.content

    def save(self, directory: Path) -> None:
        """Write the frame under `directory`. An image file is copied unchanged."""
        content = self.content
        data = content.read_bytes() if isinstance(content, Path) else encode_jpeg(content)
        write_bytes(directory / self.file_name, data, is_private=True)


class CandidateFrames:
    """The images in `source`, and a frame every `every_s` seconds of each of its videos.

    Raises:
        UserError: If `source` has neither, or contains `output_directory`.
    """

    def __init__(self, source: Path, every_s: int, output_directory: Path) -> None:
        check_outside_input(output_directory, source)
        files = find_input_files(source, VIDEO_SUFFIXES | IMAGE_SUFFIXES, "videos or images")
        self.images = {n: p for n, p in files.items() if p.suffix.lower() in IMAGE_SUFFIXES}
        self.videos = {
            name: FileFrameSource(path, every_frame=False)
            for name, path in files.items()
            if name not in self.images
        }
        self.every_s = every_s

    def __len__(self) -> int:
        seconds = (range(0, len(video), self.every_s) for video in self.videos.values())
        return len(self.images) + sum(map(len, seconds))

    def __iter__(self) -> Iterator[CandidateFrame]:
        for name, path in self.images.items():
            yield CandidateFrame(name + path.suffix, path)
        for name, video in self.videos.items():
            for frame in islice(video, 0, None, self.every_s):
                for second, pixels in frame.frames_by_second.items():
                    yield CandidateFrame(f"{name}/{second:06}.jpg", pixels, name)

    def map_frames[T](self, title: str, function: Callable[[CandidateFrame], T]) -> Sequence[T]:
        """Call `function` for each frame, on several threads, with a progress bar."""
        with Progress(title, len(self), "frames") as progress:
            return list(progress.track_items(imap_ordered(function, self, count_usable_cores())))

    def select_frames(self, file_names: Collection[str]) -> Iterator[CandidateFrame]:
        """Yield the frames that have these `file_names`. Only their videos are decoded."""
        selected, directories = copy(self), {name.rpartition("/")[0] for name in file_names}
        selected.videos = {name: v for name, v in self.videos.items() if name in directories}
        return (frame for frame in selected if frame.file_name in file_names)
