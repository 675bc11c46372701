"""Parsing of covariates from tables and arguments, and inference of their types."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from ...core.errors import Problems, UserError, format_truncated_list, suggest_closest_name
from ...core.records import SurgeryDataset
from ...processing.covariates import Covariate, CovariateValue, CovariateValues
from ..io.name_lookup import NameMatcher, find_name_indices, normalize_name
from ..io.tables import NotANumberError, Table, find_table, parse_number, read_table

COVARIATES_FILE = "facts.csv"
VIDEO_ALIASES = {"surgery": "video", "case": "video", "video id": "video"}
COVARIATE_TYPES = ("number", "category")
MISSING_VALUE_TOKENS = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "unknown"}
SURGEON_COLUMN_NAMES = {"surgeon", "surgeonid", "surgeonname", "operator"}
ID_COLUMN_SUFFIXES = {
    "id",
    "code",
    "surgeon",
    "operator",
    "assistant",
    "team",
    "room",
    "theatre",
    "site",
}
"""Last words of column names that indicate categorical ids."""
MIN_SURGERIES_FOR_UNIQUENESS_CHECK = 12
"""With at least this many surgeries, an informative covariate repeats some category."""
MAX_OUTCOME_CORRELATION = 0.99
MIN_CORRELATED_SURGERIES = 6
"""With fewer surgeries, a correlation above `MAX_OUTCOME_CORRELATION` can occur by chance."""


def _is_id_column(name: str) -> bool:
    words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return normalize_name(name) in SURGEON_COLUMN_NAMES or bool(
        ID_COLUMN_SUFFIXES.intersection(words[-1:])
    )


def find_surgeon_covariate(names: Iterable[str]) -> str | None:
    """Return the first of `names` that identifies the surgeon, or None."""
    return next((name for name in names if normalize_name(name) in SURGEON_COLUMN_NAMES), None)


def parse_covariate_specs(specs: Sequence[str]) -> dict[str, str | None]:
    """Map each name in `data.facts` to its type, or to None if it must be inferred from values.

    A `:number` or `:category` suffix sets the type. Otherwise an id column is a category.
    """
    covariate_types: dict[str, str | None] = {}
    for spec in specs:
        name, _, value_type = spec.rpartition(":")
        if value_type not in COVARIATE_TYPES:
            name = spec
            value_type = "category" if _is_id_column(spec) else None
        if find_name_indices([name], list(covariate_types)) != [None]:
            raise UserError(f"data.facts: has {name} twice. Remove one.", key="data.facts")
        covariate_types[name] = value_type
    return covariate_types


def parse_covariate_value(
    cell: str, value_type: str | None, decimal: str | None = "."
) -> CovariateValue:
    """Parse a cell as a number, a category, or None for a missing value.

    Args:
        cell: Text to parse.
        value_type: "number", "category", or None to accept either.
        decimal: Decimal mark, or None if it is unknown.

    Raises:
        ValueError: If `cell` is invalid. The message gives the reason and the fix.
    """
    if cell.strip().casefold() in MISSING_VALUE_TOKENS:
        return None
    try:
        return parse_number(cell.strip(), decimal)
    except ValueError as error:
        if value_type == "category" or (value_type is None and isinstance(error, NotANumberError)):
            return cell
        raise


def _read_covariate_column(
    table: Table, name: str, value_type: str | None, rows: Mapping[str, list[int]]
) -> CovariateValues:
    """Read column `name` for each surgery in `rows`. Other rows are not parsed."""
    cells = table.text(name, required=False)
    decimal = table.decimal_mark()
    values: dict[str, CovariateValue] = {}
    for surgery, surgery_rows in rows.items():
        for row in surgery_rows:
            try:
                value = parse_covariate_value(cells[row], value_type, decimal)
            except ValueError as error:
                raise UserError(f"{table.where(row)}: {name} '{cells[row]}' {error}") from None
            if values.setdefault(surgery, value) != value:
                raise UserError(
                    f"{table.where(row)}: '{surgery}' has a different {name} in line "
                    f"{table.lines[surgery_rows[0]]}. Keep one row for each surgery."
                )
    return values


def _group_rows_by_surgery(table: Table, surgeries: Collection[str]) -> dict[str, list[int]]:
    matcher = NameMatcher(surgeries)
    rows: dict[str, list[int]] = {}
    for row, raw_name in enumerate(table.text("video", required=False)):
        if surgery := matcher.match_surgery(raw_name):
            rows.setdefault(surgery, []).append(row)
    if missing_surgeries := [surgery for surgery in surgeries if surgery not in rows]:
        raise UserError(
            f"{table.path}: has no row for {format_truncated_list(missing_surgeries)}. Add them, "
            "with empty cells for missing values."
        )
    return rows


def read_covariates(
    paths: Sequence[Path], covariate_types: Mapping[str, str | None], surgeries: Collection[str]
) -> dict[str, CovariateValues]:
    """Read each surgery's covariates, taking each column from the first of `paths` that has it."""
    tables = [read_table(path, ["video"], list(covariate_types), VIDEO_ALIASES) for path in paths]
    columns = {}
    with Problems() as errors:
        for name, value_type in covariate_types.items():
            table = next((table for table in tables if name in table), None)
            if table is None:
                available_columns = (column for table in tables for column in table.columns)
                errors.add(
                    f"{paths[0]}: has no column '{name}'. "
                    f"{suggest_closest_name(name, available_columns)}"
                )
                continue
            with errors.collect():
                columns[name] = _read_covariate_column(
                    table, name, value_type, _group_rows_by_surgery(table, surgeries)
                )
    return {
        surgery: {name: columns[name][surgery] for name in covariate_types} for surgery in surgeries
    }


