"""Folds by surgery, in the paper's proportions: T1 / T2 / V / E = 4 / 4 / 1 / 3."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import UserError
from ...core.records import Fold
from .genetic import BalancingOptions, balance_subsets


def _partition_surgeries(
    weights: Mapping[str, float],
    names: Sequence[str],
    sizes: Sequence[int],
    balancing: BalancingOptions,
    reference_surgeries: Sequence[str] = (),
) -> list[tuple[str, ...]]:
    names = sorted(names)
    fixed_means = []
    if reference_surgeries:
        fixed_means.append(float(np.mean([weights[name] for name in reference_surgeries])))
    values = np.array([weights[name] for name in names], float)
    subset_indices = balance_subsets(values, sizes, balancing, fixed_means)
    return [
        tuple(names[index] for index in np.flatnonzero(subset_indices == subset_index))
        for subset_index in range(len(sizes))
    ]


def _compute_half_sizes(count: int) -> list[int]:
    return [count - count // 2, count // 2]


def _compute_val_size(count: int) -> int:
    return max(1, round(count / 9))


def make_folds(
    weights: Mapping[str, float],
    fold_count: int,
    balancing: BalancingOptions,
    trains_cnn_first: bool,
) -> list[Fold]:
    """Draw folds whose subsets are balanced by `weights`.

    Args:
        weights: Each surgery's duration or image count, by name.
        fold_count: The number of folds. 1 gives a single split that tests on a quarter.
        balancing: The options of the genetic algorithm.
        trains_cnn_first: Whether to separate the CNN's training surgeries (T1) from the rest (T2).

    Raises:
        UserError: If there are too few surgeries to fill every subset.
    """
    names = list(weights)
    partition_count = fold_count if fold_count > 1 else 4
    test_size = -(-len(names) // partition_count)
    min_train_and_val_size = 3 if trains_cnn_first else 2
    if len(names) < fold_count or len(names) - test_size < min_train_and_val_size:
        raise UserError(
            f"split.folds={fold_count}: {len(names)} surgeries are too few for training, "
            "validation and test in each fold. Add surgeries, change split.folds, or give "
            "split.file. If images of several surgeries were grouped as one, set "
            "data.surgery_pattern.",
            key="split.folds",
        )
    # A single split tests on one of four equal parts. Between unequal parts, the objective of
    # diversity would put all the extreme surgeries into the small one.
    sizes = [
        len(partition)
        for partition in np.array_split(np.arange(len(names)), partition_count)
        if len(partition)
    ]
    test_subsets = _partition_surgeries(weights, names, sizes, balancing)[:fold_count]
    folds = []
    for test in test_subsets:
        remaining = sorted(set(names) - set(test))
        val_size = _compute_val_size(len(remaining))
        train_size = len(remaining) - val_size
        train_sizes = _compute_half_sizes(train_size) if trains_cnn_first else [train_size]
        *train, val = _partition_surgeries(
            weights, remaining, [*train_sizes, val_size], balancing, reference_surgeries=test
        )
        folds.append(Fold(train[0] if trains_cnn_first else (), train[-1], val, test))
    return folds


def complete_fold(
    fold: Fold,
    weights: Mapping[str, float],
    balancing: BalancingOptions,
    needs_val: bool,
    trains_cnn_first: bool,
) -> Fold:
    """Draw the subsets that `fold` lacks from its training surgeries, never from `test`.

    Args:
        fold: A split from a file or from the data set.
        weights: Each surgery's duration or image count, by name.
        balancing: The options of the genetic algorithm.
        needs_val: Whether a validation subset is required.
        trains_cnn_first: Whether a `train_cnn` subset is required.

    Raises:
        UserError: If `fold` has too few training surgeries.
    """
    draws_val = needs_val and not fold.val
    draws_cnn_subset = trains_cnn_first and not fold.train_cnn
    min_train_size = 1 + int(draws_val) + int(draws_cnn_subset)
    if len(fold.train) < min_train_size or (draws_val and not fold.train_rest):
        raise UserError(
            f"The split has {len(fold.train)} training surgeries, and this recipe needs "
            f"{min_train_size}. Correct split.file, or add surgeries.",
            key="split.file",
        )
    if draws_val:
        count = len(fold.train_rest)
        val_size = _compute_val_size(count)
        remaining, val = ((), fold.train_rest)
        if count > 1:
            remaining, val = _partition_surgeries(
                weights, fold.train_rest, [count - val_size, val_size], balancing
            )
        fold = replace(fold, train_rest=remaining, val=val, val_borrowed=True)
    if draws_cnn_subset:
        train_cnn, train_rest = _partition_surgeries(
            weights, fold.train_rest, _compute_half_sizes(len(fold.train_rest)), balancing
        )
        fold = replace(fold, train_cnn=train_cnn, train_rest=train_rest)
    return fold
