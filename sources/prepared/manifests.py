"""The part of a model's manifest that its training data determines."""

from collections.abc import Sequence

import numpy as np

from ...core.manifest import DURATION_MODEL, SEGMENTATION_MODEL, Manifest, TrainingStatistics
from ...core.records import Fold
from ...estimators.duration_statistics import compute_default_horizon_s
from ...processing.mask_postprocessing import compute_alarm_area
from ...processing.timelines import compute_phase_durations_s
from .images import PreparedImages
from .surgeries import PreparedSurgeries


def build_surgery_manifest(
    data: PreparedSurgeries, fold: Fold, classes: Sequence[str], horizon_s: float | None = None
) -> Manifest:
    """Build a manifest without networks and methods, from the training surgeries of `fold`.

    Args:
        data: The data set.
        fold: The split.
        classes: The model's phase names.
        horizon_s: The horizon of `p_ends_soon`. None derives it from the durations.
    """
    names = fold.original_train
    durations_s = data.get_durations_s(names)
    phase_durations_s = compute_phase_durations_s(
        [data.get_phase_indices(name, classes) for name in names], len(classes)
    )
    statistics = TrainingStatistics(
        durations_s=sorted(durations_s),
        phase_mean_s=phase_durations_s.mean(0).tolist(),
        phase_median_s=np.median(phase_durations_s, 0).tolist(),
        horizon_s=horizon_s or compute_default_horizon_s(durations_s),
        tools=data.tools,
        feature_width=data.feature_width,
    )
    return Manifest(
        DURATION_MODEL,
        list(classes),
        data.input_type,
        data.size,
        statistics=statistics,
        crop=data.crop,
    )


def build_mask_manifest(data: PreparedImages, fold: Fold, class_indices: Sequence[int]) -> Manifest:
    """Build a manifest without networks and post-processing, from the training images of `fold`."""
    alarm_areas = [
        compute_alarm_area(data.get_area_fractions(fold.train, index)) for index in class_indices
    ]
    return Manifest(
        SEGMENTATION_MODEL,
        data.get_class_names(class_indices),
        data.input_type,
        data.size,
        statistics=TrainingStatistics(alarm_areas=alarm_areas),
        crop=data.crop,
    )