def find_covariate_files(root: Path, dataset: SurgeryDataset) -> list[Path]:
    """Find the user's covariate table and the data set's built-in one, in order of precedence."""
    paths = (find_table(root, Path(COVARIATES_FILE).stem), dataset.facts_file)
    return [path for path in paths if path and path.is_file()]


def _compute_residuals(pairs: np.ndarray) -> np.ndarray:
    """Compute the absolute residuals of [n, 2] values and durations from a robust line."""
    values, durations_s = pairs.T
    value_quartiles, duration_quartiles = np.quantile(pairs, [0.25, 0.75], axis=0).T
    slope = np.ptp(value_quartiles) / max(np.ptp(duration_quartiles), 1)
    residuals = values - slope * durations_s
    return np.abs(residuals - np.median(residuals))


def _check_not_outcome(
    name: str, values: Mapping[str, CovariateValues], dataset: SurgeryDataset
) -> None:
    """Check that the covariate `name` is not the duration, in any unit or on a log scale."""
    pairs = [
        (value, surgery.duration_s)
        for key, surgery in dataset.surgeries.items()
        if isinstance(value := values[key][name], float)
    ]
    if len(pairs) < MIN_CORRELATED_SURGERIES:
        return
    # Ignore the 10% with the largest residuals, so that typos cannot mask the correlation.
    inlier_indices = np.argsort(_compute_residuals(np.array(pairs)))[
        : len(pairs) - len(pairs) // 10
    ]
    numbers, durations_s = np.transpose(pairs)[:, inlier_indices]
    if len(set(numbers)) < 3 or len(set(durations_s)) < 3:
        return
    correlation = np.abs(np.corrcoef([numbers, durations_s, np.log(durations_s)])[0, 1:]).max()
    if correlation > MAX_OUTCOME_CORRELATION:
        raise UserError(
            f"data.facts: {name} has a correlation of {correlation:.3f} with the surgery's "
            "duration, so it is the outcome and is not known beforehand. Remove it.",
            key="data.facts",
        )


def _check_magnitude(
    covariate: Covariate, value: CovariateValue, source: str, errors: Problems
) -> None:
    if (
        covariate.value_type == "number"
        and isinstance(value, float)
        and abs(value) > covariate.max_magnitude
    ):
        errors.add(
            f"{source}: {covariate.name}={value:g} is over the plausible limit of "
            f"{covariate.max_magnitude:.4g}, as the training mean is {covariate.mean:.4g} "
            f"(SD {covariate.sd:.3g}). Check its unit, or leave it empty to mark it as missing."
        )


