"""The targets of anticipation: the time until a tool or a phase is next present."""

from collections.abc import Sequence

import numpy as np

NEVER_S = 10**6
"""Longer than any surgery and any horizon."""
MIN_HORIZON_MIN, MAX_HORIZON_MIN = 0.05, 600
MAX_HORIZON_COUNT = 8
EVENT_GROUPS = ("tools", "phases")


def compute_time_to_event_s(is_present: np.ndarray) -> np.ndarray:
    """Compute the seconds until each column of `is_present` [seconds, events] is next true.

    It is 0 while an event is present, and `NEVER_S` if it does not return.
    """
    seconds = np.arange(len(is_present), dtype=np.int32)[:, None]
    next_seconds = np.minimum.accumulate(np.where(is_present, seconds, 2 * NEVER_S)[::-1])[::-1]
    return np.minimum(next_seconds - seconds, NEVER_S)


def compute_targets_min(time_to_event_s: np.ndarray, horizons_min: Sequence[float]) -> np.ndarray:
    """Compute the minutes until each event, limited to each horizon, shape [..., horizons]."""
    return np.minimum(time_to_event_s[..., None] / 60, horizons_min)


def find_horizon_error(horizons_min: Sequence[float]) -> str | None:
    """Describe why `horizons_min` is invalid, or return None."""
    is_in_range = all(MIN_HORIZON_MIN <= horizon <= MAX_HORIZON_MIN for horizon in horizons_min)
    if is_in_range and 1 <= len(set(horizons_min)) == len(horizons_min) <= MAX_HORIZON_COUNT:
        return None
    return (
        f"must be 1 to {MAX_HORIZON_COUNT} different numbers of minutes, each from "
        f"{MIN_HORIZON_MIN} to {MAX_HORIZON_MIN}."
    )


def format_horizon(horizon_min: float) -> str:
    return f"{horizon_min:g}min"


def format_event_columns(
    minutes: np.ndarray, events: Sequence[str], horizons_min: Sequence[float]
) -> dict[str, np.ndarray]:
    """Name and round predictions [seconds, events, horizons], as columns `<event>_<h>min`."""
    return {
        f"{event}_{format_horizon(horizon)}": minutes[:, i, j]
        .astype(float)
        .round(3)
        .clip(0, horizon)
        for i, event in enumerate(events)
        for j, horizon in enumerate(horizons_min)
    }
