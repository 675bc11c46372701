"""The covariate options of `predict`: `--fact` for all surgeries, `--facts` per surgery."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import Problems, UserError
from ..sources.surgeries.covariates import read_covariates, validate_covariate_values
from .duration import DurationPredictor


@dataclass(frozen=True)
class CovariateArguments:
    """Covariate values from the command line.

    Args:
        assignments: `name=value` strings that apply to every surgery.
        table_path: Table of the remaining covariates, with one row per video.
    """

    assignments: Sequence[str] = ()
    table_path: Path | None = None

    def _parse_assignments(self, predictor: DurationPredictor) -> dict[str, object]:
        values: dict[str, object] = {}
        with Problems() as errors:
            for assignment in self.assignments:
                name, separator, text = assignment.partition("=")
                if not separator:
                    errors.add(
                        f"--fact {assignment}: has no value. Write --fact name=value.", key="--fact"
                    )
                    continue
                with errors.collect():
                    ((name, value),) = validate_covariate_values(
                        predictor.facts, {name: text}
                    ).items()
                    if values.setdefault(name, value) != value:
                        errors.add(
                            f"--fact {name}: is given twice, with different values. Remove one.",
                            key="--fact",
                        )
        return values

    def resolve_per_surgery(
        self, predictor: DurationPredictor | None, names: Collection[str]
    ) -> dict[str, dict[str, object]]:
        """Resolve and validate the covariates of all surgeries before any is predicted.

        Args:
            predictor: The duration predictor, or None if the command has none.
            names: Surgery names.

        Returns:
            Covariate values by surgery name and covariate name.

        Raises:
            UserError: If a value is invalid or missing, or the model takes no covariates.
        """
        if predictor is None or not predictor.facts:
            if self.assignments or self.table_path:
                raise UserError(
                    "The model was trained without facts (covariates). Omit --fact and --facts."
                )
            return {name: {} for name in names}
        common_values = self._parse_assignments(predictor)
        value_types = {
            covariate.name: covariate.value_type
            for covariate in predictor.facts
            if covariate.name not in common_values
        }
        table_values = (
            read_covariates([self.table_path], value_types, names) if self.table_path else {}
        )
        values = {name: {**table_values.get(name, {}), **common_values} for name in names}
        for surgery_values in values.values():
            predictor.require_facts(validate_covariate_values(predictor.facts, surgery_values))
        return values
