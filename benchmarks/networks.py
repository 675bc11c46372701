"""Benchmarks of network inference and training."""

from functools import partial

import numpy as np
import torch
import torchvision
from lightning import Trainer
from PIL import Image

import baselines
from harness import print_row, time_interleaved
from lapsight.callbacks.gradient_clipping import GradientClipping
from lapsight.core.precision import FLOAT32
from lapsight.core.records import Fold
from lapsight.datamodules import MaskBatch
from lapsight.datamodules.sequences import SequenceDataModule
from lapsight.experiments.loading import load_config
from lapsight.inference import load
from lapsight.lightning_modules.multi_decoder_seg import MultiDecoderSeg
from lapsight.lightning_modules.sequence_lstm import SequenceLSTM
from lapsight.sources.io.images import read_rgb, resize_frame
from lapsight.sources.prepared.surgeries import PreparedSurgeries
from untrained import create_duration_model, create_segmentation_model, export_and_load_bundle

PAPER_BASELINE_LABEL = "the paper's combined model, eager torchvision"


def read_real_frame(data_directory):
    return read_rgb(min((data_directory / "endoscapes/images").iterdir()))


def predict_masks(predictor, frame):
    return predictor.push(frame).masks


def benchmark_segmentation(data_directory, temp_directory):
    """Time the prediction of 11 full-size masks from a 640 x 512 frame."""
    frame = resize_frame(read_real_frame(data_directory), baselines.IMAGE_SIZE).copy()
    candidates = {
        "paper": partial(
            baselines.predict_masks_eagerly, baselines.MultiHeadDeepLabV3().eval(), frame
        )
    }
    target_speedups = {"anatomy": 60, "anatomy-realtime": 250}
    for recipe in target_speedups:
        model_directory = create_segmentation_model(recipe, temp_directory)
        candidates[recipe] = partial(
            predict_masks, export_and_load_bundle(model_directory, use_int8=True), frame
        )
        segformer = baselines.build_segformer(load_config(recipe).model.encoder)
        candidates[f"segformer {recipe}"] = partial(
            baselines.predict_masks_eagerly, segformer, frame
        )
        if recipe == "anatomy":
            candidates["float32"] = partial(
                predict_masks, load(model_directory / "bundle", precision=FLOAT32), frame
            )
    candidates["lapsight"] = partial(
        predict_masks,
        load(create_segmentation_model("anatomy-paper-combined", temp_directory)),
        frame,
    )
    measurements = time_interleaved(
        candidates, 3, dict.fromkeys(candidates.keys() - {"paper", "lapsight"}, 7)
    )
    for recipe, target_speedup in target_speedups.items():
        title = f"11 masks, 640 x 512, `{recipe}` bundle"
        print_row(
            title, PAPER_BASELINE_LABEL, measurements["paper"], measurements[recipe], target_speedup
        )
        print_row(
            title,
            "smp's SegFormer on the same encoder, eager",
            measurements[f"segformer {recipe}"],
            measurements[recipe],
            2,
        )
    print_row(
        "the `anatomy` bundle in float32",
        PAPER_BASELINE_LABEL,
        measurements["paper"],
        measurements["float32"],
        25,
    )
    print_row(
        "the paper's combined model, ours",
        PAPER_BASELINE_LABEL,
        measurements["paper"],
        measurements["lapsight"],
        2,
    )


