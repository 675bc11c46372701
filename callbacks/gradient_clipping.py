"""Gradient clipping that logs the norm."""

import math

from lightning import Callback, LightningModule, Trainer
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer

from ..core.errors import UserError
from .module_access import get_metric_key


class GradientClipping(Callback):
    """Gradient clipping that logs each epoch's mean norm before clipping as `train/grad_norm`.

    Args:
        limit: The maximum L2 norm, or absolute value. 0 only logs. Default: 1.
        algorithm: `norm` rescales all gradients together, and `value` clamps each element.
            Default: `norm`.
    """

    def __init__(self, limit: float = 1.0, algorithm: str = "norm") -> None:
        if algorithm not in ("norm", "value"):
            raise UserError(
                f"gradient_clip_algorithm={algorithm}: use norm or value.",
                key="gradient_clip_algorithm",
            )
        self.limit = limit or math.inf
        self.by_norm = algorithm == "norm"

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        norm = clip_grad_norm_(parameters, self.limit if self.by_norm else math.inf, foreach=True)
        if not self.by_norm:
            clip_grad_value_(parameters, self.limit)
        key = get_metric_key(pl_module, "train", "grad_norm")
        pl_module.log(key, norm, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
