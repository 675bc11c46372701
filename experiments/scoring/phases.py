"""The `score phases` command, which scores phase predictions."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ...core.errors import UserError
from ...core.records import SurgeryDataset
from ...estimators.registry import ESTIMATORS
from ...evaluation.results import Results
from ...sources.base import Request
from ...sources.predictions import parse_phase_ids, read_phase_predictions
from ...sources.surgeries.cholec80 import RELAXED_PROTOCOL_PHASE_SETS
from .phase_tables import PhaseTable
from .scored_run import ScoredRun

logger = logging.getLogger(__name__)


def score_phase_files(
    truth_path: Path,
    ground_truth: SurgeryDataset,
    request: Request,
    relaxed: bool,
    phase_ids: str | None,
    surgeries: Collection[str] = (),
) -> Results:
    """Score one method's phase predictions.

    Args:
        truth_path: The path of `ground_truth`, for error messages.
        ground_truth: The surgeries with their phase labels.
        request: The read options. Its `root` has a file for each video, or is a run, whose
            preferred phase method is scored.
        relaxed: Whether the unprefixed metrics use the relaxed protocol.
        phase_ids: The names of the predicted ids, such as `0=access,1=closure`, or None.
        surgeries: If not empty, predictions for other surgeries are ignored.
    """
    prediction_path = request.root
    if not ground_truth.phases:
        raise UserError(f"{truth_path}: has no phase labels, which phase scoring requires.")
    if relaxed and ground_truth.phases not in RELAXED_PROTOCOL_PHASE_SETS:
        raise UserError(
            f"{truth_path}: its phases are not those of Cholec80 or M2CAI16, for which --relaxed "
            "is defined. Omit --relaxed.",
            key="--relaxed",
        )
    run = ScoredRun.find_enclosing(prediction_path)
    if run and run.includes_all_methods:
        method_directories = run.list_method_directories("phase")
        if not method_directories:
            raise UserError(
                f"{prediction_path}: this run predicts no phases. Score it with `score rsd`."
            )
        prediction_path = method_directories[-1]
        logger.info("Scoring %s", prediction_path)
    names_by_id = parse_phase_ids(phase_ids) if phase_ids else {}
    aligned, phase_names = read_phase_predictions(
        ground_truth, replace(request, root=prediction_path), names_by_id, surgeries
    )
    timelines = {
        name: (ground_truth.surgeries[name].phases[: len(columns["phase"])], columns["phase"])
        for name, columns in aligned.videos.items()
    }
    table = PhaseTable.from_timelines(timelines, phase_names)
    coverage = aligned.compute_coverage(ground_truth)
    metrics = table.get_metrics() | table.get_metrics_by_phase()
    results = Results(metrics | (table.relaxed if relaxed else {}) | coverage)
    labels = {}
    estimator = ESTIMATORS.get(prediction_path.name)
    if run and estimator and estimator.network:
        is_offline = estimator.network.name in run.load_manifest().non_causal_networks
        results.metrics["offline"] = int(is_offline)
        labels = {"timing": "offline" if is_offline else "online"}
    table.add_rows(results, **labels)
    table.add_totals(results, "test/phase/")
    results.add_row("scored", **coverage)
    return results
