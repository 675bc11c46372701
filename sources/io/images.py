"""Image reading and encoding, and the resize operation used by training and inference."""

import io
import warnings
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ...core.errors import UserError
from ...core.limits import MAX_PIXEL_COUNT

JPEG_QUALITY = 92

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def check_pixel_count(width: int, height: int, source: object) -> None:
    if width * height > MAX_PIXEL_COUNT:
        raise UserError(
            f"{source}: {width} x {height} is over the limit of {MAX_PIXEL_COUNT} pixels. "
            "Resize it."
        )


def open_image(path: Path) -> Image.Image:
    """Load an image or a mask, and apply its EXIF orientation."""
    try:
        with Image.open(path) as image:
            check_pixel_count(*image.size, path)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot be read as an image ({error}). Replace it.") from None


def read_rgb(path: Path) -> np.ndarray:
    image = open_image(path)
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def is_blank(image: np.ndarray) -> bool:
    """Return whether `image` has a nearly uniform intensity, like a recorder's black frame."""
    return bool(np.ptp(image[::8, ::8]) < 8)


def resize_frame(frame: np.ndarray, size: list[int]) -> np.ndarray:
    """Resize an RGB uint8 frame [h, w, 3] to `size` [height, width], bilinear with antialiasing.

    This is the only preprocessing step after black borders are removed.
    """
    if list(frame.shape[:2]) == list(size):
        return frame
    return np.asarray(Image.fromarray(frame).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def resize_labels(labels: np.ndarray, size: list[int]) -> np.ndarray:
    return np.asarray(Image.fromarray(labels).resize((size[1], size[0]), Image.Resampling.NEAREST))


def encode_jpeg(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def decode_jpeg(data: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(data), formats=["JPEG"]))


def encode_mask(mask: np.ndarray) -> bytes:
    """Encode a boolean `mask` [height, width] as a PNG with the values 0 and 255."""
    return _encode_png(mask) if mask.any() else _encode_empty_png(mask.shape)


def _encode_png(mask: np.ndarray) -> bytes:
    return encode_label_map(mask.view(np.uint8) * np.uint8(255))


def encode_label_map(labels: np.ndarray) -> bytes:
    """Encode uint8 `labels` [height, width] as a grayscale PNG."""
    buffer = io.BytesIO()
    Image.fromarray(labels).save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


@lru_cache(maxsize=8)
def _encode_empty_png(shape: tuple[int, ...]) -> bytes:
    return _encode_png(np.zeros(shape, bool))


def validate_frame(frame: np.ndarray) -> np.ndarray:
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise UserError(
            f"frame must be RGB uint8 [height, width, 3], got {frame.dtype} {frame.shape}.",
            key="frame",
        )
    return frame
