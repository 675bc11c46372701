"""Augmented timelines preserve the statistics of the originals, and leak no held-out data."""

import numpy as np
import pytest

from lapsight.datamodules.sequence_augmentation import SequenceAugmentation
from lapsight.datamodules.timelines import Timeline

ONE_MEMBER = np.ones(1, bool)


def build_timeline(surgery_id, durations_s, member_mask=ONE_MEMBER, covariates=(), has_rows=True):
    """Build a timeline whose rows are (`surgery_id`, phase)."""
    phases = np.repeat(np.arange(len(durations_s)), np.round(durations_s).astype(int))
    rows = np.column_stack([np.full(len(phases), surgery_id), phases]) if has_rows else None
    return Timeline(rows, phases, member_mask, covariates=covariates)


def augment_timelines(augmentation, indices):
    return [
        augmentation.augment_timeline(index, np.random.default_rng(seed))
        for seed, index in enumerate(indices)
    ]


def compute_log_durations(timelines):
    return np.log([np.bincount(timeline.phases) for timeline in timelines])


@pytest.mark.parametrize("settings", [{"splice": 0.9}, {"input_swap_probability": 0.9}])
def test_donor_segments_exclude_held_out_surgeries(settings):
    originals = [build_timeline(index, [5, 5, 5], np.arange(3) != index % 3) for index in range(9)]
    originals.append(build_timeline(9, [5, 5, 5], np.ones(3, bool), has_rows=False))
    augmented = augment_timelines(
        SequenceAugmentation(originals, 0.3, **settings), list(range(10)) * 5
    )
    for timeline in augmented:
        assert timeline.member_mask.any()
        assert not any(timeline.member_mask[donor % 3] for donor in timeline.read_rows()[:, 0])
    assert sum(len(set(timeline.read_rows()[:, 0])) > 1 for timeline in augmented) > 25


def test_duration_model_ignores_held_out_surgeries():
    def sample_first_member_durations(held_out_s):
        rng = np.random.default_rng(0)
        originals = [
            build_timeline(
                index,
                50 * np.exp(rng.normal(0, 0.5) + rng.normal(0, 0.1, 3)),
                np.arange(3) != index % 3,
            )
            for index in range(30)
        ]
        originals[0] = build_timeline(0, held_out_s, originals[0].member_mask)
        augmented = augment_timelines(
            SequenceAugmentation(originals, splice=1, rescale_spliced_phases=True), range(1, 30)
        )
        return [len(timeline.phases) for timeline in augmented if timeline.member_mask[0]]

    assert (
        sample_first_member_durations([50, 50, 50])
        == sample_first_member_durations([900, 5, 50])
        != []
    )


@pytest.mark.parametrize(
    ("surgery_sd", "rescale", "expected"), [(0.5, True, 0.8), (0.5, False, 0), (0, True, 0)]
)
def test_splice_rescaling_preserves_phase_correlation(surgery_sd, rescale, expected):
    rng = np.random.default_rng(0)
    log_factors_by_surgery = rng.normal(0, surgery_sd, (60, 1)) + rng.normal(0, 0.2, (60, 5))
    originals = [
        build_timeline(index, 100 * np.exp(log_factors))
        for index, log_factors in enumerate(log_factors_by_surgery)
    ]
    augmentation = SequenceAugmentation(originals, splice=1, rescale_spliced_phases=rescale)
    correlations = np.corrcoef(
        compute_log_durations(augment_timelines(augmentation, list(range(60)) * 10)).T
    )
    assert correlations[np.triu_indices(5, 1)].mean() == pytest.approx(expected, abs=0.1)


def test_splice_rescaling_preserves_covariate_effect():
    rng = np.random.default_rng(0)
    originals = [
        build_timeline(
            index,
            rng.uniform(90, 110, 3) * [1, 1 + 2 * (index % 2), 1],
            covariates=[np.eye(2)[index % 2]],
        )
        for index in range(40)
    ]
    augmented = augment_timelines(
        SequenceAugmentation(originals, splice=1, rescale_spliced_phases=True), list(range(40)) * 5
    )
    log_durations = compute_log_durations(augmented)
    assert np.exp(log_durations[1::2].mean(0) - log_durations[::2].mean(0)) == pytest.approx(
        [1, 3, 1], rel=0.15
    )
    dropped_fraction = np.mean([not timeline.covariates[0].any() for timeline in augmented])
    assert dropped_fraction == pytest.approx(0.235, abs=0.08)


def test_label_only_timeline_gets_donor_rows_of_same_phase():
    originals = [
        build_timeline(0, [4, 30]),
        build_timeline(1, [9, 9]),
        build_timeline(2, [20, 7, 5], has_rows=False),
    ]
    for timeline in augment_timelines(SequenceAugmentation(originals), [2] * 10):
        assert timeline.phases.tolist() == originals[2].phases.tolist()
        assert timeline.read_rows()[:27, 1].tolist() == timeline.phases[:27].tolist()
        # No donor has phase 2, so its rows come from the end of a donor.
        assert timeline.read_rows()[27:, 1].tolist() == [1] * 5


def test_stretch_defaults_to_half_of_phase_sd():
    log_factors_by_surgery = np.random.default_rng(0).normal(0, [0.1, 0.6], (200, 2))
    originals = [
        build_timeline(index, 300 * np.exp(log_factors))
        for index, log_factors in enumerate(log_factors_by_surgery)
    ]
    augmented = augment_timelines(SequenceAugmentation(originals, stretch=None), range(200))
    # The surgery-level scale factor adds a quarter to the variance.
    expected = np.array([0.05, 0.3]) * 1.25**0.5
    assert (compute_log_durations(augmented) - compute_log_durations(originals)).std(
        0
    ) == pytest.approx(expected, rel=0.2)
