"""The page that plays a video beside its predictions. `review.js` draws it from JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ..core.files import to_json, write_bytes
from .charts import get_palette_color
from .overlay import get_class_color
from .page import render_template

CONTOUR_TOLERANCE_PX = 1.0
MASK_COORDINATE_RANGE = 1000
"""The width and the height of a frame in the coordinates of its contours."""


@dataclass(frozen=True)
class BandTrack:
    """A class for each second, drawn as colored segments."""

    group: str
    name: str
    classes: Sequence[str]
    values: np.ndarray
    """Indices into `classes`. A negative one is unlabeled."""
    error_starts_s: Sequence[int] = ()

    def to_dict(self) -> dict[str, Any]:
        colors = [get_palette_color(index) for index in range(len(self.classes))]
        return vars(self) | {"values": self.values.tolist(), "colors": colors}


@dataclass(frozen=True)
class CurveTrack:
    """A number for each second, drawn as a line."""

    group: str
    name: str
    unit: str
    values: np.ndarray
    target: np.ndarray | None = None
    bounds: Sequence[np.ndarray] = ()
    """The lower and the upper bound of the 80% interval, or empty."""
    maximum: float | None = None
    """The top of the axis, which starts at 0. None fits the axis to the data."""
    error_starts_s: Sequence[int] = ()

    def to_dict(self) -> dict[str, Any]:
        def round_values(values: np.ndarray) -> list[float]:
            return np.round(values.astype(float), 3).tolist()

        curves = [self.values, *self.bounds, *([] if self.target is None else [self.target])]
        all_values = np.concatenate(curves).astype(float)
        return vars(self) | {
            "values": round_values(self.values),
            "target": None if self.target is None else round_values(self.target),
            "bounds": list(map(round_values, self.bounds)),
            "minimum": np.nanmin(all_values, initial=0),
            "maximum": self.maximum or np.nanmax(all_values, initial=1e-9),
        }


type Track = BandTrack | CurveTrack
type MaskFrame = tuple[float, list[str]]
"""A frame's time in seconds, and an SVG path for each class."""


@dataclass(frozen=True)
class ReviewMasks:
    """The contours of a video's masks."""

    classes: Sequence[str]
    frames: Sequence[MaskFrame]


def _trace_mask(mask: np.ndarray) -> str:
    import shapely
    from contourpy import contour_generator

    if not mask.any():
        return ""
    scale, path = MASK_COORDINATE_RANGE / np.array(mask.shape[::-1]), ""
    lines: Any = contour_generator(z=np.pad(mask, 1)).lines(0.5)
    for line in lines:
        simplified = shapely.LineString(line).simplify(CONTOUR_TOLERANCE_PX)
        points = ((shapely.get_coordinates(simplified)[:-1] - 0.5) * scale).round().astype(int)
        path += f"M{' '.join(map(str, points.ravel().tolist()))}Z"
    return path


def trace_mask_frame(time_s: float, masks: Iterable[np.ndarray]) -> MaskFrame:
    """Trace the boolean `masks` [height, width] of the frame at `time_s`."""
    return round(time_s, 3), list(map(_trace_mask, masks))


def write_review_page(
    path: Path,
    title: str,
    video_file_name: str,
    duration_s: float,
    tracks: Sequence[Track],
    masks: ReviewMasks | None,
    notes: Sequence[str] = (),
) -> None:
    """Write the page, which loads only the video `video_file_name` from its own directory."""
    classes = masks.classes if masks else []
    data = {
        "duration_s": duration_s,
        "tracks": [track.to_dict() for track in tracks],
        "structures": [
            {"name": name, "color": f"rgb{get_class_color(i)}"} for i, name in enumerate(classes)
        ],
        "mask_frames": masks.frames if masks else [],
    }
    html = render_template(
        "review.html",
        "review.js",
        title=title,
        notes=notes,
        video_url=quote(video_file_name),
        coordinate_range=MASK_COORDINATE_RANGE,
        data=to_json(data),
    )
    write_bytes(path, html, is_private=True)
