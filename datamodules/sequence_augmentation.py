"""Synthetic training surgeries, made by stretching and splicing the phases of real ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .phase_duration_regression import PhaseDurationModel, fit_phase_duration_model
from .timelines import Timeline

STRETCH_SD_FRACTION = 0.5
"""The SD for `stretch=None`, as a fraction of the residual SD of a phase's log duration."""
DROP_ALL_COVARIATES_PROBABILITY = 0.15
DROP_COVARIATE_PROBABILITY = 0.1
"""The probabilities of covariate dropout, which trains a network for missing covariates."""


@dataclass(frozen=True)
class TimelineSegment:
    """A range of seconds in one timeline."""

    timeline_index: int
    seconds: slice

    def __len__(self) -> int:
        return self.seconds.stop - self.seconds.start

    def resample_indices(self, length: int) -> np.ndarray:
        """Return `length` evenly spaced indices into the segment's timeline."""
        start = self.seconds.start
        stop = self.seconds.stop
        return np.linspace(start, stop, length, endpoint=False).astype(int)


@dataclass(frozen=True)
class SequenceAugmentation:
    """An augmentation that stretches the phases of a timeline and swaps in those of others.

    With a few dozen surgeries, a network otherwise memorizes each surgery and its duration.
    """

    timelines: Sequence[Timeline]
    stretch: float | None = 0.0
    """The SD of each phase's log scale factor. A factor for the whole surgery has half this SD.
    None estimates it for each phase from the `timelines`."""
    splice: float = 0.0
    """The probability of replacing a phase with the same phase of another surgery."""
    input_swap_probability: float = 0.0
    """The probability of replacing a phase's input rows while keeping its duration."""
    rescale_spliced_phases: bool = False
    """Whether to rescale a spliced phase to the duration predicted for the receiving surgery.
    Otherwise splicing removes the correlation between the durations of a surgery's phases."""
    _duration_model_cache: dict[bytes, PhaseDurationModel] = field(default_factory=dict, init=False)

    @cached_property
    def _indices_with_rows(self) -> np.ndarray:
        return np.flatnonzero([timeline.rows is not None for timeline in self.timelines])

    @cached_property
    def _member_masks(self) -> np.ndarray:
        return np.stack([timeline.member_mask for timeline in self.timelines])

    def _get_eligible_donors(self, member_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the timelines on which all members in `member_mask` train.

        A member must not see any segment of a surgery that it holds out, or its calibration leaks.
        """
        return np.asarray(self._member_masks[:, member_mask].all(1))

    def _get_duration_model(self, member_mask: np.ndarray) -> PhaseDurationModel:
        """Return the model fitted on the eligible donors, indexed like `timelines`."""
        if member_mask.tobytes() not in self._duration_model_cache:
            phase_count = max(int(timeline.phases.max()) for timeline in self.timelines) + 1
            donor_indices = np.flatnonzero(self._get_eligible_donors(member_mask)).tolist()
            model = fit_phase_duration_model(
                [self.timelines[index] for index in donor_indices], phase_count
            )
            expected = np.zeros((len(self.timelines), phase_count + 1))
            expected[donor_indices] = model.expected
            self._duration_model_cache[member_mask.tobytes()] = replace(model, expected=expected)
        return self._duration_model_cache[member_mask.tobytes()]

    def _get_stretch_sd(self, phase: int, member_mask: np.ndarray) -> float:
        if self.stretch is None:
            return STRETCH_SD_FRACTION * self._get_duration_model(member_mask).residual_sd[phase]
        return self.stretch

    def _find_phase_segment(
        self, timeline_index: int, phase: int, occurrence: int
    ) -> TimelineSegment | None:
        """Find the run of `phase` with the zero-based index `occurrence`, or else its last run."""
        phase_runs = self.timelines[timeline_index].phase_runs
        runs = [seconds for run_phase, seconds in phase_runs if run_phase == phase]
        if not runs:
            return None
        return TimelineSegment(timeline_index, runs[min(occurrence, len(runs) - 1)])

    def _sample_donor_segment(
        self,
        segment: TimelineSegment,
        phase: int,
        occurrence: int,
        is_donor: np.ndarray,
        rng: np.random.Generator,
    ) -> TimelineSegment:
        """Sample `phase` from a donor with rows, or else the same relative range of any donor."""
        donors = rng.permutation(
            self._indices_with_rows[is_donor[self._indices_with_rows]]
        ).tolist()
        for donor in donors:
            if donor_segment := self._find_phase_segment(donor, phase, occurrence):
                return donor_segment
        donor_duration_s = len(self.timelines[donors[0]].phases)
        scale = donor_duration_s / len(self.timelines[segment.timeline_index].phases)
        start = int(segment.seconds.start * scale)
        stop = max(start + 1, int(segment.seconds.stop * scale))
        return TimelineSegment(donors[0], slice(start, stop))

    def augment_timeline(self, index: int, rng: np.random.Generator) -> Timeline:
        timeline = self.timelines[index]
        if self.stretch != 0 or self.splice or self.input_swap_probability or timeline.rows is None:
            timeline = self._resample_timeline(index, rng)
        if not timeline.covariates:
            return timeline
        keep_mask = rng.random(len(timeline.covariates)) >= DROP_COVARIATE_PROBABILITY
        keep_mask &= rng.random() >= DROP_ALL_COVARIATES_PROBABILITY
        return replace(
            timeline,
            covariates=[
                covariate * keep
                for covariate, keep in zip(timeline.covariates, keep_mask, strict=True)
            ],
        )

    def _resample_timeline(self, index: int, rng: np.random.Generator) -> Timeline:
        timeline = self.timelines[index]
        # Restricting the result to fewer members makes more surgeries eligible as donors.
        other_index = self._indices_with_rows[rng.integers(len(self._indices_with_rows))]
        member_mask = timeline.member_mask & self._member_masks[other_index]
        uses_donors = (
            bool(self.splice or self.input_swap_probability)
            and len(timeline.phase_runs) > 1
            and member_mask.any()
        )
        if not uses_donors and timeline.rows is not None:
            member_mask = timeline.member_mask
        is_donor = self._get_eligible_donors(member_mask)
        surgery_noise = rng.normal() / 2
        rows = []
        phases = []
        presence = []
        previous_phases = []
        for phase, seconds in timeline.phase_runs:
            segment = TimelineSegment(index, seconds)
            donor = int(rng.integers(len(is_donor)))
            if rng.random() < self.splice * uses_donors:
                while not is_donor[donor]:
                    donor = int(rng.integers(len(is_donor)))
                segment = (
                    self._find_phase_segment(donor, phase, previous_phases.count(phase)) or segment
                )
            log_scale = self._get_stretch_sd(phase, member_mask) * (surgery_noise + rng.normal())
            if self.rescale_spliced_phases and segment.timeline_index != index:
                log_durations = self._get_duration_model(member_mask).expected
                log_scale += (
                    log_durations[index, phase] - log_durations[segment.timeline_index, phase]
                )
            length = max(1, round(len(segment) * np.exp(log_scale)))
            replaces_rows = (
                uses_donors
                and self.input_swap_probability
                and rng.random() < self.input_swap_probability
            )
            if replaces_rows or self.timelines[segment.timeline_index].rows is None:
                segment = self._sample_donor_segment(
                    segment, phase, previous_phases.count(phase), is_donor, rng
                )
            source, indices = (
                self.timelines[segment.timeline_index],
                segment.resample_indices(length),
            )
            rows.append(source.read_rows()[indices])
            if source.presence is not None:
                presence.append(source.presence[indices])
            phases.append(np.full(length, phase))
            previous_phases.append(phase)
        return Timeline(
            np.concatenate(rows),
            np.concatenate(phases),
            member_mask,
            timeline.name,
            timeline.covariates,
            np.concatenate(presence) if presence else None,
        )
