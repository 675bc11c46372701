"""Placement of the class labels in an overlay."""

from collections.abc import Mapping

import numpy as np

PLACEMENT_MASK_HEIGHT = 144
"""Approximate mask height, in pixels, that is sufficient for label placement."""
TEXT_LINES_PER_FRAME = 28
"""Ratio of the frame height to the font size."""
GLYPH_ASPECT_RATIO = 0.55
MIN_LABELED_AREA_FRACTION = 0.002

LabelPositions = dict[str, tuple[float, float]]
"""The center of each label, as fractions of the frame's height and width."""


class LabelPlacer:
    """Placement of each label far from its mask's boundary and, if possible, clear of other labels.

    In a video, a label keeps its position while its distance to the boundary is at least half of
    the maximum distance in the mask.
    """

    def __init__(self) -> None:
        self._previous_cells: dict[str, tuple[int, int]] = {}

    def update_positions(self, masks: Mapping[str, np.ndarray]) -> LabelPositions:
        """Compute the label positions for the next frame.

        The smallest mask is processed first, because it has the fewest candidate positions.

        Args:
            masks: Boolean masks of shape [height, width], by class name.

        Returns:
            The position of each class that covers at least `MIN_LABELED_AREA_FRACTION` of the
            frame.
        """
        from scipy import ndimage

        labeled_names = [
            name for name, mask in masks.items() if mask.mean() >= MIN_LABELED_AREA_FRACTION
        ]
        cells: dict[str, tuple[int, int]] = {}
        positions: LabelPositions = {}
        for name in sorted(labeled_names, key=lambda name: masks[name].sum()):
            height, width = masks[name].shape
            padded = ndimage.distance_transform_cdt(np.pad(masks[name], 1))
            distances = np.asarray(padded)[1:-1, 1:-1]
            available_distances = _exclude_occupied_cells(distances, name, cells)
            distances = available_distances if available_distances.any() else distances
            cell = self._previous_cells.get(name)
            if (
                not (cell and cell[0] < height and cell[1] < width)
                or 2 * distances[cell] < distances.max()
            ):
                cell = divmod(int(distances.argmax()), width)
            cells[name] = cell
            positions[name] = (cell[0] + 0.5) / height, (cell[1] + 0.5) / width
        self._previous_cells = cells
        return positions


def _exclude_occupied_cells(
    distances: np.ndarray, name: str, occupied_cells: Mapping[str, tuple[int, int]]
) -> np.ndarray:
    available_distances = distances.copy()
    text_height = -(-len(distances) // TEXT_LINES_PER_FRAME)
    for other_name, (row, column) in occupied_cells.items():
        min_column_gap = round(text_height * GLYPH_ASPECT_RATIO * (len(name) + len(other_name)) / 2)
        available_distances[
            max(0, row - text_height) : row + text_height + 1,
            max(0, column - min_column_gap) : column + min_column_gap + 1,
        ] = 0
    return available_distances
