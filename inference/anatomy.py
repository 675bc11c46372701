"""Per-frame segmentation of anatomical structures."""

from collections.abc import Sequence

import numpy as np

from ..core.manifest import SavedModel
from ..processing.black_borders import FULL_FRAME, CropBox, detect_crop_box
from ..processing.mask_results import AnatomyResult
from ..sources.io.images import resize_frame, validate_frame
from .runtimes import Runtime, load_forward_function


class AnatomyPredictor:
    """A stateless predictor that segments each frame independently. `load` creates one.

    Args:
        model: A saved anatomy model, from a run or a bundle.
        runtime: Device and precision of the networks. Defaults to float32 on the CPU.
    """

    def __init__(self, model: SavedModel, runtime: Runtime = Runtime()) -> None:  # noqa: B008
        self.manifest = model.manifest
        self.runtime = runtime
        self.batch_size = runtime.compute_batch_size(model, model.manifest.size)
        self.networks = [
            load_forward_function(model, name, runtime) for name in model.manifest.networks
        ]

    def push(self, frame: np.ndarray, shape: tuple[int, ...] | None = None) -> AnatomyResult:
        """Segment one frame.

        Args:
            frame: RGB uint8 image, shape [H, W, 3].
            shape: Height and width of the output masks. Defaults to those of `frame`.

        Raises:
            UserError: If `frame` is not an RGB uint8 image.
        """
        frame = validate_frame(frame)
        crop_box = detect_crop_box(frame) if self.manifest.crop else FULL_FRAME
        (logits,) = self.raw_logits([crop_box.crop_frame(frame)])
        return self.result(logits, shape or frame.shape, crop_box)

    def raw_logits(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Run the networks on a batch of images, without postprocessing.

        Args:
            images: At most `batch_size` RGB uint8 images [H, W, 3] of any size, with their black
                borders removed.

        Returns:
            Logits, shape [images, classes, h, w].
        """
        batch = np.stack([resize_frame(image, self.manifest.size) for image in images])
        return np.concatenate([network(batch)[0] for network in self.networks], axis=1)

    def result(self, logits: np.ndarray, shape: tuple[int, ...], window: CropBox) -> AnatomyResult:
        """Create the result for one image's raw logits.

        Args:
            logits: One element of the output of `raw_logits`, shape [classes, h, w].
            shape: Shape of the uncropped frame, starting with its height and width.
            window: Region of the frame that `logits` covers.
        """
        manifest = self.manifest
        return AnatomyResult(manifest.classes, logits, (shape[0], shape[1]), window, manifest.masks)
