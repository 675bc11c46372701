"""Temporal smoothing of per-second phase probabilities: Markov filter, hysteresis and Viterbi."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..processing.timelines import UNLABELLED

TRANSITION_PSEUDOCOUNT = 1e-5
"""The count that is added to every transition, so that unseen ones remain possible."""
NEW_PHASE_THRESHOLD_RATIO = 0.15
_CHUNK_S = 256


@dataclass(frozen=True)
class MarkovChain:
    """The initial and per-second transition probabilities of phases in the training surgeries."""

    start: list[float]
    transitions: list[list[float]]
    """Shape [from phase, to phase]."""

    @staticmethod
    def from_timelines(timelines: Sequence[np.ndarray], phase_count: int) -> MarkovChain:
        """Estimate the chain from phase timelines, skipping their unlabeled seconds."""
        start = np.full(phase_count, TRANSITION_PSEUDOCOUNT)
        transitions = np.full((phase_count, phase_count), TRANSITION_PSEUDOCOUNT)
        for timeline in timelines:
            labels = timeline[timeline != UNLABELLED]
            if len(labels):
                start[labels[0]] += 1
                np.add.at(transitions, (labels[:-1], labels[1:]), 1)
        start /= start.sum()
        transitions /= transitions.sum(-1, keepdims=True)
        return MarkovChain(start.tolist(), transitions.tolist())


@dataclass(frozen=True)
class PhaseSmoothingSpec:
    """The settings of a `PhaseSmoother`. The defaults give the network's argmax at each second."""

    threshold: float = 0.0
    """The evidence that a phase change requires. Offline, the Viterbi cost of a change."""
    filter_share: float = 0.0
    """The weight of the Markov filter's probabilities in the blend with the network's."""
    temper: float = 1.0
    """The exponent of each frame's likelihood, since neighboring frames are not independent."""
    chain: MarkovChain | None = None

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> PhaseSmoothingSpec:
        chain = MarkovChain(**stored["chain"]) if "chain" in stored else None
        return replace(PhaseSmoothingSpec(**stored), chain=chain)


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return exponentials / exponentials.sum(-1, keepdims=True)


class MarkovFilter:
    """A hidden Markov model over per-frame phase probabilities.

    The probabilities must come from a classifier that weights all phases equally.

    Args:
        chain: The initial and transition probabilities.
        likelihood_exponents: The tempering exponents, which are all evaluated in one pass.
    """

    def __init__(self, chain: MarkovChain, likelihood_exponents: Sequence[float]) -> None:
        self.transitions = np.array(chain.transitions)
        self.likelihood_exponents = np.array(likelihood_exponents)[:, None]
        self.prior = np.tile(chain.start, (len(likelihood_exponents), 1))

    def _compute_likelihoods(self, frame_probabilities: np.ndarray) -> np.ndarray:
        return frame_probabilities[:, None].clip(min=1e-6) ** self.likelihood_exponents

    def filter_probabilities(self, frame_probabilities: np.ndarray) -> np.ndarray:
        """Run the forward algorithm over the next n seconds.

        Args:
            frame_probabilities: Shape [n, phases].

        Returns:
            The posteriors given the frames so far, shape [n, exponents, phases].
        """
        posteriors = self._compute_likelihoods(frame_probabilities)
        for posterior in posteriors:
            posterior *= self.prior
            posterior /= posterior.sum(1, keepdims=True)
            self.prior = posterior @ self.transitions
        return posteriors

    def smooth_sequence(self, frame_probabilities: np.ndarray) -> np.ndarray:
        """Run the forward-backward algorithm over a whole surgery.

        Args:
            frame_probabilities: Shape [T, phases].

        Returns:
            The posteriors given all frames, shape [T, exponents, phases].
        """
        posteriors = self.filter_probabilities(frame_probabilities)
        backward_message = np.ones_like(self.prior)
        for posterior, likelihood in zip(
            posteriors[::-1], self._compute_likelihoods(frame_probabilities)[::-1], strict=True
        ):
            posterior *= backward_message
            backward_message = (backward_message * likelihood) @ self.transitions.T
            backward_message /= backward_message.sum(1, keepdims=True)
        return posteriors / posteriors.sum(2, keepdims=True)


