"""The stage that extracts CNN features from one frame per second."""

import io
import math
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ....core.concurrency import imap_ordered
from ....core.devices import supports_bfloat16
from ....core.files import write_bytes
from ....core.manifest import SavedModel
from ....core.network_specs import FrameSpec
from ....core.precision import FLOAT32
from ....core.progress import Progress
from ....core.records import Fold
from ....inference.estimator_stream import compute_frame_features
from ....inference.runtimes import ForwardFunction, Runtime, load_forward_function
from ....sources.cache.blob_store import get_or_create_entry, is_cached
from ....sources.cache.frames import CachedFrames
from ....sources.deduplication.duplicates import DuplicateOverrides
from ....sources.prepared.leakage import find_seen_surgeries, find_trained_surgeries
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.source_version import hash_source_files
from ...pipeline.stage import Stage, StageContext
from .precision import get_precision_key

FRAME_NETWORK_SOURCE_PATHS = ("models/encoders", "models/frame.py")
GPU_BATCHES_IN_FLIGHT = 3


class FeatureExtractor:
    """A writer of `<surgery>.npy` files, shape [seconds, features + logits].

    A frozen encoder is identical across folds and runs, so its features are cached.

    Args:
        model: The model whose CNN computes the features.
        runtime: The device and precision to run it with.
        cache_directory: The cache for a frozen encoder's features.
        encoder_source_hash: The source hash of a custom encoder, or None.
    """

    def __init__(
        self,
        model: SavedModel,
        runtime: Runtime,
        cache_directory: Path,
        encoder_source_hash: str | None,
    ) -> None:
        name = str(model.manifest.frame_network)
        network = model.manifest.networks[name]
        assert isinstance(network, FrameSpec)
        self.network = network
        self.source_hashes = [hash_source_files(FRAME_NETWORK_SOURCE_PATHS), encoder_source_hash]
        self.weights_digest = "".join(member.hash_weights(name) for member in model.frame_models)
        self.load_cnn: Callable[[], ForwardFunction] = cache(
            lambda: load_forward_function(model, name, runtime)
        )
        self.batch_size = runtime.compute_batch_size(model, model.manifest.size)
        self.runtime = runtime
        self.cache_directory = cache_directory

    def write_missing_features(
        self,
        surgeries: Mapping[str, CachedFrames],
        output_directory: Path,
        title: str,
        worker_count: int,
    ) -> None:
        """Write the feature files that `output_directory` lacks.

        Args:
            surgeries: The frames of each surgery, by name.
            output_directory: Takes the files.
            title: Labels the progress.
            worker_count: The number of processes that decode frames.
        """
        files = {output_directory / f"{name}.npy": frames for name, frames in surgeries.items()}
        missing = {path: frames for path, frames in files.items() if not path.exists()}
        uncached = {
            path: frames
            for path, frames in missing.items()
            if not is_cached(self.cache_directory, [], self._get_cache_key(frames))
        }
        computed = self._iter_npy_bytes(list(uncached.values()), title, worker_count)
        with closing(computed):
            for path, frames in missing.items():
                write_bytes(
                    path, self._use_cache(frames, next(computed) if path in uncached else None)
                )

    def _get_cache_key(self, frames: CachedFrames) -> list[Any]:
        encoder_key = [
            self.network.get_constructor_arguments(),
            self.weights_digest,
            self.source_hashes,
            self.runtime.precision,
        ]
        return ["features", encoder_key, frames.blob_store.digest, len(frames)]

    def _use_cache(self, frames: CachedFrames, content: bytes | None) -> bytes:
        """Cache the `content` of a frozen encoder's file, or read it from the cache if None."""
        if content and not self.network.frozen:
            return content

        def get_blobs(_: object) -> list[bytes]:  # `content` is None here if the entry is damaged
            return [content] if content else list(self._iter_npy_bytes([frames], "Features", 0))

        key = self._get_cache_key(frames)
        return get_or_create_entry(self.cache_directory, [], key, get_blobs)[0]

    def _iter_npy_bytes(
        self, surgeries: Sequence[CachedFrames], title: str, worker_count: int
    ) -> Generator[bytes]:
        from ....datamodules.frame_chunks import iter_frame_chunks  # imports Lightning

        chunks = iter_frame_chunks(surgeries, self.batch_size, worker_count)
        thread_count = 1 if self.runtime.device == "cpu" else GPU_BATCHES_IN_FLIGHT
        rows = imap_ordered(partial(compute_frame_features, self.load_cnn()), chunks, thread_count)
        with Progress(title, sum(map(len, surgeries)), "frames") as progress:
            for frames in surgeries:
                arrays = []
                for array in islice(rows, math.ceil(len(frames) / self.batch_size)):
                    arrays.append(array)
                    progress.advance(len(array))
                buffer = io.BytesIO()
                np.save(buffer, np.concatenate(arrays))
                yield buffer.getvalue()


