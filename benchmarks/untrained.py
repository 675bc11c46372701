"""The shipped recipes' networks with random weights, which run as fast as trained ones."""

from dataclasses import asdict, replace

import torch

from baselines import CLASS_COUNT, IMAGE_SIZE
from lapsight.core.manifest import Manifest, SavedModel, TrainingStatistics
from lapsight.core.network_specs import FrameSpec, SegmentationSpec
from lapsight.core.precision import PrecisionCheck
from lapsight.estimators.registry import ESTIMATORS
from lapsight.experiments.loading import load_config
from lapsight.inference import load
from lapsight.inference.export import export_bundle
from lapsight.lightning_modules import SequenceLSTM
from lapsight.models.factory import build_network
from lapsight.processing.input_features import InputSpec

VISIBLE_CLASS_COUNT = 3


def save_model(manifest, nets, model_directory):
    manifest.save(model_directory)
    for name, net in nets.items():
        torch.save(net.state_dict(), model_directory / f"{name}.pt")
    return model_directory


def export_and_load_bundle(model_directory, use_int8=False):
    """Export a model as a bundle, and load it.

    Random weights have no validation score, so `use_int8` skips the accuracy check: only the timing
    is of interest.
    """

    def accept_precision(bundle, precision):
        return PrecisionCheck(precision, {"iou": [0, 0]})

    export_bundle(
        SavedModel.load(model_directory),
        model_directory / "bundle",
        accept_precision if use_int8 else None,
    )
    return load(model_directory / "bundle")


def create_segmentation_model(recipe, output_directory):
    """Save an untrained model, and return its directory.

    Three classes are predicted over the whole frame, which is the worst case for mask processing.
    """
    config = load_config(recipe)
    classes = [f"c{index}" for index in range(CLASS_COUNT)]
    network = SegmentationSpec(
        encoder=config.model.encoder,
        size=IMAGE_SIZE,
        norm="frozen",
        decoder=config.seg.decoder,
        classes=CLASS_COUNT,
        width=config.seg.width,
        stride=config.seg.stride,
        structures=classes,
    )
    net = build_network(network)
    for index, decoder in enumerate(net.decoders):
        [*decoder.parameters()][-1].data.fill_(9 if index < VISIBLE_CLASS_COUNT else -9)
    manifest = Manifest("anatomy", classes, "images", IMAGE_SIZE, {"seg": network})
    return save_model(manifest, {"seg": net}, output_directory / recipe)


def create_duration_model(output_directory, encoder, method="time-lstm"):
    config = load_config("rsd-paper")
    network = ESTIMATORS[method].network
    section = config.get_temporal_section(network)
    frame_spec = FrameSpec(encoder=encoder, size=config.data.size, norm="frozen", outputs=7)
    cnn = build_network(frame_spec)
    # timm initializes residual branches at zero, which an exporter may drop.
    for layer in cnn.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.fill_(0.5)
    input_spec = InputSpec(2000 // (section.steps or 2000), 2000, section.clock, False)
    module = SequenceLSTM(
        input_spec.compute_input_width(cnn.feature_width + 7),
        network.head,
        unit_s=2000,
        classes=[*"abcdefg"],
        learns_phases=True,
        hidden=section.hidden,
        members=section.members,
        input_spec=asdict(input_spec),
    )
    networks = {"phase-cnn": frame_spec, method: replace(module.spec, interval_scale=[1, 1])}
    statistics = TrainingStatistics(horizon_s=1500)
    manifest = Manifest(
        "duration", [*"abcdefg"], "video", config.data.size, networks, [method], statistics
    )
    return save_model(
        manifest, {"phase-cnn": cnn, method: module.net}, output_directory / f"{encoder}-{method}"
    )
