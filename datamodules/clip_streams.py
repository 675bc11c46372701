"""Training clips, in streams that each iterate over whole surgeries."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch

from ..core.batches import ClipBatch
from ..processing.input_features import InputBuilder, InputSpec
from ..processing.timelines import UNLABELLED, compute_remaining_s
from ..sources.cache.frames import CachedFrames
from .image_augmentation import ImageAugmentation
from .samplers import ShardedBatchDataset
from .timelines import Timeline


class Clip(NamedTuple):
    """Consecutive seconds of a surgery. They are empty for a stream that has ended."""

    stream: int
    surgery: int
    seconds: range


class ClipSource:
    """One item for each clip, and one empty clip for each stream.

    Surgeries are assigned to streams once, so that every epoch has the same number of steps.
    """

    def __init__(
        self,
        timelines: Sequence[Timeline],
        frames: Sequence[CachedFrames],
        input_spec: InputSpec,
        augmentation: ImageAugmentation,
        clip_length: int,
        stream_count: int,
    ) -> None:
        self.timelines = timelines
        self.frames = frames
        self.input_spec = input_spec
        self.augmentation = augmentation
        self.clip_length = clip_length
        self.clips = [Clip(stream, 0, range(0)) for stream in range(stream_count)]
        self.streams: list[list[range]] = [[] for _ in range(stream_count)]
        """For each stream, the item indices of each of its surgeries."""
        for surgery in sorted(range(len(frames)), key=lambda index: -len(frames[index])):
            stream = int(np.argmin(self.count_stream_clips()))
            seconds, first_index = range(len(frames[surgery])), len(self.clips)
            starts = seconds[::clip_length]
            self.clips += [Clip(stream, surgery, seconds[s : s + clip_length]) for s in starts]
            self.streams[stream].append(range(first_index, len(self.clips)))

    def count_stream_clips(self) -> list[int]:
        return [sum(map(len, surgeries)) for surgeries in self.streams]

    def __len__(self) -> int:
        return max(self.count_stream_clips()) * len(self.streams)

    def _build_clip_arrays(self, clip: Clip, rng: np.random.Generator) -> list[np.ndarray]:
        timeline, frames = self.timelines[clip.surgery], self.frames[clip.surgery]
        seconds = np.full(self.clip_length, -1)
        seconds[: len(clip.seconds)] = clip.seconds
        images = np.zeros((self.clip_length, *frames[0].shape), np.uint8)
        for index, second in enumerate(clip.seconds):
            images[index] = frames[second]
        # Equal generators give every frame the same augmentation.
        transforms = self.augmentation.prepare_batch_transforms(
            [deepcopy(rng) for _ in images], images
        )
        return [
            InputBuilder(self.input_spec).build_inputs(timeline.read_rows())[seconds],
            np.where(seconds < 0, 0, compute_remaining_s(len(frames))[seconds]).astype(np.float32),
            np.where(seconds < 0, UNLABELLED, timeline.phases[seconds]).astype(np.int64),
            seconds,
            images,
            np.asarray(transforms),
        ]

    def build_batch(self, indices: list[int], rngs: list[np.random.Generator] | None) -> ClipBatch:
        assert rngs is not None
        clips = [self.clips[index] for index in indices]
        arrays = zip(*map(self._build_clip_arrays, clips, rngs, strict=True), strict=True)
        inputs, remaining_s, phases, seconds, images, transforms = (
            torch.from_numpy(np.stack(values)) for values in arrays
        )
        return ClipBatch(
            inputs,
            remaining_s,
            phases,
            second=seconds,
            images=images,
            stream=torch.tensor([clip.stream for clip in clips]),
            stream_count=len(self.streams),
            frame_counts=[len(clip.seconds) for clip in clips],
            transforms=transforms,
            names=[self.timelines[clip.surgery].name for clip in clips],
        )


class ClipDataset(ShardedBatchDataset):
    """Batches with the next clip of each stream. Each epoch shuffles the streams' surgeries."""

    source: ClipSource

    def _get_global_batch_indices(self, epoch: int, batch_index: int) -> list[int]:
        indices = []
        for stream, surgeries in enumerate(self.source.streams):
            order = np.random.default_rng([self.seed or 0, epoch, stream]).permutation(
                len(surgeries)
            )
            clips = [index for position in order for index in surgeries[position]]
            indices.append(clips[batch_index] if batch_index < len(clips) else stream)
        return indices
