"""Split files, which assign each surgery to a subset."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from ...core.errors import Problems, suggest_closest_name
from ...core.files import write_csv_rows
from ...core.records import SUBSET_NAMES, Fold
from ..io.name_lookup import NameMatcher, normalize_name
from ..io.tables import Table, read_table

SURGERY_ALIASES = {"video": "surgery", "case": "surgery", "video id": "surgery", "subset": "split"}
_SUBSET_ALIASES = {normalize_name(subset): subset for subset in SUBSET_NAMES} | {
    "training": "train",
    "validation": "val",
    "valid": "val",
    "testing": "test",
}


def _parse_subset(cell: str) -> str:
    if normalize_name(cell) not in _SUBSET_ALIASES:
        raise ValueError(f"is not a subset name. {suggest_closest_name(cell, SUBSET_NAMES)}")
    return _SUBSET_ALIASES[normalize_name(cell)]


def assign_subsets(
    table: Table, rows: Iterable[int], surgeries: Sequence[str], errors: Problems
) -> dict[str, str]:
    """Return each surgery's subset, from the column `split`.

    Args:
        table: A table with the column `split`.
        rows: The indices of the rows to read.
        surgeries: The surgery name of every row of `table`.
        errors: Collects an error for each surgery that is in two subsets, which would leak.
    """
    subsets = table.convert("split", _parse_subset)
    first_rows: dict[str, int] = {}
    for row in rows:
        first_row = first_rows.setdefault(surgeries[row], row)
        if subsets[first_row] != subsets[row]:
            errors.add(
                f"{table.path}: surgery '{surgeries[row]}' is in both {subsets[first_row]} (line "
                f"{table.lines[first_row]}) and {subsets[row]}. Keep a surgery in one split."
            )
    return {surgery: subsets[row] for surgery, row in first_rows.items()}


def read_optional_subsets(
    table: Table, surgeries: Sequence[str], errors: Problems
) -> dict[str, str]:
    """Call `assign_subsets` on all rows, or return {} if the column `split` is absent or empty."""
    has_split = any(table.text("split", required=False))
    return assign_subsets(table, range(len(table)), surgeries, errors) if has_split else {}


def build_fold_from_subsets(subsets: dict[str, str]) -> Fold:
    """Build a fold from a mapping of surgery names to subset names."""
    train_cnn, train_rest, val, test = (
        tuple(sorted(name for name in subsets if subsets[name] == subset))
        for subset in SUBSET_NAMES
    )
    return Fold(train_cnn, train_rest, val, test)


def read_split(path: Path, surgery_names: Collection[str] | None = None) -> list[Fold]:
    """Read one fold, or several if the file has a column `fold`, as a run's splits.csv has.

    Args:
        path: A table with the columns `surgery` and `split`.
        surgery_names: The data set's surgeries. If None, any name is accepted.

    Raises:
        UserError: If a surgery is unknown, is in two subsets, or is tested in two folds.
    """
    table = read_table(path, ["surgery", "split"], ["fold"], SURGERY_ALIASES)
    listed_names = table.text("surgery")
    surgery_names = set(listed_names) if surgery_names is None else surgery_names
    matcher = NameMatcher(surgery_names)
    names = [matcher.match_surgery(name) or name for name in listed_names]
    fold_numbers = table.integers("fold") if "fold" in table else np.zeros(len(table))
    with Problems() as errors:
        for row, name in enumerate(names):
            if name not in surgery_names:
                errors.add(f"{table.where(row)}: the data has no '{name}'. Correct or remove it.")
        folds = [
            build_fold_from_subsets(
                assign_subsets(table, np.flatnonzero(fold_numbers == number), names, errors)
            )
            for number in np.unique(fold_numbers)
        ]
        test_names = [name for fold in folds for name in fold.test]
        for name in {name for name in test_names if len(folds) > 1 and test_names.count(name) > 1}:
            errors.add(f"{path}: '{name}' is tested in two folds. Test each surgery once.")
    return folds


def write_split(path: Path, folds: Sequence[Fold]) -> None:
    rows = [
        {"fold": index, "case": surgery, "split": subset}
        for index, fold in enumerate(folds)
        for subset, surgeries in fold.get_subsets().items()
        for surgery in surgeries
    ]
    write_csv_rows(path, rows)
