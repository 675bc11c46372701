"""Matching surgeries that share video footage or a still image."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..io.perceptual_hash import compute_contrast, decode_thumbnails, to_vectors
from .fingerprint import SurgeryFingerprint
from .frame_index import FrameIndex

MIN_CONTRAST = 8
"""In gray levels. A flatter frame, such as a black one, identifies nothing."""
COMMON_SURGERY_COUNT = 4
"""Content that this many surgeries have is a title card, a placeholder or a fixed background."""
NEIGHBOR_COUNT = 16

# Distances, as fractions of a frame's contrast.
STATIC_DISTANCE = 0.01
STILL_DISTANCE = 0.05
VIDEO_DISTANCE = 0.12
"""Larger, because a video's thumbnails need not include the exact frame."""
COMMON_DISTANCE = 0.2
CANDIDATE_DISTANCE = 0.2
"""Within it, a frame votes for an alignment of two videos. Each alignment is then verified."""

QUERY_COUNT = 48
"""The number of frames per video that are looked up in the index."""
SEARCH_EPS = 3.0
"""An approximate lookup is enough, since an alignment needs only `MIN_VOTES` of the queries."""
MIN_VOTES = 2
MAX_SHIFTS = 4
MAX_VERIFIED_FRAMES = 200
MIN_OVERLAP_FRACTION = 0.25
MIN_COSINE = 0.55
MAX_MOTION_FRACTION = 0.9
"""A fraction of a frame's distance from its neighbors. It is halved under a fixed camera."""
MAX_NOISE = 1.0
"""The distance that re-encoding causes, in gray levels."""
MAX_NOISE_FRACTION = 0.1
"""A fraction of a frame's distance from the median frame, which a fixed camera makes small too."""
MIN_MATCHED_FRACTION = 0.35
MIN_MATCHED_FRACTION_IF_COMMON = 0.8


@dataclass(frozen=True)
class _Video:
    """The frames of a video that have enough contrast."""

    thumbnails: np.ndarray
    seconds: np.ndarray
    moving_indices: np.ndarray
    """The frames that differ from the one before. A static title card has only its first."""
    motion: np.ndarray
    """Each frame's larger distance from the previous and the next frame."""

    @staticmethod
    def from_fingerprint(fingerprint: SurgeryFingerprint) -> _Video:
        thumbnails = decode_thumbnails("" if fingerprint.stills else fingerprint.thumbnails)
        seconds = np.array(fingerprint.seconds or np.arange(len(thumbnails)), np.int32)
        contrast = compute_contrast(thumbnails)
        is_usable = contrast >= MIN_CONTRAST
        thumbnails = thumbnails[is_usable]
        steps = np.linalg.norm(np.diff(to_vectors(thumbnails), axis=0), axis=1)
        is_moving = (
            np.pad(steps, (1, 0), constant_values=np.inf) > STATIC_DISTANCE * contrast[is_usable]
        )
        motion = np.maximum(np.pad(steps, (1, 0)), np.pad(steps, (0, 1)))
        return _Video(thumbnails, seconds[is_usable], np.flatnonzero(is_moving), motion)


def _subsample_indices(indices: np.ndarray, count: int) -> np.ndarray:
    return indices[np.linspace(0, len(indices), min(count, len(indices)), False).astype(int)]


