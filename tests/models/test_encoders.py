"""Encoders of each model family, and weight loading from common checkpoint formats."""

import argparse
import os
import re

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from lapsight.core.errors import UserError
from lapsight.models.frame import FrameNet
from lapsight.models.segmentation.network import SegmentationNet

FAMILIES = [
    "resnet18",
    "mobilenetv3_large_100",
    "convnext_atto",
    "vit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
    "maxvit_pico_rw_256",
    "eva02_tiny_patch14_224",
    "pvt_v2_b0",
]


def build_frame_net(encoder, weights=None, norm="frozen"):
    return FrameNet(encoder, 2, [64, 96], norm, bool(weights), weights and str(weights))


def build_segmentation_net(encoder, weights=None, norm="frozen"):
    weights_path = weights and str(weights)
    return SegmentationNet(encoder, "light", 2, [64, 96], 8, norm, bool(weights), weights_path)


BOTH_NETWORKS = pytest.mark.parametrize("build_network", [build_frame_net, build_segmentation_net])


def compute_logits(net, images):
    outputs = net(images)
    return outputs[1] if isinstance(outputs, tuple) else outputs


@BOTH_NETWORKS
@pytest.mark.parametrize("encoder", FAMILIES)
@pytest.mark.parametrize("norm", ["frozen", "group"])
@pytest.mark.slow
def test_encoder_is_batch_independent_and_receives_gradients(build_network, encoder, norm):
    net = build_network({"name": encoder, "args": {"drop_path_rate": 0}}, norm=norm)
    images = torch.randint(256, (2, 64, 96, 3))
    single_image_logits = compute_logits(net, images[:1])
    torch.testing.assert_close(
        compute_logits(net, images)[:1], single_image_logits, rtol=1e-3, atol=1e-3
    )
    single_image_logits.sum().backward()
    assert any(
        parameter.grad is not None and parameter.grad.any()
        for parameter in net.encoder.parameters()
    )


def create_random_state_dict(name):
    """Randomize all float tensors; timm's constant initial values would hide a failed load."""
    state = timm.create_model(name, num_classes=7).state_dict()
    return {
        key: torch.rand_like(tensor) if tensor.is_floating_point() else tensor
        for key, tensor in state.items()
    }


def add_key_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_weights_loaded(net, state):
    """Assert that every encoder tensor is in `state`, under any key."""
    sums = {float(value.double().sum()) for value in state.values()}
    encoder_tensors = net.encoder.state_dict().values()
    assert all(float(value.contiguous().double().sum()) in sums for value in encoder_tensors)


@BOTH_NETWORKS
@pytest.mark.parametrize(
    "wrap_state",
    [
        lambda state: state,
        lambda state: add_key_prefix("module.", state),
        lambda state: {"model": add_key_prefix("module.backbone._orig_mod.", state), "epoch": 3},
        lambda state: {
            "state_dict": add_key_prefix("model.cnn.", state) | {"loss.weight": torch.ones(7)},
            "hyper_parameters": argparse.Namespace(lr=0.1),
        },
    ],
    ids=["plain", "ddp", "script", "lightning"],
)
def test_encoder_loads_common_checkpoint_formats(build_network, wrap_state, tmp_path):
    state = create_random_state_dict("test_resnet")
    torch.save(wrap_state(state), tmp_path / "weights.ckpt")
    assert_weights_loaded(build_network("test_resnet", tmp_path / "weights.ckpt"), state)


@BOTH_NETWORKS
@pytest.mark.parametrize("encoder", ["test_efficientnet", "test_convnext", "test_vit"])
def test_encoder_loads_lapsight_state_dict(build_network, encoder, tmp_path):
    source = build_network(encoder).state_dict()
    state = {
        key: torch.rand(tensor.shape) if tensor.is_floating_point() else tensor
        for key, tensor in source.items()
    }
    save_file(add_key_prefix("net.", state), tmp_path / "ours.safetensors")
    assert_weights_loaded(build_network(encoder, tmp_path / "ours.safetensors"), state)


@pytest.mark.parametrize("encoder", FAMILIES[4:7])
@pytest.mark.slow
def test_transformer_weights_adapt_to_input_size(encoder, tmp_path):
    state = create_random_state_dict(encoder)
    save_file(state, tmp_path / "published.safetensors")
    last_parameter = [
        *build_segmentation_net(encoder, tmp_path / "published.safetensors").encoder.parameters()
    ][-1]
    assert any(
        value.shape == last_parameter.shape and torch.equal(value, last_parameter)
        for value in state.values()
    )


@BOTH_NETWORKS
@pytest.mark.parametrize("missing_key", ["layer2.0.conv1.weight", "bn1.bias", "bn1.running_var"])
def test_checkpoint_with_missing_tensor_is_rejected(build_network, missing_key, tmp_path):
    state = create_random_state_dict("test_resnet")
    del state[missing_key]
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(UserError, match=f"lacks .*{missing_key}"):
        build_network("test_resnet", tmp_path / "w.pth")


