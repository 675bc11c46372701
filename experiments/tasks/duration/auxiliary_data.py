"""Auxiliary inputs of a duration run: `data.facts` and `data.label_only`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ....core.files import hash_value
from ....core.manifest import TrainingStatistics
from ....core.records import Fold
from ....estimators.elapsed_time_baselines import SurgeonMedian
from ....estimators.forecast import ForecastEstimator, ForecastWithoutCovariates
from ....processing.covariates import (
    Z_SCORE_CLIP_LIMIT,
    Covariate,
    CovariateValues,
    normalize_category,
)
from ....sources.prepared.label_only import LabelOnlySurgeries
from ....sources.prepared.surgeries import PreparedSurgeries
from ....sources.surgeries.covariates import CovariateTable, find_surgeon_covariate
from ...pipeline.task import FoldOutput
from .config import DurationConfig


class AuxiliaryData:
    """A run's covariates and label-only surgeries, both optional."""

    def __init__(self, config: DurationConfig, data: PreparedSurgeries) -> None:
        self.data = data
        self.covariates = CovariateTable.from_dataset(data.root, data.dataset, config.data.facts)
        self.surgeon = find_surgeon_covariate(self.covariates.covariate_types)
        self.label_only = None
        if config.data.label_only:
            self.label_only = LabelOnlySurgeries(
                config.data.label_only,
                data,
                self.covariates.covariate_types,
                config.data.duplicate_overrides,
            )
        self.methods = [SurgeonMedian.name] if self.surgeon else []
        # A sweep ranks trials by the forecast only, so trials skip the covariate ablation.
        if (
            self.covariates.covariate_types
            and ForecastEstimator.name in config.methods
            and not config.run.trial
        ):
            self.methods.append(ForecastWithoutCovariates.name)

    def hash_covariates(self, names: Iterable[str]) -> dict[str, Any]:
        """Hash the covariates of the surgeries in `names`, for a stage's cache key."""
        values: list[CovariateValues] = [self.covariates.values[name] for name in names]
        return (
            {"data.facts": hash_value([self.covariates.format_specs(), values])}
            if self.covariates.covariate_types
            else {}
        )

    def hash_label_only(self) -> dict[str, Any]:
        return (
            {"data.label_only": hash_value(self.label_only.get_hash_inputs())}
            if self.label_only
            else {}
        )

    def fit_covariates(self, fold: Fold) -> list[Covariate]:
        """Fit the covariate encodings in the same way as the DataModule of `fold`."""
        label_only_covariates = self.label_only.covariates if self.label_only else None
        return self.covariates.fit_covariates(fold.original_train, label_only_covariates)

    def add_statistics(self, statistics: TrainingStatistics, fold: Fold) -> TrainingStatistics:
        """Return `statistics` with the covariate statistics of the forecast's training `fold`."""
        training = fold.original_train
        by_surgeon: dict[str, list[int]] = {}
        for name, duration_s in zip(training, self.data.get_durations_s(training), strict=True):
            if self.surgeon and (surgeon := self.covariates.values[name][self.surgeon]) is not None:
                by_surgeon.setdefault(normalize_category(surgeon), []).append(duration_s)
        return replace(
            statistics,
            facts=self.fit_covariates(fold) or None,
            surgeon_fact=self.surgeon,
            surgeon_durations_s=by_surgeon or None,
        )

    def iter_protocol_notes(self, outputs: Sequence[FoldOutput]) -> Iterator[str]:
        """Yield protocol notes on the auxiliary data. They contain no covariate values."""
        for name in self.covariates.covariate_types:
            by_fold = [
                (output, _find_covariate(output.manifest.statistics.facts, name))
                for output in outputs
            ]
            value_types = " or ".join(sorted({covariate.value_type for _, covariate in by_fold}))
            values = [
                (covariate, self.covariates.values[surgery][name])
                for output, covariate in by_fold
                for surgery in output.fold.test
            ]
            unknown_count = sum(
                value is None or covariate.is_unseen_category(value) for covariate, value in values
            )
            yield (
                f"The fact {name} is a {value_types}, not known or new in {unknown_count} "
                "test surgeries."
            )
            if clipped_count := sum(covariate.is_clipped(value) for covariate, value in values):
                yield (
                    f"{name} is clipped to {Z_SCORE_CLIP_LIMIT:g} SDs from the training mean in "
                    f"{clipped_count} test surgeries."
                )
        if self.label_only:
            used_count = len(self.label_only.surgery_summaries)
            yield (
                f"The forecast also trained on {used_count} surgeries with labels only, filled "
                "with the inputs of training surgeries. "
                f"{len(self.label_only.data.surgery_summaries) - used_count} more were "
                "left out, as they are in the data set too."
            )


def _find_covariate(covariates: Sequence[Covariate] | None, name: str) -> Covariate:
    return next(covariate for covariate in covariates or () if covariate.name == name)
