"""Selection of the phase smoothing, on surgeries that the network was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..processing.phase_smoothing import (
    MarkovChain,
    MarkovFilter,
    PhaseSmoother,
    PhaseSmoothingSpec,
    blend_probabilities,
    softmax,
)
from ..processing.timelines import UNLABELLED
from .phases import compute_accuracy
from .results import compute_mean
from .segments import Segments, compute_edit_score

TEMPERING_EXPONENTS = (0.05, 0.1, 0.2)
FILTER_WEIGHTS = (0.25, 0.5, 1.0)
MIN_SURGERIES_TO_BLEND = 8
"""With fewer training surgeries, too few are held out to select the blend, so the Markov filter,
which has little to learn, is used alone."""
ONLINE_THRESHOLDS = (5.0, 0.0, 2.5, 3.5, 7.0, 10.0, 20.0, 40.0)
OFFLINE_THRESHOLDS = (8.0, 0.0, 4.0, 16.0, 32.0)
"""The blend is selected at the first threshold of each list."""


@dataclass(frozen=True)
class HeldOutPhases:
    """A held-out surgery, with a row for each second."""

    target: np.ndarray
    logits: np.ndarray
    frame_probabilities: np.ndarray
    """The probe's probabilities. It has no columns without a probe."""


def select_phase_smoothing(
    surgeries: Sequence[HeldOutPhases],
    chain: MarkovChain | None,
    edit_score_weight: float,
    is_offline: bool,
    train_count: int,
) -> PhaseSmoothingSpec:
    """Select the blend of network and Markov filter, and then the threshold for a phase change.

    Args:
        surgeries: The network's outputs on held-out surgeries.
        chain: The phase transitions of the training surgeries, if there is a probe to filter.
        edit_score_weight: The objective is accuracy plus this times the edit score.
        is_offline: Whether smoothing may use later seconds.
        train_count: The number of training surgeries.
    """
    surgeries = [surgery for surgery in surgeries if (surgery.target != UNLABELLED).any()]
    network_probabilities = [softmax(surgery.logits) for surgery in surgeries]
    run_filter = MarkovFilter.smooth_sequence if is_offline else MarkovFilter.filter_probabilities
    filtered = [
        run_filter(MarkovFilter(chain, TEMPERING_EXPONENTS), surgery.frame_probabilities)
        for surgery in surgeries
        if chain
    ]

    def compute_objective(spec: PhaseSmoothingSpec) -> float:
        scores = []
        for index, surgery in enumerate(surgeries):
            probabilities = network_probabilities[index]
            if spec.chain:
                filter_output = filtered[index][:, TEMPERING_EXPONENTS.index(spec.temper)]
                probabilities = blend_probabilities(probabilities, filter_output, spec.filter_share)
            is_labeled = surgery.target != UNLABELLED
            target = surgery.target[is_labeled]
            predicted = PhaseSmoother(spec, is_offline).decode_phases(probabilities)[is_labeled]
            edit = compute_edit_score(Segments.from_labels(target), Segments.from_labels(predicted))
            scores.append(compute_accuracy(target == predicted) + edit_score_weight * edit)
        return compute_mean(scores)

    thresholds = OFFLINE_THRESHOLDS if is_offline else ONLINE_THRESHOLDS
    blends = [PhaseSmoothingSpec(thresholds[0])]
    for exponent in TEMPERING_EXPONENTS if chain else ():
        blends += [
            PhaseSmoothingSpec(thresholds[0], weight, exponent, chain) for weight in FILTER_WEIGHTS
        ]
    if chain and train_count < MIN_SURGERIES_TO_BLEND:
        blends = [spec for spec in blends if spec.filter_share == 1]
    best = max(blends, key=compute_objective)
    candidates = (replace(best, threshold=threshold) for threshold in thresholds)
    return max(candidates, key=compute_objective)
