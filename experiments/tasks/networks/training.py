"""The work of a stage that trains a built-in network: build, train, and save plain weights."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning import Callback

from ....callbacks import EarlyStopping, GradientClipping, StepCompilation
from ....callbacks.preemption_checkpoint import save_tensors
from ....core.files import write_json
from ....core.manifest import SavedModel, TrainingStatistics
from ....core.network_specs import NetworkSpec
from ....core.precision import BFLOAT16
from ....datamodules.base import BaseDataModule
from ....lightning_modules import BaseModule, EndToEndLSTM, PhaseCNN
from ....lightning_modules.encoder_module import EncoderModule
from ....models.weights import merge_lora_weights
from ....sources.deduplication.provenance import embed_record
from ...config.trainer import TrainerConfig
from ...pipeline.stage import StageContext
from ...pipeline.trainer_factory import suppress_lightning_warnings
from ...pipeline.training import TrainingOptions, has_checkpoint, train_module
from .config import ImageTrainingConfig, NetworkTaskConfig
from .initial_model import find_source_network, resolve_encoder_norm
from .precision import CANDIDATE_FILE, resolve_training_precision
from .threads import limit_temporal_threads
from .warm_start import ARCHITECTURE_KEYS, load_initial_weights

logger = logging.getLogger(__name__)

Network = tuple[torch.nn.Module, NetworkSpec]
FRAME_DATA_KEYS = {"every_s", "class_weighting", "augment"}
BACKBONE_KEYS = {"backbone", "hidden", "layers", "dropout"}
SEQUENCE_DATA_KEYS = {
    "steps",
    "windows",
    "clock",
    "members",
    "stretch",
    "splice",
    "refill",
    "keep_pace",
}


def build_gradient_clipping(trainer: TrainerConfig) -> GradientClipping:
    limit = 1.0 if trainer.gradient_clip_val is None else trainer.gradient_clip_val
    return GradientClipping(limit, trainer.other_arguments.get("gradient_clip_algorithm") or "norm")


def save_networks(context: StageContext, networks: Mapping[str, Network]) -> None:
    """Write each `<name>.pt`, with any LoRA weights merged, and the manifest that lists them."""
    for name, (net, _) in networks.items():
        save_tensors(merge_lora_weights(net.state_dict()), context.directory / f"{name}.pt")
    specs = {name: spec for name, (_, spec) in networks.items()}
    manifest = replace(context.model.manifest, networks=specs, methods=[])
    replace(manifest, statistics=TrainingStatistics()).save(context.directory)


def _limit_threads(module: BaseModule[Any]) -> AbstractContextManager[None]:
    if isinstance(module, EncoderModule):
        return nullcontext()
    return limit_temporal_threads(sum(parameter.nbytes for parameter in module.parameters()))


class NetworkTraining:
    """The fit of the network `name`. Every rank calls `build_module`, `train` and `save`.

    Args:
        context: That of the running stage.
        name: The network's name in the manifest.
        section_name: The config section with its settings.
        cnn_name: The name of the module's CNN, if that is a second network.
    """

    def __init__(
        self, context: StageContext, name: str, section_name: str, cnn_name: str | None = None
    ) -> None:
        assert isinstance(context.config, NetworkTaskConfig)
        self.context = context
        self.config = context.config
        self.name = name
        self.cnn_name = cnn_name
        self.section_name = section_name
        self.section = getattr(self.config, section_name)
        self.provenance = context.provenance
        self.precision = resolve_training_precision(self.config, section_name, context.ranks.device)

    def get_datamodule_options(self) -> dict[str, Any]:
        """Return the arguments that every DataModule takes."""
        data = self.config.data
        return {
            "batch_size": self.section.batch_size,
            "workers": data.workers,
            "seed": self.config.seed,
            "unrelated_ids": data.unrelated_ids,
            "distinct_surgeries": data.distinct_surgeries,
        }

    def _get_module_options(self, needs_initial_weights: bool) -> dict[str, Any]:
        model, section = self.config.model, self.section
        options = section.model_dump(include={"lr", "weight_decay", "optimiser", "schedule"})
        options |= {"seed": self.config.seed} | ({"loss": section.loss} if section.loss else {})
        if isinstance(section, ImageTrainingConfig):
            pretrained = model.pretrained and needs_initial_weights
            options |= {
                "encoder": model.encoder,
                "pretrained": pretrained,
                "weights": model.weights if pretrained else None,
                "norm": resolve_encoder_norm(self.config, self.context.initial_model),
                "encoder_lr_scale": section.encoder_lr_scale,
            } | model.get_finetuning_options()
        return options

    def _load_initial_weights(
        self, module: BaseModule[Any], initial: SavedModel, source: str
    ) -> None:
        classes = self.context.model.manifest.classes
        if isinstance(module, EndToEndLSTM):
            load_initial_weights(module.cnn, module.cnn_spec, classes, initial, source)
            source, spec = self.name, initial.manifest.networks.get(self.name)
            keys = ("inputs", *ARCHITECTURE_KEYS)
            if any(getattr(spec, key, None) != getattr(module.spec, key, None) for key in keys):
                logger.info(f"{self.name}: differs from that of model.init_from, so it starts anew")
                return
        load_initial_weights(module.net, module.spec, classes, initial, source)

    def build_module[Module: BaseModule[Any]](
        self, create: Callable[..., Module], structures: Sequence[str] = ()
    ) -> Module:
        """Call `create` with the common arguments. A resumed fit downloads nothing."""
        context = self.context
        is_resuming = has_checkpoint(context)
        initial = None if is_resuming else context.initial_model
        source = initial and find_source_network(
            initial.manifest, self.cnn_name or self.name, structures
        )
        if initial and not source:
            logger.info(f"{self.name}: model.init_from has no such network, so it starts anew")
        modules: list[Module] = []

        def build() -> None:
            torch.manual_seed(self.config.seed)
            with suppress_lightning_warnings():
                module = create(**self._get_module_options(not (is_resuming or source)))
            if initial and source:
                self._load_initial_weights(module, initial, source)
            modules.append(module)

        context.ranks.run_on_all_ranks(build)
        return modules[0]

    def train(
        self,
        module: BaseModule[Any],
        data: BaseDataModule[Any],
        callbacks: Sequence[Callback] = (),
        final_callbacks: Sequence[Callback] = (),
    ) -> None:
        section = self.section
        # Lightning would leave a teacher's soft masks to the first rank of each machine.
        self.context.ranks.run_on_all_ranks(data.prepare_data)
        self.provenance = data.provenance = data.provenance | self.provenance
        if self.config.model.compile is not False and isinstance(module, EncoderModule):
            callbacks = [StepCompilation(always=bool(self.config.model.compile)), *callbacks]
        trainer = self.config.trainer.merge_overrides(section.trainer)
        stopping = EarlyStopping(patience=section.patience, keep_best=section.keep_best)
        if not self.context.fold.val:  # a final fit, which keeps its last epoch
            stopping, trainer = None, trainer.model_copy(update={"limit_val_batches": 0})
        options = TrainingOptions(
            trainer,
            stopping,
            [build_gradient_clipping(trainer), *callbacks],
            final_callbacks,
            {
                "precision": self.precision,
                "benchmark": isinstance(module, EncoderModule) and not trainer.deterministic,
            },
            f"{self.section_name}.batch_size={section.batch_size}",
        )
        with _limit_threads(module):
            train_module(self.context, self.name, module, data, options)

    def save(
        self, module: BaseModule[Any], update_spec: Callable[[], NetworkSpec] | None = None
    ) -> None:
        """Save the network. `update_spec` gives its spec, if that is not the module's."""
        directory = self.context.directory

        def write() -> None:
            module.cpu().eval()
            with torch.no_grad(), _limit_threads(module):
                spec = update_spec() if update_spec else module.spec
            networks: dict[str, Network] = {self.name: (module.net, spec)}
            if self.cnn_name and isinstance(module, EndToEndLSTM):
                networks = {self.cnn_name: (module.cnn, module.cnn_spec)} | networks
            save_networks(self.context, networks)
            if isinstance(
                module, EncoderModule
            ):  # its encoder can be another run's `model.weights`
                embed_record(
                    directory / f"{self.cnn_name or self.name}.pt",
                    self.provenance.to_anonymous_record(),
                )
                if self.precision == "bf16-mixed":
                    write_json(directory / CANDIDATE_FILE, BFLOAT16)

        self.context.ranks.run_on_rank_zero(write)


def save_frozen_cnn(context: StageContext, name: str) -> None:
    """Save the encoder with its initial weights, as the network `name`."""
    training = NetworkTraining(context, name, "cnn")
    manifest = context.model.manifest
    module = training.build_module(
        lambda loss=None, **options: PhaseCNN(
            manifest.classes, size=manifest.size, target="progress", **options
        )
    )
    # Nothing trains the head, and a random one would make the features depend on the seed.
    for parameter in module.net.head.parameters():
        torch.nn.init.zeros_(parameter)
    training.save(module, lambda: replace(module.spec, frozen=True))
