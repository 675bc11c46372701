"""The task of multi-label classification of frames."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ....core.errors import format_truncated_list
from ....core.files import write_csv, write_file_atomically
from ....core.manifest import CLASSIFICATION_MODEL, Manifest, TrainingStatistics
from ....core.records import Fold
from ....evaluation.builtin_metrics import CLASSIFICATION_METRICS
from ....evaluation.classification import (
    LabelPrediction,
    compute_mean_average_precision,
    score_label_predictions,
)
from ....evaluation.results import Results
from ....inference.frame_labels import ClassificationPredictor
from ....reports.classification import build_classification_sections
from ....reports.page import Section
from ....sources.prepared.presence import read_labelled_frames
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import Stage, StageContext
from ...pipeline.task import FoldOutput
from ...tracking.panels import ChartSpec
from ..networks.feature_stages import FeatureScorer
from .base import LabelTask, SurgeryWriter
from .config import ClassificationConfig

logger = logging.getLogger(__name__)


def _predict_scores(predictor: ClassificationPredictor, rows: np.ndarray) -> np.ndarray:
    return np.stack(list(predictor.predict_chunk(rows).values()), axis=1)


class ClassificationTask(LabelTask[ClassificationConfig]):
    """Binary labels of each frame, such as the tools that are present."""

    config_class = ClassificationConfig
    metrics = CLASSIFICATION_METRICS.metrics
    methods = CLASSIFICATION_METRICS.methods
    public_tables = ("labels",)
    final_fit_needs_validation = False

    def load_data(self) -> PreparedSurgeries:
        data = self.config.data
        arguments = (data.root_path, data.inputs, data.size, data.crop, data.reader_options)
        return read_labelled_frames(*arguments, data.labels, data.targets)

    def build_manifest(self, fold: Fold) -> Manifest:
        statistics = TrainingStatistics(feature_width=self.data.feature_width)
        manifest = super().build_manifest(fold)
        return replace(manifest, classes=self.data.label_names, statistics=statistics)

    def validate_fold(self, fold: Fold) -> Iterator[str]:
        labels = np.concatenate([self.data.get_row_labels(name) for name in fold.train_and_val])
        if absent := np.array(self.data.label_names)[~(labels == 1).any(0)].tolist():
            tested = format_truncated_list(fold.test, 3)
            logger.warning(
                f"{f'The fold that tests {tested}' if fold.test else 'The data'} has no positive "
                f"frame of {format_truncated_list(absent)} to learn from."
            )
        return self.iter_label_errors(fold)

    def create_feature_scorer(self, context: StageContext) -> FeatureScorer:
        predictor = ClassificationPredictor(context.model, loads_cnn=False)
        return FeatureScorer(
            lambda name, rows, stride: LabelPrediction(
                self.data.get_row_labels(name)[::stride], _predict_scores(predictor, rows)
            ),
            lambda predictions: {"map": compute_mean_average_precision(predictions)},
        )

    def _create_writer(self, context: StageContext) -> SurgeryWriter:
        predictor = ClassificationPredictor(context.model, loads_cnn=False)

        def write_predictions(name: str, rows: np.ndarray) -> None:
            scores = _predict_scores(predictor, rows)
            images = self.data.dataset.surgeries[name].image_names
            keys = {"frame": images} if images else {"second": self.data.get_row_seconds(name)}
            columns = keys | dict(zip(predictor.manifest.classes, scores.T, strict=True))
            write_csv(context.directory / f"predictions/{CLASSIFICATION_MODEL}/{name}.csv", columns)
            with write_file_atomically(context.directory / f"{name}.npy") as path:
                np.save(path, scores)

        return write_predictions

    def build_stages(self) -> list[Stage]:
        if self.data.has_features:
            training = [self.build_probe_stage(None)]
        else:
            cnn = self.build_cnn_stage(uses_half=False)
            builder = self.create_feature_stage_builder(cnn)
            if self.trains_cnn:
                training = [cnn, *builder.build_check_stages()]
            else:
                training = [cnn, *builder.build_fit_stages(lambda f: [self.build_probe_stage(f)])]
        return training + self.build_test_stages(training, self._create_writer)

    def compute_results(self, outputs: Sequence[FoldOutput]) -> Results:
        paths = {name: out.directory / f"{name}.npy" for out in outputs for name in out.fold.test}
        predictions = {
            name: LabelPrediction(self.data.get_row_labels(name), np.load(paths[name]))
            for name in sorted(paths)
        }
        return score_label_predictions(predictions, outputs[0].manifest.classes)

    def describe_protocol(self, outputs: Sequence[FoldOutput]) -> str:
        text = (
            "The test frames of all folds are pooled, and each label is scored where it is "
            "annotated. Balanced accuracy is at a probability of 0.5."
        )
        if self.trains_cnn or self.is_evaluation:
            return text
        return (
            f"{text} The classifier is linear, on fixed features. Its penalty is chosen by "
            "cross-validation over the surgeries that it trains on, which include the validation "
            "surgeries unless the split defines a validation subset."
        )

    def build_report_sections(
        self, results: Results, outputs: Sequence[FoldOutput]
    ) -> list[Section]:
        return build_classification_sections(results)

    def build_charts(self, results: Results) -> list[ChartSpec]:
        rows, title = results.tables.get("precision_recall", []), "Precision and recall"
        return [ChartSpec("precision_recall", title, rows, "recall", "precision", "label")]
