"""The table `confusion`: a row for each true class, and a column for each predicted one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .results import Rows, compute_mean_along_axis

PREDICTED_CLASS_PREFIX = "as/"


@dataclass(frozen=True)
class ConfusionMatrix:
    """The fraction of each target class that is predicted as each class."""

    target_classes: Sequence[str]
    predicted_classes: Sequence[str]
    fractions: np.ndarray
    """Shape [target classes, predicted classes]."""

    @staticmethod
    def is_table(rows: Rows) -> bool:
        """Return whether `rows` has this layout, which a custom task's table may not."""
        return any(key.startswith(PREDICTED_CLASS_PREFIX) for row in rows[:1] for key in row)

    @staticmethod
    def from_rows(rows: Rows) -> ConfusionMatrix:
        """Read a table whose text column is the target class, averaging the rows of seeds."""
        class_key = next(key for key, value in rows[0].items() if isinstance(value, str))
        columns = [key for key in rows[0] if key.startswith(PREDICTED_CLASS_PREFIX)]
        values_by_class: dict[str, list[list[float]]] = {}
        for row in rows:
            values_by_class.setdefault(row[class_key], []).append([row[key] for key in columns])
        return ConfusionMatrix(
            list(values_by_class),
            [key.removeprefix(PREDICTED_CLASS_PREFIX) for key in columns],
            np.array([compute_mean_along_axis(values) for values in values_by_class.values()]),
        )

    def to_rows(self, class_key: str) -> Rows:
        """Build the table, with the target class in the column `class_key`."""
        columns = [PREDICTED_CLASS_PREFIX + name for name in self.predicted_classes]
        return [
            {class_key: name} | dict(zip(columns, values, strict=True))
            for name, values in zip(self.target_classes, self.fractions.tolist(), strict=True)
        ]
