"""Detection of parameters that no output depends on, which DDP must be told about."""

from collections.abc import Sequence

import torch
from torch import nn


def has_unused_parameters(net: nn.Module, size: Sequence[int]) -> bool:
    """Trace `net` on images of `size` on the meta device, which computes and changes nothing."""
    tensors = dict(net.named_parameters()) | dict(net.named_buffers())
    meta_tensors = {
        name: torch.empty_like(tensor, device="meta").requires_grad_(tensor.requires_grad)
        for name, tensor in tensors.items()
    }
    trainable = [tensor for tensor in meta_tensors.values() if tensor.requires_grad]
    try:
        with torch.inference_mode(False), torch.enable_grad():
            images = torch.empty(2, *size, 3, device="meta")
            outputs = torch.func.functional_call(net, meta_tensors, (images,))
            logits = outputs[-1] if isinstance(outputs, tuple) else outputs
            gradients = torch.autograd.grad(logits.sum(), trainable, allow_unused=True)
    except RuntimeError, ValueError:  # it reads values, so its graph may differ between steps
        return True
    return any(gradient is None for gradient in gradients)
