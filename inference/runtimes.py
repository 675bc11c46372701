"""Device, precision and backend selection: PyTorch for a run, ONNX Runtime for a bundle."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ..core.concurrency import count_usable_cores
from ..core.devices import (
    count_usable_gpus,
    is_gpu_present,
    supports_bfloat16,
    supports_int8,
)
from ..core.errors import UserError
from ..core.manifest import SavedModel
from ..core.network_specs import FrameSpec, ImageSpec
from ..core.precision import AUTO, BFLOAT16, FLOAT32, INT8, validate_precision

# ONNX Runtime reads this when it is imported, by this module or by the exporter.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

ForwardFunction = Callable[..., list[np.ndarray]]

CUDA_PROVIDER = "CUDAExecutionProvider"
MAX_BATCH_PIXELS = {"cpu": 4 * 224 * 224, "cuda": 128 * 224 * 224}
"""Pixels per image batch, by device type. A larger batch would not fit in a CPU's caches."""
MAX_GPU_WORKERS = 12
"""Limits memory use: each worker holds two batches of decoded frames."""


@dataclass(frozen=True)
class Runtime:
    """The device of a model and the precision of its image networks. Others use float32."""

    device: str = "cpu"
    precision: str = FLOAT32
    optimize_throughput: bool = False
    """Whether to batch frames, which favors throughput over latency."""

    @classmethod
    def from_options(
        cls,
        model: SavedModel | None,
        device: str,
        precision: str,
        optimize_throughput: bool = False,
    ) -> Self:
        """Resolve the user's options to a runtime.

        Args:
            model: The model to run, or None for a pretrained encoder.
            device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
            precision: `float32`, or `auto` for the model's precision if `device` supports it.
            optimize_throughput: Whether to favor throughput over latency.

        Raises:
            UserError: If `device` or `precision` is not supported.
        """
        validate_precision(precision)
        is_bundle = model is not None and model.is_bundle
        device = _select_default_device(is_bundle) if device == AUTO else device
        if device.partition(":")[0] not in MAX_BATCH_PIXELS:
            raise UserError(
                f"Device '{device}' is not supported. Choose cpu, cuda or cuda:N.", key="device"
            )
        preferred_precision = model.manifest.precision if model and precision == AUTO else FLOAT32
        return cls(
            device,
            preferred_precision
            if _supports_reduced_precision(preferred_precision, device, is_bundle)
            else FLOAT32,
            optimize_throughput,
        )

    def compute_batch_size(self, model: SavedModel | None, size: list[int]) -> int:
        """Return the batch size for images of `size` (height, width). It is 1 for a bundle."""
        if not self.optimize_throughput or (model and model.is_bundle):
            return 1
        return max(1, MAX_BATCH_PIXELS[self.device.partition(":")[0]] // (size[0] * size[1]))

    @property
    def worker_count(self) -> int:
        """The number of batches to process concurrently, one per thread."""
        if not self.optimize_throughput:
            return 1
        core_count = count_usable_cores()
        return core_count if self.device == "cpu" else min(core_count, MAX_GPU_WORKERS)


def _select_default_device(is_bundle: bool) -> str:
    if not is_gpu_present():
        return "cpu"
    if not is_bundle:
        return "cuda" if count_usable_gpus("the device to cpu") else "cpu"
    import onnxruntime

    return "cuda" if CUDA_PROVIDER in onnxruntime.get_available_providers() else "cpu"


def _supports_reduced_precision(precision: str, device: str, is_bundle: bool) -> bool:
    if is_bundle:
        return precision == INT8 and device == "cpu" and supports_int8()
    if precision != BFLOAT16:
        return False
    from .torch_runtime import check_device

    check_device(device)
    return supports_bfloat16(device)


def load_forward_function(
    model: SavedModel, name: str, runtime: Runtime = Runtime()
) -> ForwardFunction:
    """Load the network `name` of `model` as a function from arrays to a list of arrays.

    The frame network of an ensemble returns all members' outputs, in member order.
    """
    spec = model.manifest.networks[name]
    if isinstance(spec, FrameSpec) and len(model.frame_models) > 1:
        forwards = [load_forward_function(member, name, runtime) for member in model.members]
        return lambda images: [output for forward in forwards for output in forward(images)]
    takes_images = isinstance(spec, ImageSpec)
    if not takes_images:
        runtime = Runtime(runtime.device)
    if model.is_bundle:
        file = model.get_int8_path(name) if runtime.precision == INT8 else model.files[name]
        return _create_onnx_forward(
            file, runtime.device, count_usable_cores() // runtime.worker_count
        )
    from ..models.factory import load_model_network
    from .torch_runtime import create_torch_forward

    network = load_model_network(model, name)
    return create_torch_forward(
        network, runtime.device, runtime.precision, takes_images and not runtime.optimize_throughput
    )


def run_stepwise(
    forward: ForwardFunction, inputs: np.ndarray, state: np.ndarray
) -> list[np.ndarray]:
    """Run a bundle's causal network, which takes one time step per call, over a sequence.

    Args:
        forward: The network's forward function.
        inputs: Shape [1, steps, width].
        state: Initial state, shape [1, state_size].

    Returns:
        The outputs, concatenated along the time axis, and the final state.
    """
    outputs = []
    for step in np.split(inputs, inputs.shape[1], axis=1):
        output, state = forward(step, state)
        outputs.append(output)
    return [np.concatenate(outputs, axis=1), state]


def _create_onnx_forward(file: Path, device: str, thread_count: int) -> ForwardFunction:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # The caller may have imported it first.
    provider, _, index = device.partition(":")
    provider = f"{provider.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise UserError(
            f"Device '{device}': ONNX Runtime has no {provider}. Install onnxruntime-gpu, or "
            "choose cpu.",
            key="device",
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Idle threads must not spin: the decoder and other networks need the cores between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        providers = [(provider, {"device_id": index} if index else {})]
        session = onnxruntime.InferenceSession(file, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UserError(
            f"{file}: cannot be loaded as an ONNX model ({error}). Export it again."
        ) from None
    input_names = [node.name for node in session.get_inputs()]

    def forward(*inputs: np.ndarray) -> list[np.ndarray]:
        input_feed = dict(zip(input_names, map(np.ascontiguousarray, inputs), strict=True))
        return [np.asarray(output) for output in session.run(None, input_feed)]

    return forward
