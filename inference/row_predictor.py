"""The base of a custom task's predictor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..core.limits import MAX_SURGERY_DURATION_S
from ..core.manifest import SavedModel
from ..processing.black_borders import BlackBorderDetector
from ..reports.tables import format_number
from ..sources.cache.frames import resize_and_encode_frame
from ..sources.io.images import decode_jpeg, validate_frame


def count_skipped_seconds(second: int | None, next_second: int) -> int:
    """Count the seconds from `next_second` until `second`, or raise if it is out of order."""
    skipped_count = 0 if second is None else second - next_second
    if not 0 <= skipped_count <= MAX_SURGERY_DURATION_S:
        raise UserError(
            f"second={second} does not follow second {next_second - 1}. "
            "Push one frame per second, in order, and call reset() between surgeries.",
            key="second",
        )
    return skipped_count


@dataclass(frozen=True)
class RowResult:
    """The prediction for one second."""

    second: int
    columns: Mapping[str, object]

    def as_row(self) -> dict[str, object]:
        """Return the second and the columns, as a row of a prediction file."""
        return {"second": self.second, **self.columns}


class RowPredictor:
    """A predictor that gives a row of values for each second of a surgery.

    A subclass implements `predict_columns`, and extends `reset` if it has state. `Task`'s
    `build_predictor` returns it, and `lapsight predict` then writes its rows to `<video>.csv`.

    Args:
        model: The saved model, whose manifest gives the preprocessing.
    """

    def __init__(self, model: SavedModel) -> None:
        self.manifest = model.manifest
        self.reset()

    def reset(self) -> None:
        """Clear the state to start a new surgery."""
        self._next_second = 0
        self._previous_image: np.ndarray | None = None
        self._border_detector = BlackBorderDetector(self.manifest.crop)

    def predict_columns(self, image: np.ndarray) -> Mapping[str, object]:
        """Predict the next second, as numbers or strings by column name.

        Args:
            image: Its frame as the DataModules give it: RGB uint8, shape [H, W, 3] at
                the manifest's `size`.
        """
        raise NotImplementedError

    def format_caption(self, row: Mapping[str, Any]) -> list[str]:
        """Format the lines that `predict --overlay` draws. The default shows every column.

        Args:
            row: The columns of one second, from all models of the command.
        """
        return [f"{name}: {format_number(row[name])}" for name in row if name != "second"]

    def push(self, frame: np.ndarray, second: int | None = None) -> RowResult:
        """Predict one second from its frame.

        Args:
            frame: RGB uint8 image of any size, shape [H, W, 3].
            second: Time of `frame` since the start of the surgery. Defaults to the next second.
        """
        return self.advance(frame, second)[-1]

    def advance(self, frame: np.ndarray, second: int | None = None) -> list[RowResult]:
        """Predict every second up to `second`. Skipped seconds repeat the previous frame."""
        second = self._next_second + count_skipped_seconds(second, self._next_second)
        cropped = self._border_detector.remove_borders(validate_frame(frame), second)
        image = decode_jpeg(resize_and_encode_frame(cropped, self.manifest.size))
        repeated = image if self._previous_image is None else self._previous_image
        seconds = range(self._next_second, second + 1)
        self._next_second, self._previous_image = second + 1, image
        return [
            RowResult(s, self.predict_columns(repeated if s < second else image)) for s in seconds
        ]
