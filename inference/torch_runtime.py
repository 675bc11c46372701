"""PyTorch inference on NumPy arrays."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import UserError, format_exception
from ..core.precision import BFLOAT16
from ..models.encoders.depthwise import DepthwiseConv2d

logger = logging.getLogger(__name__)

BFLOAT16_LAYER_TYPES = (nn.Linear, nn.Conv2d, DepthwiseConv2d)
"""Layers whose weights are converted once, because autocast would convert them in every call."""
WARMUP_CALL_COUNT = 3
_INFERENCE_LOCK = threading.Lock()
"""Serializes network calls: one on a CPU uses every core, and the TF32 setting is global."""


def check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"Device '{device}' cannot be used ({error}). Choose cpu.", key="device"
        ) from None


def create_torch_forward(
    network: nn.Module, device: str, precision: str, has_static_input: bool = False
) -> Callable[..., list[np.ndarray]]:
    """Wrap `network` as a function from arrays to a list of float32 arrays.

    Args:
        network: The network, which is moved and converted in place.
        device: `cpu`, `cuda` or `cuda:N`.
        precision: `float32` or `bfloat16`.
        has_static_input: Whether every call passes one input of the same shape, which allows a
            CUDA graph.
    """
    check_device(device)
    network.to(device)
    use_bfloat16 = precision == BFLOAT16
    for layer in network.modules() if use_bfloat16 else ():
        if type(layer) in BFLOAT16_LAYER_TYPES:
            layer.bfloat16()
    device_type = torch.device(device).type

    def eager_forward(*inputs: Tensor) -> Any:
        with torch.autocast(device_type, torch.bfloat16, use_bfloat16, cache_enabled=False):
            return network(*inputs)

    is_cuda = device_type == "cuda"
    uses_graph = has_static_input and is_cuda
    tensor_forward = _CudaGraphRunner(eager_forward) if uses_graph else eager_forward
    backend = torch.get_device_module(device_type)

    def forward(*inputs: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode():
            tensors = [_copy_to_tensor(array, pin_memory=is_cuda) for array in inputs]
            with _INFERENCE_LOCK, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                # On a GPU this only enqueues work, so other threads' copies overlap with it.
                tensors = [tensor.to(device, non_blocking=True) for tensor in tensors]
                outputs = tensor_forward(*tensors)
                outputs = [
                    output.float().contiguous().to("cpu", non_blocking=True)
                    for output in (outputs if isinstance(outputs, tuple) else (outputs,))
                ]
                event = backend.Event(**{"blocking": True} if is_cuda else {})
                event.record(backend.current_stream(device))
            event.synchronize()
            return [output.numpy().copy() for output in outputs]  # releases the pinned memory

    return forward


def _copy_to_tensor(array: np.ndarray, pin_memory: bool) -> Tensor:
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=pin_memory)
    tensor.numpy()[...] = array  # PyTorch's copy would wake its thread pool
    return tensor


class _CudaGraphRunner:
    """A forward function that captures its first call as a CUDA graph and then replays it.

    The latency of a single frame is dominated by kernel launches, which the graph avoids.
    """

    def __init__(self, eager_forward: Callable[[Tensor], Any]) -> None:
        self.eager_forward = eager_forward
        self.selected_forward: Callable[[Tensor], Any] | None = None

    def _capture_graph(self, static_input: Tensor) -> Callable[[Tensor], Any]:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_CALL_COUNT):
                self.eager_forward(static_input)
        with torch.cuda.graph(graph, stream=stream):
            outputs = self.eager_forward(static_input)

        def replay(images: Tensor) -> Any:
            static_input.copy_(images)
            graph.replay()
            return outputs

        return replay

    def __call__(self, images: Tensor) -> Any:
        with torch.cuda.device(images.device):
            if self.selected_forward is None:
                try:
                    self.selected_forward = self._capture_graph(images.clone())
                except RuntimeError as error:  # The network reads tensor values on the host.
                    logger.warning(
                        f"The network runs without a CUDA graph ({format_exception(error)})."
                    )
                    self.selected_forward = self.eager_forward
            return self.selected_forward(images)
