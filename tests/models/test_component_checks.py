"""The public contract checks accept valid components and identify each violation."""

import pytest
import torch

import custom_components
from lapsight.core.errors import UserError
from lapsight.models import check_backbone, check_decoder, check_encoder
from lapsight.models.segmentation.network import DECODER
from lapsight.models.temporal.backbones import BACKBONE


@pytest.mark.parametrize(
    "backbone",
    [*BACKBONE.builtin_classes, custom_components.Stateless, custom_components.Bidirectional],
)
@pytest.mark.parametrize(("hidden", "layers"), [(16, 2), (128, 8)])
@pytest.mark.slow
def test_check_backbone_accepts_valid_backbone_and_preserves_rng_state(backbone, hidden, layers):
    rng_state = torch.get_rng_state()
    check_backbone(backbone, hidden=hidden, layers=layers)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("OneStepLookahead", "looks ahead: "),
        ("ZeroGatedLookahead", "looks ahead: "),
        ("TemporalBatchNormBackbone", "looks ahead in training"),
        ("LengthDependentBackbone", "step by step"),
        ("StateDroppingBackbone", "step by step"),
        ("BatchMixingBackbone", "mixes the surgeries"),
        ("MissingStageAxisBackbone", r"returns \[2, 130, 16\]"),
        ("Blackout", "not a subclass of TemporalBackbone"),
    ],
)
def test_check_backbone_reports_contract_violation(backbone, message):
    with pytest.raises(UserError, match=message):
        check_backbone(f"custom_components:{backbone}")


def test_check_decoder_reports_wrong_logit_shape(monkeypatch):
    check_decoder(custom_components.FinestMapDecoder, custom_components.SmallEncoder)
    monkeypatch.setattr(
        custom_components.FinestMapDecoder, "class_head", lambda self: torch.nn.Identity()
    )
    with pytest.raises(UserError, match=r"a head returns \[1, 64, 16, 24\]"):
        check_decoder(custom_components.FinestMapDecoder, custom_components.SmallEncoder)


def test_check_encoder_reports_unsupported_size():
    with pytest.raises(UserError, match=r"inception_v3 at data.size=\[32, 32\].*Kernel size"):
        check_encoder("inception_v3", (32, 32))


def test_check_decoder_reports_incompatible_encoder():
    with pytest.raises(UserError, match=r"levit_128s.*downsampling pattern"):
        check_decoder("light", "levit_128s")
    with pytest.raises(UserError, match=r"swin_tiny.*output_stride"):
        check_decoder("deeplab", "swin_tiny_patch4_window7_224")


def test_decoder_registry_matches_documented_names():
    expected = {"light", "deeplab", "unet", "fpn", "upernet", "segformer", "deeplabv3plus"}
    assert DECODER.builtin_classes.keys() == expected
