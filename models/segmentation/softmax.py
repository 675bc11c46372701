"""A softmax over exclusive classes and the background, expressed as one logit for each class.

The background's logit is fixed at 0, so the network has the same layers as with sigmoids.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

ACTIVATIONS = ("sigmoid", "softmax")


def _add_background(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Prepend the background's logit, and mark each pixel's argmax, each [B, 1 + classes, h, w]."""
    logits = pad(logits.float(), (0, 0, 0, 0, 1, 0))
    indices = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    return logits, indices == logits.argmax(1, keepdim=True)


def compute_softmax_log_odds(logits: Tensor) -> Tensor:
    """Convert `logits` [B, classes, h, w] to values whose sigmoid is the softmax probability."""
    logits, is_argmax = _add_background(logits)
    log_probabilities = logits.log_softmax(1)
    # Only the argmax can have a probability near 1, for which 1 - p would underflow.
    others = log_probabilities.masked_fill(is_argmax, -math.inf)
    log_complements = torch.where(is_argmax, others.logsumexp(1, True), (-others.exp()).log1p())
    return (log_probabilities - log_complements)[:, 1:]


def compute_softmax_margins(logits: Tensor) -> Tensor:
    """Convert `logits` [B, classes, h, w] to values that are positive only for the argmax."""
    logits, is_argmax = _add_background(logits)
    second_largest = logits.masked_fill(is_argmax, -math.inf).amax(1, True)
    return (logits - torch.where(is_argmax, second_largest, logits.amax(1, True)))[:, 1:]
