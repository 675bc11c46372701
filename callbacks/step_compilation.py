"""The decision whether to train under `torch.compile`."""

import logging
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ..core.errors import format_exception

logger = logging.getLogger(__name__)

MIN_BATCH_COUNT = 5000
"""The remaining batches from which the faster steps repay the compilation on a GPU."""


def _can_compile(device: torch.device) -> bool:
    """Try a small kernel. It needs Triton, a C compiler and a recent GPU."""
    try:
        torch.compile(torch.sin)(torch.zeros(8, device=device))
    except RuntimeError as error:
        logger.warning(f"Training without torch.compile, which fails ({format_exception(error)}).")
        return False
    return True


class StepCompilation(Callback):
    """A callback that compiles a built-in image module's step.

    Args:
        always: Whether to compile any fit, with CUDA graphs on a GPU. By default, it compiles
            without them, and only a fit on a GPU that is long enough to repay it, and that has no
            custom class and no trainable BatchNorm.
    """

    def __init__(self, always: bool = False) -> None:
        self.always = always

    def _is_worthwhile(self, trainer: Trainer, module: Any) -> bool:
        remaining_steps = trainer.estimated_stepping_batches - trainer.global_step
        return (
            remaining_steps * trainer.accumulate_grad_batches >= MIN_BATCH_COUNT
            and module.on_gpu
            and module.has_static_step()
            and module.hparams["norm"] != "batch"  # padding would change its statistics
            and not module.has_custom_code()
            and _can_compile(module.device)
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module: Any = pl_module
        if self.always or self._is_worthwhile(trainer, module):
            # A CUDA graph's replay would overwrite the gradients that are being accumulated.
            uses_graphs = self.always and module.on_gpu and module.has_static_step()
            uses_graphs = uses_graphs and trainer.accumulate_grad_batches == 1
            logger.info("Compiling the training step, which delays the first one.")
            module.compile_step(mode="reduce-overhead" if uses_graphs else "default")
