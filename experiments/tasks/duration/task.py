"""The tasks of remaining duration and phase, which share their methods and their models."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....core.errors import UserError, format_truncated_list
from ....core.manifest import Manifest
from ....core.records import Fold
from ....estimators.base import CNN_NETWORK
from ....estimators.forecast import FORECAST_NETWORK
from ....estimators.registry import ESTIMATORS, get_temporal_networks, requires_training
from ....evaluation.builtin_metrics import DURATION_METRICS, PHASE_METRICS
from ....evaluation.metric_specs import MetricCatalog
from ....evaluation.results import Results
from ....reports.page import Section
from ....sources.deduplication.provenance import TrainingProvenance
from ....sources.io.name_lookup import find_unmatched_names
from ....sources.prepared.manifests import build_surgery_manifest
from ....sources.prepared.presence import require_tools
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import Stage, StageContext
from ...pipeline.task import FoldOutput
from ...tracking.panels import ChartSpec
from ..networks.task import NetworkTask
from ..networks.threads import SMALL_NETWORK_BYTES, is_long_fit
from .auxiliary_data import AuxiliaryData
from .config import DurationConfig, PhaseConfig
from .results import (
    DurationResults,
    build_charts,
    build_duration_plots,
    build_phase_plots,
    build_sections,
    describe_timing,
    score_folds,
)
from .stages import StageBuilder

_ALL_METRICS = DURATION_METRICS | PHASE_METRICS


class DurationTask(NetworkTask[DurationConfig]):
    """Remaining duration, and the phase from any method that gives it."""

    config_class = DurationConfig
    metrics = _ALL_METRICS.metrics
    methods = _ALL_METRICS.methods
    public_tables = (
        *("mae", "timing", "reliability", "intervals", "coverage", "facts", "calibration"),
        *("phase_scores", "segment_scores", "phases", "confusion"),
    )
    data: PreparedSurgeries

    def __init__(self, config: DurationConfig, is_evaluation: bool = False) -> None:
        super().__init__(config, is_evaluation)
        self.auxiliary = AuxiliaryData(config, self.data)
        requested = config.methods + self.auxiliary.methods
        self.networks = get_temporal_networks(requested)
        self.method_names = self._select_usable_methods(requested)
        self.data.check_has_times()
        if any(ESTIMATORS[name].network != CNN_NETWORK for name in self.method_names):
            self.data.check_frames_are_dense("phase-cnn")
        self.builder = StageBuilder(
            config,
            self.data,
            self.auxiliary,
            self.method_names,
            self.networks,
            self._resolve_cnn_target(),
            self.compute_training_key,
        )

    def load_data(self) -> PreparedSurgeries:
        data = self.config.data
        is_unread = data.inputs in ("video", "features") and not requires_training(
            self.config.methods
        )
        inputs = "phases" if is_unread else data.inputs
        learns_tools = self.config.has_cnn and self.config.cnn.tool_weight > 0
        surgeries = PreparedSurgeries(
            data.root_path, inputs, data.size, data.crop, data.reader_options, learns_tools
        )
        if learns_tools:
            require_tools(surgeries)
        return surgeries

    @classmethod
    def check_network(cls, config: DurationConfig, section_name: str) -> None:
        from .fit import check_network

        check_network(config, section_name)

    def _has_too_few_to_finetune(self) -> bool:
        cnn = self.config.cnn
        return (
            self.data.has_video
            and cnn.target == "auto"
            and not cnn.tool_weight
            and len(self.data.dataset.surgeries) < cnn.frozen_below
            and CNN_NETWORK.name not in self.method_names
        )

    def _resolve_cnn_target(self) -> str:
        if self.config.has_frozen_cnn or self._has_too_few_to_finetune():
            return "none"
        default = "phase" if self.data.dataset.phases else "progress"
        return default if self.config.cnn.target == "auto" else self.config.cnn.target

    def _select_usable_methods(self, requested: Sequence[str]) -> list[str]:
        """Omit the CNN if features replace it, and without labels the baselines that read them."""
        data = self.data
        methods = [method for name, method in ESTIMATORS.items() if name in requested]
        methods = [m for m in methods if not (data.has_features and m.network == CNN_NETWORK)]
        if data.dataset.phases:
            return [method.name for method in methods]
        learns_phases = self.config.cnn.target == "phase" or any(
            method.is_phase_recognizer() for method in methods
        )
        reads_phases = self.networks and not (data.has_video or data.has_features)
        if (learns_phases and not self.is_evaluation) or reads_phases:
            raise UserError(f"{data.root}: has no phase labels, which this recipe needs. Use rsd.")
        return [m.name for m in methods if m.network or not m.requires_phase_labels]

    def list_networks(self) -> dict[str, list[str]]:
        networks = [CNN_NETWORK, *self.networks] if self.data.has_video else self.networks
        return {network.name: [] for network in networks}

    def has_single_core_fits(self) -> bool:
        config, width = self.config, self.data.feature_width or 0
        sections = [config.get_temporal_section(network) for network in self.networks]
        trainers = [config.trainer.merge_overrides(section.trainer) for section in sections]
        is_long = any(map(is_long_fit, trainers))
        # The size of float32 LSTMs. The phase network reads its probe instead of the features.
        sizes = (
            16 * s.members * s.layers * s.hidden * (s.hidden + (0 if s is config.phase else width))
            for s in sections
        )
        return is_long and not self.data.has_video and max(sizes) < SMALL_NETWORK_BYTES

    def build_stages(self) -> list[Stage]:
        return self.builder.build_stages()

    def _build_data_manifest(self, fold: Fold) -> Manifest:
        classes = self.data.get_phase_names(fold)
        return build_surgery_manifest(self.data, fold, classes, self.config.forecast.horizon_s)

    def build_manifest(self, fold: Fold) -> Manifest:
        manifest = self._build_data_manifest(fold)
        forecast_fold = self.builder.select_fold(FORECAST_NETWORK, fold)
        statistics = self.auxiliary.add_statistics(manifest.statistics, forecast_fold)
        return replace(manifest, methods=self.method_names, statistics=statistics)

    def validate_fold(self, fold: Fold) -> Iterator[str]:
        self.auxiliary.fit_covariates(self.builder.select_fold(FORECAST_NETWORK, fold))  # may raise
        return self.data.iter_fold_errors(fold)

    def check_model(self, manifest: Manifest) -> None:
        data, statistics = self.data, manifest.statistics
        expected = (manifest.inputs, statistics.tools or [], statistics.feature_width)
        if expected != (actual := (data.input_type, data.tools, data.feature_width)):
            template = "inputs={!r} with tools={} and feature_width={}"
            raise UserError(
                f"Input mismatch: the model expects {template.format(*expected)}, but "
                f"data.root={data.root} has {template.format(*actual)}."
            )
        self.auxiliary.covariates.check_numeric_values(statistics.facts or [])
        unknown = find_unmatched_names(data.dataset.phases, manifest.classes)
        missing = find_unmatched_names(manifest.classes, data.dataset.phases)
        if unknown and missing:
            raise UserError(
                f"{data.root}: lacks the model's phases {format_truncated_list(missing)}, and has "
                f"{format_truncated_list(unknown)}, which the model lacks. Rename any that are "
                "the same phase, and remove the rows of the rest."
            )

    def get_external_provenance(self, context: StageContext) -> TrainingProvenance:
        label_only = self.auxiliary.label_only
        summaries = label_only.surgery_summaries.values() if label_only else ()
        return TrainingProvenance(tuple(summary.surgery_fingerprint for summary in summaries))

    def get_derived_settings(self, folds: Sequence[Fold]) -> dict[str, Any]:
        """Return the horizon, if all `folds` have the same, and a hash of the covariates."""
        manifests = [self._build_data_manifest(fold) for fold in folds if fold.train]
        horizons_s = {manifest.statistics.horizon_s for manifest in manifests}
        horizon = {"forecast.horizon_s": horizons_s.pop()} if len(horizons_s) == 1 else {}
        return horizon | self.auxiliary.hash_covariates(self.data.surgery_summaries)

    def hash_input_files(self, fold_count: int) -> dict[str, str | None]:
        return super().hash_input_files(fold_count) | self.auxiliary.hash_label_only()

    def get_metric_catalog(self) -> MetricCatalog:
        return _ALL_METRICS

    def compute_results(self, outputs: Sequence[FoldOutput]) -> Results:
        return score_folds(self.data.dataset, outputs, self.data.input_type)

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        manifest = outputs[0].manifest
        methods = [ESTIMATORS[name] for name in self.method_names if name in manifest.methods]
        has_durations = any(method.predicts_duration for method in methods)
        notes = [describe_timing(manifest.non_causal_networks, has_durations)]
        notes += self.auxiliary.iter_protocol_notes(outputs)
        if self._has_too_few_to_finetune():
            notes.append(
                "The encoder stayed frozen, as there are fewer surgeries than cnn.frozen_below."
            )
        if CNN_NETWORK.name in set(self.config.methods) - set(self.method_names):
            notes.append(f"{CNN_NETWORK.name} is left out, as the features stand in its place.")
        notes += [
            f"The ensemble of {network.name} networks holds out validation surgeries in turn, "
            "like the rest."
            for network in get_temporal_networks(self.config.methods)
            if self.builder.trains_on_validation(network)
        ]
        return " ".join(notes)

    def build_report_sections(
        self, results: Results, outputs: Sequence[FoldOutput]
    ) -> list[Section]:
        assert isinstance(results, DurationResults)
        return build_sections(results, self.data.dataset)

    def build_seed_sections(self, results_by_seed: Mapping[int, Any]) -> list[Section]:
        return build_duration_plots(results_by_seed) + build_phase_plots(results_by_seed)

    def build_charts(self, results: Results) -> list[ChartSpec]:
        return build_charts(results.tables)


class PhaseTask(DurationTask):
    """Phase recognition. Its models are those of `DurationTask`, so their runs compare."""

    config_class = PhaseConfig
    metrics = PHASE_METRICS.metrics
    methods = PHASE_METRICS.methods
