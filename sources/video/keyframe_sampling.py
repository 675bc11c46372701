"""Fast sampling of a few keyframes from a video."""

from collections.abc import Iterator

import numpy as np

from ...core.records import Part
from .color_conversion import to_rgb
from .containers import open_video


def sample_keyframes(segment: Part, max_count: int) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (time_s, RGB frame) for up to `max_count` evenly spaced keyframes of `segment`.

    No other frames are decoded.
    """
    with open_video(segment.file) as (container, stream):
        time_base_s = float(stream.time_base or 0)
        origin_pts = stream.start_time or 0
        previous_time_s = -np.inf
        if not time_base_s:
            return
        target_times_s = np.linspace(segment.start_s, segment.end_s, 2 * max_count + 1)[1::2]
        for target_time_s in target_times_s:
            container.seek(origin_pts + int(target_time_s / time_base_s), stream=stream)
            frame = next(container.decode(stream), None)
            if frame is not None and frame.pts is not None:
                time_s = (frame.pts - origin_pts) * time_base_s
                if time_s > previous_time_s and segment.start_s <= time_s < segment.end_s:
                    previous_time_s = time_s
                    yield time_s, to_rgb(frame)
