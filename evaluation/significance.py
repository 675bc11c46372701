"""Metric estimates and paired differences, with intervals for surgery and seed variance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .bootstrap import compute_bootstrap_interval, compute_pooled_metric
from .results import compute_mean, compute_sample_sd

MIN_SURGERY_COUNT = 10
NOT_SIGNIFICANT = "no clear difference"
INSUFFICIENT_DATA_PREFIX = "no verdict: "
TWO_SEEDS_CAVEAT = (
    "Two seeds estimate the variance between seeds poorly, so the intervals are very wide. A third "
    "seed is needed, as in seeds=[0,1,2]."
)


@dataclass(frozen=True)
class MetricSamples:
    """One metric of a run, or of a group of seeds."""

    totals_by_seed: Sequence[np.ndarray]
    """For each seed, the metric's sums and counts of shape [surgeries, 2, groups]."""
    is_trained: bool
    """Whether the result depends on the seed. A baseline's does not."""
    assumes_equal_variance: bool = False
    """Whether this single seed is assumed to have the seed variance of the compared samples."""
    bounds: tuple[float, float] = (0, np.inf)
    """The metric's smallest and largest possible value."""

    @property
    def scores_by_seed(self) -> list[float]:
        return [float(compute_pooled_metric(totals)) for totals in self.totals_by_seed]

    @property
    def mean_totals(self) -> np.ndarray:
        return np.mean(self.totals_by_seed, axis=0)

    @property
    def valid_surgery_mask(self) -> np.ndarray:
        """Mask of the surgeries for which the metric is defined; a class may be absent in some."""
        return self.mean_totals[:, 1].reshape(len(self.mean_totals), -1).any(-1)

    @property
    def has_seed_variance(self) -> bool:
        return self.is_trained and len(self.totals_by_seed) > 1


@dataclass(frozen=True)
class Estimate:
    """A score as the mean over seeds, with its 95% interval."""

    mean: float
    low: float
    high: float
    seed_sd: float


@dataclass(frozen=True)
class Difference:
    """A paired difference, with its 95% interval and its significance result, `verdict`."""

    difference: float
    low: float
    high: float
    verdict: str


def _compute_seed_margin(sample_groups: Sequence[MetricSamples]) -> float:
    """Compute the half-width of Welch's 95% interval from the groups with several seeds."""
    from scipy.special import stdtrit

    multi_seed_groups = [samples for samples in sample_groups if samples.has_seed_variance]
    seed_counts = np.array([len(samples.totals_by_seed) for samples in multi_seed_groups])
    equal_variance_count = sum(samples.assumes_equal_variance for samples in sample_groups)
    variances = np.nan_to_num(
        [compute_sample_sd(samples.scores_by_seed) ** 2 for samples in multi_seed_groups]
    ) * (1 / seed_counts + equal_variance_count)
    if variances.sum() < 1e-18:
        return 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (seed_counts - 1)).sum()
    return float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum()))


def _compute_small_sample_correction(surgery_count: int) -> float:
    """Compute the factor by which a bootstrap interval over `surgery_count` is too narrow."""
    from scipy.special import ndtri, stdtrit

    return float(
        stdtrit(surgery_count - 1, 0.975)
        / ndtri(0.975)
        * np.sqrt(surgery_count / max(1, surgery_count - 1))
    )


def _compute_confidence_interval(
    center: float, samples: MetricSamples, baseline: MetricSamples | None = None
) -> tuple[float, float]:
    """Compute the 95% interval of the score of `samples`, or its difference from `baseline`."""
    sample_groups = [samples, baseline] if baseline else [samples]
    is_valid = np.any([group.valid_surgery_mask for group in sample_groups], axis=0)
    totals = [group.mean_totals[is_valid] for group in sample_groups]
    bootstrap_center = compute_pooled_metric(totals[0]) - (
        compute_pooled_metric(totals[1]) if baseline else 0
    )
    correction = _compute_small_sample_correction(int(is_valid.sum()))
    margins = (np.array(compute_bootstrap_interval(*totals)) - bootstrap_center) * correction
    lower_margin, upper_margin = np.hypot(margins, _compute_seed_margin(sample_groups)).tolist()
    # Averaging equal seeds leaves rounding errors, which must not become significant.
    return round(center - lower_margin, 9) + 0.0, round(center + upper_margin, 9) + 0.0


def estimate_metric(samples: MetricSamples) -> Estimate:
    """Estimate the mean over seeds, with a 95% interval clipped to the metric's range."""
    center = compute_mean(samples.scores_by_seed)
    low, high = np.clip(_compute_confidence_interval(center, samples), *samples.bounds).tolist()
    seed_sd = compute_sample_sd(samples.scores_by_seed) if samples.is_trained else np.nan
    return Estimate(center, low, high, seed_sd)


def compute_paired_difference(
    reference: MetricSamples, candidate: MetricSamples, higher_is_better: bool | None
) -> Difference:
    """Compute `candidate` minus `reference`, and test its significance at the 5% level.

    Args:
        reference: Samples that are subtracted.
        candidate: Samples of the same metric on the same surgeries, in the same order.
        higher_is_better: Direction in which the metric improves. With None, a significant
            result is "higher" or "lower" instead of "better" or "worse".
    """
    difference = compute_mean(candidate.scores_by_seed) - compute_mean(reference.scores_by_seed)
    bounds = _compute_confidence_interval(difference, candidate, reference)
    max_difference = candidate.bounds[1] - candidate.bounds[0]
    low, high = np.clip(bounds, -max_difference, max_difference).tolist()
    sample_groups = (reference, candidate)
    any_seed_variance = any(samples.has_seed_variance for samples in sample_groups)
    lacks_seed_variance = any(
        samples.is_trained
        and not samples.has_seed_variance
        and not (samples.assumes_equal_variance and any_seed_variance)
        for samples in sample_groups
    )
    if low <= 0 <= high:
        verdict = NOT_SIGNIFICANT
    elif (reference.valid_surgery_mask & candidate.valid_surgery_mask).sum() < MIN_SURGERY_COUNT:
        verdict = f"{INSUFFICIENT_DATA_PREFIX}under {MIN_SURGERY_COUNT} surgeries"
    elif lacks_seed_variance:
        verdict = f"{INSUFFICIENT_DATA_PREFIX}one seed"
    elif higher_is_better is None:
        verdict = "higher" if low > 0 else "lower"
    else:
        verdict = "better" if (low > 0) == higher_is_better else "worse"
    return Difference(difference, low, high, verdict)
