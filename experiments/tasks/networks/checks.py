"""Building each component of the built-in networks once, before any data is read."""

from collections.abc import Callable
from typing import Any

from ....callbacks import EarlyStopping
from ....core.errors import Problems
from ....core.network_specs import resolve_norm
from ....core.setting_names import use_setting_aliases
from ....datamodules.image_augmentation import ImageAugmentation
from ....lightning_modules.optimizers import OptimizationConfig
from ....models import check_encoder
from ....models.encoders.factory import EncoderFactory
from ....models.encoders.finetuning import FineTuning
from ...pipeline.trainer_factory import check_trainer, suppress_lightning_warnings
from .config import ImageTrainingConfig, NetworkTaskConfig
from .training import build_gradient_clipping

_SECTION_KEYS = ("augment", "backbone", "decoder", "loss", "optimiser", "schedule")


def check_initial_weights(
    config: NetworkTaskConfig, build: Callable[[EncoderFactory], Any]
) -> None:
    """Check the encoder's weights without a download, and how it is to be fine-tuned."""
    model, (height, width) = config.model, config.data.size
    norm = resolve_norm(model.norm, model.pretrained)
    if (finetuning := FineTuning(**model.get_finetuning_options())) != FineTuning():
        encoder = build(EncoderFactory(model.encoder, (height, width), norm))
        finetuning.configure_encoder(encoder.module, encoder.offline_spec)
        finetuning.compute_lr_scales(encoder.module, encoder.offline_spec)
    if model.pretrained and not model.init_from:
        EncoderFactory(model.encoder, (height, width), norm, True, model.weights).check_weights(
            build
        )


def check_frame_encoder(config: NetworkTaskConfig) -> None:
    model = config.model
    check_encoder(model.encoder, config.data.size, resolve_norm(model.norm, model.pretrained))
    check_initial_weights(config, lambda factory: factory.build_pooled_encoder())


def _check_training(config: NetworkTaskConfig, section_name: str) -> None:
    section = getattr(config, section_name)
    OptimizationConfig(
        section.lr, section.weight_decay, section.optimiser, section.schedule
    ).validate_settings()
    if isinstance(section, ImageTrainingConfig):
        ImageAugmentation.from_config(section.augment.model_dump())
    trainer = config.trainer.merge_overrides(section.trainer)
    check_trainer(config, trainer, build_gradient_clipping(trainer), EarlyStopping())


def check_sections(config: NetworkTaskConfig, check_network: Callable[[Any, str], None]) -> None:
    """Check each active section, and raise all errors together, under their config keys."""
    with Problems() as errors, suppress_lightning_warnings():
        for name in config.list_active_sections():
            for check in (_check_training, check_network):
                aliases = {key: f"{name}.{key}" for key in _SECTION_KEYS}
                aliases |= {key: f"model.{key}" for key in ("norm", *vars(FineTuning()))}
                with errors.collect(), use_setting_aliases(aliases):
                    check(config, name)
