"""A module with known gradients and validation scores, and a Trainer without output."""

import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from lapsight.lightning_modules import BaseModule, SurgeryMAE
from lapsight.lightning_modules.optimizers import OptimizationConfig


def create_quiet_trainer(**options):
    disabled_features = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return Trainer(**disabled_features | {"accelerator": "cpu"} | options)


class ConstantGradientModule(BaseModule):
    """A module whose gradient is always (3, 4). It records gradients and learning rates per step.

    Args:
        errors: Validation error by global step. None disables validation.
        **options: Overrides of `OptimizationConfig`.
    """

    metric_name = "mae_s"

    def __init__(self, errors=None, **options):
        defaults = {"lr": 1e-3, "weight_decay": 0, "optimiser": "adamw", "schedule": "constant"}
        super().__init__(OptimizationConfig(**defaults | options), name=None, seed=None)
        self.head = torch.nn.Parameter(torch.zeros(()))
        self.encoder = torch.nn.Parameter(torch.zeros(()))
        self.metric = SurgeryMAE()
        self.validation_errors = errors
        self.gradients = []
        self.learning_rates = []

    def encoder_parameters(self):
        return [self.encoder]

    def training_step(self, batch, batch_idx):
        return 3 * self.head + 4 * self.encoder

    def validation_step(self, batch, batch_idx):
        error = torch.tensor([self.validation_errors[self.global_step]])
        self.metric.update(error, torch.zeros(1), torch.zeros(1))

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append([parameter.grad.item() for parameter in self.parameters()])
        self.learning_rates.append([group["lr"] for group in optimizer.param_groups])

    def fit(self, epochs, batch_count=1, ckpt_path=None, **options):
        validation_options = {} if self.validation_errors else {"limit_val_batches": 0}
        trainer = create_quiet_trainer(max_epochs=epochs, **validation_options | options)
        trainer.fit(self, DataLoader(range(batch_count)), DataLoader(range(1)), ckpt_path=ckpt_path)
        return trainer
