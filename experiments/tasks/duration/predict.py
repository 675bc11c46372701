"""The duration task's test stage: every method's predictions for each test surgery."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from ....core.files import write_csv, write_file_atomically
from ....core.progress import Progress
from ....estimators.base import PredictionColumns
from ....estimators.registry import get_temporal_networks
from ....inference.estimator_stream import (
    format_prediction_columns,
    load_stream_factory,
)
from ....processing.covariates import CovariateValues
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import StageContext
from ..networks.features import load_input_rows
from ..networks.threads import limit_temporal_threads


def save_predictions(
    directory: Path, name: str, by_method: Mapping[str, PredictionColumns], classes: Sequence[str]
) -> None:
    """Write surgery `name`'s predictions as CSV for users, and as NPZ for faster loading."""
    arrays = {}
    for method, columns in by_method.items():
        formatted = format_prediction_columns(columns, classes)
        write_csv(directory / "predictions" / method / f"{name}.csv", formatted)
        # No metric uses the probabilities.
        for column in [column for column in columns if column != "probabilities"]:
            source = columns if column == "phase" else formatted
            arrays[f"{method} {column}"] = source[column]
    with write_file_atomically(directory / f"{name}.npz") as path:
        np.savez(path, **arrays)


def load_predictions(directory: Path, name: str) -> dict[str, PredictionColumns]:
    """Load surgery `name`'s columns by method. Phases are indices into the model's classes."""
    by_method: dict[str, PredictionColumns] = {}
    with np.load(directory / f"{name}.npz") as arrays:
        for key, values in arrays.items():
            method, column = key.split()
            by_method.setdefault(method, {})[column] = values
    return by_method


def predict_shard(
    context: StageContext,
    data: PreparedSurgeries,
    covariates: Mapping[str, CovariateValues],
    methods: Sequence[str],
    feature_directory: Path | None,
) -> None:
    """Write every method's predictions for this rank's test surgeries.

    Args:
        context: The stage context, with the model, fold and output directory.
        data: The prepared data set.
        covariates: Covariate values by surgery name.
        methods: Names of the estimators to run.
        feature_directory: The extracted features, or None to use the data set's features or
            annotations.
    """
    model = context.model
    classes = model.manifest.classes
    create_stream = load_stream_factory(model, methods)
    names = context.ranks.get_shard(context.fold.test)
    file_sizes = [model.files[n.name].stat().st_size for n in get_temporal_networks(methods)]
    thread_limit = limit_temporal_threads(max(file_sizes)) if file_sizes else nullcontext()
    frame_count = sum(data.get_durations_s(names))
    with thread_limit, Progress(context.format_title("test"), frame_count, "frames") as progress:
        for name in names:
            rows = load_input_rows(data, feature_directory, name, classes)
            stream = create_stream(covariates[name])
            by_method = stream.predict_chunk(rows, data.get_phase_indices(name, classes))
            if data.has_video:
                for columns in by_method.values():
                    columns["second"] = data.frames[name].seconds
            save_predictions(context.directory, name, by_method, classes)
            progress.advance(data.dataset.surgeries[name].duration_s)
