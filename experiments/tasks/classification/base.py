"""The stages that learn frame labels, for classification and as the input of anticipation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ....core.errors import UserError, format_truncated_list
from ....core.manifest import Manifest
from ....core.network_specs import CLASSIFIER_NETWORK_NAME, PROBE_NETWORK_NAME
from ....core.progress import Progress
from ....core.records import Fold
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import Stage, StageContext
from ..networks.feature_stages import FeatureScorer, FeatureStageBuilder, build_test_feature_stage
from ..networks.features import (
    assign_cnn_subset,
    get_stage_directory,
    list_extractor_surgeries,
    load_input_rows,
)
from ..networks.precision import may_train_in_bfloat16
from ..networks.task import NetworkTask
from .config import LabelTaskConfig

SurgeryWriter = Callable[[str, np.ndarray], None]
"""Predicts a surgery from its name and its input rows, and writes the files."""


class LabelTask[ConfigT: LabelTaskConfig](NetworkTask[ConfigT]):
    """A task whose CNN and probe learn the binary `frame_labels` of its data."""

    data: PreparedSurgeries

    @classmethod
    def check_network(cls, config: Any, section_name: str) -> None:
        from ..networks.checks import check_frame_encoder

        check_frame_encoder(config)

    def list_networks(self) -> dict[str, list[str]]:
        return {CLASSIFIER_NETWORK_NAME: []} if self.data.has_video else {}

    @property
    def trains_cnn(self) -> bool:
        return self.data.has_video and not self.config.model.is_frozen

    @cached_property
    def _extractor_surgeries(self) -> set[str]:
        return list_extractor_surgeries(self.data, self.config.data.duplicate_overrides)

    def select_cross_fitting_fold(self, fold: Fold) -> Fold:
        """Return the view of `fold` for a fit that holds out each surgery in turn.

        It includes the validation surgeries, unless the split defines them. `train_cnn` is the
        surgeries on which the features are overfitted.
        """
        split = self.config.split
        is_official = self.data.select_official_folds(split.folds) and not split.train_on_all
        if not (split.is_explicit or is_official):
            fold = replace(fold, val_borrowed=True)
        return fold if self.trains_cnn else assign_cnn_subset(fold, self._extractor_surgeries)

    def build_cnn_stage(self, uses_half: bool) -> Stage:
        """Build the stage that fine-tunes the CNN, or saves a frozen one."""
        trains_cnn = self.trains_cnn

        def run(context: StageContext) -> None:
            from ..networks.training import save_frozen_cnn  # imports Lightning
            from .fit import fit_classifier

            if trains_cnn:
                fit_classifier(context, self.data)
            else:
                save_frozen_cnn(context, CLASSIFIER_NETWORK_NAME)

        return Stage(
            CLASSIFIER_NETWORK_NAME,
            run,
            role="train",
            is_distributed=True,
            select_fold=None if uses_half else lambda fold: assign_cnn_subset(fold, fold.train),
            reserves_training_subset=uses_half and trains_cnn,
            compute_key=lambda context: self.compute_training_key(
                context, "cnn", context.fold.train_cnn
            ),
        )

    def create_feature_scorer(self, context: StageContext) -> FeatureScorer:
        raise NotImplementedError

    def create_feature_stage_builder(self, cnn: Stage) -> FeatureStageBuilder:
        may_reduce = may_train_in_bfloat16(self.config, self.config.cnn)
        return FeatureStageBuilder(
            self.data, cnn, self.create_feature_scorer if may_reduce else None
        )

    def build_probe_stage(self, features: Stage | None) -> Stage:
        def run(context: StageContext) -> None:
            from .fit import fit_label_probe

            fit_label_probe(context, self.data, get_stage_directory(context, features))

        def compute_key(context: StageContext) -> dict[str, Any]:
            return {
                "fold": [context.fold.original_train, context.fold.train_cnn],
                "cases": context.hash_surgeries(context.fold.train_and_val),
                "features": features and context.outputs[features].name,
            }

        return Stage(
            PROBE_NETWORK_NAME,
            run,
            dependencies=[features] if features else [],
            role="train",
            is_distributed=True,
            condition=features and features.condition,
            select_fold=self.select_cross_fitting_fold,
            compute_key=compute_key,
        )

    def build_test_stages(
        self, training: Sequence[Stage], create_writer: Callable[[StageContext], SurgeryWriter]
    ) -> list[Stage]:
        """Build the extraction of the test features, if there is video, and the test."""
        features = build_test_feature_stage(self.data, training)

        def predict_shard(context: StageContext) -> None:
            names, write = context.ranks.get_shard(context.fold.test), create_writer(context)
            directory = get_stage_directory(context, features)
            classes = context.model.manifest.classes
            with Progress(context.format_title("test"), len(names), "surgeries") as progress:
                for name in progress.track_items(names):
                    write(name, load_input_rows(self.data, directory, name, classes))

        def compute_key(context: StageContext) -> dict[str, Any]:
            return {
                "model": context.network_ids,
                "manifest": context.model.manifest.compute_hash(),
                "cases": context.hash_surgeries(context.fold.test),
            }

        earlier = [features] if features else []
        test = Stage(
            "test",
            lambda context: context.ranks.run_on_all_ranks(lambda: predict_shard(context)),
            dependencies=[*training, *earlier],
            role="test",
            is_distributed=True,
            compute_key=compute_key,
        )
        return [*earlier, test]

    def iter_label_errors(self, fold: Fold) -> Iterator[str]:
        """Yield an error if a subset that a fit needs has no positive label."""
        subsets = {"training": fold.train} | ({"validation": fold.val} if self.trains_cnn else {})
        for subset, names in subsets.items():
            if names and not any((self.data.get_row_labels(name) == 1).any() for name in names):
                yield (
                    f"The {subset} surgeries ({format_truncated_list(names)}) have no positive "
                    "label. Change the split, with split.seed or split.file."
                )

    def check_model(self, manifest: Manifest) -> None:
        expected = (manifest.statistics.tools or [], manifest.statistics.feature_width)
        if expected != (actual := (self.data.tools, self.data.feature_width)):
            template = "the input tools {} and feature_width={}"
            raise UserError(
                f"Input mismatch: the model expects {template.format(*expected)}, but "
                f"data.root={self.data.root} has {template.format(*actual)}."
            )
