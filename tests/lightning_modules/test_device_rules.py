"""The rules that make a step fast on a GPU, tested on a CPU."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from helpers import (
    REPOSITORY_ROOT,
    TINY_OVERRIDES,
    assert_exit_success,
    read_csv_rows,
    run_cli,
    start_cli_process,
    train_recipe,
)
from lapsight.callbacks import StepCompilation, WeightAveraging, step_compilation
from lapsight.datamodules import (
    AnatomyDataModule,
    AnticipationDataModule,
    FrameDataModule,
    SequenceDataModule,
)
from lapsight.lightning_modules import (
    AnticipationLSTM,
    FrameClassifier,
    MultiDecoderSeg,
    PhaseCNN,
    SequenceLSTM,
)

SIZE = (32, 32)
ENCODER = {"encoder": "test_resnet", "pretrained": False}
STAGE_SETTINGS = {
    "anatomy": ["seg.batch_size=2", "model.norm=frozen"],
    "rsd": ["cnn.batch_size=4", "forecast.batch_size=2", "forecast.members=2"],
    "phase": ["cnn.target=none", "phase.batch_size=2"],
    "rsd-end-to-end": ["cnn.clip_length=16", "cnn.batch_size=2", "forecast.hidden=8"],
    "anticipation": ["cnn.batch_size=4", "anticipation.batch_size=2", "anticipation.members=2"],
}
MODULE_NAMES = {
    "anatomy": {"MultiDecoderSeg"},
    "rsd": {"PhaseCNN", "SequenceLSTM"},
    "phase": {"SequenceLSTM"},
    "rsd-end-to-end": {"EndToEndLSTM"},
    "anticipation": {"FrameClassifier", "AnticipationLSTM"},
}


@pytest.fixture
def probed_command(request, tmp_path, recipe):
    root = request.getfixturevalue("masks" if recipe == "anatomy" else "videos")
    probe = ["callbacks.a=device_probes:StepProbe", f"callbacks.a.args.path={tmp_path}/steps"]
    settings = [*TINY_OVERRIDES, *STAGE_SETTINGS[recipe], "trainer.log_every_n_steps=0"]
    return ["run", recipe, f"data.root={root}", f"run.dir={tmp_path}/run", *settings, *probe]


def read_steps(tmp_path):
    return [json.loads(line) for line in (tmp_path / "steps").read_text().splitlines()]


@pytest.mark.parametrize("recipe", STAGE_SETTINGS)
def test_steps_never_block_host(probed_command, tmp_path, recipe, monkeypatch):
    monkeypatch.setattr("lapsight.callbacks.StepMonitor.__init__.__defaults__", (float("inf"),))
    run_cli(*probed_command)
    steps = read_steps(tmp_path)
    expected = {(name, subset) for name in MODULE_NAMES[recipe] for subset in ("train", "val")}
    assert {(step["module"], step["subset"]) for step in steps} == expected
    assert {call for step in steps for call in step["counts"]} == set()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["anatomy", "rsd", "anticipation", "rsd-end-to-end"])
def test_step_on_two_ranks_has_one_collective_beside_gradients(probed_command, tmp_path, recipe):
    search_path = str(REPOSITORY_ROOT / "tests")
    command = [*probed_command, "trainer.devices=2"]
    assert_exit_success(start_cli_process(*command, PYTHONPATH=search_path))
    for name in MODULE_NAMES[recipe]:
        counts = [
            step["counts"]
            for step in read_steps(tmp_path)
            if (step["module"], step["subset"]) == (name, "train")
        ]
        # DDP broadcasts the order of the gradients in its second step.
        assert counts[1:] == [{"gradient buckets": 1, "allreduce_": 1}] * max(1, len(counts) - 1)


@pytest.fixture(
    params=["MultiDecoderSeg", "PhaseCNN", "FrameClassifier", "SequenceLSTM", "AnticipationLSTM"]
)
def module_and_data(request):
    torch.manual_seed(0)
    if request.param == "MultiDecoderSeg":
        data = AnatomyDataModule(request.getfixturevalue("masks"), SIZE, batch_size=2)
        return MultiDecoderSeg.for_data(data, **ENCODER), data
    if request.param == "FrameClassifier":
        root = request.getfixturevalue("labelled_images")
        data = FrameDataModule(root, SIZE, frame_labels=root / "labels.csv", batch_size=8)
        return FrameClassifier.for_data(data, **ENCODER), data
    if request.param == "AnticipationLSTM":
        data = AnticipationDataModule(request.getfixturevalue("timelines"))
        return AnticipationLSTM.for_data(data, hidden=4), data
    if request.param == "PhaseCNN":
        data = FrameDataModule(request.getfixturevalue("videos"), SIZE, every_s=8, batch_size=10)
        assert data.train_items % 10
        return PhaseCNN.for_data(data, **ENCODER), data
    data = SequenceDataModule(request.getfixturevalue("timelines"), members=2, batch_size=4)
    return SequenceLSTM.for_data(data, "quantiles", hidden=4), data


IMAGE_MODULES = pytest.mark.parametrize(
    "module_and_data", ["MultiDecoderSeg", "PhaseCNN", "FrameClassifier"], indirect=True
)


def fit_module(module, data, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=2, **quiet | options)
    trainer.fit(module, datamodule=data)
    return trainer


@IMAGE_MODULES
def test_network_and_loss_compile_once_as_one_graph_and_train_alike(module_and_data):
    eager, data = module_and_data
    torch.compiler.reset()
    counter = CompileCounter()
    folds = [type(eager)(**eager.hparams) for _ in range(2)]
    for module in folds:
        module.load_state_dict(eager.state_dict())
        module.compile_step(backend=counter, fullgraph=True)
    for module in (eager, *folds):
        module.configure_optimizers = lambda m=module: torch.optim.SGD(m.parameters(), 0.01)
        fit_module(module, data)
    assert counter.frame_count == 1
    torch.testing.assert_close(folds[1].state_dict(), eager.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("module_and_data", ["SequenceLSTM"], indirect=True)
def test_temporal_loss_compiles_once_for_any_length(module_and_data):
    module, data = module_and_data
    counter = CompileCounter()
    compute_loss = torch.compile(module.loss_of, backend=counter, fullgraph=True, dynamic=True)
    batches = [batch for batch in data.train_dataloader() if len(batch.inputs) == 4]
    assert len({batch.phases.shape for batch in batches}) > 1
    for batch in batches:
        torch.testing.assert_close(
            compute_loss(module.eval().outputs(batch), batch), module.loss(batch)
        )
    assert counter.frame_count == 1


def test_no_tensor_stays_behind_when_module_changes_device(module_and_data):
    module, data = module_and_data
    averaging = WeightAveraging()
    trainer = fit_module(module, data, limit_train_batches=1)
    averaging.setup(trainer, module, "fit")
    averaging.on_fit_start(trainer, module.to("meta"))
    layers = [*module.modules(), *averaging._average_model.module.modules()]
    tensors = [value for layer in layers for value in vars(layer).values()]
    tensors += [t for layer in layers for t in (*layer.parameters(False), *layer.buffers(False))]
    assert {tensor.device.type for tensor in tensors if torch.is_tensor(tensor)} == {"meta"}
    assert averaging._average_model.n_averaged.is_cpu


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, False), ({"decoder": "deeplab"}, True), ({"encoder": "mobilenetv3_large_100"}, False)],
)
def test_unused_parameters_are_searched_only_where_possible(options, expected):
    module = MultiDecoderSeg(["a", "b"], size=SIZE, **ENCODER | options)
    assert module.may_skip_parameters() is expected
    module.net.encoder.unused = torch.nn.Linear(1, 1)
    assert module.may_skip_parameters()


@pytest.mark.parametrize(
    ("always", "step_count", "on_gpu", "accumulation", "expected"),
    [
        (False, 20_000, True, 1, ["default"]),
        (False, 500, True, 1, []),
        (False, 20_000, False, 1, []),
        (True, 500, True, 1, ["reduce-overhead"]),
        (True, 500, True, 2, ["default"]),
    ],
)
def test_compilation_mode(monkeypatch, always, step_count, on_gpu, accumulation, expected):
    modes = []
    monkeypatch.setattr(step_compilation, "_can_compile", lambda device: True)
    monkeypatch.setattr(PhaseCNN, "on_gpu", on_gpu)
    monkeypatch.setattr(PhaseCNN, "compile_step", lambda self, mode: modes.append(mode))
    trainer = SimpleNamespace(
        estimated_stepping_batches=step_count, global_step=0, accumulate_grad_batches=accumulation
    )
    StepCompilation(always).on_train_start(trainer, PhaseCNN(["a", "b"], size=SIZE, **ENCODER))
    assert modes == expected


@pytest.mark.parametrize("decoder", ["light", "fpn"])
def test_batched_heads_equal_separate_heads(decoder):
    net = MultiDecoderSeg(["a", "b", "c"], size=SIZE, decoder=decoder, **ENCODER).net.eval()
    images = 255 * torch.rand(2, *SIZE, 3)
    features = net.compute_shared_features(images)
    assert net.has_batched_heads
    torch.testing.assert_close(net(images), torch.cat([h(features) for h in net.decoders], 1))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
def test_recipe_under_inductor_has_eager_losses(masks, tmp_path):
    settings = [*TINY_OVERRIDES, "seg.batch_size=2", "model.norm=frozen", "trainer.accelerator=cpu"]
    graph_count = counters["stats"]["unique_graphs"]
    losses = []
    for value in ("true", "false"):
        setting = f"model.compile={value}"
        run = train_recipe("anatomy-realtime", masks, tmp_path / value, *settings, setting)
        history = read_csv_rows(run / "tables/history.csv")
        losses.append([float(row["train/seg/loss"]) for row in history])
    assert counters["stats"]["unique_graphs"] == graph_count + 1
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
