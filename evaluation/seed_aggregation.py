"""Aggregation of results over seeds: means, SDs and concatenated tables."""

from collections.abc import Mapping

import numpy as np

from .bootstrap import compute_pooled_metric
from .metric_specs import MetricKey
from .results import Results, Rows, compute_mean, compute_sample_sd, format_sd_key
from .seed_scores import SeedScores

SEED_SD_PREFIX = "seed_sd/"
"""Prepended to a metric's key to form the key of its SD over seeds."""


def _build_method_table(scores: SeedScores) -> Rows:
    """Build a row of summary metrics for each method."""
    quantities = [primary_key.quantity for primary_key in scores.primary_keys]
    rows: dict[str, dict] = {}
    for primary_key in (key for key in scores.metric_keys if key.name in quantities):
        row = rows.setdefault(primary_key.method, {"method": primary_key.method or "model"})
        row |= scores.compute_mean_and_sd_columns(scores.get_summary_keys(primary_key))
    return list(rows.values())


def _build_surgery_table(scores: SeedScores) -> Rows:
    """Build a row of primary metrics for each surgery, sorted from worst to best."""

    def compute_columns(key: MetricKey, surgery: str) -> dict[str, float]:
        values = [
            compute_pooled_metric(np.array([totals[str(key)][surgery]]))
            for totals in scores.totals_by_seed
        ]
        return {key.name: compute_mean(values), format_sd_key(key.name): compute_sample_sd(values)}

    sort_key = scores.primary_keys[0]
    rows: Rows = [{"case": surgery} for surgery in scores.list_surgeries(sort_key)]
    for key in scores.primary_keys:
        rows = [row | compute_columns(key, row["case"]) for row in rows]
    sign = 1 if scores.catalog.get_spec(str(sort_key)).higher_is_better else -1
    return sorted(rows, key=lambda row: np.nan_to_num(sign * row[sort_key.name], nan=np.inf))


def aggregate_seed_results(results_by_seed: Mapping[int, Results]) -> Results:
    """Average the metrics over seeds, and concatenate the tables with a `seed` column."""
    catalog = next(iter(results_by_seed.values())).catalog
    aggregated = Results(catalog=catalog)
    for seed, results in results_by_seed.items():
        for name, rows in results.tables.items():
            aggregated.tables.setdefault(name, []).extend({"seed": seed} | row for row in rows)
    for key in dict.fromkeys(
        key for results in results_by_seed.values() for key in results.metrics
    ):
        seed_columns = {
            f"seed_{seed}": results.metrics.get(key, np.nan)
            for seed, results in results_by_seed.items()
        }
        values = list(seed_columns.values())
        aggregated.metrics |= {
            key: compute_mean(values),
            SEED_SD_PREFIX + key: compute_sample_sd(values),
        }
        aggregated.add_row(
            "seeds",
            metric=key,
            mean=compute_mean(values),
            seed_sd=compute_sample_sd(values),
            **seed_columns,
        )
    scores = SeedScores([results.by_case for results in results_by_seed.values()], catalog)
    if not scores.primary_keys:  # no metric is known by surgery
        return aggregated
    aggregated.tables["headline"] = scores.build_summary_table()
    aggregated.tables["methods"] = _build_method_table(scores)
    aggregated.tables["surgeries"] = _build_surgery_table(scores)
    return aggregated