@dataclass(frozen=True)
class CovariateTable:
    """Values of the covariates in `data.facts` for every surgery of a data set."""

    covariate_types: Mapping[str, str | None]
    values: Mapping[str, CovariateValues]

    @classmethod
    def from_dataset(
        cls, root: Path, dataset: SurgeryDataset, specs: Sequence[str]
    ) -> CovariateTable:
        """Read the covariates that `specs` names, and reject any that encodes the duration."""
        covariate_types = parse_covariate_specs(specs)
        paths = find_covariate_files(root, dataset) if covariate_types else []
        if covariate_types and not paths:
            raise UserError(
                f"{root / COVARIATES_FILE}: no such file, and data.facts needs it. Add a table "
                f"with the columns video, {', '.join(covariate_types)}.",
                key="data.facts",
            )
        values = read_covariates(paths, covariate_types, dataset.surgeries)
        for name in covariate_types:
            _check_not_outcome(name, values, dataset)
        return cls(covariate_types, values)

    def format_specs(self) -> list[str]:
        """Format the covariate names and types as entries of `data.facts`."""
        return [
            f"{name}:{value_type}" if value_type else name
            for name, value_type in self.covariate_types.items()
        ]

    def fit_covariates(
        self, training_surgeries: Sequence[str], other_table: CovariateTable | None = None
    ) -> list[Covariate]:
        """Estimate each covariate's type and scale from the training set only.

        Args:
            training_surgeries: Names of the training surgeries.
            other_table: Table of a second data set. Its values, like all of this table's, are
                validated against the estimates.
        """
        covariates = []
        with Problems() as errors:
            for name, value_type in self.covariate_types.items():
                training_values = (self.values[surgery][name] for surgery in training_surgeries)
                present_values = [value for value in training_values if value is not None]
                with errors.collect():
                    covariates.append(_fit_covariate(name, value_type, present_values))
        for table in filter(None, (self, other_table)):
            table.check_numeric_values(covariates)
        return covariates

    def check_numeric_values(self, covariates: Sequence[Covariate]) -> None:
        """Check that each numeric covariate's values are numbers of a plausible size."""
        numeric_covariates = [
            covariate for covariate in covariates if covariate.value_type == "number"
        ]
        with Problems() as errors:
            for covariate, (surgery, values) in product(numeric_covariates, self.values.items()):
                name = covariate.name
                if isinstance(text := values.get(name), str):
                    errors.add(
                        f"data.facts: the {name} of '{surgery}' is '{text}', which is not a number "
                        f"as the others are. Correct it, or write {name}:category.",
                        key="data.facts",
                    )
                else:
                    _check_magnitude(
                        covariate, values.get(name), f"data.facts of '{surgery}'", errors
                    )


def _fit_covariate(name: str, value_type: str | None, values: Sequence[float | str]) -> Covariate:
    if not values:
        raise UserError(
            f"data.facts: no training surgery has a {name}. Add values, or remove it.",
            key="data.facts",
        )
    numbers = [value for value in values if not isinstance(value, str)]
    are_single_digits = set(numbers) <= set(range(10))
    if value_type == "number" or (
        value_type is None and len(numbers) > len(values) / 2 and not are_single_digits
    ):
        return Covariate.from_numbers(name, numbers)
    covariate = Covariate.from_categories(name, values)
    if len(covariate.categories or ()) == len(values) >= MIN_SURGERIES_FOR_UNIQUENESS_CHECK:
        raise UserError(
            f"data.facts: every training surgery has a different {name}, such as '{values[0]}', "
            "so it cannot be learned as a category. Write numbers without their unit, or "
            "remove it.",
            key="data.facts",
        )
    return covariate


def validate_covariate_values(
    covariates: Sequence[Covariate], raw_values: Mapping[str, object]
) -> dict[str, CovariateValue]:
    """Parse and validate the covariate values passed at prediction time.

    Args:
        covariates: Covariates of the model.
        raw_values: Strings or Python values by covariate name, as the user spelled it.

    Returns:
        Parsed values, keyed by the model's spelling of each name.
    """
    covariate_names = [covariate.name for covariate in covariates]
    values = {}
    with Problems() as errors:
        for (raw_name, value), index in zip(
            raw_values.items(), find_name_indices(raw_values, covariate_names), strict=True
        ):
            if index is None:
                hint = (
                    suggest_closest_name(raw_name, covariate_names)
                    if covariate_names
                    else "It was trained without covariates."
                )
                errors.add(f"The model has no covariate '{raw_name}'. {hint}")
                continue
            try:
                text = "" if value is None else str(value)
                values[covariate_names[index]] = parse_covariate_value(
                    text, covariates[index].value_type
                )
                _check_magnitude(
                    covariates[index], values[covariate_names[index]], "Covariate", errors
                )
            except ValueError as error:
                errors.add(f"The covariate {raw_name}: '{value}' {error}")
    return values
