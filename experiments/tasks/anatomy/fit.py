"""The training of a segmentation network, and the check of its settings."""

from functools import partial

from ....callbacks import Previews, WeightAveraging
from ....core.errors import UserError
from ....core.network_specs import resolve_norm
from ....datamodules import AnatomyDataModule
from ....lightning_modules import MultiDecoderSeg
from ....models import check_decoder
from ....models.factory import scale_size
from ....models.losses.masks import MASK_LOSS
from ....models.segmentation.network import SegmentationNet
from ....sources.prepared.images import PreparedImages
from ...pipeline.stage import StageContext
from ..networks.checks import check_initial_weights
from ..networks.training import NetworkTraining
from .config import AnatomyConfig
from .distillation import DistillationInputs


def check_segmentation_network(config: AnatomyConfig) -> None:
    seg, model = config.seg, config.model
    norm = resolve_norm(model.norm, model.pretrained)
    check_decoder(seg.decoder, model.encoder, config.data.size, norm, seg.width, seg.stride)
    check_initial_weights(config, lambda factory: factory.build_pyramid_encoder(32))
    if seg.loss:
        MASK_LOSS.build_component(seg.loss, dice=seg.dice)
    if seg.scales:
        _check_scales(config, norm)


def _check_scales(config: AnatomyConfig, norm: str) -> None:
    """Check that the network's weights are independent of its input size."""
    seg, shapes = config.seg, []
    for scale in (1.0, *seg.scales):
        size = scale_size(config.data.size, scale)
        network = SegmentationNet(
            config.model.encoder, seg.decoder, 1, size, seg.width, norm, stride=seg.stride
        )
        shapes.append({key: value.shape for key, value in network.state_dict().items()})
    if any(other != shapes[0] for other in shapes):
        raise UserError(
            "seg.scales: the weights of this encoder or decoder depend on the input size, as a "
            "vision transformer's position embeddings do. Remove seg.scales.",
            key="seg.scales",
        )


def fit_segmentation(
    context: StageContext,
    images: PreparedImages,
    distillation_inputs: DistillationInputs | None,
    name: str,
    classes: list[str],
) -> None:
    training = NetworkTraining(context, name, "seg")
    section = training.section
    data_keys = {"exclusion", "weak_labels", "class_weighting", "augment"}
    data = AnatomyDataModule(
        images,
        fold=context.fold,
        classes=classes,
        teacher=distillation_inputs
        and distillation_inputs.load_teacher(context.fold_index, context.ranks.device),
        unlabelled=distillation_inputs and distillation_inputs.unlabelled,
        **section.model_dump(include=data_keys | {"unlabelled_ratio", "unlabelled_every_s"}),
        **training.get_datamodule_options(),
    )
    options = section.model_dump(
        include={"decoder", "width", "stride", "activation", "presence", "dice", "drop_path"}
    )
    create_module = partial(MultiDecoderSeg.for_data, data, name="seg", **options)
    module = training.build_module(create_module, classes)
    training.train(
        module,
        data,
        [Previews()] if context.config.wandb.previews else [],
        [WeightAveraging(section.averaging)] if section.averaging else [],
    )
    training.save(module)
