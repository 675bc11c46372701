"""Phase smoothing, checked against precomputed values and an exhaustive search of paths."""

import itertools

import numpy as np
import pytest

from lapsight.processing.phase_smoothing import (
    Hysteresis,
    MarkovChain,
    MarkovFilter,
    PhaseSmoother,
    PhaseSmoothingSpec,
    decode_viterbi_path,
)

CHAIN = MarkovChain([0.7, 0.3], [[0.9, 0.1], [0.2, 0.8]])
FLICKER = [0, 1, 0, 0, 1, 1, 1, 0, 0, 0, 0]


def make_probabilities(second_phase_probabilities):
    return np.array([[1 - p, p] for p in second_phase_probabilities])


def test_hysteresis_enters_new_phase_immediately_and_ignores_flicker():
    assert (
        Hysteresis(2).decode_phases(make_probabilities(FLICKER)).tolist() == [0] + [1] * 8 + [0] * 2
    )


def test_hysteresis_returns_slowly_on_weak_evidence():
    uncertain = [0, 1] + [0.25] * 6
    assert (
        Hysteresis(2).decode_phases(make_probabilities(uncertain)).tolist()
        == [0] + [1] * 5 + [0] * 2
    )


def test_hysteresis_returns_argmax_at_zero_threshold():
    assert Hysteresis(0).decode_phases(make_probabilities(FLICKER)).tolist() == FLICKER


@pytest.mark.parametrize("chunk_size", [1, 7, 300])
def test_phase_smoother_is_independent_of_chunk_size(chunk_size):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(700, 2)) + 0.5 * np.sin(np.arange(700) / 40)[:, None] * [1, -1]
    frames = rng.dirichlet([1, 1], 700)

    def decode_in_chunks(size):
        smoother = PhaseSmoother(PhaseSmoothingSpec(3, 0.25, 0.2, CHAIN), offline=False)
        spans = [slice(start, start + size) for start in range(0, 700, size)]
        return np.concatenate(
            [
                smoother.decode_phases(smoother.compute_probabilities(logits[span], frames[span]))
                for span in spans
            ]
        )

    assert len(np.flatnonzero(np.diff(decode_in_chunks(700)))) > 3
    assert decode_in_chunks(chunk_size).tolist() == decode_in_chunks(700).tolist()


def enumerate_paths():
    frames = np.random.default_rng(1).dirichlet([1, 1], 7)
    paths = np.array(list(itertools.product([0, 1], repeat=7)))
    return frames, paths, frames[np.arange(7), paths]


def test_markov_filter_matches_exhaustive_search():
    frames, paths, likelihoods = enumerate_paths()
    transitions = np.array(CHAIN.transitions)[paths[:, :-1], paths[:, 1:]]
    priors = np.array(CHAIN.start)[paths[:, 0]] * transitions.prod(1)
    path_weights = priors * likelihoods.prod(1) ** 0.5
    expected = path_weights @ paths / path_weights.sum()
    assert MarkovFilter(CHAIN, [0.5]).smooth_sequence(frames)[:, 0, 1] == pytest.approx(expected)
    filtered = MarkovFilter(CHAIN, [0.5]).filter_probabilities(frames)
    assert filtered[-1, 0, 1] == pytest.approx(expected[-1])


@pytest.mark.parametrize("change_cost", [0, 0.4, 1, 9])
def test_viterbi_path_matches_exhaustive_search(change_cost):
    frames, paths, likelihoods = enumerate_paths()
    scores = np.log(likelihoods).sum(1) - change_cost * np.abs(np.diff(paths)).sum(1)
    assert decode_viterbi_path(frames, change_cost).tolist() == paths[scores.argmax()].tolist()


def test_markov_chain_counts_transitions_across_unlabeled_seconds():
    chain = MarkovChain.from_timelines([np.array([-1, 0, 0, 0, -1, 1, 1])], 2)
    assert np.array(chain.transitions) == pytest.approx(np.array([[2, 1], [0, 3]]) / 3, abs=0.01)
    assert chain.start == pytest.approx([1, 0], abs=0.01)
