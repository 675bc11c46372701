"""Causal temporal smoothing of segmentation logits."""

import math
from dataclasses import replace

import numpy as np

from ..sources.io.images import resize_frame
from .anatomy import AnatomyResult

DEFAULT_SMOOTHING_S = 0.25
MOTION_SCALE_GRAY_LEVELS = 10.0
"""A pixel that changes by this many gray levels has its previous logit's weight scaled by 1/e."""


class Smoother:
    """An exponential moving average of one video's logits, which resets where there is motion.

    Args:
        smoothing_s: Time constant in static regions, in seconds. Defaults to 0.25. A value of 0
            disables smoothing.
    """

    def __init__(self, smoothing_s: float = DEFAULT_SMOOTHING_S) -> None:
        self.smoothing_s = smoothing_s
        self._previous_state: tuple[np.ndarray, np.ndarray, float] | None = None

    def push(self, result: AnatomyResult, frame: np.ndarray, time_s: float) -> AnatomyResult:
        """Update the moving average with one frame.

        Args:
            result: The unsmoothed prediction for `frame`.
            frame: RGB uint8 image, shape [H, W, 3] at any resolution, used to detect motion.
            time_s: Timestamp of `frame`, in seconds. The average restarts unless it increases.

        Returns:
            `result` with smoothed `raw_logits`.
        """
        if not self.smoothing_s:
            return result
        logits = result.raw_logits
        green_channel = result.window.crop_frame(frame)[..., 1]
        gray = resize_frame(green_channel, list(logits.shape[1:])).astype(np.float32)
        if self._previous_state is not None and time_s > self._previous_state[2]:
            previous_logits, previous_gray, previous_time_s = self._previous_state
            decay = math.exp((previous_time_s - time_s) / self.smoothing_s)
            previous_weight = decay * np.exp(
                -np.square((gray - previous_gray) / MOTION_SCALE_GRAY_LEVELS)
            )
            logits = logits + previous_weight * (previous_logits - logits)
        self._previous_state = logits, gray, time_s
        return replace(result, raw_logits=logits)
