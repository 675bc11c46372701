"""Published splits, which `split.name` selects."""

import re
from collections.abc import Collection, Iterable, Mapping

from ...core.errors import UserError, format_truncated_list, suggest_closest_name
from ...core.records import Fold, MaskDataset, SurgeryDataset
from .files import build_fold_from_subsets

NamedSplits = dict[str, dict[str, str]]
"""By split name, the subset of each surgery. It may list surgeries that the data lacks."""


def build_numbered_splits(
    splits: Mapping[str, Mapping[str, Iterable[int]]], surgeries: Iterable[str], name_template: str
) -> NamedSplits:
    """Resolve splits that list video numbers.

    Args:
        splits: By split name, the video numbers of each subset.
        surgeries: The data set's surgery names.
        name_template: Formats a number as the data set's publisher names it, such as `video{:02}`.
            A surgery matches in any letter case and with any zero padding.
    """
    pattern = re.compile(rf"{name_template.partition('{')[0]}[ _-]?(\d+)", re.IGNORECASE)
    names = {int(match[1]): name for name in surgeries if (match := pattern.fullmatch(name))}
    return {
        split_name: {
            names.get(number, name_template.format(number)): subset
            for subset, numbers in subsets.items()
            for number in numbers
        }
        for split_name, subsets in splits.items()
    }


def list_named_splits(dataset: SurgeryDataset | MaskDataset) -> NamedSplits:
    """List the predefined splits as `official` or `split<N>`, then other published ones."""
    if isinstance(dataset, MaskDataset):
        return {"official": dataset.splits} if dataset.splits else {}
    official_splits = {
        "official" if len(dataset.splits) == 1 else f"split{number}": subsets
        for number, subsets in enumerate(dataset.splits, 1)
    }
    return official_splits | dataset.named_splits


def describe_named_splits(splits: NamedSplits, surgeries: Collection[str]) -> str:
    """Describe each split's subset sizes, and how many of its surgeries the data lacks."""
    descriptions = []
    for name, subsets in splits.items():
        fold = build_fold_from_subsets(subsets)
        missing_count = len(subsets.keys() - set(surgeries))
        sizes = f"{len(fold.train)} train, {len(fold.val)} val, {len(fold.test)} test"
        descriptions.append(f"{name} ({sizes}{f'; {missing_count} missing' * bool(missing_count)})")
    return ", ".join(descriptions)


def select_named_split(
    splits: NamedSplits, name: str, surgeries: Collection[str], is_test_only: bool = False
) -> Fold:
    """Return the split `name`, whose surgeries must all be among `surgeries`.

    Args:
        splits: The result of `list_named_splits`.
        name: The value of `split.name`.
        surgeries: The data set's surgery names.
        is_test_only: Whether only the test subset is required.
    """
    if name not in splits:
        hint = suggest_closest_name(name, splits) if splits else "Use split.file or split.folds."
        raise UserError.from_setting("split.name", name, f"the data has no such split. {hint}")
    fold = build_fold_from_subsets(splits[name])
    if missing := sorted(set(fold.test if is_test_only else splits[name]) - set(surgeries)):
        raise UserError.from_setting(
            "split.name",
            name,
            f"the data lacks {format_truncated_list(missing)}, so this would not be the published "
            "split. Add them, or list your own subsets in split.file.",
        )
    return fold
