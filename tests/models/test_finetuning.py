import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Trainer

from helpers import TINY_OVERRIDES, load_weights, run_cli, train_recipe
from lapsight.core.errors import UserError
from lapsight.datamodules import FrameDataModule
from lapsight.experiments.tasks.networks.pretraining import list_pretraining_caveats
from lapsight.inference import load
from lapsight.inference.loading import load_saved_model
from lapsight.inference.runtimes import load_forward_function
from lapsight.lightning_modules import MultiDecoderSeg, PhaseCNN
from lapsight.models.frame import FrameNet

SIZE = (32, 32)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
IMAGES = np.random.default_rng(0).integers(256, size=(1, *SIZE, 3), dtype=np.uint8)


def build_module(module_class, encoder, **options):
    torch.manual_seed(0)
    return module_class(["a", "b"], encoder, SIZE, pretrained=False, **options)


def get_learning_rates(module):
    """Map each parameter name to its learning rate."""
    module.trainer = SimpleNamespace(precision="32-true", estimated_stepping_batches=1)
    groups = module.configure_optimizers()["optimizer"].param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    return {name: rates[p] for name, p in module.net.named_parameters()}


def train_one_step(module):
    """Return the names of the parameters and buffers that one step changes."""
    before = {key: value.clone() for key, value in module.net.state_dict().items()}
    images, labels = 255 * torch.rand(4, *SIZE, 3), torch.tensor([0, 1, 0, 1])
    if isinstance(module, MultiDecoderSeg):
        labels = labels[:, None, None].expand(4, *SIZE).byte() + 1
    Trainer(max_steps=2, accelerator="cpu", **QUIET).fit(module, iter([[images, labels]] * 2))
    return {key for key, value in module.net.state_dict().items() if not value.equal(before[key])}


def test_layer_decay_gives_each_block_its_learning_rate():
    module = build_module(PhaseCNN, "test_vit", lr=1, encoder_lr_scale=0.1, layer_decay=0.5)
    block_count = len(module.net.encoder.blocks)
    for name, actual in get_learning_rates(module).items():
        layer, _, rest = name.removeprefix("encoder.").partition(".")
        exponent = 0 if layer == "norm" else block_count
        if layer == "blocks":
            exponent = block_count - 1 - int(rest.partition(".")[0])
        assert actual == pytest.approx(1 if layer == "head" else 0.1 * 0.5**exponent), name


def test_layer_decay_follows_feature_extractor_names():
    rates = get_learning_rates(
        build_module(MultiDecoderSeg, "test_convnext", lr=1, layer_decay=0.5)
    )
    by_stage = [
        max(rate for name, rate in rates.items() if f"model.{prefix}" in name)
        for prefix in ("stem", "stages_0", "stages_1", "stages_2", "stages_3")
    ]
    assert by_stage == sorted(set(by_stage))
    assert by_stage[-1] == 1


@pytest.mark.parametrize(
    ("module_class", "encoder", "frozen_stages", "frozen", "trained"),
    [
        (PhaseCNN, "test_resnet", 2, ("conv1", "bn1", "layer1", "layer2"), "layer3"),
        (PhaseCNN, "test_convnext", 3, ("stem", "stages.0", "stages.1", "stages.2"), "stages.3"),
        (MultiDecoderSeg, "test_convnext", 1, ("model.stem", "model.stages_0"), "model.stages_1"),
        (MultiDecoderSeg, "test_resnet", "all", ("",), None),
    ],
)
def test_frozen_stages_do_not_move(module_class, encoder, frozen_stages, frozen, trained):
    changed = train_one_step(
        build_module(module_class, encoder, norm="batch", frozen_stages=frozen_stages)
    )
    assert not [key for key in changed if key.startswith(tuple(f"encoder.{p}" for p in frozen))]
    assert any(key.startswith(f"encoder.{trained}" if trained else "neck") for key in changed)


def test_frozen_stages_run_without_gradients():
    module, outputs = build_module(PhaseCNN, "test_convnext", frozen_stages=3), []
    for stage in module.net.encoder.stages:
        stage.register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad))
    module(torch.from_numpy(IMAGES))
    assert outputs == [False, False, False, True]


def test_gradient_checkpointing_gives_same_gradients():
    gradients, call_counts = [], []
    for is_enabled in (False, True):
        module = build_module(PhaseCNN, "test_convnext", gradient_checkpointing=is_enabled)
        calls = []
        layer = module.net.encoder.stages[1].blocks[0].conv_dw
        layer.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        module(torch.from_numpy(IMAGES)).sum().backward()
        gradients.append([parameter.grad for parameter in module.parameters()])
        call_counts.append(len(calls))
    assert call_counts == [1, 2]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["test_vit", "test_resnet", "eva02_tiny_patch14_224"])
