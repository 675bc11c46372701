"""Drawing of mask contours and captions on a frame."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .label_placement import (
    PLACEMENT_MASK_HEIGHT,
    TEXT_LINES_PER_FRAME,
    LabelPlacer,
    LabelPositions,
)
from .page import ReportFigure

FIGURE_WIDTH_PX = 480
TEXT_STROKE_WIDTH_PX = 2
Color = tuple[int, int, int]
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
CLASS_COLORS = (
    (255, 240, 0),
    (0, 235, 255),
    (70, 255, 70),
    (255, 90, 255),
    (255, 255, 255),
    (90, 140, 255),
    (255, 160, 0),
    (170, 255, 200),
    (190, 150, 255),
    (0, 170, 140),
    (190, 200, 90),
    (255, 200, 220),
)
"""Bright colors that contrast with red tissue."""


def get_class_color(index: int) -> Color:
    return CLASS_COLORS[index % len(CLASS_COLORS)]


def _compute_contour(mask: np.ndarray, width: int) -> np.ndarray:
    padded = np.pad(mask, width, mode="edge")
    span = 2 * width
    inner = padded[span:, width:-width] & padded[:-span, width:-width]
    return mask & ~(inner & padded[width:-width, span:] & padded[width:-width, :-span])


@lru_cache(maxsize=64)
def _rasterize_text(text: str, size: int) -> np.ndarray:
    """Return coverage in [0, 1], shape [2, height, width]: text with stroke, then text alone."""
    font = ImageFont.load_default(size)
    box = ImageDraw.Draw(Image.new("L", (1, 1))).textbbox(
        (0, 0), text, font, stroke_width=TEXT_STROKE_WIDTH_PX
    )
    left, top, right, bottom = map(int, box)
    layers = [Image.new("L", (right - left, bottom - top)) for _ in range(2)]
    for layer, stroke_fill in zip(layers, (255, 0), strict=True):
        draw = ImageDraw.Draw(layer)
        draw.text(
            (-left, -top),
            text,
            255,
            font,
            stroke_width=TEXT_STROKE_WIDTH_PX,
            stroke_fill=stroke_fill,
        )
    return np.array(layers, np.float32) / 255


@cache
def _convert_rgb_to_yuv(color: Color) -> Color:
    """Convert `color` to limited-range YUV, as video uses."""
    y, u, v = np.asarray(Image.new("RGB", (1, 1), color).convert("YCbCr"))[0, 0].tolist()
    return 16 + y * 219 // 255, 128 + (u - 128) * 224 // 255, 128 + (v - 128) * 224 // 255


@dataclass(frozen=True)
class Canvas:
    """The three planes of a frame, modified in place: RGB, or YUV with half-size U and V."""

    planes: Sequence[np.ndarray]
    is_yuv: bool = False

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """The (height, width) of the masks that `draw_contours` expects."""
        return self.planes[-1].shape

    def _convert_color(self, color: Color) -> Color:
        return _convert_rgb_to_yuv(color) if self.is_yuv else color

    def _fill_mask(self, mask: np.ndarray, color: Color) -> None:
        rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
        for plane, value in zip(self.planes, self._convert_color(color), strict=True):
            scale = len(plane) // len(mask)
            for row_offset, column_offset in product(range(scale), repeat=2):
                plane[row_offset::scale, column_offset::scale][rows, columns] = value

    def _draw_text(self, text: str, color: Color, row: int, column: int, is_centered: bool) -> None:
        """Draw `text` at (`row`, `column`), shifted into the frame and cropped if too large."""
        height, width = self.planes[0].shape
        coverage = _rasterize_text(text, max(10, height // TEXT_LINES_PER_FRAME))[
            :, :height, :width
        ]
        _, text_height, text_width = coverage.shape
        if is_centered:
            row -= text_height // 2
            column -= text_width // 2
        # Even offsets keep the half-size U and V planes aligned with Y.
        top = min(max(0, row), height - text_height) // 2 * 2
        left = min(max(0, column), width - text_width) // 2 * 2
        plane_colors = zip(self._convert_color(BLACK), self._convert_color(color), strict=True)
        for plane, (black, value) in zip(self.planes, plane_colors, strict=True):
            step = height // len(plane)
            total_alpha, text_alpha = coverage[:, ::step, ::step]
            region = plane[top // step :, left // step :][
                : text_alpha.shape[0], : text_alpha.shape[1]
            ]
            region[:] = (
                region * (1 - total_alpha) + black * (total_alpha - text_alpha) + value * text_alpha
            )

    def draw_contours(
        self, masks: Mapping[str, np.ndarray], label_positions: LabelPositions
    ) -> None:
        """Draw each mask's contour, and the label of each mask that has a position.

        Args:
            masks: Boolean masks of shape `mask_shape`, by class name. Their order sets the colors.
            label_positions: Label centers, as fractions of the frame's height and width.
        """
        height, width = self.planes[0].shape
        scale = height // self.mask_shape[0]
        visible_masks = [
            (index, name, mask) for index, (name, mask) in enumerate(masks.items()) if mask.any()
        ]
        for index, _, mask in visible_masks:
            self._fill_mask(
                _compute_contour(mask, max(2, height // 200) // scale), get_class_color(index)
            )
        for index, name, _ in visible_masks:
            if name in label_positions:
                row = int(label_positions[name][0] * height)
                column = int(label_positions[name][1] * width)
                self._draw_text(name.replace("_", " "), get_class_color(index), row, column, True)

    def draw_caption(self, lines: Sequence[str]) -> None:
        """Draw `lines` in the top left corner."""
        self._draw_text("\n".join(lines), WHITE, 10, 10, False)


def draw_masks(
    frame: np.ndarray,
    masks: Mapping[str, np.ndarray],
    show_labels: bool = True,
    caption: Sequence[str] = (),
) -> Image.Image:
    """Return a copy of `frame` with the contours of `masks`.

    Args:
        frame: RGB image, uint8, shape [height, width, 3].
        masks: Boolean masks of shape [height, width], by class name.
        show_labels: Whether to draw the class names.
        caption: Lines to draw in the top left corner.
    """
    overlay = frame.copy()
    step = max(1, len(frame) // PLACEMENT_MASK_HEIGHT)
    resized_masks = {
        name: mask[step // 2 :: step, step // 2 :: step] for name, mask in masks.items()
    }
    canvas = Canvas(list(np.moveaxis(overlay, 2, 0)))
    canvas.draw_contours(
        masks, LabelPlacer().update_positions(resized_masks) if show_labels else {}
    )
    if caption:
        canvas.draw_caption(caption)
    return Image.fromarray(overlay)


def render_overlay_figure(
    image: np.ndarray, masks: Mapping[str, np.ndarray], caption: str, show_labels: bool
) -> ReportFigure:
    """Render `image` with mask contours as a JPEG that is `FIGURE_WIDTH_PX` wide.

    Args:
        image: RGB image, uint8, shape [height, width, 3].
        masks: Masks of any size, by class name. Positive values are foreground.
        caption: Caption of the figure.
        show_labels: Whether to draw the class names.
    """
    size = (FIGURE_WIDTH_PX, max(1, round(FIGURE_WIDTH_PX * image.shape[0] / image.shape[1])))
    resized_masks = {
        name: np.asarray(Image.fromarray(mask > 0).resize(size, Image.Resampling.NEAREST))
        for name, mask in masks.items()
    }
    overlay = draw_masks(
        np.asarray(Image.fromarray(image).resize(size)), resized_masks, show_labels
    )
    buffer = io.BytesIO()
    overlay.save(buffer, "JPEG", quality=88, subsampling=0)
    return ReportFigure(buffer.getvalue(), "jpeg", caption)
