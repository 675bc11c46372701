"""Conversion of low-resolution logits to masks, areas and boxes at the frame's resolution."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from .black_borders import FULL_FRAME, CropBox

_EIGHT_CONNECTIVITY = np.ones((3, 3))


def _label_components(mask: np.ndarray) -> np.ndarray:
    """Label the 8-connected components of `mask`, starting from 1."""
    from scipy import ndimage

    return ndimage.label(mask, _EIGHT_CONNECTIVITY)[0]  # pyright: ignore


@dataclass(frozen=True)
class RunLengthMask:
    """A binary mask, stored as the runs of positive pixels in each row.

    A bilinear resize is linear between two columns of logits. The ends of a run therefore follow
    from the zero crossings, and no pixel in between has to be computed.
    """

    shape: tuple[int, int]
    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    """The exclusive end column of each run."""
    positive_cells: np.ndarray
    """Where the vertically resized logits are positive, shape [height, logit columns]."""
    start_cell_indices: np.ndarray
    """The flat index in `positive_cells` at which each run starts."""

    @staticmethod
    def from_logits(
        logits: np.ndarray, height: int, width: int, crop_box: CropBox = FULL_FRAME
    ) -> RunLengthMask:
        """Create the mask of the pixels whose bilinearly resized logit is positive.

        Args:
            logits: One class's logits, shape [h, w].
            height: The frame's height in pixels.
            width: The frame's width in pixels.
            crop_box: The region of the frame that `logits` covers.
        """
        row_slice, column_slice = crop_box.to_slices((height, width))
        cropped = RunLengthMask._from_full_frame_logits(
            logits, row_slice.stop - row_slice.start, column_slice.stop - column_slice.start
        )
        return RunLengthMask(
            (height, width),
            cropped.rows + row_slice.start,
            cropped.starts + column_slice.start,
            cropped.stops + column_slice.start,
            cropped.positive_cells,
            cropped.start_cell_indices,
        )

    @staticmethod
    def _from_full_frame_logits(logits: np.ndarray, height: int, width: int) -> RunLengthMask:
        if not (logits > 0).any():
            empty = np.zeros(0, int)
            return RunLengthMask(
                (height, width), empty, empty, empty, np.zeros((0, 0), bool), empty
            )
        column_count = min(logits.shape[1], width)
        resized = Image.fromarray(logits).resize((column_count, height), Image.Resampling.BILINEAR)
        values = np.asarray(resized)
        positive_cells = values > 0
        sign_changes = np.diff(positive_cells, prepend=False, append=False)
        rows, change_columns = np.divmod(np.flatnonzero(sign_changes), column_count + 1)
        is_inner = (change_columns > 0) & (change_columns < column_count)
        edges = np.where(change_columns > 0, width - 0.5, -0.5)
        left = values[rows[is_inner], change_columns[is_inner] - 1]
        right = values[rows[is_inner], change_columns[is_inner]]
        crossings = change_columns[is_inner] - 0.5 + left.astype(float) / (left - right)
        edges[is_inner] = crossings * width / column_count - 0.5
        starts = np.floor(edges[::2]).astype(int) + 1
        stops = np.ceil(edges[1::2]).astype(int)
        is_nonempty = stops > starts
        runs = rows[::2][is_nonempty], starts[is_nonempty], stops[is_nonempty]
        start_cell_indices = (rows * column_count + change_columns)[::2][is_nonempty]
        return RunLengthMask((height, width), *runs, positive_cells, start_cell_indices)

    @property
    def area_fraction(self) -> float:
        """The mask's area as a fraction of the frame."""
        return float((self.stops - self.starts).sum() / (self.shape[0] * self.shape[1]))

    @property
    def edges(self) -> np.ndarray:
        """The flat indices at which the runs start and stop, in turn."""
        return (np.stack([self.starts, self.stops], 1) + self.shape[1] * self.rows[:, None]).ravel()

    def to_dense_mask(self) -> np.ndarray:
        if not len(self.rows):
            return np.zeros(self.shape, bool)
        lengths = np.diff(self.edges, prepend=0, append=self.shape[0] * self.shape[1])
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(self.shape)

    def compute_boxes(self) -> np.ndarray:
        """Compute one (left, top, right, bottom) box per connected component, shape [n, 4].

        The result equals `compute_mask_boxes` of the dense mask, except where a gap or a
        connection is thinner than a pixel.
        """
        if not len(self.rows):
            return np.zeros((0, 4), int)
        component_labels = _label_components(self.positive_cells).ravel()[self.start_cell_indices]
        order = np.argsort(component_labels, kind="stable")
        component_starts = np.flatnonzero(np.diff(component_labels[order], prepend=0))
        top_left = np.minimum.reduceat(
            np.stack([self.starts, self.rows], 1)[order], component_starts
        )
        bottom_right = np.maximum.reduceat(
            np.stack([self.stops, self.rows + 1], 1)[order], component_starts
        )
        return np.hstack([top_left, bottom_right])


def compute_mask_boxes(mask: np.ndarray) -> np.ndarray:
    """Compute the bounding box of each 8-connected component of a boolean [height, width] mask.

    Returns:
        Left, top, right and bottom, shape [components, 4]. Right and bottom are exclusive.
    """
    from scipy import ndimage

    slices = ndimage.find_objects(_label_components(mask)) if mask.any() else []
    return np.array([(x.start, y.start, x.stop, y.stop) for y, x in slices], int).reshape(-1, 4)


def split_components(mask: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[slice, slice]]]:
    """Yield the mask of each 8-connected component of `mask`, with its row and column range."""
    from scipy import ndimage

    if mask.any():
        labels = _label_components(mask)
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            yield labels == label, box
