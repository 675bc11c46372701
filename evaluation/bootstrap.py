"""95% bootstrap intervals that resample whole surgeries, whose frames are correlated."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from .results import compute_mean_along_axis, safe_divide

RESAMPLE_COUNT = 4000


def compute_binned_precision(frame_counts: np.ndarray, positive_counts: np.ndarray) -> np.ndarray:
    """Compute the precision at each bin's lower edge, from counts [..., bins] by falling score."""
    return np.nan_to_num(safe_divide(positive_counts.cumsum(-1), frame_counts.cumsum(-1)))


def _compute_pooled_average_precision(totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    corrections, frame_counts, positive_counts = (
        np.tensordot(weights, totals[:, row], 1) for row in range(3)
    )
    precision_sums = (corrections * compute_binned_precision(frame_counts, positive_counts)).sum(-1)
    return compute_mean_along_axis(safe_divide(precision_sums, positive_counts.sum(-1)), axis=-1)


def compute_pooled_metric(totals: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Compute sum / count over surgeries, averaged over groups such as classes.

    Average precision is no such ratio. Its totals are histograms of the scores, whose three rows
    are: the sum over positive frames of their exact precision divided by their bin's; the frame
    count; and the positive count. The first makes the result exact if all weights are 1.

    Args:
        totals: Sums and counts [surgeries, 2, groups], or histograms [surgeries, 3, labels, bins].
        weights: Multiplicity of each surgery, shape [..., surgeries]. None gives each weight 1.

    Returns:
        The metric, shape [...].
    """
    weights = np.ones(len(totals)) if weights is None else weights
    if totals.ndim == 4:
        return _compute_pooled_average_precision(totals, weights)
    return compute_mean_along_axis(
        safe_divide(weights @ totals[:, 0], weights @ totals[:, 1]), axis=-1
    )


@lru_cache(maxsize=8)
def _draw_resample_weights(surgery_count: int) -> np.ndarray:
    """Draw each surgery's multiplicity in each resample, shape [RESAMPLE_COUNT, surgery_count]."""
    probabilities = np.full(surgery_count, 1 / surgery_count)
    weights = np.random.default_rng(0).multinomial(surgery_count, probabilities, RESAMPLE_COUNT)
    return weights.astype(float)


def compute_bootstrap_interval(
    totals: np.ndarray, baseline: np.ndarray | None = None
) -> tuple[float, float]:
    """Compute the 95% percentile interval of a pooled metric or of a paired difference.

    Args:
        totals: Sums and counts, shape [surgeries, 2, groups].
        baseline: Totals on the same surgeries, whose metric is subtracted in each resample.

    Returns:
        The lower and upper bound. NaN for fewer than two surgeries or an undefined metric.
    """
    surgery_count = len(totals)
    if surgery_count < 2:
        return np.nan, np.nan
    weights = _draw_resample_weights(surgery_count)
    estimates = compute_pooled_metric(totals, weights) - (
        0 if baseline is None else compute_pooled_metric(baseline, weights)
    )
    if np.isnan(estimates).all():
        return np.nan, np.nan
    low, high = np.nanquantile(estimates, [0.025, 0.975])
    return float(low), float(high)


def stack_sums_and_counts(values: ArrayLike, counts: ArrayLike | None = None) -> np.ndarray:
    """Convert per-surgery values to totals of shape [surgeries, 2, groups].

    Args:
        values: Shape [surgeries] or [surgeries, groups].
        counts: Number of terms that each value is the sum of. None counts NaN as 0 terms and
            any other value as 1.
    """
    values = np.asarray(values, float)
    counts = ~np.isnan(values) if counts is None else counts
    return np.atleast_3d(np.stack([np.nan_to_num(values), counts], axis=1))
