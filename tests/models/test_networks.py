"""Networks and losses."""

import itertools
import math

import pytest
import torch
from segmentation_models_pytorch import losses as smp

from lapsight.estimators.quantiles import QUANTILE_LEVELS
from lapsight.models.losses.duration import compute_pinball_loss
from lapsight.models.losses.masks import MASK_LOSS, CrossEntropyAndDice
from lapsight.models.temporal.heads import HEADS, NormalizedHead, QuantileHead
from lapsight.models.temporal.network import SequenceNet


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        *itertools.product(["lstm", "residual-lstm", "tcn"], HEADS),
        ("tecno", "phase"),
        ("transsvnet", "phase"),
    ],
)
def test_sequence_net_is_causal_in_full_and_stepwise_calls(backbone, head):
    torch.manual_seed(0)
    net = SequenceNet(5, 3, head, backbone, hidden=8, layers=2, dropout=0.2, members=2).eval()
    x = torch.randn(1, 30, 5)
    state = torch.zeros(1, net.state_size)
    full_output = net(x, state)[0]
    perturbed_output = net(torch.cat([x[:, :20], -x[:, 20:]], 1), state)[0]
    assert torch.equal(full_output[:, :20], perturbed_output[:, :20])
    assert not torch.allclose(full_output[:, 20:], perturbed_output[:, 20:])
    for index in range(30):
        step_output, state = net(x[:, index : index + 1], state)
        torch.testing.assert_close(step_output[:, 0], full_output[:, index])


@pytest.mark.parametrize("name", MASK_LOSS.builtin_classes)
def test_mask_loss_gradient_follows_labels_and_ignores_unlabeled_pixels(name):
    """The second pair has no positive pixel, and the third has no labeled pixel."""
    logits = torch.zeros(3, 1, 3, requires_grad=True)
    target = torch.tensor([[[1, 0, -1]], [[0, 0, -1]], [[-1, -1, -1]]])
    losses = MASK_LOSS.build_component(name)(logits, target, torch.ones(3))
    losses.sum().backward()
    assert losses.isfinite().all()
    assert logits.grad[:, 0].sign().tolist() == [[-1, 1, 0], [1, 1, 0], [0, 0, 0]]


def test_cross_entropy_and_dice_terms_match_worked_example():
    target = torch.tensor([[[1, 0, 0, -1]], [[0, 0, 0, 0]]])
    (entropy, dice), term_masks = CrossEntropyAndDice().terms(
        torch.zeros(2, 1, 4), target, torch.tensor([3.0, 3])
    )
    assert entropy.tolist() == pytest.approx([5 / 4 * math.log(2), math.log(2)])
    assert dice.tolist() == pytest.approx([1 - 2 * 0.5 / (1.5 + 1), 0])
    assert term_masks.tolist() == [[1, 1], [1, 0]]


def test_cross_entropy_and_dice_matches_smp():
    logits = torch.randn(1, 6, 6)
    target = torch.arange(36).view(1, 6, 6) % 3 - 1
    actual = CrossEntropyAndDice()(logits, target, torch.ones(1))
    pair = logits[None], target[None].float()
    entropy = smp.SoftBCEWithLogitsLoss(ignore_index=-1)(*pair)
    dice = smp.DiceLoss("binary", ignore_index=-1)(*pair)
    assert actual.item() == pytest.approx((entropy + dice).item())


def test_mask_loss_forwards_args_to_smp():
    """Tversky loss equals Dice loss when alpha and beta are 0.5."""
    arguments = torch.randn(1, 6, 6), torch.arange(36).view(1, 6, 6) % 3 - 1, torch.ones(1)
    dice = CrossEntropyAndDice()(*arguments).item()
    assert MASK_LOSS.build_component("tversky")(*arguments).item() == pytest.approx(dice)
    asymmetric_loss = MASK_LOSS.build_component({"name": "tversky", "args": {"alpha": 0.1}})
    assert asymmetric_loss(*arguments).item() < dice - 0.01


def test_pinball_loss_matches_worked_example():
    loss = compute_pinball_loss(
        torch.tensor([1.0, 6.0]), torch.tensor(4.0), torch.tensor([0.1, 0.9])
    )
    assert loss.item() == pytest.approx((0.1 * 3 + 0.1 * 2) / 2)


def test_normalized_head_loss_clamps_target():
    remaining = torch.tensor([4.0])
    clamped_loss = NormalizedHead(1, 0).compute_time_loss(torch.tensor([[math.log(3)]]), remaining)
    assert clamped_loss.item() == pytest.approx(-math.log(0.75))


def test_quantile_head_loss_uses_square_root_scale():
    # Every quantile is 1 and the target is 4, so the error is sqrt(4) - 1. The mean level is 0.5.
    remaining = torch.tensor([4.0])
    quantile_loss = QuantileHead(1, 0).compute_time_loss(
        torch.zeros(1, len(QUANTILE_LEVELS)), remaining
    )
    assert quantile_loss.item() == pytest.approx(0.5)