def _compute_matched_fraction(first: _Video, second: _Video, shift_s: int) -> float:
    """Compute the fraction of overlapping frames that agree when `first` is moved by `shift_s`.

    Each video's median frame is subtracted, so that a fixed camera's background is no evidence.
    """
    if len(first.moving_indices) > len(second.moving_indices):
        first, second, shift_s = second, first, -shift_s
    shifted_s = first.seconds[first.moving_indices] + shift_s
    _, first_indices, second_indices = np.intersect1d(shifted_s, second.seconds, True, True)
    if len(first_indices) < max(3, MIN_OVERLAP_FRACTION * len(first.moving_indices)):
        return 0.0
    first_indices = first.moving_indices[_subsample_indices(first_indices, MAX_VERIFIED_FRAMES)]
    second_indices = _subsample_indices(second_indices, MAX_VERIFIED_FRAMES)
    frames = to_vectors(first.thumbnails[first_indices])
    is_static_scene = _compute_spread(first.thumbnails[first_indices]) < COMMON_DISTANCE
    motion_fraction = MAX_MOTION_FRACTION / 2 if is_static_scene else MAX_MOTION_FRACTION
    frames -= np.median(frames, axis=0)
    # A copy is sampled up to half a second away, which the mean of two adjacent frames resembles.
    adjacent = np.clip(second_indices + np.array([[-1], [0], [1]]), 0, len(second.seconds) - 1)
    others = to_vectors(second.thumbnails[adjacent])
    others = (others + others[1]) / 2
    others -= np.median(others, axis=1, keepdims=True)
    norms = np.linalg.norm(frames, axis=1)
    is_correlated = np.vecdot(frames, others) >= MIN_COSINE * norms * np.linalg.norm(others, axis=2)
    noise = np.minimum(MAX_NOISE, MAX_NOISE_FRACTION * norms)
    max_distances = motion_fraction * first.motion[first_indices] + noise
    is_near = np.linalg.norm(frames - others, axis=2) < max_distances
    return float((is_correlated & is_near).mean(1).max())


def _iter_alignments(videos: Sequence[_Video]) -> Iterator[tuple[int, int, int]]:
    """Yield two video indices and a shift in seconds on which several nearest frames agree."""
    index = FrameIndex([video.thumbnails for video in videos])
    seconds = np.concatenate([video.seconds for video in videos])
    for video_index, video in enumerate(videos):
        if not len(video.moving_indices):
            continue
        queried = _subsample_indices(video.moving_indices, QUERY_COUNT)
        thumbnails = video.thumbnails[queried]
        radii = CANDIDATE_DISTANCE * compute_contrast(thumbnails)
        query_indices, matches = index.find_nearest(
            to_vectors(thumbnails), radii, NEIGHBOR_COUNT, SEARCH_EPS
        )
        shifts_s = seconds[matches] - video.seconds[queried[query_indices]]
        votes = Counter(
            zip(index.surgery_indices[matches].tolist(), shifts_s.tolist(), strict=True)
        )
        tried_counts: Counter[int] = Counter()
        for (other_index, shift_s), vote_count in votes.most_common():
            tried_counts[other_index] += 1
            is_candidate = vote_count >= MIN_VOTES and tried_counts[other_index] <= MAX_SHIFTS
            if is_candidate and other_index != video_index:
                yield video_index, other_index, shift_s


def match_videos(fingerprints: Sequence[SurgeryFingerprint]) -> set[tuple[int, int]]:
    """Find the index pairs of videos that show the same footage after a shift in time."""
    videos = list(map(_Video.from_fingerprint, fingerprints))
    if sum(len(video.thumbnails) > 0 for video in videos) < 2:
        return set()
    fractions: dict[tuple[int, int], float] = {}
    for first, second, shift_s in _iter_alignments(videos):
        fraction = _compute_matched_fraction(videos[first], videos[second], shift_s)
        pair = max(first, second), min(first, second)
        if fraction >= fractions.get(pair, MIN_MATCHED_FRACTION):
            fractions[pair] = fraction
    match_counts = Counter(index for pair in fractions for index in pair)
    return {
        pair
        for pair, fraction in fractions.items()
        if fraction >= MIN_MATCHED_FRACTION_IF_COMMON
        or 1 + min(match_counts[index] for index in pair) < COMMON_SURGERY_COUNT
    }


