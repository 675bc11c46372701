"""A causal moving average over a stream of rows."""

import numpy as np


class TrailingMean:
    """The mean of the last `window_size` rows, or of all rows so far while there are fewer."""

    def __init__(self, window_size: int) -> None:
        self.window_size = window_size
        self.recent_rows: np.ndarray | None = None

    def smooth_rows(self, rows: np.ndarray, selection: slice = slice(None)) -> np.ndarray:
        """Consume the next `rows`, shape [n, ...], and return the means at those in `selection`."""
        joined = rows if self.recent_rows is None else np.concatenate([self.recent_rows, rows])
        self.recent_rows = joined[-self.window_size :].copy()
        sums = np.zeros((len(joined) + 1, *joined.shape[1:]))
        np.cumsum(joined, axis=0, dtype=np.float64, out=sums[1:])
        end = np.arange(len(joined) - len(rows), len(joined))[selection] + 1
        start = np.maximum(0, end - self.window_size)
        return ((sums[end] - sums[start]).T / (end - start)).T
