"""Each module's loss, against analytically computed values."""

import itertools
import math

import numpy as np
import pytest
import torch

from lapsight.core.errors import UserError
from lapsight.datamodules import FrameBatch, MaskBatch, SequenceBatch
from lapsight.datamodules.sequences import SequenceBatchSource
from lapsight.datamodules.timelines import Timeline
from lapsight.lightning_modules import MultiDecoderSeg, PhaseCNN, SequenceLSTM
from lapsight.models.segmentation.network import DECODER
from lapsight.models.temporal.heads import HEADS
from lapsight.processing.input_features import InputSpec

BACKBONES = ["lstm", "tcn", "bilstm"]
UNTRAINED = {"encoder": "test_resnet", "pretrained": False}


def zero_parameters(layer):
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)


@pytest.mark.parametrize(("backbone", "head"), list(itertools.product(BACKBONES, HEADS)))
@pytest.mark.parametrize("max_length", [31, 2100])
def test_sequence_loss_and_outputs_ignore_padding(backbone, head, max_length):
    rng = np.random.default_rng(0)
    timelines = [
        Timeline(rng.random((length, 5), np.float32), rng.integers(-1, 3, length), np.ones(2, bool))
        for length in (9, max_length)
    ]
    source = SequenceBatchSource(timelines, InputSpec(2, 20.0, True, True))
    module = SequenceLSTM(
        17,
        head,
        unit_s=31,
        classes="abc",
        learns_phases=True,
        backbone=backbone,
        hidden=8,
        members=2,
    )
    short, long, both = (source.build_batch(indices, None) for indices in ([0], [1], [0, 1]))
    torch.testing.assert_close(module.loss(both), (module.loss(short) + module.loss(long)) / 2)
    torch.testing.assert_close(module.mean_outputs(both)[:1, :4], module.mean_outputs(short))
    padded = torch.nn.utils.rnn.pad_sequence(both.inputs, batch_first=True, padding_value=9)
    padded_batch = SequenceBatch(padded, both.remaining_s, both.phases)
    torch.testing.assert_close(module.loss(padded_batch), module.loss(both))


def test_quantile_loss_adds_phase_loss_at_labeled_steps():
    module = SequenceLSTM(1, "quantiles", unit_s=10, classes="ab", learns_phases=True)
    zero_parameters(module.net.head)
    inputs, remaining_s = torch.zeros(1, 2, 1), torch.tensor([[2.0, 1]])
    unlabeled_loss, half_labeled_loss = (
        module.loss(SequenceBatch(inputs, remaining_s, torch.tensor([phases])))
        for phases in ([-1, -1], [0, -1])
    )
    first_step_weight = 11
    assert (half_labeled_loss - unlabeled_loss).item() == pytest.approx(
        first_step_weight * 0.1 * math.log(2) / 2, rel=1e-4
    )


def test_duration_loss_receives_normalized_times():
    module = SequenceLSTM(1, "rsd", unit_s=10, loss="pinball")
    zero_parameters(module.net.head)  # it predicts half of unit_s
    batch = SequenceBatch(torch.zeros(1, 3, 1), torch.tensor([[2.0, 1, 0]]))
    assert module.loss(batch).item() == pytest.approx(0.5 * (0.3 + 0.4) / 2)


def test_phase_loss_weights_classes_and_ignores_unlabeled_frames():
    module = PhaseCNN("ab", **UNTRAINED, class_weights=[1.0, 5.0])
    zero_parameters(module.net.head)
    batch = FrameBatch(torch.zeros(3, 32, 32, 3), torch.tensor([0, 1, -1]))
    assert module.loss(batch).item() == pytest.approx(3 * math.log(2))


def test_segmentation_loss_weights_classes_and_adds_dice():
    module = MultiDecoderSeg("ab", size=(32, 32), **UNTRAINED, positive_weights=[3, 7], dice=2)
    zero_parameters(module.net.decoders)
    batch = MaskBatch(torch.zeros(1, 32, 32, 3), torch.tensor([[[0, 1]]]))
    assert module.loss(batch).item() == pytest.approx((2 + 1) / 2 * math.log(2) + 2 * 0.5)


def test_segmentation_loss_rejects_out_of_range_labels():
    module = MultiDecoderSeg("ab", size=(32, 32), **UNTRAINED)
    with pytest.raises(UserError, match=r"0 to 2.*\[0, 3\]") as raised:
        module.loss(MaskBatch(torch.zeros(1, 32, 32, 3), torch.tensor([[[0, 3]]])))
    assert raised.value.key == "labels"


@pytest.mark.parametrize("decoder", DECODER.builtin_classes)
@pytest.mark.parametrize("size", [(32, 32), (45, 70)])
def test_segmentation_head_of_unannotated_class_gets_no_gradient(decoder, size):
    """Also covers a batch of one black frame, and a size that is not a multiple of 32."""
    module = MultiDecoderSeg("ab", size=size, decoder=decoder, width=16, **UNTRAINED)
    batch = MaskBatch(
        torch.zeros(1, *size, 3, dtype=torch.uint8),
        torch.ones(1, *size, dtype=torch.uint8).tril(),
        pair_class=torch.tensor([1]),
        pair_image=torch.tensor([0]),
        pair_states=torch.tensor([[0, 1] + [-1] * 254], dtype=torch.int8),
        pairs_per_class=np.array([0, 1]),
    )
    module.loss(batch).backward()
    unused, used = (list(head.parameters()) for head in module.net.decoders)
    assert all(parameter.grad is None or not parameter.grad.any() for parameter in unused)
    assert all(parameter.grad.isfinite().all() for parameter in used)
    assert any(parameter.grad.any() for parameter in used)
    assert not any("running_" in key for key in module.state_dict())


@pytest.mark.parametrize("encoder", ["mobilenetv3_small_050", "test_efficientnet", "regnety_002"])
def test_sync_batch_norm_preserves_activations(encoder):
    module = PhaseCNN("ab", encoder, (32, 32), pretrained=False, norm="batch").eval()
    images = torch.rand(2, 32, 32, 3) * 255
    expected = module.net(images)[0]
    keys = list(module.state_dict())
    for _ in range(2):
        module.synchronise_batch_norm()
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.modules())
    assert list(module.state_dict()) == keys
    torch.testing.assert_close(module.net(images)[0], expected, rtol=1e-4, atol=0)


def test_quantile_loss_applies_start_and_length_weights():
    """All quantiles are near 0, so a step's loss is half the square root of its remaining time."""

    def compute_loss(*remaining_s, **options):
        module = SequenceLSTM(1, "quantiles", unit_s=1, hidden=2, **options)
        zero_parameters(module)
        module.net.head.linear.bias.data[12] = -60
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, remaining_s)), True)
        return module.loss(SequenceBatch(torch.zeros(*padded.shape, 1), padded)).item()

    short, long = 0.5 * 11 * 2, 0.5 * (11 * 4 + 3.5 * 2) / 2
    assert compute_loss([4.0], [16.0, 4.0]) == pytest.approx((short + long) / 2)
    assert compute_loss([4.0], [16.0, 4.0], length_weighting=1) == pytest.approx(
        (short + 2 * long) / 3
    )
