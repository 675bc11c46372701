"""The stages of duration and phase: CNN, features, probe, temporal networks, and the test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ....core.network_specs import PROBE_NETWORK_NAME
from ....core.records import Fold
from ....estimators.base import CNN_NETWORK, EstimatorNetworkSpec
from ....estimators.phase import PHASE_NETWORK
from ....sources.prepared.presence import build_tool_labels
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import Stage, StageContext
from ..networks.feature_stages import FeatureStageBuilder, build_test_feature_stage
from ..networks.features import assign_cnn_subset, get_stage_directory, list_extractor_surgeries
from ..networks.precision import (
    may_train_in_bfloat16,
)
from .auxiliary_data import AuxiliaryData
from .config import DurationConfig
from .precision import create_feature_scorer
from .predict import predict_shard


@dataclass(frozen=True)
class StageBuilder:
    """The builder of the stages of `methods`, whose temporal networks are `networks`."""

    config: DurationConfig
    data: PreparedSurgeries
    auxiliary: AuxiliaryData
    methods: Sequence[str]
    networks: Sequence[EstimatorNetworkSpec]
    cnn_target: str
    compute_training_key: Callable[[StageContext, str, Sequence[str]], dict[str, Any]]

    @cached_property
    def _extractor_training_names(self) -> set[str]:
        return list_extractor_surgeries(self.data, self.config.data.duplicate_overrides)

    @cached_property
    def _cnn_data(self) -> PreparedSurgeries:
        """The data with tool labels, if the CNN learns them. Other stages must not hash those."""
        if not self.config.cnn.tool_weight:
            return self.data
        return self.data.add_labels(build_tool_labels(self.data))

    def _uses_cross_fitting(self, network: EstimatorNetworkSpec) -> bool:
        return network != CNN_NETWORK and self.config.get_temporal_section(network).in_turn

    def trains_on_validation(self, network: EstimatorNetworkSpec) -> bool:
        """Return whether an ensemble cross-fits on validation surgeries that no user set aside."""
        return (
            self._uses_cross_fitting(network)
            and self.config.get_temporal_section(network).members > 1
            and not (self.config.split.is_explicit or self.config.is_end_to_end)
        )

    def select_fold(self, network: EstimatorNetworkSpec, fold: Fold) -> Fold:
        """Return `fold` with `train_cnn` as the surgeries on which the inputs are overfitted."""
        if self.trains_on_validation(network):
            fold = replace(fold, val_borrowed=True)
        trains_cnn = self.data.has_video and self.cnn_target != "none"
        if self.data.has_features or (self._uses_cross_fitting(network) and not trains_cnn):
            return assign_cnn_subset(fold, self._extractor_training_names)
        if self.data.has_video and self.config.cnn.train_on == "all":
            return replace(fold, train_cnn=fold.train, train_rest=())
        return fold

    def _build_cnn_stage(self) -> Stage:
        is_frozen = self.cnn_target == "none"

        def run(context: StageContext) -> None:
            from ..networks.training import save_frozen_cnn  # Lightning, which baselines omit
            from .fit import fit_cnn

            if is_frozen:
                save_frozen_cnn(context, CNN_NETWORK.name)
            else:
                fit_cnn(context, self._cnn_data, self.cnn_target)

        def compute_key(context: StageContext) -> dict[str, Any]:
            train = context.fold.train_cnn or context.fold.train
            key = self.compute_training_key(context, CNN_NETWORK.config_section, train)
            key["settings"].pop("frozen_below", None)  # it acts only through the target
            if tools := self._cnn_data.frame_labels:
                key["tools"] = tools.compute_hash([*train, *context.fold.val])
            return key | {"classes": context.model.manifest.classes, "target": self.cnn_target}

        uses_half = self.config.cnn.train_on == "half" and bool(self.networks)
        return Stage(
            CNN_NETWORK.name,
            run,
            role="train",
            is_distributed=True,
            select_fold=partial(self.select_fold, CNN_NETWORK),
            reserves_training_subset=uses_half and not is_frozen,
            compute_key=compute_key,
        )

    def _build_probe_stage(self, features: Stage | None) -> Stage:
        def run(context: StageContext) -> None:
            from .fit import fit_phase_probe

            fit_phase_probe(context, self.data, get_stage_directory(context, features))

        def compute_key(context: StageContext) -> dict[str, Any]:
            return {
                "fold": [context.fold.original_train, context.fold.train_cnn],
                "cases": context.hash_surgeries(context.fold.train_and_val),
                "classes": context.model.manifest.classes,
                "features": features and context.outputs[features].name,
            }

        return Stage(
            PROBE_NETWORK_NAME,
            run,
            is_distributed=True,
            dependencies=[features] if features else [],
            role="train",
            condition=features and features.condition,
            select_fold=partial(self.select_fold, PHASE_NETWORK),
            compute_key=compute_key,
        )

    def _build_temporal_stage(self, network: EstimatorNetworkSpec, inputs: Stage | None) -> Stage:
        """Build the stage of `network`, which reads the rows of `inputs`, or else the data's."""

        def run(context: StageContext) -> None:
            from .fit import fit_temporal

            reads_probe = inputs is not None and inputs.name == PROBE_NETWORK_NAME
            directory = get_stage_directory(context, inputs)
            fit_temporal(context, self.data, network, directory, reads_probe, self.auxiliary)

        def compute_key(context: StageContext) -> dict[str, Any]:
            fold = context.fold
            key = self.compute_training_key(context, network.config_section, fold.train) | {
                "classes": context.model.manifest.classes,
                "inputs": self.data.input_type,
                "features": inputs and context.outputs[inputs].name,
                "train_cnn": fold.train_cnn,
                "val_borrowed": fold.val_borrowed,
            }
            if network.uses_covariates:
                key |= self.auxiliary.hash_covariates(fold.train_and_val)
            return key | (self.auxiliary.hash_label_only() if network.uses_label_only_data else {})

        return Stage(
            network.name,
            run,
            dependencies=[inputs] if inputs else [],
            role="train",
            is_distributed=True,
            condition=inputs and inputs.condition,
            select_fold=partial(self.select_fold, network),
            compute_key=compute_key,
        )

    def _build_sequence_stages(self, features: Stage | None) -> list[Stage]:
        """Build the probe, if `phase` has one, and the temporal networks."""
        max_width, probe = self.config.phase.probe_above, None
        if PHASE_NETWORK in self.networks and max_width is not None:
            width = self.data.feature_width
            probe = (
                self._build_probe_stage(features) if width is None or width > max_width else None
            )
        temporal = [
            self._build_temporal_stage(network, probe or features)
            if network == PHASE_NETWORK
            else self._build_temporal_stage(network, features)
            for network in self.networks
        ]
        return [probe, *temporal] if probe else temporal

    def _build_end_to_end_stage(self) -> Stage:
        (network,) = self.networks

        def run(context: StageContext) -> None:
            from .fit import fit_end_to_end

            fit_end_to_end(context, self.data, network)

        def compute_key(context: StageContext) -> dict[str, Any]:
            sections = (CNN_NETWORK.config_section, network.config_section)
            key = {s: self.compute_training_key(context, s, context.fold.train) for s in sections}
            return key | {"classes": context.model.manifest.classes}

        return Stage(
            network.name,
            run,
            role="train",
            is_distributed=True,
            select_fold=lambda fold: assign_cnn_subset(fold, fold.train),
            compute_key=compute_key,
        )

    def _create_feature_stage_builder(self, cnn: Stage) -> FeatureStageBuilder:
        may_reduce = may_train_in_bfloat16(self.config, self.config.cnn)
        create_scorer = partial(create_feature_scorer, self.data, self.auxiliary.covariates.values)
        return FeatureStageBuilder(self.data, cnn, create_scorer if may_reduce else None)

    def _build_test_stages(self, training: Sequence[Stage]) -> list[Stage]:
        features = build_test_feature_stage(self.data, training)

        def list_methods(context: StageContext) -> list[str]:
            return [name for name in self.methods if name in context.model.manifest.methods]

        def run(context: StageContext) -> None:
            covariates, directory = (
                self.auxiliary.covariates,
                get_stage_directory(context, features),
            )
            methods = list_methods(context)
            context.ranks.run_on_all_ranks(
                lambda: predict_shard(context, self.data, covariates.values, methods, directory)
            )

        def compute_key(context: StageContext) -> dict[str, Any]:
            return {
                "model": context.network_ids,
                "manifest": context.model.manifest.compute_hash(),
                "cases": context.hash_surgeries(context.fold.test),
                "methods": list_methods(context),
            } | self.auxiliary.hash_covariates(context.fold.test)

        earlier = [features] if features else []
        dependencies = [*training, *earlier]
        test = Stage("test", run, {}, dependencies, "test", True, compute_key=compute_key)
        return [*earlier, test]

    def build_stages(self) -> list[Stage]:
        if self.config.is_end_to_end:
            fit = self._build_end_to_end_stage()
            training = [fit, *self._create_feature_stage_builder(fit).build_check_stages()]
        elif self.data.has_video:
            training = [cnn := self._build_cnn_stage()]
            if self.networks:
                builder = self._create_feature_stage_builder(cnn)
                training += builder.build_fit_stages(self._build_sequence_stages)
        else:
            training = self._build_sequence_stages(None)
        return training + self._build_test_stages(training)
