"""Optimizers and learning rate schedules, selected by a short name or as `module:Class`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import nn, optim
from torch.optim import lr_scheduler

from ..core.components import ComponentFactory, ComponentSpec, accepts_parameter

WARMUP_FRACTION = 0.05


class WarmupCosineSchedule(lr_scheduler.ChainedScheduler):
    """A linear warm-up over the first 5% of `total_steps`, times a cosine decay to zero."""

    def __init__(self, optimizer: optim.Optimizer, total_steps: int) -> None:
        warmup_steps = max(1, round(WARMUP_FRACTION * total_steps))
        warmup = lr_scheduler.LinearLR(
            optimizer, 1 / warmup_steps, total_iters=max(1, warmup_steps - 1)
        )
        super().__init__([warmup, lr_scheduler.CosineAnnealingLR(optimizer, total_steps)])


class StepDecaySchedule(lr_scheduler.StepLR):
    """A decay by `gamma` every `step_size` epochs, with the defaults of Kolbinger et al."""

    def __init__(self, optimizer: optim.Optimizer, step_size: int = 10, gamma: float = 0.9) -> None:
        super().__init__(optimizer, step_size, gamma)


class ConstantSchedule(lr_scheduler.ConstantLR):
    """A constant learning rate."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        super().__init__(optimizer, factor=1.0)


OPTIMIZER_FACTORY = ComponentFactory(
    "optimiser",
    optim.Optimizer,
    {"adamw": optim.AdamW, "adam": optim.Adam, "sgd": optim.SGD},
    reserved_arguments=("lr", "weight_decay"),
)
SCHEDULER_FACTORY = ComponentFactory(
    "schedule",
    lr_scheduler.LRScheduler,
    {
        "constant": ConstantSchedule,
        "cosine": WarmupCosineSchedule,
        "step": StepDecaySchedule,
        "plateau": lr_scheduler.ReduceLROnPlateau,
    },
)


@dataclass(frozen=True)
class OptimizationConfig:
    """A module's optimizer and learning rate schedule.

    Attributes:
        lr: The learning rate.
        weight_decay: The optimizer's weight decay.
        optimiser: A name in `OPTIMIZER_FACTORY`, or an optimizer class.
        schedule: A name in `SCHEDULER_FACTORY`, or a scheduler class.
        encoder_lr_scale: The encoder's learning rate as a multiple of `lr`.
    """

    lr: float
    weight_decay: float
    optimiser: ComponentSpec
    schedule: ComponentSpec
    encoder_lr_scale: float = 1.0

    def build_optimizer(
        self,
        parameters: Sequence[nn.Parameter],
        encoder_scales: Mapping[nn.Parameter, float],
        fused: bool,
    ) -> optim.Optimizer:
        """Build the optimizer, with one parameter group for each learning rate.

        Args:
            parameters: All parameters to optimize.
            encoder_scales: The subset whose learning rate is `lr * encoder_lr_scale`, each with
                a further factor.
            fused: Whether to use the fused implementation, if the optimizer is `adamw`.
        """
        parameters_by_lr: dict[float, list[nn.Parameter]] = {}
        for parameter in parameters:
            is_encoder = parameter in encoder_scales
            scale = self.encoder_lr_scale * encoder_scales[parameter] if is_encoder else 1
            parameters_by_lr.setdefault(self.lr * scale, []).append(parameter)
        groups = [
            {"params": group_parameters, "lr": lr, "weight_decay": self.weight_decay}
            for lr, group_parameters in parameters_by_lr.items()
        ]
        options = {"fused": True} if fused and self.optimiser == "adamw" else {}
        return OPTIMIZER_FACTORY.build_component(self.optimiser, groups, lr=self.lr, **options)

    def build_scheduler_config(
        self, optimizer: optim.Optimizer, total_steps: int, monitor: str, mode: str
    ) -> LRSchedulerConfigType:
        """Build Lightning's scheduler config.

        Args:
            optimizer: The optimizer to schedule.
            total_steps: The number of optimizer steps in the fit. A scheduler that accepts this
                argument advances at each step, and any other at each epoch.
            monitor: The logged key that a plateau scheduler monitors.
            mode: `min` or `max`, whichever is better for `monitor`.
        """
        scheduler_class = SCHEDULER_FACTORY.resolve_class(self.schedule)
        learning_rates = [group["lr"] for group in optimizer.param_groups]
        arguments = {"total_steps": total_steps, "max_lr": learning_rates}
        is_plateau = issubclass(scheduler_class, lr_scheduler.ReduceLROnPlateau)
        if is_plateau:
            arguments["mode"] = mode
        return {
            "scheduler": SCHEDULER_FACTORY.build_component(self.schedule, optimizer, **arguments),
            "interval": "step" if accepts_parameter(scheduler_class, "total_steps") else "epoch",
            "monitor": monitor if is_plateau else None,
            "strict": False,  # an epoch without validation leaves the rate as it is
        }

    def validate_settings(self) -> None:
        """Raise now for settings that would otherwise fail only when training starts."""
        optimizer = self.build_optimizer(list(nn.Linear(1, 1).parameters()), {}, fused=False)
        self.build_scheduler_config(optimizer, 100, "", "min")
