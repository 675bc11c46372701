"""The probe stage: per-frame class probabilities, cross-fitted by surgery.

A classifier is nearly always correct on its training frames. A temporal network trained on those
predictions would rely on them too much, and generalize poorly to new surgeries.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ....core.files import write_file_atomically
from ....core.network_specs import PROBE_NETWORK_NAME, ProbeSpec
from ....models.probe import Probe, fit_probes
from ....processing.timelines import UNLABELLED
from ....sources.prepared.surgeries import PreparedSurgeries
from ...pipeline.stage import StageContext
from .features import get_feature_path
from .training import save_networks

MAX_FRAMES = 6000
MAX_MULTILABEL_FRAMES = 20_000
"""Labels such as Cholec80's scissors are positive in 2% of the frames."""
GROUP_COUNT = 4
PENALTIES = (3e-6, 3e-5, 3e-4)
MULTILABEL_PENALTIES = (3e-5, 3e-4, 3e-3)


def _sample_indices(targets: np.ndarray, surgery_count: int) -> np.ndarray:
    """Sample evenly spaced labelled frames. For phases, each surgery gives the same number."""
    if targets.ndim == 1:
        labelled = np.flatnonzero(targets != UNLABELLED)
        count = max(30, MAX_FRAMES // surgery_count) if len(labelled) else 0
    else:
        labelled = np.flatnonzero(~np.isnan(targets).all(1))
        count = min(len(labelled), max(30, MAX_MULTILABEL_FRAMES // surgery_count))
    return labelled[np.linspace(0, len(labelled), count, False).astype(int)]


def _sample_frames(
    feature_paths: Mapping[str, Path], targets: Mapping[str, np.ndarray], names: Sequence[str]
) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
    """Return the features, the targets and the surgery name of each sampled frame."""
    indices = {name: _sample_indices(targets[name], len(names)) for name in names}
    features = [np.load(feature_paths[name], mmap_mode="r")[indices[name]] for name in names]
    labels = torch.from_numpy(np.concatenate([targets[name][indices[name]] for name in names]))
    surgery_names = np.repeat(names, [len(indices[name]) for name in names])
    labels = labels.long() if labels.ndim == 1 else labels.float()
    return torch.from_numpy(np.concatenate(features)), labels, surgery_names


def fit_probe(
    context: StageContext,
    data: PreparedSurgeries,
    feature_directory: Path | None,
    targets: Mapping[str, np.ndarray],
    class_count: int,
    compute_score: Callable[[Mapping[str, np.ndarray]], float],
) -> float:
    """Save the probe, and `<surgery>.npy` probabilities for training and validation surgeries.

    Args:
        context: That of the running stage.
        data: The data set.
        feature_directory: The extracted features, or None for the data set's.
        targets: For each row of those surgeries' features, a class index or binary labels.
        class_count: The number of classes or labels.
        compute_score: Scores probabilities by surgery name. The highest score selects the penalty.

    Returns:
        That score, on the surgeries outside the CNN's training set.
    """
    fold, output_directory, ranks = context.fold, context.directory, context.ranks
    feature_paths = {
        name: get_feature_path(data, feature_directory, name) for name in fold.train_and_val
    }
    features, labels, surgery_names = _sample_frames(feature_paths, targets, fold.original_train)
    is_multilabel = labels.ndim == 2
    candidates = MULTILABEL_PENALTIES if is_multilabel else PENALTIES
    training_names = list(dict.fromkeys(surgery_names.tolist()))
    groups = [
        training_names[start::GROUP_COUNT] for start in range(min(GROUP_COUNT, len(training_names)))
    ]
    # The last probe of each penalty trains on all groups, and is the one that is saved.
    held_out_groups = [*(groups if len(groups) > 1 else []), []]
    weights = torch.tensor(
        np.array([~np.isin(surgery_names, group) for group in held_out_groups])
    ).float()
    penalties = torch.tensor(candidates).repeat_interleave(len(held_out_groups))

    def fit_all_probes() -> list[Probe]:
        torch.manual_seed(0)  # PCA is randomly initialized.
        all_weights = weights.repeat(len(candidates), 1)
        return fit_probes(features, labels, class_count, all_weights, penalties)

    # The fit has a bounded size. The work that grows with the data is sharded.
    probes = ranks.run_on_rank_zero(fit_all_probes)

    def get_probes_by_penalty(name: str) -> list[Probe]:
        group_index = next(
            (index for index, group in enumerate(held_out_groups) if name in group),
            len(held_out_groups) - 1,
        )
        return probes[group_index :: len(held_out_groups)]

    def predict_surgery(name: str) -> list[np.ndarray]:
        surgery_features = torch.from_numpy(np.load(feature_paths[name], mmap_mode="c"))
        return [probe(surgery_features).numpy() for probe in get_probes_by_penalty(name)]

    by_surgery = ranks.map_shards(lambda shard: [*map(predict_surgery, shard)], fold.train_and_val)
    probabilities = dict(zip(fold.train_and_val, by_surgery, strict=True))

    unseen = [name for name in fold.train_and_val if name not in fold.train_cnn]
    scores = [
        compute_score({name: probabilities[name][index] for name in unseen})
        for index in range(len(candidates))
    ]
    best_index = max(range(len(candidates)), key=scores.__getitem__)

    def save_results() -> None:
        for name in fold.train_and_val:
            with write_file_atomically(output_directory / f"{name}.npy") as temporary_path:
                np.save(temporary_path, probabilities[name][best_index])
        spec = ProbeSpec(inputs=features.shape[1], outputs=class_count, is_multilabel=is_multilabel)
        probe = probes[(best_index + 1) * len(held_out_groups) - 1]
        save_networks(context, {PROBE_NETWORK_NAME: (probe, spec)})

    ranks.run_on_rank_zero(save_results)
    return scores[best_index]
