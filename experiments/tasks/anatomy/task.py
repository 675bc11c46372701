"""The anatomy task: one network for all classes or one for each, then masks of the test images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import UserError, format_truncated_list
from ....core.files import hash_value, write_json
from ....core.manifest import Manifest
from ....core.precision import PrecisionCheck
from ....core.records import Fold
from ....evaluation.boundaries import DEFAULT_NSD_TOLERANCE_PX
from ....evaluation.builtin_metrics import MASK_METRICS
from ....evaluation.results import Results
from ....inference.outputs import write_masks
from ....processing.mask_postprocessing import MaskPostprocessor
from ....processing.mask_results import AnatomyResult
from ....reports.confusion import build_confusion_sections
from ....reports.page import Section
from ....sources.deduplication.provenance import TrainingProvenance
from ....sources.io.name_lookup import find_name_indices, find_unmatched_names
from ....sources.io.surgery_ids import PATTERN_GROUPING_MESSAGE
from ....sources.prepared.images import PreparedImages
from ....sources.prepared.manifests import build_mask_manifest
from ...migrations import omit_implied_values
from ...pipeline.stage import Stage, StageContext
from ...pipeline.task import FoldOutput
from ...tracking.panels import ChartSpec
from ..networks.precision import build_precision_stage, get_precision_key, may_train_in_bfloat16
from ..networks.task import NetworkTask
from .config import AnatomyConfig
from .distillation import DistillationInputs
from .gate_tuning import build_gate_stage
from .postprocessing import build_postprocessing_stage, propose_postprocessing
from .precision import evaluate_reduced_precision
from .results import build_sections, score_folds
from .scoring import COUNTS_DIRECTORY, ScoredClasses, count_result
from .threshold_tuning import build_threshold_stage


class AnatomyTask(NetworkTask[AnatomyConfig]):
    """The segmentation of anatomical structures."""

    config_class = AnatomyConfig
    metrics = MASK_METRICS.metrics
    methods = MASK_METRICS.methods
    public_tables = ("structures", "boundaries", "confusion", "sizes", "thresholds")
    final_fit_needs_validation = False
    data: PreparedImages

    def __init__(self, config: AnatomyConfig, is_evaluation: bool = False) -> None:
        super().__init__(config, is_evaluation)
        self.class_indices = self.data.resolve_class_indices(config.data.classes)
        self.distillation_inputs = None
        if config.seg.teacher:
            self.distillation_inputs = DistillationInputs(
                config, Path(config.seg.teacher), self.data, self.class_indices
            )

    def load_data(self) -> PreparedImages:
        config = self.config.data
        data = PreparedImages(config.root_path, config.size, config.crop, config.reader_options)
        grouping = data.read_log.detection_counts.get("Surgeries", ())
        is_unused = PATTERN_GROUPING_MESSAGE not in grouping and not self.config.seg.unlabelled
        if config.surgery_pattern and is_unused:
            raise UserError(
                f"data.surgery_pattern={config.surgery_pattern} would have no effect, because "
                f"{data.root} states its surgeries. Remove it.",
                key="data.surgery_pattern",
            )
        return data

    @classmethod
    def check_network(cls, config: AnatomyConfig, section_name: str) -> None:
        from .fit import check_segmentation_network

        check_segmentation_network(config)

    def _group_classes(self) -> dict[str, list[int]]:
        """Return the class indices of each network."""
        if self.config.seg.per_class:
            return {f"seg-{index:02}": [index] for index in self.class_indices}
        return {"seg": self.class_indices}

    def list_networks(self) -> dict[str, list[str]]:
        groups = self._group_classes()
        return {name: self.data.get_class_names(indices) for name, indices in groups.items()}

    def _match_classes(self, manifest: Manifest) -> dict[str, int]:
        """Return the model's classes that are scored here, each with its index in the data."""
        indices = find_name_indices(manifest.classes, self.data.dataset.classes)
        pairs = zip(manifest.classes, indices, strict=True)
        return {name: i for name, i in pairs if i is not None and i in self.class_indices}

    def _get_scored_classes(self, manifest: Manifest) -> ScoredClasses:
        areas = dict(zip(manifest.classes, manifest.statistics.alarm_areas or (), strict=True))
        return {name: (index, areas[name]) for name, index in self._match_classes(manifest).items()}

    def validate_fold(self, fold: Fold) -> Iterator[str]:
        for indices in self._group_classes().values():
            yield from self.data.iter_fold_errors(fold, indices)
        if self.config.seg.activation == "softmax":
            yield from self._iter_overlap_errors(fold)

    def _iter_overlap_errors(self, fold: Fold) -> Iterator[str]:
        names = self.data.get_class_names(self.class_indices)
        exclusive = self.data.find_mutually_exclusive_classes(fold.train, self.class_indices)
        for first, second in combinations(range(len(names)), 2):
            if second not in exclusive[first]:
                yield (
                    f"seg.activation=softmax gives each pixel one class, but the masks of "
                    f"{names[first]} and {names[second]} overlap. Use sigmoid, or leave one out "
                    "of data.classes."
                )

    def check_model(self, manifest: Manifest) -> None:
        matched = self._match_classes(manifest)
        if not matched:
            raise UserError(
                f"{self.data.root}: has none of the model's classes "
                f"({format_truncated_list(manifest.classes)}). Use the same names."
            )
        missing = find_unmatched_names(manifest.classes, self.data.dataset.classes)
        unknown = self.data.get_class_names(sorted(set(self.class_indices) - {*matched.values()}))
        if missing and unknown:
            raise UserError(
                f"{self.data.root}: lacks the model's {format_truncated_list(missing)}, and has "
                f"{format_truncated_list(unknown)}, which the model lacks. Rename any that are "
                f"the same structure, or set data.classes=[{','.join(matched)}] to score only "
                "those."
            )

    def check_inputs(self, fold_index: int, fold: Fold) -> TrainingProvenance:
        if self.distillation_inputs:
            self.distillation_inputs.check_fold(fold_index, fold)
        return super().check_inputs(fold_index, fold)

    def get_external_provenance(self, context: StageContext) -> TrainingProvenance:
        if self.distillation_inputs is None:
            return TrainingProvenance()
        return self.distillation_inputs.get_provenance(context.fold_index, context.fold)

    def hash_input_files(self, fold_count: int) -> dict[str, str | None]:
        hashes = super().hash_input_files(fold_count)
        return (
            {**hashes, **self.distillation_inputs.hash_files(fold_count)}
            if self.distillation_inputs
            else hashes
        )

    def list_cache_directories(self, *other_roots: str | None) -> list[Path]:
        return super().list_cache_directories(self.config.seg.unlabelled, *other_roots)

    def build_manifest(self, fold: Fold) -> Manifest:
        manifest = build_mask_manifest(self.data, fold, self.class_indices)
        manifest = replace(manifest, scales=self.config.seg.scales)
        if not self.config.seg.tidy:
            return manifest
        proposed = propose_postprocessing(self.data, fold.train, self.class_indices, manifest)
        return replace(manifest, masks=proposed)

    def _build_training_stage(self, name: str, class_indices: list[int]) -> Stage:
        def run(context: StageContext) -> None:
            from .fit import fit_segmentation

            classes = self.data.get_class_names(class_indices)
            fit_segmentation(context, self.data, self.distillation_inputs, name, classes)

        def compute_key(context: StageContext) -> dict[str, Any]:
            key = self.compute_training_key(context, "seg", context.fold.train)
            if self.distillation_inputs:
                key |= self.distillation_inputs.compute_training_key(
                    context.fold_index, context.fold
                )
            if self.config.seg.presence:  # the data's hash covers only the absent classes
                samples = self.data.get_samples(context.fold.train)
                key["visible"] = hash_value([cached.sample.visible for cached in samples])
            return key | {"classes": class_indices}

        return Stage(name, run, role="train", is_distributed=True, compute_key=compute_key)

    def _check_precision(self, context: StageContext, precision: str) -> PrecisionCheck:
        model = context.model.update_manifest(masks=MaskPostprocessor())
        return evaluate_reduced_precision(
            self.data.dataset, context.fold.val_or_train, model, precision, context.ranks
        )

    def _compute_test_key(self, context: StageContext) -> dict[str, Any]:
        manifest = context.model.manifest
        key = {
            "model": context.network_ids,
            "classes": self._get_scored_classes(manifest),
            "score_at": self.config.seg.score_at,
            "cases": context.hash_surgeries(context.fold.test),
        } | omit_implied_values({"seg.nsd_tolerance_px": self.config.seg.nsd_tolerance_px})
        return (
            key | get_precision_key(manifest.precision) | manifest.get_image_processing_settings()
        )

    def _predict_test_shard(self, context: StageContext) -> None:
        """Write the masks and the counts of those of this rank's images that lack them."""
        from .predict import predict_images

        data, scored = self.data, self._get_scored_classes(context.model.manifest)
        samples = data.get_samples(context.fold.test)
        count_paths = {
            samples[index].sample.name: context.directory / COUNTS_DIRECTORY / f"{index:07}.json"
            for index in context.ranks.get_shard(range(len(samples)))
        }
        missing = {
            name: cached
            for cached in samples
            if (name := cached.sample.name) in count_paths and not count_paths[name].exists()
        }

        def write_result(name: str, result: AnatomyResult, labels: np.ndarray) -> None:
            sample = missing[name].sample
            arguments = (data.dataset, sample, labels, scored, data.size)
            counts = count_result(result, *arguments, self.config.seg.nsd_tolerance_px)
            write_masks(context.directory / "predictions", name, result)
            write_json(count_paths[name], [asdict(row) for row in counts])

        score_at = self.config.seg.score_at
        predict_images(context, data, list(missing.values()), score_at, write_result, "test")

    def build_stages(self) -> list[Stage]:
        seg = self.config.seg
        training_stages = [
            self._build_training_stage(*group) for group in self._group_classes().items()
        ]
        stages = list(training_stages)
        if may_train_in_bfloat16(self.config, seg):
            stages.append(build_precision_stage(training_stages, self._check_precision))
        if seg.presence:
            stages.append(build_gate_stage(self.data, seg.presence_threshold, training_stages))
        if seg.tidy and seg.validate_postprocessing:
            stages.append(
                build_postprocessing_stage(
                    self.data, self.class_indices, training_stages, [*stages]
                )
            )
        if (rate := seg.false_alarm_rate) is not None:
            get_classes = self._get_scored_classes
            stages.append(
                build_threshold_stage(self.data, get_classes, rate, training_stages, [*stages])
            )
        test = Stage(
            "test",
            lambda context: context.ranks.run_on_all_ranks(
                partial(self._predict_test_shard, context)
            ),
            dependencies=stages,
            role="test",
            is_distributed=True,
            compute_key=self._compute_test_key,
        )
        return [*stages, test]

    def compute_results(self, outputs: Sequence[FoldOutput]) -> Results:
        return score_folds(outputs, list(self._match_classes(outputs[0].manifest)))

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        height, width = self.config.data.size
        size = (
            "their native size" if self.config.seg.score_at == "native" else f"{width} x {height}"
        )
        tolerance_px = self.config.seg.nsd_tolerance_px
        is_default = tolerance_px == DEFAULT_NSD_TOLERANCE_PX
        return (
            f"Masks are scored at {size}, image by image, over the images in which the structure "
            "is present and the pixels whose state is known. Means over structures weigh each "
            f"alike.{'' if is_default else f' The tolerance of the NSD is {tolerance_px:g} px.'}"
        )

    def build_report_sections(
        self, results: Results, outputs: Sequence[FoldOutput]
    ) -> list[Section]:
        classes = self._match_classes(outputs[0].manifest)
        return build_sections(self.config.report, self.data, results, outputs, classes)

    def build_seed_sections(self, results_by_seed: Mapping[int, Results]) -> list[Section]:
        return build_confusion_sections(list(results_by_seed.values()), "pixels")

    def build_charts(self, results: Results) -> list[ChartSpec]:
        rows, title = results.tables.get("thresholds", []), "IoU against the false alarm rate"
        return [ChartSpec("operating_points", title, rows, "false_alarm_rate", "iou", "structure")]
