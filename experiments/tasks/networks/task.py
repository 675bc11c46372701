"""The base of the tasks that train built-in networks."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ....core.errors import UserError, format_truncated_list
from ....core.files import hash_file
from ....core.manifest import RUN_FILE, read_versioned_json
from ....core.records import Fold
from ....inference.loading import is_checkpoint, load_saved_model, resolve_model_path
from ....sources.cache.layout import resolve_cache_directory
from ....sources.deduplication.provenance import TrainingProvenance
from ....sources.prepared.leakage import check_weights_leakage
from ...config.fields import iter_settings
from ...config.serialization import select_result_settings
from ...migrations import omit_implied_values
from ...pipeline.stage import StageContext
from ...pipeline.task import Task
from .config import ImageTrainingConfig, NetworkTaskConfig
from .initial_model import find_source_network, resolve_encoder_norm
from .precision import resolve_training_precision
from .pretraining import list_pretraining_caveats

_FINETUNING_KEYS = ("layer_decay", "frozen_stages", "lora_rank")


class NetworkTask[ConfigT: NetworkTaskConfig](Task[ConfigT]):
    """A task whose networks take `model.weights` and `model.init_from`."""

    evaluates_ensembles = True

    def list_networks(self) -> dict[str, list[str]]:
        """List each network that a fold trains, with the structures that it segments, if any."""
        raise NotImplementedError

    @classmethod
    def check_settings(cls, config: NetworkTaskConfig) -> None:
        weights = config.model.weights
        if weights and not Path(weights).is_file():
            raise UserError(
                f"model.weights: there is no file {weights}. Check the path.", key="model.weights"
            )
        if config.list_active_sections():
            from .checks import check_sections  # imports Lightning, which baselines do without

            check_sections(config, cls.check_network)

    @classmethod
    def check_network(cls, config: Any, section_name: str) -> None:
        """Build the network and the loss of a section of `config` once, with small inputs."""
        raise NotImplementedError

    @classmethod
    def describe_precision(cls, config: NetworkTaskConfig, device: str) -> str | None:
        names = config.list_active_sections()
        descriptions = [
            f"{resolve_training_precision(config, name, device)} to train {name}"
            for name in names
            if f"{name}.lr" not in config.get_unused_keys()
        ]
        return ", ".join(descriptions) if names else None

    def compute_training_key(
        self, context: StageContext, section_name: str, train: Iterable[str]
    ) -> dict[str, Any]:
        """Return all that decides the fit of a section on the surgeries `train`."""
        config, section = self.config, getattr(self.config, section_name)
        trainer = config.trainer.merge_overrides(section.trainer)
        settings = iter_settings(
            section.model_copy(update={"trainer": trainer}), f"{section_name}."
        )
        values = select_result_settings(s for s in settings if s.flags.affects_training)
        initial_model = context.initial_model
        key = {
            "settings": {k.partition(".")[2]: v for k, v in omit_implied_values(values).items()},
            "seed": context.config.seed,
            "train": context.hash_surgeries(train),
            "val": context.hash_surgeries(context.fold.val),
            "start": initial_model and initial_model.hash_weight_files(),
        }
        sections = [section_name, "callbacks"]
        if isinstance(section, ImageTrainingConfig):
            sections.append("model")
            key |= {
                "encoder": config.model.encoder,
                "size": config.data.size,
                "norm": resolve_encoder_norm(config, initial_model),
                "pretrained": config.model.pretrained,
                "weights": config.model.weights and hash_file(Path(config.model.weights)),
            } | omit_implied_values(
                {f"model.{n}": getattr(config.model, n) for n in _FINETUNING_KEYS}
            )
            if key["norm"] == "batch" and config.model.gradient_checkpointing:
                key["gradient_checkpointing"] = True  # it updates the running statistics twice
        sources = context.source_hashes.items()
        code = {name: value for name, value in sources if name.split(".")[0] in (*sections, "task")}
        optional = {"callbacks": config.callbacks, "code": code}
        return key | {name: value for name, value in optional.items() if value}

    def find_initial_models(self, folds: Sequence[Fold]) -> dict[int, Path]:
        config = self.config
        if not config.model.init_from:
            return {}
        source = Path(config.model.init_from)
        if config.run.dir and source.resolve() == Path(config.run.dir).resolve():
            raise UserError(
                f"run.dir: {source} is model.init_from, whose weights this run would replace. "
                "Choose another run.dir.",
                key="run.dir",
            )
        state = {} if is_checkpoint(source) else read_versioned_json(source / RUN_FILE)
        paths = {
            index: resolve_model_path(source, index if index in state.get("folds", ()) else None)
            for index in range(len(folds))
        }
        networks = self.list_networks()
        for path in dict.fromkeys(paths.values()):
            manifest = load_saved_model(path).manifest
            if manifest.task != config.get_model_type():
                raise UserError(
                    f"model.init_from: {source} is a model of another task, {manifest.task}.",
                    key="model.init_from",
                )
            if not any(find_source_network(manifest, *network) for network in networks.items()):
                raise UserError(
                    f"model.init_from: no network of {source} "
                    f"({format_truncated_list(manifest.networks) or 'none'}) can start one of this "
                    f"run's ({format_truncated_list(networks) or 'none'}). Choose another.",
                    key="model.init_from",
                )
        return paths

    def check_inputs(self, fold_index: int, fold: Fold) -> TrainingProvenance:
        weights, overrides = self.config.model.weights, self.config.data.duplicate_overrides
        if not weights:
            return TrainingProvenance()
        return check_weights_leakage(Path(weights), self.data, fold, overrides)

    def list_caveats(self) -> list[str]:
        model = self.config.model
        source = f"{model.encoder} {Path(model.weights or '').name}"
        return list_pretraining_caveats(source, self.data.read_log.summarize_by_topic()["Format"])

    def hash_input_files(self, fold_count: int) -> dict[str, str | None]:
        weights = self.config.model.weights
        return {"model.weights": weights and hash_file(Path(weights)), "data.label_only": None}

    def list_cache_directories(self, *other_roots: str | None) -> list[Path]:
        data = self.config.data
        roots = filter(None, (data.root, data.label_only, *other_roots))
        return [resolve_cache_directory(data.cache, Path(root)) for root in roots]
