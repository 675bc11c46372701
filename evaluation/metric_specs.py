"""Declarations of a task's metrics and methods, and the metric keys that they define."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class MetricSpec:
    """The properties of a metric, from which reports, `compare` and dashboards follow.

    Args:
        higher_is_better: The direction in which it improves, or None if it has none, as coverage.
        unit: Printed after its values, such as `s`. Default: none.
        minimum: The smallest possible value, to which intervals are clipped. Default: no limit.
        maximum: The largest possible value. Default: no limit.
        summary: If given, this metric is primary, and a summary shows these metrics beside it. If
            no metric of a task has one, the first is primary, and the summary shows them all.
    """

    higher_is_better: bool | None
    unit: str = ""
    minimum: float | None = None
    maximum: float | None = None
    summary: tuple[str, ...] = ()

    @property
    def bounds(self) -> tuple[float, float]:
        """The smallest and the largest possible value."""
        return (
            -math.inf if self.minimum is None else self.minimum,
            math.inf if self.maximum is None else self.maximum,
        )


@dataclass(frozen=True)
class MethodSpec:
    """One of several methods that a run scores, under the keys `test/<method>/<metric>`.

    Args:
        primary_metrics: The primary metrics that it gives, each with its summary.
        is_trained: Whether its scores depend on the seed. Default: True.
        input_type: What it reads, if that is not the run's input. Default: none.
        baseline: For a baseline, a clause that describes it, such as `which marks every pixel`.
    """

    primary_metrics: tuple[str, ...]
    is_trained: bool = True
    input_type: str | None = None
    baseline: str | None = None


@dataclass(frozen=True)
class MetricKey:
    """A parsed key: `test/forecast/mae_s`, `test/phase/f1/Preparation` or `test/iou/liver`."""

    method: str
    """Empty for the metrics of a run's only model."""
    quantity: str
    class_name: str = ""
    """The phase or the structure; empty for the mean over classes."""

    def __str__(self) -> str:
        return "/".join(filter(None, ("test", self.method, self.quantity, self.class_name)))

    @property
    def name(self) -> str:
        """The key without split and method, such as `mae_s` or `iou/liver`."""
        return "/".join(filter(None, (self.quantity, self.class_name)))


@dataclass(frozen=True)
class MetricCatalog:
    """A task's metrics and methods. A run stores it, so that reading the run imports no task."""

    metrics: Mapping[str, MetricSpec] = field(default_factory=dict)
    methods: Mapping[str, MethodSpec] = field(default_factory=dict)
    """From the simplest to the preferred one."""

    def __or__(self, other: MetricCatalog) -> MetricCatalog:
        return MetricCatalog({**self.metrics, **other.metrics}, {**self.methods, **other.methods})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> MetricCatalog:
        return MetricCatalog(
            {name: MetricSpec(**fields) for name, fields in stored["metrics"].items()},
            {name: MethodSpec(**fields) for name, fields in stored["methods"].items()},
        )

    @property
    def summaries(self) -> dict[str, list[str]]:
        """For each primary metric, the metrics of its summary, starting with itself."""
        declared = {
            name: [name, *spec.summary] for name, spec in self.metrics.items() if spec.summary
        }
        return declared or {name: list(self.metrics) for name in list(self.metrics)[:1]}

    def parse_key(self, key: str) -> MetricKey:
        """Parse `test/[<method>/]<metric>[/<class>]`, where the metric is a declared one."""
        path = key.removeprefix("test/")
        first_name, _, rest = path.partition("/")
        for method, name in (("", path), (first_name, rest)):
            matches = [metric for metric in self.metrics if f"{name}/".startswith(f"{metric}/")]
            if matches:
                quantity = max(matches, key=len)
                return MetricKey(method, quantity, name[len(quantity) + 1 :])
        return MetricKey("", path)

    def get_spec(self, name: str) -> MetricSpec:
        """Return the spec of a key or of a metric's name. An undeclared metric has no direction."""
        return self.metrics.get(self.parse_key(name).quantity, MetricSpec(None))

    def is_trained(self, key: MetricKey) -> bool:
        return key.method not in self.methods or self.methods[key.method].is_trained

    def select_primary_keys(self, keys: Iterable[str]) -> list[MetricKey]:
        """Select each primary metric among `keys`, for the preferred method that has it."""
        ranks = {method: rank for rank, method in enumerate([*self.methods, ""])}
        candidates = [key for key in map(self.parse_key, keys) if not key.class_name]
        candidates.sort(key=lambda key: ranks.get(key.method, -1))
        key_by_quantity = {key.quantity: key for key in candidates}
        return [key_by_quantity[name] for name in self.summaries if name in key_by_quantity]

    def list_baselines(self, primary_metric: str) -> list[str]:
        """List the baseline methods of a primary metric, strongest first."""
        return [
            name
            for name, method in reversed(list(self.methods.items()))
            if method.baseline and primary_metric in method.primary_metrics
        ]
