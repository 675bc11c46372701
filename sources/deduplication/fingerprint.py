"""The record by which a surgery is recognized in another data set or in a model's provenance."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from ...core.files import hash_value
from ...core.records import Part

_COPY_SUFFIX = re.compile(r"([ _-]+copy( ?\(?\d+\)?)?| \(\d+\))+$")
_PART_SUFFIX = re.compile(r"-phase$|(?<=\d)[ _-]*(part|clip|segment|chunk)[ _-]*\d+$")
_PSEUDONYM = re.compile(r"hashed-[0-9a-f]{16}")


@dataclass(frozen=True)
class SurgeryFingerprint:
    """All evidence that identifies a surgery. It holds no path and no recognizable image.

    The field names are the keys of `seen-surgeries.json`.
    """

    name: str
    generated: bool = False
    changes_s: Sequence[int] = ()
    """0, each second at which the label changes, and the duration."""
    stretches: Sequence[tuple[str, float, float]] = ()
    """For each video segment: a hash of its file, its start and its end."""
    picture_hashes: Sequence[str] = ()
    """A hash of each still image, or one hash of the whole video or feature array."""
    thumbnails: str = field(default="", repr=False)
    seconds: Sequence[int] | None = field(default=None, repr=False)
    """The time of each thumbnail, if they are sparse frames of a video."""
    stills: bool = False
    """Whether the thumbnails are of single images in no known order."""
    phase_starts_s: Sequence[int] = ()
    """`changes_s` with each unlabelled gap merged into the phase before it."""
    subsecond_thumbnails: str = field(default="", repr=False)
    """Thumbnails of a video's frames between whole seconds, for matching still images."""
    id_hash: str | None = None
    """The `id_key` of the original name, if `name` is a pseudonym."""

    @property
    def id_key(self) -> str:
        """A hash of the name without case, separators, leading zeros, or a copy or part suffix."""
        name = _COPY_SUFFIX.sub("", unicodedata.normalize("NFKC", self.name).casefold())
        words = re.findall(r"\d+|[^\W\d_]+", _PART_SUFFIX.sub("", name))
        words = ["video" if word == "vid" else word for word in words]  # CholecT50 reuses Cholec80
        normalized = " ".join(word.lstrip("0") or "0" for word in words) or name
        return self.id_hash or hash_value([self.generated, normalized])

    @cached_property
    def content_hash(self) -> str:
        """A hash of all fields."""
        values = (getattr(self, spec.name) for spec in fields(self))
        return hash_value(
            [hash_value(value.encode()) if isinstance(value, str) else value for value in values]
        )

    def to_anonymous(self) -> SurgeryFingerprint:
        """Replace the name with a pseudonym and drop the thumbnails, for files that are shared."""
        return replace(
            self,
            name=to_pseudonym(self.name),
            id_hash=self.id_key,
            thumbnails="",
            subsecond_thumbnails="",
            seconds=None,
        )


def to_pseudonym(name: str) -> str:
    """Hash a surgery's name. A pseudonym is returned unchanged."""
    return name if _PSEUDONYM.fullmatch(name) else f"hashed-{hash_value(name)}"


def hash_video_segments(parts: Sequence[Part]) -> list[tuple[str, float, float]]:
    """Identify each segment's file by its path and size. Labels may name a file that is absent."""
    segments = []
    for part in parts:
        size = part.file.stat().st_size if part.file.exists() else None
        segments.append((hash_value([str(part.file.resolve()), size]), part.start_s, part.end_s))
    return segments
