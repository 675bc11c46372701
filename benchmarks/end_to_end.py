"""A step of `phase-end-to-end` beside a plain PyTorch loop, and the cost of each encoder.

    python benchmarks/end_to_end.py [step] [encoders]

Both loops take a decoded clip of generated frames, and have random weights.
"""

import sys

import timm
import torch

from harness import print_header, print_row, time_interleaved
from lapsight.core.batches import ClipBatch
from lapsight.experiments.loading import load_config
from lapsight.inference.torch_runtime import create_torch_forward
from lapsight.lightning_modules import EndToEndLSTM
from lapsight.models.frame import FrameNet

PHASE_COUNT = 7
ENCODERS = ("convnext_tiny.in12k_ft_in1k", "dinov2-small", "vit_small_patch14_reg4_dinov2.lvd142m")


def build_plain_step(config, encoder, images, phases):
    """Build the published recipe's step. On a GPU it has bfloat16 and channels-last."""
    cnn = timm.create_model(encoder, num_classes=0).to(memory_format=torch.channels_last)
    for layer in (cnn.stem, *cnn.stages[: config.model.frozen_stages]):
        layer.requires_grad_(False)
    lstm = torch.nn.LSTM(cnn.num_features, config.phase.hidden)
    head = torch.nn.Linear(config.phase.hidden, PHASE_COUNT)
    network = torch.nn.ModuleList([cnn, lstm, head]).to(images.device)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 1e-4)
    state = None

    def run_step():
        nonlocal state
        with torch.autocast(images.device.type, torch.bfloat16, images.is_cuda):
            features = cnn((images.permute(0, 3, 1, 2).float() - 114) / 58)
        hidden, state = lstm(features.float(), state)
        state = tuple(tensor.detach() for tensor in state)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(hidden), phases).backward()
        optimizer.step()

    return run_step


def build_step(config, encoder, images, phases):
    """Build lapsight's step. On a GPU it is compiled, as in a long fit."""
    module = EndToEndLSTM(
        "phase",
        encoder,
        images.shape[1:3],
        pretrained=False,
        frozen_stages=config.model.frozen_stages,
        hidden=config.phase.hidden,
        classes=list(map(str, range(PHASE_COUNT))),
    ).to(images.device)
    if images.is_cuda:
        module.compile_step()
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = module.optimisation.build_optimizer(parameters, {}, fused=True)
    batch = ClipBatch(
        torch.zeros(1, len(images), 0),
        phases=phases[None],
        second=torch.arange(1, len(images) + 1)[None],
        images=images[None],
        stream=torch.tensor([0]),
        frame_counts=[len(images)],
    ).to(images.device)

    def run_step():
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, images.is_cuda):
            loss = module.loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()

    return run_step


def time_training_steps(device, is_tiny=False):
    """Return the frames in a clip, and each loop's seconds and peak MiB on `device`."""
    config = load_config("phase-end-to-end")
    encoder = "test_convnext" if is_tiny else config.model.encoder.partition(".")[0]
    frame_count, size = (4, (32, 32)) if is_tiny else (config.cnn.clip_length, config.data.size)
    images = torch.randint(256, (frame_count, *size, 3), dtype=torch.uint8, device=device)
    phases = torch.randint(PHASE_COUNT, (frame_count,), device=device)
    builders, gpu_mib = {"lapsight": build_step, "plain": build_plain_step}, {}

    def synchronize_step(name, run_step):
        def run_and_wait():
            if images.is_cuda:
                torch.cuda.reset_peak_memory_stats()
            run_step()
            if images.is_cuda:
                torch.cuda.synchronize()
                gpu_mib[name] = torch.cuda.max_memory_allocated() / 2**20

        return run_and_wait

    steps = {
        n: synchronize_step(n, f(config, encoder, images, phases)) for n, f in builders.items()
    }
    results = time_interleaved(steps, 15 if images.is_cuda else 1)
    return frame_count, {n: (s, gpu_mib.get(n, mib)) for n, (s, mib) in results.items()}


def print_encoder_costs():
    images = torch.randint(256, (4, 224, 224, 3), dtype=torch.uint8).numpy()
    for name in ENCODERS:
        net = FrameNet(name, 1, (224, 224), "frozen", pretrained=True).eval()
        forward = create_torch_forward(net, "cpu", "float32")
        seconds = time_interleaved({name: lambda f=forward: f(images)}, 5)[name][0] / len(images)
        parameter_count = sum(parameter.numel() for parameter in net.encoder.parameters())
        print(f"| {name} | {net.feature_width} | {parameter_count / 1e6:.0f} M | {seconds:.3f} s |")


if __name__ == "__main__":
    groups = sys.argv[1:] or ["step", "encoders"]
    if "step" in groups:
        print_header()
        frame_count, results = time_training_steps("cpu")
        print_row(
            f"A step on {frame_count} frames", "plain", results["plain"], results["lapsight"], 1
        )
    if "encoders" in groups:
        print_encoder_costs()
