"""The paper's genetic balancing of subsets, with NSGA-II on its two objectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

POPULATION_SIZE = 12
GENERATION_COUNT = 20
SWAP_CANDIDATE_COUNT = 256
BALANCE_TOLERANCE = 0.005
"""A spread of the means under this fraction of the overall mean counts as balanced."""


@dataclass(frozen=True)
class BalancingOptions:
    """Options of `balance_subsets`."""

    seed: int = 0
    weight_by_size: bool = True
    """Weight each subset's SD by its size, which is best when all are equally diverse. The paper's
    plain sum is largest when the smallest subset, V, holds the longest and shortest surgeries."""


def compute_objectives(
    values: np.ndarray,
    subset_indices: np.ndarray,
    weight_by_size: bool,
    fixed_means: Sequence[float] = (),
) -> tuple[float, float]:
    """Compute the two objectives of an assignment to subsets.

    Args:
        values: The quantity to balance, shape [surgeries].
        subset_indices: The subset of each value, shape [surgeries].
        weight_by_size: Whether to weight each subset's standard deviation by its size.
        fixed_means: The means of further subsets, which count toward the range.

    Returns:
        The range of the subsets' means (to minimize), and the sum of their standard deviations
        (to maximize).
    """
    sizes = np.bincount(subset_indices)
    means = np.bincount(subset_indices, values) / sizes
    variances = np.bincount(subset_indices, (values - means[subset_indices]) ** 2) / sizes
    spread = float(np.ptp([*means, *fixed_means]))
    weights = sizes if weight_by_size else np.ones_like(sizes)
    return spread, float(np.sqrt(variances) @ weights)


def balance_subsets(
    values: np.ndarray,
    sizes: Sequence[int],
    options: BalancingOptions,
    fixed_means: Sequence[float] = (),
) -> np.ndarray:
    """Assign `values` to subsets that have similar means and high diversity.

    Args:
        values: The quantity to balance, shape [surgeries].
        sizes: The size of each subset. They must sum to the number of values.
        options: The seed and the weighting of the diversity objective.
        fixed_means: The means of subsets chosen earlier, which the new ones should also match.

    Returns:
        The subset index of each value. Of the Pareto front, it is the most diverse balanced
        solution, or the one with the smallest spread if none is balanced.
    """
    import pygad

    rng = np.random.default_rng(options.seed)
    subset_sizes = np.array(sizes)
    sorted_assignment = np.repeat(np.arange(len(sizes)), sizes)

    def compute_fitness(ga: Any, subset_indices: np.ndarray, index: int) -> list[float]:
        spread, diversity = compute_objectives(
            values, subset_indices, options.weight_by_size, fixed_means
        )
        return [-spread, diversity]

    def cross_parents(parents: np.ndarray, shape: tuple[int, int], ga: Any) -> np.ndarray:
        """Take a tenth of the genes from a second parent, then restore the subsets' sizes."""
        first, second = parents[rng.integers(len(parents), size=(2, shape[0]))]
        keys = np.where(rng.random(shape) < 0.1, second, first) + rng.random(shape)
        return sorted_assignment[keys.argsort(1).argsort(1)]

    def mutate_offspring(offspring: np.ndarray, ga: Any) -> np.ndarray:
        """Apply four swaps, each the candidate that minimizes the variance of the subset means."""
        rows = np.arange(SWAP_CANDIDATE_COUNT)
        for subset_indices in offspring:
            for _ in range(4):
                left, right = rng.integers(len(values), size=(2, SWAP_CANDIDATE_COUNT))
                sums = np.tile(np.bincount(subset_indices, values), (SWAP_CANDIDATE_COUNT, 1))
                sums[rows, subset_indices[left]] += values[right] - values[left]
                sums[rows, subset_indices[right]] += values[left] - values[right]
                best = (sums / subset_sizes).var(axis=1).argmin()
                subset_indices[[left[best], right[best]]] = subset_indices[
                    [right[best], left[best]]
                ]
        return offspring

    ga: Any = pygad.GA(
        num_generations=GENERATION_COUNT,
        num_parents_mating=POPULATION_SIZE // 2,
        initial_population=[
            rng.permutation(sorted_assignment).tolist() for _ in range(POPULATION_SIZE)
        ],
        fitness_func=compute_fitness,
        gene_type=int,
        parent_selection_type="nsga2",
        crossover_type=cross_parents,  # pyright: ignore[reportArgumentType]
        mutation_type=mutate_offspring,  # pyright: ignore[reportArgumentType]
        keep_elitism=POPULATION_SIZE // 3,
        random_seed=options.seed,
        suppress_warnings=True,
    )
    ga.run()

    def compute_sort_key(subset_indices: np.ndarray) -> tuple[float, float]:
        spread, diversity = compute_objectives(
            values, subset_indices, options.weight_by_size, fixed_means
        )
        return max(spread, BALANCE_TOLERANCE * float(values.mean())), -diversity

    # No solution dominates the first in this order, so it lies on the Pareto front.
    return min(ga.population, key=compute_sort_key)
