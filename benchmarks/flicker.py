"""Flicker of an anatomy model's masks on the real clips, with and without smoothing.

    LAPSIGHT_DATA=... python benchmarks/flicker.py MODEL

A flicker is a pixel, or a whole structure, that is on or off for a single frame. Lag shows as
less agreement with the masks of a mean over five frames, centred on each.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from lapsight.inference import Smoother, load
from lapsight.inference.smoothing import DEFAULT_SMOOTHING_S
from lapsight.processing.black_borders import BlackBorderDetector
from lapsight.sources.video.color_conversion import to_rgb
from lapsight.sources.video.frame_sources import FileFrameSource

MASK_SHAPE = (120, 214)


def stack_masks(result):
    return np.stack(list(result.masks_at(MASK_SHAPE).values()))


def count_flickers(series):
    """Count the values that differ from both neighbors along the first axis."""
    return np.count_nonzero((series[1:-1] != series[:-2]) & (series[1:-1] != series[2:]))


def iter_centered_mean_masks(results):
    for index, result in enumerate(results):
        window_logits = [neighbor.raw_logits for neighbor in results[max(0, index - 2) : index + 3]]
        yield stack_masks(replace(result, raw_logits=np.mean(window_logits, 0)))


def compute_flicker_counts(predictor, clip, smoothers):
    border_detector = BlackBorderDetector(predictor.manifest.crop)
    results = []
    masks_by_smoother = [[] for _ in smoothers]
    for timestamped in FileFrameSource(clip, every_frame=True):
        frame = to_rgb(timestamped.frame)
        crop_box = border_detector.update_crop_box(frame, timestamped.time_s)
        (logits,) = predictor.raw_logits([crop_box.crop_frame(frame)])
        results.append(predictor.result(logits, frame.shape, crop_box))
        for masks, smoother in zip(masks_by_smoother, smoothers, strict=True):
            masks.append(stack_masks(smoother.push(results[-1], frame, timestamped.time_s)))
    reference = np.array(list(iter_centered_mean_masks(results)))
    counts = []
    for masks in map(np.array, masks_by_smoother):
        pixel_flickers = count_flickers(masks)
        structure_flickers = count_flickers(masks.any((2, 3)))
        intersection = (masks & reference).sum()
        union = (masks | reference).sum()
        counts.append([pixel_flickers, masks.sum(), structure_flickers, intersection, union])
    return counts


if __name__ == "__main__":
    predictor = load(sys.argv[1])
    smoothing_values_s = (0, DEFAULT_SMOOTHING_S)
    clips = sorted(Path(os.environ["LAPSIGHT_DATA"]).glob("clips/clip*.mp4"))
    totals = np.sum(
        [
            compute_flicker_counts(predictor, clip, list(map(Smoother, smoothing_values_s)))
            for clip in clips
        ],
        0,
    )
    for smoothing_s, counts in zip(smoothing_values_s, totals, strict=True):
        pixel_flickers, area, structure_flickers, intersection, union = counts
        print(
            f"Smoothing over {smoothing_s} s: {pixel_flickers / area:.2%} of the masks' area "
            f"flickers, {structure_flickers} structures blink, and the IoU with the centred mean "
            f"is {intersection / union:.3f}"
        )
