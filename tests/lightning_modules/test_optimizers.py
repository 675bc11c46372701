"""Optimizers and schedules, against analytically computed values."""

import numpy as np
import pytest
import torch

from constant_gradient_module import ConstantGradientModule
from lapsight.core.errors import UserError


def record_learning_rates(epoch_count, batch_count, **options):
    module = ConstantGradientModule(lr=1, **options)
    module.fit(epoch_count, batch_count)
    return np.ravel(module.learning_rates)


def test_step_schedule_decays_every_ten_epochs():
    assert record_learning_rates(21, 2, schedule="step") == pytest.approx(
        [1] * 20 + [0.9] * 20 + [0.81] * 2
    )


def test_cosine_schedule_warms_up_and_decays():
    learning_rates = record_learning_rates(1, 100, schedule="cosine")[[0, 1, 25, 50, 99]]
    assert learning_rates == pytest.approx([0.2, 0.4, 0.8536, 0.5, 0.0002], abs=1e-4)


def test_scheduler_without_total_steps_advances_per_epoch():
    halving = {"name": "torch.optim.lr_scheduler:ExponentialLR", "args": {"gamma": 0.5}}
    assert record_learning_rates(3, 2, schedule=halving) == pytest.approx(
        [1, 1, 0.5, 0.5, 0.25, 0.25]
    )


def test_scheduler_with_total_steps_advances_per_step():
    one_cycle_rates = record_learning_rates(2, 5, schedule="torch.optim.lr_scheduler:OneCycleLR")
    assert (one_cycle_rates.argmax(), one_cycle_rates.max()) == (2, pytest.approx(1))


def test_plateau_schedule_monitors_module_metric():
    plateau = {"name": "plateau", "args": {"patience": 0}}
    assert record_learning_rates(4, 1, schedule=plateau, errors=[0, 5, 4, 6, 1]) == pytest.approx(
        [1, 1, 1, 0.1]
    )


def test_optimizer_applies_encoder_lr_scale_and_weight_decay():
    """Adam's first step is the learning rate itself."""
    module = ConstantGradientModule(lr=0.1, encoder_lr_scale=0.2, weight_decay=0.5)
    torch.nn.init.ones_(module.head)
    module.fit(1)
    assert [parameter.item() for parameter in module.parameters()] == pytest.approx(
        [0.95 - 0.1, -0.02]
    )


def test_custom_optimizer_receives_arguments():
    module = ConstantGradientModule(
        lr=1, optimiser={"name": torch.optim.SGD, "args": {"momentum": 0.5}}
    )
    module.fit(2)
    assert module.head.item() == pytest.approx(-3 - 4.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"momentun": 0.9}, "unexpected keyword argument 'momentun'.*it takes params, lr"),
        ({"momentum": -1}, "Invalid momentum"),
        ({"lr": 1}, "lr has a dedicated setting"),
    ],
)
def test_invalid_optimizer_arguments_raise_at_construction(arguments, message):
    with pytest.raises(UserError, match=message):
        ConstantGradientModule(optimiser={"name": "sgd", "args": arguments})
