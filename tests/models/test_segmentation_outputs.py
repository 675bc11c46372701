"""The presence gate, the softmax, and the average over folds and scales."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import TINY_OVERRIDES, read_metrics, run_cli, train_recipe, write_image
from lapsight.core.batches import MaskBatch
from lapsight.core.errors import UserError
from lapsight.core.manifest import Manifest
from lapsight.datamodules import AnatomyDataModule
from lapsight.experiments.tasks.anatomy.gate_tuning import select_gate_threshold
from lapsight.inference import load
from lapsight.lightning_modules import MultiDecoderSeg
from lapsight.models.segmentation.averaging import AveragedSegmentationNet
from lapsight.models.segmentation.softmax import compute_softmax_log_odds, compute_softmax_margins
from lapsight.sources.formats import read_mask_dataset
from lapsight.sources.io.images import read_rgb

SIZE = (32, 32)
ENCODER = {"encoder": "test_resnet", "size": SIZE, "pretrained": False}
SETTINGS = [*TINY_OVERRIDES, "data.classes=[liver,tool]", "seg.lr=1e-2", "seg.batch_size=2"]


def test_softmax_logits_match_softmax_with_background():
    logits = 4 * torch.randn(2, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([torch.zeros(2, 1, 5, 6), logits], 1).softmax(1)
    torch.testing.assert_close(compute_softmax_log_odds(logits).sigmoid(), expected[:, 1:])
    extreme = (100 * logits).requires_grad_()
    compute_softmax_log_odds(extreme).sum().backward()
    assert extreme.grad.isfinite().all()
    is_argmax = expected.argmax(1, keepdim=True) == torch.arange(1, 4)[:, None, None]
    assert torch.equal(compute_softmax_margins(logits) > 0, is_argmax)


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_gate_removes_only_absent_class(activation):
    net = MultiDecoderSeg(["a", "b"], **ENCODER, activation=activation, presence=1).net
    logits = torch.tensor([[[[3.0, -5]], [[1, 4]]]])
    masks = net.activate(net.apply_gate(logits, torch.tensor([[-30.0, 30]]))) > 0
    assert masks.tolist() == [[[[False, False]], [[True, True]]]]
    assert net.apply_gate(logits, torch.full((1, 2), -30.0)).amax((2, 3)).tolist() == [[-4, -4]]
    assert torch.equal(net.apply_gate(logits, torch.full((1, 2), 30.0)), logits)


@pytest.mark.parametrize(
    ("scores", "ious", "expected"),
    [
        ([9, 1, 5], [0.5, 0.1, 0.4], 2.7),  # only the image with a tenth of the IoU is lost
        ([2, 1, 0.5], [0.5, 0.4, 0.1], 1),
        ([2, -1], [0.5, 0.5], -1),
        ([9], [0], 0),
        ([], [], 0),
    ],
)
def test_threshold_is_lowered_to_keep_four_fifths_of_iou(scores, ious, expected):
    assert select_gate_threshold(np.array(scores), np.array(ious), 2.7) == expected


@pytest.mark.slow
def test_tuned_thresholds_reach_every_interface(masks, tmp_path):
    run = train_recipe(
        "anatomy-realtime", masks, tmp_path / "run", *SETTINGS, "trainer.max_epochs=12"
    )
    directory, image = run / "models/fold0", read_rgb(masks / "images/20.png")
    manifest = Manifest.load(directory)
    assert 0 < manifest.gate_thresholds["liver"] <= 2.7
    assert load(run).push(image).masks["liver"].any()
    replace(manifest, gate_thresholds={"liver": 50}).save(directory)
    run_cli("export", run, "--out", tmp_path / "bundle")
    for model in (run, tmp_path / "bundle"):
        areas = load(model).push(image).areas
        assert areas["liver"] == 0 < areas["tool"]
    logits = MultiDecoderSeg.from_run(run).eval()(torch.from_numpy(image.copy())[None])
    assert (logits > 0).any((0, 2, 3)).tolist() == [False, True]


def compute_presence_gradient_signs(module, batch):
    module.zero_grad()
    module.loss(batch).backward()
    return module.net.presence.local_logits.bias.grad.sign().tolist()


def test_presence_head_learns_from_masks_and_weak_labels(dsad):
    data = AnatomyDataModule(dsad, SIZE, batch_size=1, multilabel=False)
    module = MultiDecoderSeg.for_data(data, **ENCODER, presence=1)
    samples = [cached.sample for cached in data.train_source.samples]
    index, sample = next((i, s) for i, s in enumerate(samples) if s.visible and s.absent)
    batch = data.train_source.build_batch([index], None)
    expected = [1 if i in sample.absent else -1 for i in range(11)]
    assert compute_presence_gradient_signs(module, batch) == expected
    # Mutual exclusion alone says nothing about presence.
    expected = [0 if i in sample.visible else sign for i, sign in enumerate(expected)]
    assert compute_presence_gradient_signs(module, replace(batch, is_visible=None)) == expected


def test_presence_head_learns_from_plain_label_maps():
    module = MultiDecoderSeg(["a", "b"], **ENCODER, presence=1)
    batch = MaskBatch(torch.zeros(1, *SIZE, 3), torch.ones(1, *SIZE, dtype=torch.uint8))
    assert compute_presence_gradient_signs(module, batch) == [-1, 1]


def test_empty_visible_cell_is_no_weak_label(masks):
    assert {sample.visible for sample in read_mask_dataset(masks).samples} == {()}


@pytest.mark.slow
def test_softmax_learns_from_partial_labels_and_exports(masks, tmp_path):
    settings = ["seg.activation=softmax", "data.classes=[]", "seg.stride=4", "seg.tidy=false"]
    run = train_recipe(
        "anatomy-realtime", masks, tmp_path / "run", *SETTINGS, *settings, "trainer.max_epochs=25"
    )
    assert min(read_metrics(run)[f"test/iou/{name}"] for name in ("liver", "tool")) > 0.5
    run_cli("export", run, "--out", tmp_path / "bundle")
    image = read_rgb(masks / "images/20.png")
    result = load(tmp_path / "bundle").push(image)
    assert np.sum(list(result.masks.values()), 0).max() == 1
    np.testing.assert_allclose(result.raw_logits, load(run).push(image).raw_logits, atol=1e-2)


def test_softmax_rejects_overlapping_classes(dsad, tmp_path):
    root = shutil.copytree(dsad, tmp_path / "data")
    for organ in ("liver", "colon"):
        path = root / f"multilabel/01/mask00_{organ}.png"
        write_image(path, np.ones(read_rgb(path).shape[:2], bool))
    command = ["prepare", "anatomy-realtime", f"data.root={root}", "seg.activation=softmax"]
    with pytest.raises(UserError, match="the masks of colon and liver overlap"):
        run_cli(*command, *TINY_OVERRIDES)
    with pytest.raises(UserError, match="needs one network for all classes"):
        run_cli(*command, "seg.per_class=true")


def build_constant_network(logits, size, activation):
    net = MultiDecoderSeg(list("abc"), **ENCODER, activation=activation).net
    net.run_heads = lambda images: (logits[None, :, None, None].expand(1, 3, *size), None)
    return net


def test_average_is_of_probabilities_at_finest_size():
    members = [(torch.full((3,), 0.001).logit(), (2, 2)), (torch.full((3,), 0.899).logit(), (4, 6))]
    net = AveragedSegmentationNet([build_constant_network(*m, "sigmoid") for m in members])
    torch.testing.assert_close(net(None).sigmoid(), torch.full((1, 3, 4, 6), 0.45))


def test_softmax_average_is_argmax_of_mean_probabilities():
    logits = torch.diag(torch.tensor([3.0, 9, 3]))  # no class has a mean probability over 0.5
    net = AveragedSegmentationNet([build_constant_network(x, (1, 1), "softmax") for x in logits])
    assert (net(None).flatten() > 0).tolist() == [False, True, False]


@pytest.mark.slow
def test_scales_reuse_training_and_apply_everywhere(masks, tmp_path):
    run = train_recipe("anatomy-realtime", masks, tmp_path / "run", *SETTINGS)
    image = read_rgb(masks / "images/20.png")
    assert load(run).push(image).raw_logits.shape == (2, 4, 4)
    train_recipe(
        "anatomy-realtime", masks, run, *SETTINGS, "seg.scales=[1,2]", "run.overwrite=true"
    )
    assert len(list(run.glob("stages/seg-*/"))) == 1
    result = load(run).push(image)
    assert result.raw_logits.shape == (2, 8, 8)
    for name, mask in result.masks.items():
        assert (mask == read_rgb(run / f"predictions/{name}/20.png").any(2)).all()
    run_cli("export", run, "--out", tmp_path / "bundle")
    exported = load(tmp_path / "bundle").push(image)
    np.testing.assert_allclose(exported.raw_logits, result.raw_logits, atol=1e-2)


def test_scales_reject_size_dependent_weights(masks):
    settings = [*TINY_OVERRIDES, "model.encoder=test_vit3", "seg.scales=[1,2]"]
    with pytest.raises(UserError, match="depend on the input size"):
        run_cli("prepare", "anatomy-realtime", f"data.root={masks}", *settings)