def build_feature_stage(
    data: PreparedSurgeries,
    dependencies: Sequence[Stage],
    get_precision: Callable[[StageContext], str],
    role: Literal["prepare", "test"] = "prepare",
) -> Stage:
    """Build a feature extraction stage.

    Args:
        data: The prepared data set.
        dependencies: The stages that must run first.
        get_precision: A function that returns the CNN's precision for a stage context.
        role: "test" for the test surgeries, "prepare" for the training and validation ones.
    """
    stage_name = "test-features" if role == "test" else "features"

    def list_surgeries(context: StageContext) -> Sequence[str]:
        return context.fold.test if role == "test" else context.fold.train_and_val

    def extract_shard(context: StageContext) -> None:
        from ....datamodules.base import resolve_worker_count  # imports Lightning

        model, device = context.model, context.ranks.device
        # After a precision check, a device without bfloat16 can fall back to float32.
        can_use_float32 = role == "test" and model.manifest.precision_check is not None
        is_float32 = can_use_float32 and not supports_bfloat16(device)
        runtime = Runtime(device, FLOAT32 if is_float32 else get_precision(context), True)
        source_hash = context.source_hashes.get("model.encoder")
        extractor = FeatureExtractor(model, runtime, data.cache, source_hash)
        names = context.ranks.get_shard(list_surgeries(context))
        frames = {name: data.frames[name] for name in names}
        worker_count = resolve_worker_count(
            context.config.data.workers, device.partition(":")[0], context.ranks.local_world_size
        )
        title = context.format_title(stage_name)
        extractor.write_missing_features(frames, context.directory, title, worker_count)

    def compute_key(context: StageContext) -> dict[str, Any]:
        return {
            "cnn": context.network_ids[str(context.model.manifest.frame_network)],
            "cases": context.hash_surgeries(list_surgeries(context)),
        } | get_precision_key(get_precision(context))

    return Stage(
        stage_name,
        lambda context: context.ranks.run_on_all_ranks(lambda: extract_shard(context)),
        dependencies=dependencies,
        role=role,
        is_distributed=True,
        compute_key=compute_key,
    )


def get_stage_directory(context: StageContext, stage: Stage | None) -> Path | None:
    return context.outputs[stage] if stage else None


def list_extractor_surgeries(data: PreparedSurgeries, overrides: DuplicateOverrides) -> set[str]:
    """List the surgeries on which the extractor of the data set's feature files was trained."""
    provenance = data.feature_provenance.extractors
    seen = find_seen_surgeries(provenance, data, overrides)
    return {duplicate.first.name for duplicate in find_trained_surgeries(provenance, seen)}


def assign_cnn_subset(fold: Fold, names: Collection[str]) -> Fold:
    """Return `fold` with those of its training surgeries that are in `names` as `train_cnn`."""
    train_cnn = tuple(name for name in fold.train if name in names)
    train_rest = tuple(name for name in fold.train if name not in names)
    return replace(fold, train_cnn=train_cnn, train_rest=train_rest)


def get_feature_path(data: PreparedSurgeries, stage_directory: Path | None, name: str) -> Path:
    """Return a surgery's feature file: in `stage_directory`, or user-supplied if that is None."""
    return stage_directory / f"{name}.npy" if stage_directory else data.features[name].path


def load_input_rows(
    data: PreparedSurgeries, stage_directory: Path | None, name: str, classes: Sequence[str]
) -> np.ndarray:
    """Load a surgery's features, or encode its annotations if there are none."""
    if stage_directory or data.has_features:
        return np.load(get_feature_path(data, stage_directory, name))
    return data.build_annotation_features(name, classes)