def test_lora_trains_only_adapters_and_head(encoder):
    module = build_module(PhaseCNN, encoder, lora_rank=2, frozen_stages=1, weight_decay=0)
    trainable = {name for name, value in module.net.named_parameters() if value.requires_grad}
    assert train_one_step(module) == trainable
    assert all("lora_" in name or name.startswith("head") for name in trainable)
    assert not any(".blocks.0." in name or ".layer1." in name for name in trainable)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["test_vit", "test_resnet"])
def test_merged_lora_checkpoint_equals_module(videos, tmp_path, encoder):
    data = FrameDataModule(videos, SIZE, every_s=8)
    module = PhaseCNN.for_data(data, encoder=encoder, pretrained=False, lora_rank=2, lr=0.05)
    trainer = Trainer(max_epochs=2, accelerator="cpu", **QUIET)
    with torch.no_grad():
        initial = module.eval().net(torch.from_numpy(IMAGES))[0]
    trainer.fit(module.train(), data)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    expected = module.eval().net(torch.from_numpy(IMAGES))[0].detach()
    actual = load_forward_function(load_saved_model(tmp_path / "model.ckpt"), "phase-cnn")(IMAGES)[
        0
    ]
    assert (expected - initial).abs().max() > 0.05
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_merged_lora_bundle_equals_run(videos, tmp_path):
    settings = [*TINY_OVERRIDES, "model.encoder=test_vit", "cnn.lr=0.05", "cnn.keep_best=false"]
    frozen = train_recipe("phase-cnn", videos, tmp_path / "a", *settings, "model.frozen_stages=all")
    run = train_recipe("phase-cnn", videos, tmp_path / "b", *settings, "model.lora_rank=2")
    initial, weights = load_weights(frozen), load_weights(run)
    assert weights.keys() == initial.keys()
    key = "phase-cnn encoder.blocks.0.attn.qkv.weight"
    assert torch.linalg.matrix_rank(weights[key] - initial[key], rtol=1e-3) == 2
    run_cli("export", run, "--out", tmp_path / "bundle")
    rows = []
    for predictor in (load(run), load(tmp_path / "bundle")):
        predictor.push(IMAGES[0])
        rows.append(predictor.last_row)
    np.testing.assert_allclose(*rows, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.frozen_stages=9"], "model.frozen_stages=9: must be at most 4"),
        (["model.frozen_stages=some"], "model.frozen_stages=some: must be"),
        (["model.frozen_stages=all", "model.lora_rank=2"], "trains nothing"),
    ],
)
def test_invalid_finetuning_is_rejected(videos, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_recipe("phase-cnn", videos, tmp_path, *TINY_OVERRIDES, *settings)


@pytest.mark.parametrize("name", ["dinov2-small", "facebook/dinov3-vits16-pretrain-lvd1689m"])
def test_foundation_encoder_pools_tokens_at_any_size(name):
    net = FrameNet({"name": name, "args": {"depth": 1}}, 1, (45, 75), "frozen").eval()
    tokens = []
    net.encoder.model.norm.register_forward_hook(lambda _, __, output: tokens.append(output[0]))
    features = net(255 * torch.rand(1, 45, 75, 3))[0][0]
    expected = torch.cat([tokens[0][0], tokens[0][-3 * 5 :].mean(0)])
    torch.testing.assert_close(features, expected)


def test_dinov3_checkpoint_loads_with_publisher_key_names(tmp_path):
    spec = {"name": "dinov3-small", "args": {"depth": 1}}
    expected = FrameNet(spec, 1, SIZE, "frozen").encoder.model.state_dict()
    names = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    pattern = re.compile("|".join(names))
    state = {pattern.sub(lambda match: names[match[0]], key): v for key, v in expected.items()}
    torch.save(state | {"mask_token": torch.zeros(1, 384)}, tmp_path / "dinov3.pth")
    net = FrameNet(spec, 1, SIZE, "frozen", True, str(tmp_path / "dinov3.pth"))
    torch.testing.assert_close(net.encoder.model.state_dict(), expected)


def test_overlapping_pretraining_data_is_a_caveat(videos, trained, tmp_path):
    weights = tmp_path / "SurgeNetXL_checkpoint.pth"
    torch.save(FrameNet("test_resnet", 1, SIZE, "batch").encoder.state_dict(), weights)
    settings = [*TINY_OVERRIDES, "model.pretrained=true", f"model.weights={weights}"]
    run = train_recipe("tools", videos, tmp_path / "run", *settings, "trainer.max_steps=1")
    assert "were pretrained on 76 of" in (run / "report.html").read_text()
    assert "were pretrained on" not in (trained("tools") / "report.html").read_text()
    assert list_pretraining_caveats("surgenet.pth", "cataract101") == []