def benchmark_training_step(data_directory, temp_directory):
    """Time a float32 training step on two images of different classes."""
    images = torch.from_numpy(
        np.stack([resize_frame(read_real_frame(data_directory), baselines.IMAGE_SIZE)] * 2)
    )
    labels = (images[..., 0] > 128).to(torch.uint8)
    classes = torch.tensor([0, 1])
    baseline_model = baselines.MultiHeadDeepLabV3()
    names = [str(index) for index in range(baselines.CLASS_COUNT)]
    paper_settings = {"encoder": "resnet50.coco", "norm": "frozen", "decoder": "deeplab", "dice": 0}
    module = MultiDecoderSeg(names, size=baselines.IMAGE_SIZE, pretrained=False, **paper_settings)
    batch = MaskBatch(
        images,
        labels,
        pair_class=classes,
        pair_image=classes,
        pair_states=torch.arange(256, dtype=torch.int8).expand(2, -1),
        pairs_per_class=np.bincount(classes, minlength=baselines.CLASS_COUNT),
    )
    x = torch.cat([baselines.to_input_tensor(image.numpy()) for image in images])

    def make_step_function(model, compute_loss):
        optimizer = torch.optim.AdamW(model.parameters())

        def run_step():
            optimizer.zero_grad()
            compute_loss().backward()
            optimizer.step()

        return run_step

    candidates = {
        "baseline": make_step_function(
            baseline_model, lambda: baseline_model.compute_masked_loss(x, labels.float(), classes)
        ),
        "lapsight": make_step_function(module, lambda: module.loss(batch)),
    }
    print_row(
        "its training step, own-class loss",
        "all 11 decoders, the loss masked",
        *time_interleaved(candidates, 1).values(),
        3.5,
    )


def benchmark_live_duration(data_directory, temp_directory):
    frame = read_real_frame(data_directory)
    predictor = export_and_load_bundle(create_duration_model(temp_directory, "resnet152"))
    cnn = torchvision.models.resnet152().eval()
    lstm = torch.nn.LSTM(2048, 128)
    state = [None]
    cnn.fc = torch.nn.Identity()
    head = torch.nn.Linear(128, 1)

    @torch.inference_mode()
    def predict_baseline():
        image = np.array(Image.fromarray(frame).resize((224, 224), Image.Resampling.BILINEAR))
        hidden, state[0] = lstm(cnn(baselines.to_input_tensor(image)), state[0])
        return head(hidden).sigmoid().item()

    measurements = time_interleaved(
        {"baseline": predict_baseline, "lapsight": lambda: predictor.push(frame)},
        10,
        {"baseline": 5, "lapsight": 5},
    )
    print_row("live RSD, ResNet-152 and LSTM, a frame", "eager PyTorch", *measurements.values(), 2)


def benchmark_lstm_epoch(data_directory, temp_directory):
    """Time an epoch on random features: in memory for the baseline, memory-mapped for lapsight."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    section = load_config("rsd-paper").time_lstm
    rng = np.random.default_rng(0)
    surgeries = PreparedSurgeries(data_directory / "cholec80", "phases")
    features = []
    for name, surgery in surgeries.dataset.surgeries.items():
        features.append(rng.random((surgery.duration_s, 2048), np.float32))
        np.save(temp_directory / name, features[-1])
    fold = Fold((), tuple(surgeries.surgery_summaries), (), ())
    plain_settings = {"steps": None, "clock": False, "stretch": 0, "splice": 0}
    sequences = SequenceDataModule(
        surgeries,
        fold=fold,
        features=temp_directory,
        batch_size=section.batch_size,
        **plain_settings,
    )
    lstm = torch.nn.LSTM(2048, section.hidden).to(device)
    head = torch.nn.Linear(section.hidden, 1).to(device)
    optimizer = torch.optim.AdamW([*lstm.parameters(), *head.parameters()])

    def train_with_lapsight():
        module = SequenceLSTM.for_data(
            sequences, hidden=section.hidden, dropout=section.dropout, lr=section.lr
        )
        trainer = Trainer(
            devices=1,
            max_epochs=1,
            limit_val_batches=0,
            barebones=True,
            callbacks=[GradientClipping()],
        )
        trainer.fit(module, sequences)

    measurements = time_interleaved(
        {
            "baseline": lambda: baselines.train_lstm_epoch(lstm, head, optimizer, features, device),
            "lapsight": train_with_lapsight,
        },
        3,
    )
    title = f"an LSTM epoch, 80 real lengths, 2,048 features ({device})"
    print_row(
        title,
        "one video a step, plain PyTorch",
        *measurements.values(),
        1 if device == "cpu" else 4,
    )
