"""The task of anticipating tools and phases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import UserError, format_truncated_list
from ....core.files import read_json, write_csv, write_file_atomically, write_json
from ....core.manifest import ANTICIPATION_MODEL, Manifest, SavedModel
from ....core.network_specs import ANTICIPATION_NETWORK_NAME, PROBE_NETWORK_NAME, AnticipationSpec
from ....core.records import Fold
from ....evaluation.anticipation import (
    EventPrediction,
    add_anticipation_scores,
    add_prediction_quantiles,
    compute_mean_weighted_mae,
)
from ....evaluation.builtin_metrics import build_anticipation_metrics
from ....evaluation.event_histograms import (
    MEAN_HISTOGRAM,
    ORACLE_HISTOGRAM,
    fit_present_ranges,
    predict_from_ranges,
)
from ....evaluation.metric_specs import MetricCatalog
from ....evaluation.results import Results
from ....inference.frame_labels import AnticipationPredictor
from ....processing.anticipation import compute_time_to_event_s
from ....processing.timelines import UNLABELLED
from ....reports.anticipation import build_anticipation_sections
from ....reports.page import Section
from ....sources.io.name_lookup import find_unmatched_names
from ....sources.prepared.manifests import build_surgery_manifest
from ....sources.prepared.presence import build_presence_labels, select_events
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import Stage, StageContext
from ...pipeline.task import FoldOutput
from ...tracking.panels import ChartSpec
from ..classification.base import LabelTask, SurgeryWriter
from ..networks.feature_stages import FeatureScorer
from ..networks.features import get_stage_directory
from ..networks.threads import is_long_fit
from .config import AnticipationConfig, AnticipationNetworkConfig, get_anticipation_spec

HISTOGRAM_FILE = "histograms.json"
MAX_SINGLE_CORE_HIDDEN = 64
_DEFAULT_METRICS = build_anticipation_metrics(AnticipationNetworkConfig().horizons_min)


def _add_histograms(model: SavedModel, directory: Path) -> SavedModel:
    histograms = read_json(directory / HISTOGRAM_FILE)
    statistics = replace(model.manifest.statistics, event_histograms=histograms)
    return model.update_manifest(statistics=statistics)


def _stack_minutes(columns: dict[str, np.ndarray], spec: AnticipationSpec) -> np.ndarray:
    return np.stack(list(columns.values()), 1).reshape(-1, len(spec.events), len(spec.horizons_min))


class AnticipationTask(LabelTask[AnticipationConfig]):
    """The time until each tool is next present, and until each phase next starts."""

    config_class = AnticipationConfig
    metrics = _DEFAULT_METRICS.metrics
    methods = _DEFAULT_METRICS.methods
    public_tables = ("anticipation", "events")

    def load_data(self) -> PreparedSurgeries:
        config = self.config.data
        arguments = (config.root_path, config.inputs, config.size, config.crop)
        data = PreparedSurgeries(*arguments, config.reader_options, requires_tools=True)
        data.check_has_times()
        data.check_frames_are_dense("tools")
        names = [*data.dataset.tools, *data.dataset.phases]
        if not self.is_evaluation and not select_events(
            data.dataset, data.dataset.phases, config.targets
        ):
            raise UserError(f"{data.root}: has no tool labels and no second phase to anticipate.")
        surgeries = data.dataset.surgeries.values() if data.dataset.phases else ()
        if unlabelled := [s.name for s in surgeries if (s.phases == UNLABELLED).all()]:
            raise UserError(
                f"{data.root}: {format_truncated_list(unlabelled)} has no phase labels, so its "
                "events are unknown. Label or remove it."
            )
        return data.add_labels(build_presence_labels(data.dataset, names))

    @classmethod
    def check_network(cls, config: AnticipationConfig, section_name: str) -> None:
        from .fit import check_backbone_settings

        if section_name == "cnn":
            super().check_network(config, section_name)
        else:
            check_backbone_settings(config.anticipation)

    def list_networks(self) -> dict[str, list[str]]:
        return super().list_networks() | {ANTICIPATION_NETWORK_NAME: []}

    def has_single_core_fits(self) -> bool:
        section = self.config.anticipation
        is_small = not self.data.has_video and section.hidden <= MAX_SINGLE_CORE_HIDDEN
        return is_small and is_long_fit(self.config.trainer.merge_overrides(section.trainer))

    def get_metric_catalog(self) -> MetricCatalog:
        return build_anticipation_metrics(self.config.anticipation.horizons_min)

    def build_manifest(self, fold: Fold) -> Manifest:
        manifest = build_surgery_manifest(self.data, fold, self.data.get_phase_names(fold))
        return replace(manifest, task=ANTICIPATION_MODEL)

    def validate_fold(self, fold: Fold) -> Iterator[str]:
        return self.data.iter_fold_errors(fold)

    def check_model(self, manifest: Manifest) -> None:
        super().check_model(manifest)
        names, events = self.data.label_names, get_anticipation_spec(manifest).events
        missing = find_unmatched_names(events, names)
        lacks_tools = not self.data.dataset.tools and set(events) - set(manifest.classes)
        if missing and (
            lacks_tools or find_unmatched_names(self.data.dataset.phases, manifest.classes)
        ):
            raise UserError(
                f"{self.data.root}: has no labels of {format_truncated_list(missing)}, which the "
                "model anticipates. Add them, or rename those that mean the same."
            )

    def _get_presence(self, manifest: Manifest, name: str) -> np.ndarray:
        """Return whether each of the model's events is present, shape [seconds, events]."""
        dataset = self.data.dataset
        dataset = replace(dataset, surgeries={name: dataset.surgeries[name]})
        return (
            build_presence_labels(dataset, get_anticipation_spec(manifest).events).values[name] == 1
        )

    def _build_event_prediction(
        self, manifest: Manifest, name: str, minutes: np.ndarray
    ) -> EventPrediction:
        targets = compute_time_to_event_s(self._get_presence(manifest, name))
        return EventPrediction(get_anticipation_spec(manifest).events, targets, minutes)

    def _build_fit_stages(self, features: Stage | None) -> list[Stage]:
        """Build the temporal network's stage, after a probe if the features are wide."""
        max_width, width = self.config.anticipation.probe_above, self.data.feature_width
        has_probe = max_width is not None and (self.data.has_video or (width or 0) > max_width)
        inputs = self.build_probe_stage(features) if has_probe else features

        def run(context: StageContext) -> None:
            from .fit import fit_anticipation

            reads_probe = inputs is not None and inputs.name == PROBE_NETWORK_NAME
            fit_anticipation(context, self.data, get_stage_directory(context, inputs), reads_probe)

        def compute_key(context: StageContext) -> dict[str, Any]:
            fold = context.fold
            return self.compute_training_key(context, "anticipation", fold.train) | {
                "targets": self.config.data.targets,
                "classes": context.model.manifest.classes,
                "inputs": [self.data.input_type, inputs and context.outputs[inputs].name],
                "fold": [fold.train_cnn, fold.val_borrowed],
            }

        temporal = Stage(
            ANTICIPATION_NETWORK_NAME,
            run,
            dependencies=[inputs] if inputs else [],
            role="train",
            is_distributed=True,
            condition=inputs and inputs.condition,
            select_fold=self.select_cross_fitting_fold,
            compute_key=compute_key,
        )
        return [inputs, temporal] if inputs and has_probe else [temporal]

    def _build_baseline_stage(self, training: Sequence[Stage]) -> Stage:
        def run(context: StageContext) -> None:
            manifest = context.model.manifest
            presence = [self._get_presence(manifest, name) for name in context.fold.original_train]
            histograms = {
                method: fit_present_ranges(
                    method, presence, get_anticipation_spec(manifest).horizons_min
                )
                for method in (MEAN_HISTOGRAM, ORACLE_HISTOGRAM)
            }
            write_json(context.directory / HISTOGRAM_FILE, histograms)

        def compute_key(context: StageContext) -> dict[str, Any]:
            spec = get_anticipation_spec(context.model.manifest)
            surgery_hashes = context.hash_surgeries(context.fold.original_train)
            return {"cases": surgery_hashes, "events": spec.events, "horizons": spec.horizons_min}

        return Stage(
            "baselines",
            run,
            {},
            training,
            "tune",
            compute_key=compute_key,
            update_model=_add_histograms,
        )

    def create_feature_scorer(self, context: StageContext) -> FeatureScorer:
        predictor = AnticipationPredictor(context.model, loads_cnn=False)

        def predict_surgery(name: str, sampled: np.ndarray, stride_s: int) -> EventPrediction:
            predictor.reset()
            rows = sampled.repeat(stride_s, axis=0)[: self.data.dataset.surgeries[name].duration_s]
            minutes = _stack_minutes(predictor.predict_chunk(rows), predictor.spec)
            return self._build_event_prediction(predictor.manifest, name, minutes)

        horizons_min = predictor.spec.horizons_min
        return FeatureScorer(
            predict_surgery, lambda rows: {"wmae": compute_mean_weighted_mae(rows, horizons_min)}
        )

    def _create_writer(self, context: StageContext) -> SurgeryWriter:
        predictor = AnticipationPredictor(context.model, loads_cnn=False)

        def write_predictions(name: str, rows: np.ndarray) -> None:
            predictor.reset()
            columns = predictor.predict_chunk(rows)
            path = context.directory / f"predictions/{ANTICIPATION_MODEL}/{name}.csv"
            write_csv(path, {"second": np.arange(len(rows))} | columns)
            with write_file_atomically(context.directory / f"{name}.npy") as path:
                np.save(path, _stack_minutes(columns, predictor.spec))

        return write_predictions

    def build_stages(self) -> list[Stage]:
        if self.data.has_video:
            cnn = self.build_cnn_stage(uses_half=True)
            builder = self.create_feature_stage_builder(cnn)
            training = [cnn, *builder.build_fit_stages(self._build_fit_stages)]
        else:
            training = self._build_fit_stages(None)
        training.append(self._build_baseline_stage(tuple(training)))
        return training + self.build_test_stages(training, self._create_writer)

    def _predict_baseline(self, method: str, manifest: Manifest, second_count: int) -> np.ndarray:
        statistics, horizons_min = manifest.statistics, get_anticipation_spec(manifest).horizons_min
        assert statistics.event_histograms and statistics.durations_s
        is_oracle = method == ORACLE_HISTOGRAM
        duration_s = second_count if is_oracle else float(np.mean(statistics.durations_s))
        ranges = statistics.event_histograms[method]
        return predict_from_ranges(ranges, horizons_min, second_count, duration_s)

    def compute_results(self, outputs: Sequence[FoldOutput]) -> Results:
        by_surgery = dict(sorted((name, out) for out in outputs for name in out.fold.test))
        predictions = {
            name: self._build_event_prediction(
                out.manifest, name, np.load(out.directory / f"{name}.npy")
            )
            for name, out in by_surgery.items()
        }
        manifest, results = outputs[0].manifest, Results()
        spec = get_anticipation_spec(manifest)
        tools = set(spec.events) - set(manifest.classes)
        add_anticipation_scores(results, "", predictions, spec.horizons_min, tools)
        add_prediction_quantiles(results, predictions.values(), spec.horizons_min)
        for method in manifest.statistics.event_histograms or ():
            baseline = {
                name: replace(
                    prediction,
                    minutes=self._predict_baseline(
                        method, by_surgery[name].manifest, len(prediction.minutes)
                    ),
                )
                for name, prediction in predictions.items()
            }
            add_anticipation_scores(results, method, baseline, spec.horizons_min, tools)
        return results

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        return (
            "Predictions are online. Errors are in minutes, pooled over the test seconds of each "
            f"class and then averaged over classes. The baseline {ORACLE_HISTOGRAM} knows each "
            "surgery's duration, so it is offline. The ensemble holds out surgeries in turn, which "
            "include the validation surgeries unless the split defines a validation subset."
        )

    def build_report_sections(
        self, results: Results, outputs: Sequence[FoldOutput]
    ) -> list[Section]:
        return build_anticipation_sections(results)

    def build_charts(self, results: Results) -> list[ChartSpec]:
        rows, title = results.tables.get("predicted_times", []), "Predicted against true minutes"
        return [ChartSpec("predicted_times", title, rows, "true_min", "median_min", "event")]
