"""Conversion between COCO segmentations and label maps, with pycocotools."""

import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...core.records import ImageAnnotations

ELLIPSE_VERTEX_COUNT = 64
POLYGON_TOLERANCES_PX = (2.0, 1.0, 0.5, 0.01)
"""The distances by which an outline is simplified, until its IoU reaches `MIN_POLYGON_IOU`."""
MIN_POLYGON_IOU = 0.985
MAX_COORDINATE_RATIO = 4
"""The largest polygon coordinate, as a multiple of the image's longer side.

Rasterization allocates memory in proportion to a polygon's perimeter.
"""


def _rasterize_segmentation(segmentation: Any, height: int, width: int) -> np.ndarray:
    from pycocotools import mask as coco

    if isinstance(segmentation, list):
        polygons = [coordinates for coordinates in segmentation if len(coordinates) >= 6]
        if not polygons:
            return np.zeros((height, width), bool)
        max_coordinate = MAX_COORDINATE_RATIO * max(height, width)
        if not all(np.abs(polygon).max() <= max_coordinate for polygon in polygons):
            raise ValueError(f"a polygon lies far outside its image of {width} x {height} pixels")
        rle = coco.merge(coco.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(
            f"a mask has size {segmentation['size']}, expected the image size {[height, width]}"
        )
    elif isinstance(counts := segmentation["counts"], list):
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError(f"a mask's run lengths do not add up to {width} x {height} pixels")
        rle = coco.frPyObjects(segmentation, height, width)
    else:
        rle = segmentation
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        mask = coco.decode(rle) > 0
    if mask.sum() != coco.area(rle):
        raise ValueError(f"a mask's run lengths do not add up to {width} x {height} pixels")
    return mask


def rasterize_shapes(shapes: ImageAnnotations) -> np.ndarray:
    """Rasterize `shapes` to a uint8 label map [height, width].

    Where two objects overlap, the smaller object determines the label.
    """
    size = shapes.height, shapes.width
    masks = [
        (label, _rasterize_segmentation(segmentation, *size))
        for label, segmentation in shapes.objects
    ]
    return flatten_masks(masks, size)


def flatten_masks(masks: Sequence[tuple[int, np.ndarray]], size: tuple[int, ...]) -> np.ndarray:
    """Combine (label, boolean mask) pairs into a uint8 label map, with smaller masks on top."""
    labels = np.zeros(size, np.uint8)
    for label, mask in sorted(masks, key=lambda label_and_mask: -label_and_mask[1].sum()):
        labels[mask] = label
    return labels


def approximate_ellipse(
    center: Sequence[float], radii: Sequence[float], angle: float = 0.0
) -> np.ndarray:
    """Return the (x, y) vertices of an ellipse that is rotated clockwise by `angle` radians."""
    steps = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    points = (radii[0] * np.cos(steps) + 1j * radii[1] * np.sin(steps)) * np.exp(1j * angle)
    return np.stack([points.real, points.imag], 1) + center


def encode_coco_mask(mask: np.ndarray) -> Any:
    """Encode a boolean `mask` [height, width] as a COCO `segmentation`."""
    from pycocotools import mask as coco

    return coco.encode(np.asfortranarray(mask, np.uint8))


def _join_rings(outline: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Connect the closest vertices of two rings [n, 2] with a cut of zero width."""
    distances = np.linalg.norm(outline[:, None] - hole, axis=2)
    index, hole_index = np.unravel_index(distances.argmin(), distances.shape)
    parts = [outline[: index + 1], hole[hole_index:], hole[: hole_index + 1], outline[index:]]
    return np.concatenate(parts)


def _simplify_ring(ring: np.ndarray, tolerance_px: float) -> np.ndarray:
    from shapely import LinearRing

    return np.array(LinearRing(ring).simplify(tolerance_px).coords)[:-1]


def trace_polygon(mask: np.ndarray) -> np.ndarray:
    """Trace one 8-connected boolean `mask` [height, width] as (x, y) vertices [n, 2].

    COCO and CVAT have no polygons with holes, so a cut joins each hole to the outline.
    """
    from contourpy import contour_generator

    # At a level below 0.5, diagonal neighbors are connected.
    contours: Any = contour_generator(z=np.pad(mask, 1)).filled(0.499, 2)
    (points,), (offsets,) = contours
    rings = np.split((points - 0.5).round(1), offsets[1:-1])
    polygon = rings[0]
    for tolerance_px in POLYGON_TOLERANCES_PX:
        polygon = reduce(_join_rings, [_simplify_ring(ring, tolerance_px) for ring in rings])
        rasterized = _rasterize_segmentation([polygon.ravel().tolist()], *mask.shape)
        if (rasterized & mask).sum() >= MIN_POLYGON_IOU * (rasterized | mask).sum():
            break
    return polygon