def _compute_spread(thumbnails: np.ndarray) -> float:
    """Compute the RMS distance of frames from their mean, as a fraction of their contrast."""
    if len(thumbnails) < 2:
        return 0.0
    return float(np.sqrt(to_vectors(thumbnails).var(0).sum()) / compute_contrast(thumbnails).mean())


class _StillMatcher:
    """A lookup of each still image among all frames of all surgeries."""

    def __init__(self, fingerprints: Sequence[SurgeryFingerprint]) -> None:
        encoded = (
            fingerprint.thumbnails + fingerprint.subsecond_thumbnails
            for fingerprint in fingerprints
        )
        decoded = map(decode_thumbnails, encoded)
        self.thumbnails = [frames[compute_contrast(frames) >= MIN_CONTRAST] for frames in decoded]
        self.is_stills = np.array([fingerprint.stills for fingerprint in fingerprints])
        self.spreads = np.array(list(map(_compute_spread, self.thumbnails)))

    def _compute_max_distances(self, surgery_index: int, other_indices: np.ndarray) -> np.ndarray:
        """Compute the match threshold for each of `other_indices`, as a fraction of contrast.

        Under a fixed camera, a copy must also be much nearer than the surgery's other images.
        """
        spreads = np.maximum(self.spreads[surgery_index], self.spreads[other_indices])
        still_distances = np.clip(spreads / 8, STATIC_DISTANCE / 2, STILL_DISTANCE)
        still_distances[spreads == 0] = STILL_DISTANCE
        return np.where(self.is_stills[other_indices], still_distances, VIDEO_DISTANCE)

    def _find_matches(self, index: FrameIndex, surgery_index: int) -> Iterator[int]:
        thumbnails = self.thumbnails[surgery_index]
        # Many surgeries may be copies of one. Then they share most of its images, which are varied.
        is_varied = self.spreads[surgery_index] > COMMON_DISTANCE
        common_matches: dict[int, set[bytes]] = defaultdict(set)
        vectors = to_vectors(thumbnails)
        contrasts = compute_contrast(thumbnails)
        queries, nearest = index.find_nearest(vectors, COMMON_DISTANCE * contrasts, NEIGHBOR_COUNT)
        neighbors = np.unique(np.stack([queries, index.surgery_indices[nearest]]), axis=1)
        is_common = np.bincount(neighbors[0], minlength=len(vectors)) >= COMMON_SURGERY_COUNT
        for query in np.flatnonzero(~is_common | is_varied):
            frames, distances = index.find_all(vectors[query], COMMON_DISTANCE * contrasts[query])
            surgeries = index.surgery_indices[frames]
            max_distances = self._compute_max_distances(surgery_index, surgeries) * contrasts[query]
            matches = set(surgeries[distances < max_distances].tolist()) - {surgery_index}
            if len(np.unique(surgeries)) < COMMON_SURGERY_COUNT:
                yield from matches
                continue
            for other_index in matches:
                common_matches[other_index].add(thumbnails[query].tobytes())
        for other_index, shared in common_matches.items():
            shared_thumbnails = np.array([np.frombuffer(buffer, np.uint8) for buffer in shared])
            is_majority = len(shared) >= max(3, len(thumbnails) / 2)
            if is_majority and _compute_spread(shared_thumbnails) > COMMON_DISTANCE:
                yield other_index

    def find_pairs(self) -> set[tuple[int, int]]:
        queried = [i for i in np.flatnonzero(self.is_stills).tolist() if len(self.thumbnails[i])]
        if not queried:
            return set()
        index = FrameIndex(self.thumbnails)
        return {
            (surgery_index, other_index)
            for surgery_index in queried
            for other_index in self._find_matches(index, surgery_index)
        }


def match_stills(fingerprints: Sequence[SurgeryFingerprint]) -> set[tuple[int, int]]:
    """Find the index pairs of a surgery with still images and another that has one of them."""
    has_stills = any(fingerprint.stills for fingerprint in fingerprints)
    return _StillMatcher(fingerprints).find_pairs() if has_stills else set()
