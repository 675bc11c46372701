"""Matching surgeries whose phase durations agree beyond chance."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from ...core.limits import LENGTH_TOLERANCE_S
from .fingerprint import SurgeryFingerprint

MIN_MATCHED_PHASES = 3
MIN_ODDS_PER_COMPARISON = 300
"""Two timelines match if their agreement is this many times rarer than all comparisons made."""
MIN_RESOLUTION_S = 5
"""A smaller common divisor of a timeline's boundaries is a coincidence."""
COARSE_RESOLUTION_S = 10
MAX_BUCKET_SIZE = 32
"""Consecutive durations that more timelines have are no evidence, and propose no candidates."""
_OFFSETS_S = range(-LENGTH_TOLERANCE_S, LENGTH_TOLERANCE_S + 1)


@dataclass(frozen=True)
class _Timeline:
    """The phase durations of the surgery at `surgery_index`."""

    surgery_index: int
    durations_s: tuple[int, ...]
    resolution_s: int

    def iter_windows(self) -> Iterator[tuple[int, ...]]:
        for start in range(len(self.durations_s) - MIN_MATCHED_PHASES + 1):
            yield self.durations_s[start : start + MIN_MATCHED_PHASES]


def _estimate_resolution_s(boundaries_s: Sequence[int]) -> int:
    """Estimate the unit in which a timeline was annotated, such as 60 for whole minutes.

    The first and the last boundary are ignored, because they often come from the video.
    """
    inner_s = boundaries_s[1:-1]
    origin_s = inner_s[0] if len(inner_s) > 3 else 0  # two durations share a divisor too often
    divisor_s = math.gcd(*(boundary_s - origin_s for boundary_s in inner_s))
    return divisor_s if divisor_s >= MIN_RESOLUTION_S else 1


def is_distinctive(boundaries_s: Sequence[int]) -> bool:
    """Return whether a timeline is too long and too finely annotated to be equal by chance."""
    has_enough_phases = len(boundaries_s) - 1 > MIN_MATCHED_PHASES
    return has_enough_phases and _estimate_resolution_s(boundaries_s) < COARSE_RESOLUTION_S


def _merge_short_segments(boundaries_s: Sequence[int]) -> list[int]:
    """Remove the one-second gaps that inclusive end times leave after each phase."""
    segments = pairwise(boundaries_s)
    starts_s = [start_s for start_s, end_s in segments if end_s - start_s > LENGTH_TOLERANCE_S]
    return [0, *starts_s[1:], boundaries_s[-1]]


def _build_timelines(surgery_index: int, fingerprint: SurgeryFingerprint) -> list[_Timeline]:
    """Build a timeline from both boundary lists, since format 2 lacks `phase_starts_s`."""
    if not fingerprint.changes_s:
        return []
    starts_s = fingerprint.phase_starts_s
    forms = {tuple(_merge_short_segments(fingerprint.changes_s)), tuple(starts_s)}
    return [
        _Timeline(
            surgery_index,
            tuple(end_s - start_s for start_s, end_s in pairwise(boundaries_s)),
            _estimate_resolution_s(starts_s or boundaries_s),
        )
        for boundaries_s in sorted(forms)
        if len(boundaries_s) > MIN_MATCHED_PHASES
    ]


class _CoincidenceModel:
    """The probability that two unrelated surgeries agree on the duration of a phase."""

    def __init__(self, timelines: Sequence[_Timeline]) -> None:
        self.surgery_count = len({timeline.surgery_index for timeline in timelines})
        entries = {
            (timeline.surgery_index, *entry)
            for timeline in timelines
            for entry in enumerate(timeline.durations_s)
        }
        self.counts = Counter((position, duration_s) for _, position, duration_s in entries)

    def _compute_probability(
        self, position: int, duration_s: int, error_s: int, resolution_s: int
    ) -> float:
        """Use the larger of a uniform prior and the frequency among the other surgeries."""
        prior = max(resolution_s, 1 + 2 * error_s) / duration_s
        nearby_s = range(duration_s - error_s, duration_s + error_s + 1)
        # The pair itself and one further copy do not make a duration common.
        other_count = sum(self.counts[position, value_s] for value_s in nearby_s) - 3
        return min(1.0, max(prior, other_count / self.surgery_count))

    def _compute_aligned_odds(self, first: _Timeline, second: _Timeline, shift: int) -> float:
        """Compute the odds against a coincidence for one `shift`.

        Either timeline may be truncated at either end. Any other disagreement gives 1.
        """
        shifted_s = first.durations_s[shift:]
        resolution_s = math.gcd(first.resolution_s, second.resolution_s)
        odds = []
        for position, pair_s in enumerate(zip(shifted_s, second.durations_s, strict=False)):
            error_s = abs(pair_s[0] - pair_s[1])
            truncated_s = shifted_s if pair_s[0] < pair_s[1] else second.durations_s
            if error_s <= LENGTH_TOLERANCE_S:
                odds.append(
                    1 / self._compute_probability(position, pair_s[1], error_s, resolution_s)
                )
            elif position not in (0, len(truncated_s) - 1):
                return 1.0
        return math.prod(odds) if len(odds) >= MIN_MATCHED_PHASES else 1.0

    def compute_odds(self, first: _Timeline, second: _Timeline) -> float:
        """Compute the odds of the best alignment, corrected for the number of shifts tried."""
        return max(
            self._compute_aligned_odds(a, b, shift) / (len(a.durations_s) + 1 if shift else 1)
            for a, b in ((first, second), (second, first))
            for shift in range(len(a.durations_s) - MIN_MATCHED_PHASES + 1)
        )


def _iter_candidates(timelines: Sequence[_Timeline]) -> Iterator[tuple[_Timeline, _Timeline]]:
    buckets: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, timeline in enumerate(timelines):
        for window in set(timeline.iter_windows()):
            buckets[window].append(index)
    keys = {key for key, bucket in buckets.items() if len(bucket) <= MAX_BUCKET_SIZE}
    for timeline in timelines:
        matches = set()
        for window in timeline.iter_windows():
            nearby = product(
                *([value_s + offset_s for offset_s in _OFFSETS_S] for value_s in window)
            )
            matches.update(index for key in keys.intersection(nearby) for index in buckets[key])
        for other in (timelines[index] for index in matches):
            if other.surgery_index < timeline.surgery_index:
                yield timeline, other


def match_timelines(fingerprints: Sequence[SurgeryFingerprint]) -> set[tuple[int, int]]:
    """Find the index pairs of surgeries that have the same timeline."""
    timelines = [
        timeline
        for surgery_index, fingerprint in enumerate(fingerprints)
        for timeline in _build_timelines(surgery_index, fingerprint)
    ]
    model = _CoincidenceModel(timelines)
    min_odds = MIN_ODDS_PER_COMPARISON * len(fingerprints) ** 2 / 2
    return {
        (first.surgery_index, second.surgery_index)
        for first, second in _iter_candidates(timelines)
        if model.compute_odds(first, second) >= min_odds
    }
