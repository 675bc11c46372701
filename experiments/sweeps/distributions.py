"""W&B's distributions for sweep parameters, and sampling from them with Optuna."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from ...core.errors import suggest_closest_name

_RANGE_KEYS = {"min", "max"}
_NORMAL_KEYS = {"mu", "sigma"}
DISTRIBUTIONS = {
    "constant": {"value"},
    "categorical": {"values", "probabilities"},
    "int_uniform": _RANGE_KEYS,
    **dict.fromkeys(("uniform", "log_uniform", "log_uniform_values"), _RANGE_KEYS),
    **dict.fromkeys(("inv_log_uniform", "inv_log_uniform_values"), _RANGE_KEYS),
    **dict.fromkeys(("q_uniform", "q_log_uniform", "q_log_uniform_values"), _RANGE_KEYS | {"q"}),
    **dict.fromkeys(("normal", "log_normal"), _NORMAL_KEYS),
    **dict.fromkeys(("q_normal", "q_log_normal"), _NORMAL_KEYS | {"q"}),
}
_DEFAULTS = {"mu": 0, "sigma": 1, "q": 1, "probabilities": None}


@dataclass(frozen=True)
class Parameter:
    """A searched setting: the name of its W&B distribution and the distribution's arguments."""

    distribution: str
    spec: dict[str, Any]

    @property
    def values(self) -> list[Any] | None:
        """The values for a grid search, or None if the distribution does not support one."""
        spec = self.spec
        if self.distribution in ("int_uniform", "q_uniform"):
            step = spec.get("q", 1)
            count = int((spec["max"] - spec["min"]) / step + 1e-9) + 1
            return [round(spec["min"] + index * step, 12) for index in range(count)]
        return [spec["value"]] if self.distribution == "constant" else spec.get("values")

    def to_wandb_config(self, is_grid: bool) -> dict[str, Any]:
        """Convert to explicit types, as W&B cannot infer `{min: 0, max: 0.5}` or parse `1e-5`."""
        if self.distribution == "constant":
            return {"value": self.spec["value"]}
        if is_grid:
            return {"values": self.values}
        arguments = {key: value for key, value in self.spec.items() if value is not None}
        if self.distribution == "categorical":
            return arguments
        if self.distribution != "int_uniform":
            arguments |= {key: float(arguments[key]) for key in arguments.keys() - {"q"}}
        return {"distribution": self.distribution} | arguments

    def sample_value(self, trial: Any, name: str) -> Any:
        """Sample a value for the setting `name` from the Optuna `trial`."""
        distribution = self.distribution
        spec = self.spec
        if spec.get("probabilities"):
            quantile = trial.suggest_float(name, 0, 1)
            cumulative_probabilities = list(accumulate(spec["probabilities"]))
            return spec["values"][bisect_left(cumulative_probabilities[:-1], quantile)]
        if distribution in ("constant", "categorical"):
            values = self.values or []
            return values[trial.suggest_categorical(name, list(range(len(values))))]
        if distribution == "int_uniform":
            return trial.suggest_int(name, spec["min"], spec["max"])
        if "normal" in distribution:
            quantile = trial.suggest_float(name, 1e-9, 1 - 1e-9)
            value = NormalDist(spec["mu"], spec["sigma"]).inv_cdf(quantile)
        else:
            is_log_scale = distribution.endswith("_values")
            value = trial.suggest_float(name, spec["min"], spec["max"], log=is_log_scale)
        if "log" in distribution and not distribution.endswith("_values"):
            value = math.exp(-value if distribution.startswith("inv") else value)
        return round(round(value / spec["q"]) * spec["q"], 12) if "q" in spec else value


def _infer_distribution(spec: Mapping[str, Any]) -> str:
    if "value" in spec:
        return "constant"
    if "values" in spec:
        return "categorical"
    has_integer_bounds = all(isinstance(spec.get(key), int) for key in _RANGE_KEYS)
    return "int_uniform" if has_integer_bounds else "uniform"


def _check_categorical(values: object, probabilities: list[float] | None) -> None:
    if not isinstance(values, list) or not values:
        raise ValueError(f"values must be a non-empty list, got {values!r}.")
    if probabilities and (len(probabilities) != len(values) or abs(sum(probabilities) - 1) > 1e-6):
        raise ValueError(
            f"probabilities must be {len(values)} numbers summing to 1, got {probabilities}."
        )


def read_parameter(spec: Mapping[str, Any]) -> Parameter:
    """Parse one entry of a sweep file's `parameters`.

    Raises:
        ValueError: If the distribution is unknown or its arguments are invalid.
    """
    spec = dict(spec)
    for key in spec.keys() & {"min", "max", "mu", "sigma", "q"}:
        if isinstance(spec[key], str):  # YAML 1.1 parses 1e-5 as a string
            spec[key] = float(spec[key])
    distribution = spec.pop("distribution", _infer_distribution(spec))
    if distribution not in DISTRIBUTIONS:
        raise ValueError(
            f"the distribution '{distribution}' is not supported. "
            f"{suggest_closest_name(str(distribution), DISTRIBUTIONS)}"
        )
    expected_keys = DISTRIBUTIONS[distribution]
    spec = {key: value for key, value in _DEFAULTS.items() if key in expected_keys} | spec
    if mismatched_keys := spec.keys() ^ expected_keys:
        key_list = ", ".join(sorted(expected_keys))
        raise ValueError(f"{distribution} takes {key_list}; check '{mismatched_keys.pop()}'.")
    if spec.get("min", 0) > spec.get("max", 0):
        raise ValueError(f"min must be at most max, got min={spec['min']} and max={spec['max']}.")
    for key in ("q", "sigma"):
        if spec.get(key, 1) <= 0:
            raise ValueError(f"{key} must be above 0, got {spec[key]}.")
    if distribution.endswith("_values") and spec["min"] <= 0:
        raise ValueError(f"min must be above 0 for {distribution}, got {spec['min']}.")
    if distribution == "categorical":
        _check_categorical(spec["values"], spec["probabilities"])
    return Parameter(distribution, spec)
