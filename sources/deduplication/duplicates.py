"""The duplicate detector for all inputs: ids, timelines, videos, images and features."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import UserError
from ..cache.blob_store import get_or_create_entry
from .fingerprint import SurgeryFingerprint, to_pseudonym
from .image_matching import COMMON_SURGERY_COUNT, match_stills, match_videos
from .timeline_matching import is_distinctive, match_timelines

SAME_ID_EVIDENCE = "the same id"
DETECTOR_VERSION = 1
"""Part of the cache key. Increment it when `match_videos` or `match_stills` changes."""

type IndexPairs = set[tuple[int, int]]


class Duplicate(NamedTuple):
    """Two records of one surgery, with the strongest evidence for that."""

    first: SurgeryFingerprint
    second: SurgeryFingerprint
    evidence: str

    def format_override_hint(self) -> str:
        """Name the setting that declares the two to be different surgeries."""
        if self.evidence == SAME_ID_EVIDENCE:
            return "If they are different surgeries, set data.unrelated_ids=true."
        pair = f'[["{self.first.name}","{self.second.name}"]]'
        return f"If you have checked that they differ, set 'data.distinct_surgeries={pair}'."


@dataclass(frozen=True)
class DuplicateOverrides:
    """The matches that the user has declared to be different surgeries.

    Args:
        unrelated_ids: Whether an equal id alone is no evidence.
        distinct_surgeries: Pairs of surgery names that are never duplicates, in either order.
    """

    unrelated_ids: bool = False
    distinct_surgeries: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        for pair in self.distinct_surgeries:
            if isinstance(pair, str) or len(pair) != 2:
                raise UserError(
                    "data.distinct_surgeries must be a list of pairs, as in [[op1,op2]], but "
                    f"contains {pair}.",
                    key="data.distinct_surgeries",
                )

    @cached_property
    def _pairs(self) -> set[frozenset[str]]:
        return {
            frozenset(to_pseudonym(str(name)) for name in pair) for pair in self.distinct_surgeries
        }

    def is_distinct(self, duplicate: Duplicate) -> bool:
        """Return whether the user has declared the two surgeries of `duplicate` to differ."""
        pair = frozenset(map(to_pseudonym, (duplicate.first.name, duplicate.second.name)))
        return pair in self._pairs or (
            self.unrelated_ids and duplicate.evidence == SAME_ID_EVIDENCE
        )


def _match_keys(keys: Iterable[Iterable[Hashable]], max_count: float = float("inf")) -> IndexPairs:
    """Find the index pairs with a key in common that at most `max_count` surgeries have."""
    indices_by_key = defaultdict(list)
    for index, surgery_keys in enumerate(keys):
        for key in set(surgery_keys):
            indices_by_key[key].append(index)
    groups = (indices for indices in indices_by_key.values() if len(indices) <= max_count)
    return {pair for indices in groups for pair in combinations(indices, 2)}


def _match_video_segments(fingerprints: Sequence[SurgeryFingerprint]) -> IndexPairs:
    same_file = _match_keys(
        (file for file, _, _ in fingerprint.stretches) for fingerprint in fingerprints
    )
    return {
        (first, second)
        for first, second in same_file
        for file, start_s, end_s in fingerprints[first].stretches
        for other_file, other_start_s, other_end_s in fingerprints[second].stretches
        if file == other_file and min(end_s, other_end_s) - max(start_s, other_start_s) >= 1
    }


def _match_content_hashes(fingerprints: Sequence[SurgeryFingerprint]) -> IndexPairs:
    """Find the index pairs with an identical image, video or feature array.

    An image that many surgeries have may be a placeholder, and is ignored. A whole video is
    evidence however often it is copied.
    """
    still_hashes = (
        fingerprint.picture_hashes if fingerprint.stills else () for fingerprint in fingerprints
    )
    video_hashes = (
        () if fingerprint.stills else fingerprint.picture_hashes for fingerprint in fingerprints
    )
    return _match_keys(still_hashes, COMMON_SURGERY_COUNT - 1) | _match_keys(video_hashes)


def _match_equal_timelines(fingerprints: Sequence[SurgeryFingerprint]) -> IndexPairs:
    """Find exact copies, which between two data sets count even among many comparisons."""
    keys = (
        [tuple(fingerprint.changes_s)]
        if is_distinctive(fingerprint.phase_starts_s or fingerprint.changes_s)
        else []
        for fingerprint in fingerprints
    )
    return _match_keys(keys, COMMON_SURGERY_COUNT - 1)


def _match_thumbnails(fingerprints: Sequence[SurgeryFingerprint], cache: Path | None) -> IndexPairs:
    def compute_pairs() -> IndexPairs:
        return match_videos(fingerprints) | match_stills(fingerprints)

    def write_entry(metadata: dict[str, Any]) -> list[bytes]:
        metadata["pairs"] = sorted(compute_pairs())
        return []

    if not any(fingerprint.thumbnails for fingerprint in fingerprints):
        return set()
    if cache is None:
        return compute_pairs()
    settings = [
        "duplicates",
        DETECTOR_VERSION,
        [fingerprint.content_hash for fingerprint in fingerprints],
    ]
    entry = get_or_create_entry(cache, [], settings, write_entry)
    return {(first, second) for first, second in entry.metadata["pairs"]}


def find_duplicates(
    surgeries: Sequence[SurgeryFingerprint],
    others: Sequence[SurgeryFingerprint] | None = None,
    overrides: DuplicateOverrides | None = None,
    cache: Path | None = None,
) -> list[Duplicate]:
    """Find the pairs of fingerprints that are one surgery.

    Args:
        surgeries: The candidates for the first of each pair.
        others: The candidates for the second. If None, `surgeries` are compared with each other.
        overrides: The matches to omit.
        cache: The directory in which the comparison of thumbnails is stored, if any.
    """
    fingerprints = [*(others or ()), *surgeries]
    pairs_by_evidence = {
        "the same segment of a video file": _match_video_segments(fingerprints),
        "the same images": _match_content_hashes(fingerprints)
        | _match_thumbnails(fingerprints, cache),
        "the same timeline of phases": match_timelines(fingerprints)
        | (_match_equal_timelines(fingerprints) if others else set()),
        SAME_ID_EVIDENCE: _match_keys([fingerprint.id_key] for fingerprint in fingerprints),
    }
    strongest: dict[tuple[int, int], str] = {}
    for evidence, pairs in pairs_by_evidence.items():
        for pair in pairs:
            strongest.setdefault((max(pair), min(pair)), evidence)
    duplicates = [
        Duplicate(fingerprints[first], fingerprints[second], evidence)
        for (first, second), evidence in sorted(strongest.items())
        if others is None or second < len(others) <= first
    ]
    return [
        duplicate
        for duplicate in duplicates
        if not (overrides and overrides.is_distinct(duplicate))
    ]
