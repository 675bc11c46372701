"""One configuration's scores by seed and surgery, and the estimates computed from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from .metric_specs import MetricCatalog, MetricKey
from .results import Rows, format_sd_key
from .significance import Estimate, MetricSamples, compute_paired_difference, estimate_metric

TotalsBySurgery = Mapping[str, Mapping[str, Any]]
"""Sums and counts of shape [2, groups], by metric key and surgery (`Results.by_case`)."""


@dataclass(frozen=True)
class SeedScores:
    """The scores of one or more seeds, all on the same surgeries."""

    totals_by_seed: Sequence[TotalsBySurgery]
    catalog: MetricCatalog
    is_external: bool = False
    """Whether these are external predictions, which cannot be rerun with another seed."""

    @property
    def metric_keys(self) -> list[MetricKey]:
        common_keys = (
            key
            for key in self.totals_by_seed[0]
            if all(key in seed_totals for seed_totals in self.totals_by_seed)
        )
        return list(map(self.catalog.parse_key, common_keys))

    @property
    def primary_keys(self) -> list[MetricKey]:
        return self.catalog.select_primary_keys(self.totals_by_seed[0])

    def get_summary_keys(self, primary_key: MetricKey) -> list[MetricKey]:
        """Return the available summary table keys for the method of `primary_key`."""
        summary_keys = (
            replace(primary_key, quantity=quantity)
            for quantity in self.catalog.summaries[primary_key.quantity]
        )
        return [key for key in summary_keys if str(key) in self.totals_by_seed[0]]

    def list_surgeries(self, key: MetricKey) -> list[str]:
        return list(self.totals_by_seed[0][str(key)])

    def get_metric_samples(
        self, key: MetricKey, surgeries: Sequence[str] | None = None
    ) -> MetricSamples:
        surgeries = self.list_surgeries(key) if surgeries is None else surgeries
        totals = [
            np.array([seed_totals[str(key)][surgery] for surgery in surgeries], float)
            for seed_totals in self.totals_by_seed
        ]
        bounds = self.catalog.get_spec(str(key)).bounds
        return MetricSamples(totals, self.catalog.is_trained(key), self.is_external, bounds)

    def compute_estimate(self, key: MetricKey) -> Estimate:
        return estimate_metric(self.get_metric_samples(key))

    def compute_mean_and_sd_columns(self, keys: Iterable[MetricKey]) -> dict[str, float]:
        """Compute table columns with the mean and the SD over seeds of each of `keys`."""
        columns = {}
        for key in keys:
            estimate = self.compute_estimate(key)
            columns |= {key.name: estimate.mean, format_sd_key(key.name): estimate.seed_sd}
        return columns

    def find_baseline_key(self, primary_key: MetricKey) -> MetricKey | None:
        """Find the strongest available baseline other than `primary_key` itself."""
        baselines = self.catalog.list_baselines(primary_key.quantity)
        candidates = (replace(primary_key, method=name) for name in baselines)
        return next(
            (
                key
                for key in candidates
                if key != primary_key and str(key) in self.totals_by_seed[0]
            ),
            None,
        )

    def build_summary_table(self) -> Rows:
        """Build rows of each task's result, baseline and paired difference, with 95% intervals."""
        rows = []
        for primary_key in self.primary_keys:
            baseline = self.find_baseline_key(primary_key)
            for key in filter(None, (primary_key, baseline)):
                row = {"metric": primary_key.quantity, "method": key.method or "model"}
                rows.append(row | asdict(self.compute_estimate(key)))
            if baseline:
                paired = compute_paired_difference(
                    self.get_metric_samples(baseline, self.list_surgeries(primary_key)),
                    self.get_metric_samples(primary_key),
                    self.catalog.get_spec(str(primary_key)).higher_is_better,
                )
                difference = {"mean": paired.difference, "low": paired.low, "high": paired.high}
                rows.append({"metric": primary_key.quantity, "method": "difference"} | difference)
        return rows
