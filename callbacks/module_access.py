"""What callbacks read from any module: its metric keys and its loss."""

from typing import Any

from lightning import LightningModule
from torch import Tensor


def get_metric_key(module: LightningModule, split: str, quantity: str) -> str:
    """Return the module's key, such as `val/forecast/mae_s`, or else `<split>/<quantity>`."""
    build_key = getattr(module, "key", None)
    return str(build_key(split, quantity)) if callable(build_key) else f"{split}/{quantity}"


def get_step_loss(outputs: Any) -> Tensor | float:
    """Return the detached loss in a training step's `outputs`, or 0 if the step returned none."""
    loss = (outputs or {}).get("loss")
    return 0.0 if loss is None else loss.detach()
