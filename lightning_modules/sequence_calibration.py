"""The post-processing of a temporal network: its estimators, and the fit of their settings."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch

from ..core.batches import HasHeldOutSurgeries, SequenceBatch
from ..core.manifest import TrainingStatistics
from ..core.network_specs import SequenceSpec
from ..estimators.base import Estimator, EstimatorNetworkSpec, HeldOutPrediction
from ..estimators.phase import PHASE_NETWORK
from ..estimators.registry import ESTIMATORS, get_temporal_networks
from ..evaluation.smoothing_tuning import HeldOutPhases, select_phase_smoothing
from ..processing.phase_smoothing import MarkovChain, PhaseSmoothingSpec
from ..processing.timelines import compute_remaining_s

type HeldOutOutputs = list[tuple[np.ndarray | None, np.ndarray]]
"""Each surgery's phases [seconds], and its outputs [seconds, outputs] with the probe's columns."""


def compute_held_out_outputs(
    data: HasHeldOutSurgeries,
    compute_outputs: Callable[[SequenceBatch], np.ndarray],
    rank: int,
    world_size: int,
) -> HeldOutOutputs:
    """Run the network on this rank's shard, and gather all ranks'. Every rank must call it."""
    batches = islice(data.held_out_batches(), rank, None, world_size)
    shard = [
        (None if batch.phases is None else batch.phases[0].numpy(), compute_outputs(batch))
        for batch in batches
    ]
    shards: list[Any] = [shard] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(shards, shard)
    return [item for items in zip_longest(*shards) for item in items if item]


def find_network(name: str | None, head: str) -> EstimatorNetworkSpec:
    """Find the estimator network that has `head` and is called `name`, or else the preferred."""
    networks = [network for network in get_temporal_networks(ESTIMATORS) if network.head == head]
    return next((network for network in networks if network.name == name), networks[-1])


def list_estimators(network: EstimatorNetworkSpec) -> list[type[Estimator]]:
    """List the estimators that read `network`, with the preferred one last."""
    return [estimator for estimator in ESTIMATORS.values() if estimator.network == network]


def calibrate_spec(
    spec: SequenceSpec,
    network: EstimatorNetworkSpec,
    statistics: TrainingStatistics,
    data: HasHeldOutSurgeries,
    get_outputs: Callable[[], HeldOutOutputs],
    edit_score_weight: float | None,
) -> SequenceSpec:
    """Fit the decoding settings of every estimator of `network`, on held-out surgeries.

    Args:
        spec: The spec of the trained network.
        network: Its role.
        statistics: The statistics of the training surgeries.
        data: The DataModule that it was trained on.
        get_outputs: Calls `compute_held_out_outputs`, only if a setting needs the outputs.
        edit_score_weight: As `SequenceLSTM` takes it.
    """

    def iter_predictions() -> Iterator[HeldOutPrediction]:
        for _, rows in get_outputs():
            yield HeldOutPrediction(rows, compute_remaining_s(len(rows)))

    if network != PHASE_NETWORK:
        for estimator in list_estimators(network):
            spec = estimator.calibrate_spec(spec, statistics, iter_predictions())
        return spec
    if edit_score_weight is None:
        return replace(spec, phase_decoding=PhaseSmoothingSpec())
    surgeries = [
        HeldOutPhases(phases, *np.split(x, [spec.phases], 1))
        for phases, x in get_outputs()
        if phases is not None
    ]
    train_phases = data.train_phases()
    chain = MarkovChain.from_timelines(train_phases, spec.phases) if spec.reads_probe else None
    smoothing = select_phase_smoothing(
        surgeries, chain, edit_score_weight, spec.looks_ahead, len(train_phases)
    )
    return replace(spec, phase_decoding=smoothing)
