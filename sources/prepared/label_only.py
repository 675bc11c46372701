"""Surgeries with labels but no video, which are added to another data set's training subset."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike

import numpy as np

from ...core.errors import UserError, format_truncated_list
from ...processing.covariates import CovariateValues
from ...processing.timelines import forward_fill_phases
from ..cache.layout import find_cache_root
from ..deduplication.duplicates import DuplicateOverrides
from ..io.name_lookup import find_unmatched_names
from ..surgeries.covariates import CovariateTable, find_covariate_files, read_covariates
from .base import ReaderOptions, SurgerySummary
from .surgeries import PreparedSurgeries

logger = logging.getLogger(__name__)


class LabelOnlySurgeries:
    """Labelled surgeries, excluding duplicates of the primary data set's surgeries.

    Args:
        root: A directory with phase labels.
        primary_data: The data set to whose training subset they are added.
        covariate_types: The type of each covariate in use, by name.
        overrides: The matches that are not duplicates.
    """

    def __init__(
        self,
        root: str | PathLike[str],
        primary_data: PreparedSurgeries,
        covariate_types: Mapping[str, str | None],
        overrides: DuplicateOverrides,
    ) -> None:
        self.data = PreparedSurgeries(
            root, "phases", options=ReaderOptions(cache=find_cache_root(primary_data.cache))
        )
        self.primary_data = primary_data
        self.overrides = overrides
        dataset = self.data.dataset
        for data in (self.data, primary_data):
            if not data.dataset.phases:
                raise UserError(
                    f"{data.root}: has no phase labels, which data.label_only needs.",
                    key="data.label_only",
                )
        if unknown := find_unmatched_names(dataset.phases, primary_data.dataset.phases):
            raise UserError(
                f"{self.data.root}: has the phases {format_truncated_list(unknown)}, which "
                f"{primary_data.root} lacks. Rename any that are the same phase, and remove the "
                "rows of the rest.",
                key="data.label_only",
            )
        paths = find_covariate_files(self.data.root, dataset)
        covariate_types = covariate_types if paths else {}
        self.covariates = CovariateTable(
            covariate_types,
            read_covariates(paths if covariate_types else [], covariate_types, dataset.surgeries),
        )

    @cached_property
    def surgery_summaries(self) -> dict[str, SurgerySummary]:
        """The surgeries for training. Duplicates in any subset are excluded, so all folds agree."""
        summaries = self.data.surgery_summaries
        fingerprints = [
            summary.surgery_fingerprint for summary in self.primary_data.surgery_summaries.values()
        ]
        duplicate_names = {
            duplicate.first.name
            for duplicate in self.data.find_duplicates(fingerprints, self.overrides)
        }
        if len(duplicate_names) == len(summaries):
            raise UserError(
                f"data.label_only: every surgery in {self.data.root} is in the data set too, by "
                "its timeline or its id. If only the ids are alike, set data.unrelated_ids=true.",
                key="data.label_only",
            )
        if duplicate_names:
            logger.warning(
                f"data.label_only: {len(duplicate_names)} of {len(summaries)} surgeries are in the "
                "data set too, by timeline or id, and so left out: "
                f"{format_truncated_list(sorted(duplicate_names))}"
            )
        return {name: summary for name, summary in summaries.items() if name not in duplicate_names}

    def get_phase_indices(self, name: str, classes: Sequence[str]) -> np.ndarray:
        """Return an index into `classes` per second. A gap takes the preceding phase."""
        return forward_fill_phases(self.data.get_phase_indices(name, classes))

    def get_hash_inputs(self) -> list[tuple[str, str, CovariateValues]]:
        """Return all that training depends on: each surgery's name, data hash and covariates."""
        return [
            (name, summary.data_hash, self.covariates.values[name])
            for name, summary in self.surgery_summaries.items()
        ]