class Hysteresis:
    """A causal decoder that keeps a phase until another has accumulated enough evidence.

    Each second adds the other phase's probability minus the current one's, and the sum is clamped
    at 0. A confident change therefore takes about `threshold` seconds, and an uncertain one longer.

    Args:
        threshold: The evidence required to return to a visited phase. A new phase requires only
            `NEW_PHASE_THRESHOLD_RATIO` of it, because surgeries usually progress to new phases.
    """

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.current_phase: int | None = None
        self.visited_phases: set[int] = set()
        self.evidence: np.ndarray | float = 0.0

    def decode_phases(self, probabilities: np.ndarray) -> np.ndarray:
        """Decode the next n seconds' probabilities, shape [n, phases], to indices, shape [n]."""
        phases = probabilities.argmax(1)
        if not self.threshold:
            return phases
        phase = int(phases[0]) if self.current_phase is None else self.current_phase
        second = 0
        while len(chunk := probabilities[second : second + _CHUNK_S]):
            sums = self.evidence + np.cumsum(chunk - chunk[:, [phase]], axis=0)
            evidence = sums - np.minimum.accumulate(sums.clip(max=0), axis=0)
            self.visited_phases.add(phase)
            thresholds = np.full(chunk.shape[1], NEW_PHASE_THRESHOLD_RATIO * self.threshold)
            thresholds[list(self.visited_phases)] = self.threshold
            crossings = np.flatnonzero((evidence > thresholds).any(1))
            unchanged_count = int(crossings[0]) if len(crossings) else len(chunk)
            phases[second : second + unchanged_count] = phase
            second += unchanged_count
            self.evidence = evidence[-1]
            if len(crossings):
                phase = phases[second] = int((evidence[unchanged_count] - thresholds).argmax())
                second += 1
                self.evidence = 0.0
        self.current_phase = phase
        return phases


def decode_viterbi_path(probabilities: np.ndarray, change_cost: float) -> np.ndarray:
    """Decode the most likely phase sequence of a whole surgery.

    Args:
        probabilities: Shape [T, phases].
        change_cost: The log-probability penalty of each phase change.
    """
    scores = np.log(probabilities.clip(min=1e-9))
    for previous_scores, current_scores in pairwise(scores):
        current_scores += np.maximum(previous_scores, previous_scores.max() - change_cost)
    best_phases = scores.argmax(1).tolist()
    should_switch = (scores.max(1, keepdims=True) - scores > change_cost).tolist()
    path = [best_phases[-1]]
    for second in range(len(scores) - 2, -1, -1):
        path.append(best_phases[second] if should_switch[second][path[-1]] else path[-1])
    return np.array(path[::-1])


def blend_probabilities(
    network_probabilities: np.ndarray, filtered_probabilities: np.ndarray, filter_weight: float
) -> np.ndarray:
    return (1 - filter_weight) * network_probabilities + filter_weight * filtered_probabilities


class PhaseSmoother:
    """The phase decoder of one surgery.

    Args:
        spec: The smoothing settings.
        offline: Whether to decode non-causally. If True, one call must pass the whole surgery.
    """

    def __init__(self, spec: PhaseSmoothingSpec, offline: bool) -> None:
        self.spec = spec
        self.offline = offline
        self.markov_filter = spec.chain and MarkovFilter(spec.chain, [spec.temper])
        self.hysteresis = Hysteresis(spec.threshold)

    def compute_probabilities(
        self, logits: np.ndarray, frame_probabilities: np.ndarray
    ) -> np.ndarray:
        """Blend the temporal network's probabilities with those of the Markov filter.

        Args:
            logits: The temporal network's output, shape [n, phases].
            frame_probabilities: The per-frame classifier's output, shape [n, phases]. It is
                ignored if the spec has no Markov chain.
        """
        if self.markov_filter is None:
            return softmax(logits)
        filtered = (
            self.markov_filter.smooth_sequence(frame_probabilities)
            if self.offline
            else self.markov_filter.filter_probabilities(frame_probabilities)
        )
        return blend_probabilities(softmax(logits), filtered[:, 0], self.spec.filter_share)

    def decode_phases(self, probabilities: np.ndarray) -> np.ndarray:
        if self.offline:
            return decode_viterbi_path(probabilities, self.spec.threshold)
        return self.hysteresis.decode_phases(probabilities)
