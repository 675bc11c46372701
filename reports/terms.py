"""The definitions that a page shows as tooltips."""

DEFINITIONS = {
    "95% CI": "Confidence interval, from a bootstrap over surgeries and the variance between seeds",
    "Accuracy": "The fraction of a surgery's seconds with the correct phase",
    "AP": "Average precision: the area under the precision-recall curve",
    "Balanced accuracy": "The mean of sensitivity and specificity, at a probability of 0.5",
    "Brier": "The mean squared error of the probability of ending within the horizon",
    "Calls early (s)": "The time by which the first prediction within the horizon is too early",
    "Calls late (s)": "The time by which the first prediction within the horizon is too late",
    "Coverage": "The fraction of seconds whose true remaining time is in the 80% interval",
    "Delay (s)": "The time from a true phase transition until the new phase is predicted",
    "Dice": "Twice the intersection of two masks over the sum of their areas. It equals F1",
    "Difference": "The paired difference, on the same surgeries",
    "Edit score": "One minus the normalized Levenshtein distance between the segment sequences",
    "eMAE": "MAE over the seconds whose event is within the last tenth of the horizon",
    "Empty predictions": "Images that contain the class, but in which no pixel is predicted",
    "F1": "The harmonic mean of precision and recall",
    **{
        f"F1@{percent}": f"Segmental F1: a segment is correct at an IoU of {percent}% or more"
        for percent in (10, 25, 50)
    },
    "False alarm rate": "False alarms over negative images: an image-level false positive rate",
    "False alarms": "Negative images in which the predicted area exceeds the 10th percentile of "
    "the class's training masks",
    "HD95": "The 95th percentile Hausdorff distance between the two boundaries",
    "inMAE": "MAE over the seconds whose event is within the horizon",
    "Interval score (s)": "The interval's width, plus 10 times the distance to a target outside it",
    "IoU": "Intersection over union, averaged over the images that contain the class",
    "Jaccard": "Intersection over union of the true and the predicted seconds of a phase",
    "MAE": "Mean absolute error",
    "mAP": "Average precision, averaged over labels",
    "Mean": "The mean over classes. Counts are totals, and the false alarm rate is pooled",
    "Missed changes": "The fraction of true phase transitions that are never predicted",
    "Negative images": "Images that are known not to contain the class",
    "NSD": "Normalized surface Dice: the fraction of both boundaries within a tolerance of the "
    "other",
    "outMAE": "MAE over the seconds whose event is beyond the horizon",
    "pMAE": "MAE over the seconds whose prediction is within 10% to 90% of the horizon",
    "Pooled IoU": "IoU of the pixels of all images together, including negative images",
    "Pooled MAE": "MAE over all seconds together, so that long surgeries weigh more",
    "Precision": "True positives over predicted positives",
    "Recall": "True positives over actual positives, also called sensitivity",
    "Prevalence": "The fraction of positive frames, which is the AP of a random classifier",
    "Segments": "The number of predicted runs of consecutive seconds in one phase",
    "Undefined precisions": "Phases that occur in a surgery, but are never predicted in it",
    "Verdict": "Whether the difference is significant at the 5% level",
    "wMAE": "The mean of inMAE and outMAE",
    "commonest-phase": "Baseline: always predicts the majority phase of the training set",
    "elapsed-median": "Baseline: the median remaining time of training surgeries that lasted this "
    "long",
    "forecast": "An ensemble of temporal networks that predicts calibrated quantiles",
    "mean-hist": "MeanHist baseline: when each event occurs in the mean training surgery",
    "naive-mean": "Baseline: the mean training duration minus the elapsed time",
    "naive-median": "Baseline: the median training duration minus the elapsed time",
    "oracle-hist": "OracleHist baseline: MeanHist, scaled to the surgery's true duration",
    **{
        f"phase-{source}-{statistic}": f"PhaseInferred: the {statistic} durations of the phases "
        f"that remain, from {description} phases"
        for source, description in (("gt", "the true"), ("lstm", "predicted"))
        for statistic in ("mean", "median")
    },
    "relaxed (legacy)": "The M2CAI script's protocol, which tolerates errors near transitions",
    "surgeon-median": "Baseline: elapsed-median on the same surgeon's training surgeries",
    "time-lstm": "Time-LSTM: regression of the remaining time from the frames' features",
    "whole-image": "Baseline: predicts every pixel",
}


def find_definition(term: str) -> str | None:
    """Find the definition of `term`, or of the acronym with which it starts."""
    first_word = term.partition(" ")[0]
    is_acronym = sum(map(str.isupper, first_word)) > 1
    return DEFINITIONS.get(term) or (DEFINITIONS.get(first_word) if is_acronym else None)
