"""Trial pruning for `early_terminate`, with W&B's brackets and Optuna's pruner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna

_KEYS = {"type", "min_iter", "max_iter", "s", "eta"}


@dataclass(frozen=True)
class Hyperband:
    """A successive halving schedule.

    After `first`, `first * eta`, `first * eta**2`, ... validations, a trial continues only if it
    ranks in the top `1 / eta` of the trials that reached that validation count.
    """

    first: int
    eta: int
    last: int | None
    """The validation count at which pruning ends, or None for no limit."""

    @staticmethod
    def from_spec(spec: Any) -> Hyperband:
        """Parse the `early_terminate` section of a sweep file.

        Raises:
            ValueError: If `spec` is invalid.
        """
        if not isinstance(spec, Mapping) or spec.get("type") != "hyperband":
            raise ValueError(
                f"expected a mapping like {{type: hyperband, min_iter: 3}}, got {spec}."
            )
        if unknown_keys := spec.keys() - _KEYS:
            raise ValueError(f"the key '{unknown_keys.pop()}' is not supported. Remove it.")
        options = {"eta": 3} | {key: value for key, value in spec.items() if key != "type"}
        all_positive = all(type(value) is int and value > 0 for value in options.values())
        if not all_positive or options["eta"] < 2:
            raise ValueError(f"expected positive integers and eta >= 2, got {options}.")
        eta = options.pop("eta")
        if options.keys() == {"min_iter"}:
            return Hyperband(options["min_iter"], eta, None)
        if options.keys() != {"max_iter", "s"}:
            raise ValueError(f"expected either min_iter, or max_iter and s, got {options}.")
        first = max(1, options["max_iter"] // eta ** options["s"])
        return Hyperband(first, eta, min(options["max_iter"], first * eta ** options["s"]))

    def build_pruner(self) -> optuna.pruners.BasePruner:
        return optuna.pruners.SuccessiveHalvingPruner(self.first, self.eta)

    def should_prune(self, trial: optuna.Trial, curve: Sequence[float]) -> bool:
        """Report the running best of `curve` at each new step, and return whether to prune."""
        study = trial.study
        select_best = min if study.direction == optuna.study.StudyDirection.MINIMIZE else max
        reported_count = len(study.get_trials(deepcopy=False)[trial.number].intermediate_values)
        for step in range(reported_count + 1, len(curve) + 1):
            trial.report(select_best(curve[:step]), step)
            if (self.last is None or step < self.last) and trial.should_prune():
                return True
        return False
