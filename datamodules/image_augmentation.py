"""Image augmentation: sampled for each image on the host, applied to the batch on its device."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from ..core.components import ComponentFactory
from ..core.errors import UserError, suggest_closest_name
from ..core.records import UNLABELLED_PIXEL
from ..core.setting_names import get_setting_name
from ..sources.io.images import resize_labels


class Transform:
    """The base of a custom `<stage>.augment.transform`, which runs before the built-in ones."""

    def __call__(
        self, image: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Transform one training image and its label map.

        Args:
            image: RGB uint8, shape [H, W, 3].
            labels: uint8, shape [H, W], or None for a frame without a label map. Warp it with
                the image, never interpolate its values, and pad with 255, which means unlabeled.
            rng: The only source of randomness to use, so that the result is the same for any
                world size and after a resume.

        Returns:
            The image and the label map, with unchanged shapes and dtype.
        """
        raise NotImplementedError


TRANSFORM_FACTORY = ComponentFactory("augment.transform", Transform)


@dataclass(frozen=True)
class ImageAugmentation:
    """The augmentation settings. Each number is the maximum change in either direction.

    Attributes:
        scale: Zoom in or out by a factor of up to `1 + scale`.
        shift: Translation, as a fraction of the image size.
        rotation_deg: Rotation in degrees.
        brightness: Relative change of brightness.
        colour: Relative change of each channel. Contrast changes by twice this.
        flip: Whether to mirror half of the images horizontally.
        transform: A custom transform, which is applied first.
    """

    scale: float = 0.1
    shift: float = 0.1
    rotation_deg: float = 5.0
    brightness: float = 0.2
    colour: float = 0.0
    flip: bool = False
    transform: Transform | None = None

    @staticmethod
    def from_config(settings: Mapping[str, Any] | None) -> ImageAugmentation:
        settings = dict(settings or {})
        valid_names = [field.name for field in fields(ImageAugmentation)]
        if unknown_names := [name for name in settings if name not in valid_names]:
            key = f"augment.{unknown_names[0]}"
            hint = suggest_closest_name(unknown_names[0], valid_names)
            raise UserError(f"{get_setting_name(key)}: unknown key. {hint}", key=key)
        if settings.get("transform"):
            settings["transform"] = TRANSFORM_FACTORY.build_component(settings["transform"])
        return ImageAugmentation(**settings)

    def prepare_batch_transforms(
        self,
        rngs: list[np.random.Generator] | None,
        images: np.ndarray,
        labels: np.ndarray | None = None,
        logits: np.ndarray | None = None,
    ) -> Tensor | None:
        """Apply the custom transform in place, and sample the built-in transforms' parameters.

        Args:
            rngs: One generator for each image in training, and None otherwise.
            images: RGB uint8, shape [B, H, W, 3].
            labels: uint8 label maps, shape [B, H, W].
            logits: A teacher's logits, shape [B, classes, h, w].

        Returns:
            Parameters [B, 4, 3] for `apply_batch_transforms`, or None if `rngs` is None.
        """
        if rngs is None:
            return None
        aspect_ratio = images.shape[2] / images.shape[1]
        parameters = np.stack([self.sample_parameters(rng, aspect_ratio) for rng in rngs])
        for index, rng in enumerate(rngs):
            if logits is not None and self.transform:
                self._apply_custom_transform_to_logits(images[index], logits[index], rng)
            self._apply_custom_transform(
                images[index], None if labels is None else labels[index], rng
            )
        return torch.from_numpy(parameters)

    def _apply_custom_transform_to_logits(
        self, image: np.ndarray, logits: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Warp `logits` via row and column index maps, as a transform takes only label maps."""
        source_indices = []
        for length, indices in zip(logits.shape[1:], np.indices(logits.shape[1:]), strict=True):
            scale = min(1, UNLABELLED_PIXEL / length)
            scaled_indices = np.asarray(indices * scale, np.uint8)
            index_map = np.array(resize_labels(scaled_indices, list(image.shape)))
            self._apply_custom_transform(image.copy(), index_map, deepcopy(rng))
            warped_indices = resize_labels(index_map, list(logits.shape[1:])) / scale
            source_indices.append(warped_indices.round().astype(int).clip(max=length - 1))
        logits[...] = logits[:, source_indices[0], source_indices[1]]

    def _apply_custom_transform(
        self, image: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator
    ) -> None:
        if self.transform is None:
            return
        for original, transformed in zip(
            (image, labels), self.transform(image, labels, rng), strict=True
        ):
            if original is None:
                continue
            transformed = np.asarray(transformed)
            if transformed.shape != original.shape or transformed.dtype != np.uint8:
                raise UserError(
                    f"{get_setting_name('augment.transform')}: turned uint8 {list(original.shape)} "
                    f"into {transformed.dtype} {list(transformed.shape)}. Return (image, labels) "
                    "of the same shapes and dtype.",
                    key="augment.transform",
                )
            original[...] = transformed

    def sample_parameters(self, rng: np.random.Generator, aspect_ratio: float) -> np.ndarray:
        """Sample the parameters for one image whose width divided by height is `aspect_ratio`.

        Returns:
            Shape [4, 3]: an affine map from output to input coordinates (two rows), then the
            gain and the offset of each channel.
        """
        uniform = rng.uniform(-1, 1, 10)
        zoom = (1 + self.scale) ** uniform[0]
        angle = np.radians(self.rotation_deg * uniform[1])
        cos = np.cos(angle) / zoom
        sin = np.sin(angle) / zoom
        flip_sign = -1 if self.flip and uniform[2] < 0 else 1
        contrast = 1 + 2 * self.colour * uniform[6]
        gain = (1 + self.brightness * uniform[5]) * (1 + self.colour * uniform[7:]) * contrast
        return np.array(
            [
                [flip_sign * cos, -sin / aspect_ratio, 2 * self.shift * uniform[3]],
                [flip_sign * sin * aspect_ratio, cos, 2 * self.shift * uniform[4]],
                gain,
                [100 * (1 - contrast)] * 3,
            ],
            np.float32,
        )


def apply_batch_transforms(
    images: Tensor, transforms: Tensor, labels: Tensor | None = None, label_stride: int = 1
) -> tuple[Tensor, Tensor | None]:
    """Apply the same warp to each image and its label map, and the color change to the image.

    Args:
        images: RGB from 0 to 255, shape [B, H, W, 3].
        transforms: From `ImageAugmentation.prepare_batch_transforms`, shape [B, 4, 3].
        labels: uint8 label maps, shape [B, H, W].
        label_stride: The factor by which label maps are downsampled.

    Returns:
        Float images and uint8 label maps. Pixels from outside the image are black and unlabeled.
    """
    with torch.autocast(images.device.type, enabled=False):
        pixels = images.permute(0, 3, 1, 2).float()
        grid = affine_grid(transforms[:, :2], list(pixels.shape), align_corners=False)
        pixels = torch.addcmul(
            transforms[:, 3, :, None, None], pixels, transforms[:, 2, :, None, None]
        ).clamp_(0, 255)
        pixels = grid_sample(pixels, grid, align_corners=False).permute(0, 2, 3, 1).contiguous()
        if labels is None:
            return pixels, None
        if label_stride > 1:
            size = [
                len(pixels),
                1,
                *(max(1, length // label_stride) for length in labels.shape[1:]),
            ]
            grid = affine_grid(transforms[:, :2], size, align_corners=False)
        shifted_labels = labels[:, None].float() - UNLABELLED_PIXEL
        warped_labels = grid_sample(shifted_labels, grid, mode="nearest", align_corners=False)
        return pixels, (warped_labels[:, 0] + UNLABELLED_PIXEL).to(torch.uint8)


def warp_logits(logits: Tensor, transforms: Tensor, size: Sequence[int]) -> Tensor:
    """Warp a teacher's `logits` [B, classes, h, w] like the labels, to `size` (height, width)."""
    with torch.autocast(logits.device.type, enabled=False):
        grid = affine_grid(transforms[:, :2], [len(logits), 1, *size], align_corners=False)
        return grid_sample(logits, grid, padding_mode="border", align_corners=False)
