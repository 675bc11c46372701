"""The container of evaluation results, and arithmetic that treats NaN as a missing value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .metric_specs import MetricCatalog

Rows = list[dict[str, Any]]


@dataclass
class Results:
    """Metrics by key, and tables by name."""

    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Rows] = field(default_factory=dict)
    by_case: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Sums and counts of shape [2, groups], by metric key and surgery."""
    catalog: MetricCatalog = field(default_factory=MetricCatalog)
    """The declarations of the metrics."""

    def add_row(self, table: str, **row: Any) -> None:
        self.tables.setdefault(table, []).append(row)

    def add_totals(self, prefix: str, surgeries: Iterable[str], totals: Mapping[str, Any]) -> None:
        """Store per-surgery totals, omitting metrics that are undefined for every surgery.

        Args:
            prefix: Prepended to each key of `totals`.
            surgeries: Surgery names, in row order.
            totals: Sums and counts of shape [surgeries, 2, groups], by metric name.
        """
        surgeries = list(surgeries)
        for key, values in totals.items():
            if values[:, 1].any():
                self.by_case[prefix + key] = dict(zip(surgeries, values, strict=True))


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Divide elementwise without warnings. 0 / 0 is NaN, never 0 or 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.true_divide(np.asarray(numerator), np.asarray(denominator))


def compute_mean_along_axis(values: ArrayLike, axis: int = 0) -> np.ndarray:
    """Compute the mean along `axis`, ignoring NaN."""
    values = np.asarray(values, float)
    return safe_divide(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def compute_mean(values: ArrayLike) -> float:
    """Compute the mean of all elements, ignoring NaN."""
    return float(compute_mean_along_axis(np.ravel(values)))


def compute_sample_sd(values: ArrayLike) -> float:
    """Compute the sample standard deviation, ignoring NaN; NaN for fewer than two values."""
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    return float(values.std(ddof=1)) if len(values) > 1 else np.nan


def format_sd_key(key: str) -> str:
    """Format the key of a metric's SD, keeping a unit suffix last: `mae_s` gives `mae_sd_s`."""
    return f"{key[:-2]}_sd_s" if key.endswith("_s") else f"{key}_sd"
