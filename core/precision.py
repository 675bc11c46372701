"""Reduced precisions, and the validation check that permits a model to use one."""

from dataclasses import dataclass

from .errors import UserError

AUTO = "auto"
FLOAT32 = "float32"
BFLOAT16 = "bfloat16"
"""The reduced precision of a run, on PyTorch."""
INT8 = "int8"
"""The reduced precision of a bundle's matrix products, on ONNX Runtime."""

ABSOLUTE_TOLERANCES = {"iou": 0.005, "accuracy": 0.003, "map": 0.005, "wmae": 0.005}
MAE_RELATIVE_TOLERANCE = 0.005


def validate_precision(precision: str) -> None:
    """Raise `UserError` unless `precision` is `auto` or `float32`.

    A reduced precision cannot be requested by name, because it must first pass a `PrecisionCheck`.
    """
    if precision not in (AUTO, FLOAT32):
        raise UserError(f"Invalid precision '{precision}'. Use auto or float32.", key="precision")


def _get_tolerance(metric_name: str, reference_score: float) -> float:
    if metric_name == "mae_s":
        return MAE_RELATIVE_TOLERANCE * reference_score
    return ABSOLUTE_TOLERANCES[metric_name]


@dataclass(frozen=True)
class PrecisionCheck:
    """The validation scores of a model's image networks in float32 and in a reduced precision."""

    precision: str
    scores: dict[str, list[float]]
    """For each metric: the score in float32, and then in `precision`."""

    @property
    def is_within_tolerance(self) -> bool:
        """Whether there is at least one score, and each changes by less than its tolerance."""
        return bool(self.scores) and all(
            abs(reduced - reference) < _get_tolerance(name, reference)
            for name, (reference, reduced) in self.scores.items()
        )

    def __str__(self) -> str:
        comparisons = [
            f"{name} is {reduced:.5g} in {self.precision} and {reference:.5g} in {FLOAT32}"
            for name, (reference, reduced) in self.scores.items()
        ]
        summary = "; ".join(comparisons) or "nothing could be scored"
        selected_precision = self.precision if self.is_within_tolerance else FLOAT32
        return f"On validation data, {summary}. So the model predicts in {selected_precision}."
