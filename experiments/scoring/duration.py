"""The `score rsd` command, which scores remaining-duration predictions."""

from collections.abc import Collection
from pathlib import Path

from ...core.errors import UserError
from ...core.records import SurgeryDataset
from ...estimators.duration_statistics import compute_default_horizon_s
from ...evaluation.duration import (
    DurationPrediction,
    compute_quartiles_s,
    score_duration_predictions,
)
from ...evaluation.results import Results
from ...sources.io.name_lookup import list_subdirectories
from ...sources.predictions import AlignedPredictions, read_rsd_predictions
from .scored_run import ScoredRun


def _resolve_horizons_s(
    run: ScoredRun | None,
    requested_s: float | None,
    ground_truth: SurgeryDataset,
    aligned: AlignedPredictions,
) -> dict[str, float]:
    """Resolve each video's horizon. `p_ends_soon` is valid only at its training horizon."""
    run_horizons_s = run.read_horizons_s() if run else {}
    default_s = compute_default_horizon_s(
        [surgery.duration_s for surgery in ground_truth.surgeries.values()]
    )
    horizons_s = {}
    for name, columns in aligned.videos.items():
        horizons_s[name] = requested_s or run_horizons_s.get(name, default_s)
        if "p_ends_soon" not in columns:
            continue
        if name not in run_horizons_s and requested_s is None:
            raise UserError(
                "--horizon: is needed to score p_ends_soon. Pass its horizon in seconds.",
                key="--horizon",
            )
        if run_horizons_s.get(name, requested_s) != horizons_s[name]:
            raise UserError(
                f"--horizon: got {requested_s:g} s, but the run's p_ends_soon has a horizon of "
                f"{run_horizons_s[name]:g} s. Omit --horizon.",
                key="--horizon",
            )
    return horizons_s


def score_duration_files(
    ground_truth: SurgeryDataset,
    prediction_path: Path,
    horizon_s: float | None,
    surgeries: Collection[str] = (),
) -> Results:
    """Score the remaining-duration predictions of one or more methods.

    Args:
        ground_truth: The surgeries with their durations.
        prediction_path: A run, one method's files, or a directory with a subdirectory per method.
        horizon_s: The horizon in seconds. None uses the run's, or else one derived from the
            durations.
        surgeries: If not empty, predictions for other surgeries are ignored.
    """
    run = ScoredRun.find_enclosing(prediction_path)
    results = Results()
    if run and run.includes_all_methods:
        method_directories = run.list_method_directories("rsd_s")
        if not method_directories:
            raise UserError(
                f"{prediction_path}: this run predicts no durations. Use `score phases` or "
                "`score masks`."
            )
    else:
        if (prediction_path / "predictions").is_dir():
            prediction_path /= "predictions"
        subdirectories = [] if prediction_path.is_file() else list_subdirectories(prediction_path)
        method_directories = [path for path in subdirectories if path.name != "phase-cnn"]
    surgery_by_name = ground_truth.surgeries
    quartiles_s = compute_quartiles_s([surgery.duration_s for surgery in surgery_by_name.values()])
    for path in method_directories or [prediction_path]:
        aligned = read_rsd_predictions(ground_truth, path, surgeries)
        horizons_s = _resolve_horizons_s(run, horizon_s, ground_truth, aligned)
        videos = [
            DurationPrediction(name, 0, surgery_by_name[name].duration_s, columns, horizons_s[name])
            for name, columns in aligned.videos.items()
        ]
        score_duration_predictions(results, path.name, "not known", videos, quartiles_s)
        coverage = aligned.compute_coverage(ground_truth)
        results.metrics |= {f"test/{path.name}/{key}": value for key, value in coverage.items()}
        horizon_text = ", ".join(f"{seconds:g} s" for seconds in sorted({*horizons_s.values()}))
        results.add_row("scored", method=path.name, **coverage, horizon=horizon_text)
    prefix = "test/" if method_directories else f"test/{prediction_path.name}/"
    results.metrics = {key.removeprefix(prefix): value for key, value in results.metrics.items()}
    return results
