"""`lapsight extract`: one feature file per video, with one row per second."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from ..core.concurrency import count_usable_cores, imap_ordered
from ..core.errors import Problems, UserError
from ..core.files import hash_file, hash_value, write_file_atomically
from ..core.progress import Progress
from ..core.records import Surgery
from ..sources.cache.frames import iter_encoded_frames
from ..sources.deduplication.fingerprint import SurgeryFingerprint, hash_video_segments
from ..sources.deduplication.provenance import (
    SOURCE_MEMBER,
    FeatureSource,
    TrainingProvenance,
    embed_record,
    read_weights_provenance,
)
from ..sources.io.images import decode_jpeg
from ..sources.io.perceptual_hash import encode_thumbnails
from ..sources.prepared.leakage import find_seen_subset
from .inputs import find_surgery_videos
from .loading import load_saved_model, resolve_model_path
from .multi_gpu import VideoDistributor
from .output_guard import guard_outputs
from .runtimes import ForwardFunction, Runtime, load_forward_function

DEFAULT_IMAGE_SIZE = (224, 224)


@dataclass(frozen=True)
class VideoFeatureExtractor:
    """A CNN that turns frames into features, with the preprocessing of a run."""

    cnn: ForwardFunction
    image_size: list[int]
    runtime: Runtime
    batch_size: int
    identifier: str
    """Distinguishes this extractor from any other."""
    provenance: TrainingProvenance
    crop: bool = True

    @staticmethod
    def from_model(
        path: Path, fold: int | None, device: str, precision: str, allow_import: Sequence[str]
    ) -> VideoFeatureExtractor:
        """Create an extractor from the CNN of a run, a bundle or a checkpoint.

        Args:
            path: Run or bundle directory, or `.ckpt` file.
            fold: Fold of a run, or None for its first.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            precision: `auto` or `float32`.
            allow_import: Modules from which custom classes may be imported.
        """
        model = load_saved_model(resolve_model_path(path, fold), allow_import)
        if (name := model.manifest.frame_network) is None:
            raise UserError(f"{path}: has no CNN for frames. Pass a run trained on video.")
        if model.members:
            raise UserError(f"{path}: is an ensemble. Extract with one fold of its run.")
        runtime = Runtime.from_options(model, device, precision, optimize_throughput=True)
        size = model.manifest.size
        cnn = load_forward_function(model, name, runtime)
        weights = model.files[name]
        return VideoFeatureExtractor(
            cnn,
            size,
            runtime,
            runtime.compute_batch_size(model, size),
            hash_file(weights),
            read_weights_provenance(weights),
            model.manifest.crop,
        )

    @staticmethod
    def from_encoder(
        name: str, size: list[int], weights: Path | None, device: str, precision: str
    ) -> VideoFeatureExtractor:
        """Create an extractor from a pretrained encoder.

        It runs in float32, because there is no validation data to verify a reduced precision.

        Args:
            name: Encoder name.
            size: Input height and width, in pixels.
            weights: Checkpoint file, or None for the encoder's published weights.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            precision: `auto` or `float32`.
        """
        from ..models import check_encoder
        from ..models.frame import FrameNet
        from .torch_runtime import create_torch_forward

        runtime = Runtime.from_options(None, device, precision, optimize_throughput=True)
        check_encoder(name, size)
        network = FrameNet(
            name, 1, size, "frozen", pretrained=True, weights=weights and str(weights)
        )
        cnn = create_torch_forward(network.eval(), runtime.device, runtime.precision)
        identifier = hash_value([name, size, weights and hash_file(weights)])
        provenance = read_weights_provenance(weights) if weights else TrainingProvenance()
        return VideoFeatureExtractor(
            cnn, size, runtime, runtime.compute_batch_size(None, size), identifier, provenance
        )

    def _compute_features(
        self, surgery: Surgery, title: str
    ) -> tuple[np.ndarray, SurgeryFingerprint]:
        """Compute the features [seconds, width], and the fingerprint of the frames."""
        thumbnails: list[bytes] = []
        content_hash = hashlib.sha256()

        def decode_frames() -> Iterator[np.ndarray]:
            for blob in iter_encoded_frames(
                surgery, self.image_size, self.crop, count_usable_cores(), thumbnails
            ):
                content_hash.update(blob)
                yield decode_jpeg(blob)

        def compute_batch(images: Sequence[np.ndarray]) -> np.ndarray:
            rows = self.cnn(np.stack(images))[0]
            progress.advance(len(rows))
            return rows

        with Progress(title, surgery.duration_s, "frames") as progress:
            batches = batched(decode_frames(), self.batch_size, strict=False)
            features = np.concatenate(
                list(imap_ordered(compute_batch, batches, self.runtime.worker_count))
            )
        return features, SurgeryFingerprint(
            surgery.name,
            stretches=hash_video_segments(surgery.parts),
            picture_hashes=[content_hash.hexdigest()[:16]],
            thumbnails=encode_thumbnails(thumbnails),
        )

    def _write_feature_file(self, surgery: Surgery, path: Path, title: str) -> None:
        features, fingerprint = self._compute_features(surgery, title)
        # Leakage is checked here, because a run on features has no access to the frames.
        source = FeatureSource(self.identifier, find_seen_subset(self.provenance, fingerprint))
        with write_file_atomically(path) as temporary_path:
            np.save(temporary_path, features)
            embed_record(temporary_path, self.provenance.to_anonymous_record())
            embed_record(temporary_path, source._asdict(), SOURCE_MEMBER)

    def write_features(
        self, source: Path, output_directory: Path, overwrite: bool, distributor: VideoDistributor
    ) -> int:
        """Write one `<surgery>.npy` per surgery. Errors are raised after all were attempted.

        Args:
            source: A video, a directory of videos, or a dataset.
            output_directory: Directory of the feature files.
            overwrite: Whether to replace existing files.
            distributor: Divides the surgeries among GPUs.

        Returns:
            The number of surgeries.
        """
        with Problems() as errors:
            surgeries = find_surgery_videos(source, errors)
            paths = [output_directory / f"{surgery.name}.npy" for surgery in surgeries]
            command = [str(source.resolve()), self.identifier]
            with guard_outputs(output_directory, paths, overwrite, command), errors:
                calls = [
                    (surgery, path, f"{surgery.name} (video {number} of {len(surgeries)})")
                    for number, (surgery, path) in enumerate(zip(surgeries, paths, strict=True), 1)
                ]
                distributor.process_videos(self._write_feature_file, calls, errors)
        return len(surgeries)