def test_checkpoint_with_two_encoders_is_rejected(tmp_path):
    state = create_random_state_dict("test_resnet")
    torch.save(
        add_key_prefix("encoder_q.", state) | add_key_prefix("encoder_k.", state),
        tmp_path / "w.pth",
    )
    with pytest.raises(UserError, match=r"several encoders, under 'encoder_q\.' and 'encoder_k\.'"):
        build_frame_net("test_resnet", tmp_path / "w.pth")


def test_checkpoint_loading_executes_no_pickled_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "extra": CreatesDirectory()}, tmp_path / "w.ckpt")
    with pytest.raises(UserError, match="could run code"):
        build_frame_net("test_resnet", tmp_path / "w.ckpt")
    assert not (tmp_path / "ran").exists()


def test_hub_id_is_stored_as_architecture_name(tmp_path, monkeypatch):
    """A local directory replaces the hub."""
    source = timm.create_model("test_resnet", act_layer="gelu")
    source.pretrained_cfg["mean"] = (0.1, 0.2, 0.3)
    timm.models.save_for_hf(
        source, tmp_path, model_args={"act_layer": "gelu"}, safe_serialization=True
    )
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: tmp_path / filename
    )
    net = FrameNet("hf-hub:a-lab/an-encoder", 2, [32, 32], "batch", pretrained=True)
    assert torch.equal(net.encoder.layer2[0].conv1.weight, source.layer2[0].conv1.weight)
    assert (net.normalise.mean / 255).flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    assert net.encoder_spec["name"] == "test_resnet"
    assert net.encoder_spec["args"]["act_layer"] == "gelu"


def test_deeplab_checkpoint_reproduces_torchvision_backbone(tmp_path):
    reference = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None).eval()
    torch.save(reference.state_dict(), tmp_path / "coco.pth")
    net = SegmentationNet(
        "resnet50.coco", "deeplab", 1, [64, 64], 8, "frozen", True, str(tmp_path / "coco.pth")
    )
    images = torch.randint(256, (1, 64, 64, 3))
    torch.testing.assert_close(
        net.train().compute_shared_features(images),
        reference.backbone(net.normalise(images))["out"],
        rtol=1e-3,
        atol=1e-3,
    )


def test_encoder_raises_on_failed_download(monkeypatch):
    def raise_network_error(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", raise_network_error)
    with pytest.raises(
        UserError, match=r"could not load the weights of resnet50\.coco.*no network"
    ):
        SegmentationNet("resnet50.coco", "deeplab", 1, [32, 32], 8, "frozen", pretrained=True)


def test_encoder_raises_on_unrelated_checkpoint(tmp_path):
    torch.save({"other": torch.ones(1)}, tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"from .*w\.pth"):
        FrameNet("resnet18", 2, [32, 32], "frozen", True, str(tmp_path / "w.pth"))
    with pytest.raises(UserError, match=r"from .*w\.pth"):
        SegmentationNet(
            "resnet18", "light", 1, [32, 32], 8, "frozen", True, str(tmp_path / "w.pth")
        )


def test_dino_checkpoint_loads_teacher(tmp_path):
    state = timm.create_model("test_vit", num_classes=0).state_dict()
    checkpoint = {
        "student": {f"module.backbone.{key}": value + 1 for key, value in state.items()},
        "teacher": {f"backbone.{key}": value for key, value in state.items()},
        "args": argparse.Namespace(arch="vit"),
    }
    torch.save(checkpoint, tmp_path / "dino.pth")
    net = FrameNet("test_vit", 2, (160, 160), "frozen", True, str(tmp_path / "dino.pth"))
    assert torch.equal(net.encoder.cls_token, state["cls_token"])


def test_dinov2_checkpoint_with_registers_and_chunks_is_converted(tmp_path):
    args = {"depth": 2, "embed_dim": 48}
    model = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=28, **args)
    state = {
        re.sub(r"blocks\.(\d)", r"blocks.0.\1", key): tensor
        for key, tensor in model.state_dict().items()
    }
    state["register_tokens"] = state.pop("reg_token")
    state["mask_token"] = torch.zeros(1, 48)
    state["pos_embed"] = torch.cat([torch.ones(1, 1, 48), state["pos_embed"]], 1)
    torch.save(
        {"teacher": {f"backbone.{key}": tensor for key, tensor in state.items()}},
        tmp_path / "dino.pth",
    )
    encoder = {"name": "vit_small_patch14_reg4_dinov2", "args": args}
    net = FrameNet(encoder, 2, (28, 28), "frozen", True, str(tmp_path / "dino.pth"))
    expected = model.state_dict() | {"cls_token": model.cls_token + 1}
    torch.testing.assert_close(net.encoder.state_dict(), expected)
