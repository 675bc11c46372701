"""The metrics and methods of the built-in tasks, and of `score`."""

from collections.abc import Sequence

from ..estimators.phase import TemporalPhaseEstimator
from ..estimators.registry import ESTIMATORS
from ..processing.anticipation import EVENT_GROUPS, format_horizon
from .anticipation import ERROR_NAMES
from .classification import PREVALENCE_BASELINE
from .duration import MINUTES_BEFORE_END
from .event_histograms import MEAN_HISTOGRAM, ORACLE_HISTOGRAM
from .masks import MASK_METRIC_NAMES
from .metric_specs import MethodSpec, MetricCatalog, MetricSpec
from .segments import IOU_THRESHOLDS_PERCENT

MAJORITY_PHASE_BASELINE = "commonest-phase"
WHOLE_IMAGE_BASELINE = "whole-image"

_ERROR_S = MetricSpec(False, "s", minimum=0)
_SCORE = MetricSpec(True, minimum=0, maximum=1)
_ERROR_RATE = MetricSpec(False, minimum=0, maximum=1)
_DURATION_BASELINES = {
    "naive-mean": "which counts down from the mean duration",
    "naive-median": "which counts down from the median duration",
    "elapsed-median": "which uses only the elapsed time",
    "surgeon-median": "which knows that surgeon's past durations",
}

DURATION_METRICS = MetricCatalog(
    {
        "mae_s": MetricSpec(
            False, "s", minimum=0, summary=("mae_pooled_s", "coverage", "interval_score_s")
        ),
        **{f"mae_{name}_s": _ERROR_S for name in ("pooled", "short", "medium", "long")},
        **{f"mae_{minutes}min_before_end_s": _ERROR_S for minutes in MINUTES_BEFORE_END},
        **dict.fromkeys(("call_early_s", "call_late_s", "interval_score_s"), _ERROR_S),
        "coverage": MetricSpec(None, minimum=0, maximum=1),
        "width_s": MetricSpec(None, "s", minimum=0),
        "brier": _ERROR_RATE,
    },
    {
        name: MethodSpec(
            ("mae_s",), bool(estimator.network), estimator.input_type, _DURATION_BASELINES.get(name)
        )
        for name, estimator in ESTIMATORS.items()
        if estimator.predicts_duration
    },
)
PHASE_METRICS = MetricCatalog(
    {
        "accuracy": MetricSpec(
            True, minimum=0, maximum=1, summary=("jaccard", "f1", "edit", "f1_at_50")
        ),
        **dict.fromkeys(("precision", "recall", "jaccard", "f1", "edit"), _SCORE),
        **{
            f"f1_at_{percent}{suffix}": _SCORE
            for percent in IOU_THRESHOLDS_PERCENT
            for suffix in ("", "_pooled")
        },
        "segments": MetricSpec(None, minimum=0),
        "delay_s": _ERROR_S,
        "missed_changes": _ERROR_RATE,
    },
    {
        MAJORITY_PHASE_BASELINE: MethodSpec(
            ("accuracy",), False, baseline="which always predicts the majority phase"
        ),
        TemporalPhaseEstimator.name: MethodSpec(("accuracy",)),
    },
)
MASK_METRICS = MetricCatalog(
    {
        **dict.fromkeys(("iou", *MASK_METRIC_NAMES, "iou_pooled", "dice", "nsd"), _SCORE),
        "iou": MetricSpec(
            True,
            minimum=0,
            maximum=1,
            summary=("false_alarm_rate", "dice", "nsd", "hd95_px", "precision", "recall"),
        ),
        "false_alarm_rate": MetricSpec(False, minimum=0, maximum=1, summary=("iou_pooled",)),
        "hd95_px": MetricSpec(False, "px", minimum=0),
    },
    {WHOLE_IMAGE_BASELINE: MethodSpec(("iou",), False, baseline="which marks every pixel")},
)
CLASSIFICATION_METRICS = MetricCatalog(
    {
        "map": MetricSpec(True, minimum=0, maximum=1, summary=("balanced_accuracy",)),
        **dict.fromkeys(("ap", "balanced_accuracy"), _SCORE),
    },
    {
        PREVALENCE_BASELINE: MethodSpec(
            ("map",), False, baseline="which gives every frame the same score"
        )
    },
)


def build_anticipation_metrics(horizons_min: Sequence[float]) -> MetricCatalog:
    """Declare each error at each horizon. The wMAE at the longest horizon is primary."""
    suffixes = [format_horizon(horizon) for horizon in sorted(horizons_min, reverse=True)]
    metrics = {"wmae": MetricSpec(False, "min", minimum=0)}
    primary_names = []
    for group in EVENT_GROUPS:
        names = [f"{group}/{error}_{suffix}" for error in ERROR_NAMES for suffix in suffixes]
        summary = tuple(names[1 : len(suffixes)] or names[1:3])
        metrics |= dict.fromkeys(names, metrics["wmae"])
        metrics[names[0]] = MetricSpec(False, "min", minimum=0, summary=summary)
        primary_names.append(names[0])
    baseline = "which knows only when each event occurs in the mean training surgery"
    methods = {
        ORACLE_HISTOGRAM: MethodSpec(tuple(primary_names), False, "the true duration"),
        MEAN_HISTOGRAM: MethodSpec(tuple(primary_names), False, "the elapsed time", baseline),
    }
    return MetricCatalog(metrics, methods)
