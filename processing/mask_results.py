"""The post-processed segmentation of one frame, in that frame's coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .black_borders import FULL_FRAME, CropBox
from .mask_geometry import RunLengthMask
from .mask_postprocessing import MaskPostprocessor


@dataclass(frozen=True)
class AnatomyResult:
    """The prediction for one frame. Masks, areas and boxes are computed lazily.

    Args:
        classes: Class names, in the order of the first axis of `raw_logits`.
        raw_logits: Network output for `window`, shape [classes, h, w] at the network's output
            resolution.
        shape: Height and width of the frame, in pixels.
        window: Region of the frame inside its black borders. Defaults to the full frame.
        decoding: Postprocessor of `raw_logits`. The default uses no tuned thresholds.
    """

    classes: list[str]
    raw_logits: np.ndarray
    shape: tuple[int, int]
    window: CropBox = FULL_FRAME
    decoding: MaskPostprocessor = MaskPostprocessor()  # noqa: RUF009

    @cached_property
    def logits(self) -> dict[str, np.ndarray]:
        """The postprocessed logits [h, w] by class name. Values above 0 are foreground."""
        return dict(
            zip(self.classes, self.decoding.postprocess_logits(self.raw_logits), strict=True)
        )

    @cached_property
    def _mask_cache(self) -> dict[str, RunLengthMask]:
        return {}

    def _get_mask(self, name: str) -> RunLengthMask:
        if name not in self._mask_cache:
            mask = RunLengthMask.from_logits(self.logits[name], *self.shape, self.window)
            self._mask_cache[name] = mask
        return self._mask_cache[name]

    @property
    def _run_length_masks(self) -> dict[str, RunLengthMask]:
        return {name: self._get_mask(name) for name in self.classes}

    def get_mask_edges(self, name: str) -> np.ndarray:
        """Return the flat indices at which the runs of one mask start and stop, in turn.

        Args:
            name: The class.
        """
        return self._get_mask(name).edges

    @cached_property
    def masks(self) -> dict[str, np.ndarray]:
        """The boolean mask [H, W] by class name, at the frame's resolution."""
        return {name: mask.to_dense_mask() for name, mask in self._run_length_masks.items()}

    @property
    def mask_edges(self) -> dict[str, np.ndarray]:
        """The result of `get_mask_edges`, by class name."""
        return {name: self.get_mask_edges(name) for name in self.classes}

    def masks_at(self, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Compute the masks at another resolution.

        Args:
            shape: Output height and width, in pixels.

        Returns:
            The boolean mask of that shape, by class name.
        """
        height, width = shape
        return {
            name: RunLengthMask.from_logits(plane, height, width, self.window).to_dense_mask()
            for name, plane in self.logits.items()
        }

    @property
    def areas(self) -> dict[str, float]:
        """The fraction of the frame that each class covers."""
        return {name: mask.area_fraction for name, mask in self._run_length_masks.items()}

    @property
    def boxes(self) -> dict[str, list[list[int]]]:
        """The pixel box (left, top, exclusive right and bottom) of each connected component."""
        return {
            name: mask.compute_boxes().tolist() for name, mask in self._run_length_masks.items()
        }
