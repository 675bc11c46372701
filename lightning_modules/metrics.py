"""torchmetrics `Metric`s that gather from every rank, then use the formulas of `evaluation`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ..core.lightning_internals import is_metric_synced
from ..evaluation.anticipation import EventPrediction, compute_mean_weighted_mae
from ..evaluation.classification import LabelPrediction, compute_mean_average_precision
from ..evaluation.duration import compute_absolute_errors_s
from ..evaluation.masks import compute_iou, detect_false_alarms
from ..evaluation.phases import compute_accuracy
from ..evaluation.results import compute_mean
from ..processing.timelines import UNLABELLED


class _RowMetric(Metric):
    """A metric whose state has one row for each item, so it needs no sizes in advance."""

    full_state_update = False
    is_differentiable = False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx="cat")

    def _append_rows(self, is_valid: Tensor | None, *columns: Tensor) -> None:
        """Append all rows, with `is_valid` as a column: selecting some would block the host."""
        if is_valid is None:
            is_valid = torch.ones_like(columns[0])
        flat = [column.detach().float().flatten() for column in (is_valid, *columns)]
        self.rows.append(torch.stack(flat, dim=1))

    def _gather_columns(self) -> np.ndarray:
        """Gather the valid rows of all ranks as [columns, rows]. Every rank must call it."""
        needs_sync = not is_metric_synced(self)  # `compute` is called with the state synced
        with self.sync_context(should_sync=needs_sync, should_unsync=needs_sync):
            rows = dim_zero_cat(self.rows).cpu().double().numpy()
        return rows[rows[:, 0] > 0, 1:].T

    def _compute_mean_tensor(self, values: object) -> Tensor:
        return torch.tensor(compute_mean(np.array(values)), device=self.device)


def _group_by_surgery(surgery_ids: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """Split `columns` into one array [columns, rows] for each surgery."""
    table = np.stack(columns)
    return [table[:, surgery_ids == surgery_id] for surgery_id in np.unique(surgery_ids)]


class SurgeryAccuracy(_RowMetric):
    """Phase accuracy over each surgery's labeled seconds, averaged over surgeries."""

    higher_is_better = True

    def update(
        self, predicted: Tensor, truth: Tensor, surgery: Tensor, is_valid: Tensor | None = None
    ) -> None:
        """Add N predictions.

        Args:
            predicted: Predicted phase indices, shape [N].
            truth: Target phase indices, shape [N]. Entries of -1 are ignored.
            surgery: Integer surgery ids, shape [N], which identify a surgery across ranks.
            is_valid: Which entries to score, shape [N]. Default: all.
        """
        is_labeled = truth != UNLABELLED
        is_valid = is_labeled if is_valid is None else is_labeled & is_valid
        self._append_rows(is_valid, surgery, predicted == truth)

    def compute(self) -> Tensor:
        return self._compute_mean_tensor(
            [
                compute_accuracy(is_correct)
                for (is_correct,) in _group_by_surgery(*self._gather_columns())
            ]
        )


class SurgeryMAE(_RowMetric):
    """The mean absolute error over each surgery's seconds, averaged over surgeries."""

    higher_is_better = False

    def update(
        self,
        predicted: Tensor,
        truth: Tensor,
        surgery: Tensor,
        duration_s: Tensor | None = None,
        is_valid: Tensor | None = None,
    ) -> None:
        """Add N predictions.

        Args:
            predicted: Predicted values, such as remaining seconds, shape [N].
            truth: Target values in the same unit, shape [N].
            surgery: Integer surgery ids, shape [N], which identify a surgery across ranks.
            duration_s: The duration of each value's surgery, shape [N], for `by_surgery`.
                Default: the surgery's largest target value.
            is_valid: Which entries to score, shape [N]. Default: all.
        """
        duration_s = truth if duration_s is None else duration_s
        self._append_rows(is_valid, surgery, predicted, truth, duration_s)

    def by_surgery(self) -> tuple[np.ndarray, list[int]]:
        """Return each surgery's MAE and duration in seconds, by id. Every rank must call it."""
        surgeries = _group_by_surgery(*self._gather_columns())
        mae = [
            compute_absolute_errors_s(predicted, target).mean()
            for predicted, target, _ in surgeries
        ]
        return np.array(mae), [int(durations_s.max()) for _, _, durations_s in surgeries]

    def compute(self) -> Tensor:
        return self._compute_mean_tensor(self.by_surgery()[0])


class LabelAveragePrecision(_RowMetric):
    """Average precision over all frames, averaged over the labels that have a positive frame."""

    higher_is_better = True

    def update(self, scores: Tensor, targets: Tensor, is_valid: Tensor | None = None) -> None:
        """Add N frames.

        Args:
            scores: Logits or probabilities, shape [N, labels].
            targets: 0, 1, or NaN where a label is not annotated, shape [N, labels].
            is_valid: Which frames to score, shape [N]. Default: all.
        """
        self._append_rows(is_valid, *targets.unbind(1), *scores.unbind(1))

    def compute(self) -> Tensor:
        prediction = LabelPrediction(*np.hsplit(self._gather_columns().T, 2))
        return self._compute_mean_tensor(compute_mean_average_precision([prediction]))


class AnticipationMAE(_RowMetric):
    """wMAE in minutes over all seconds, averaged over events and horizons.

    Args:
        events: The names of the tools and phases.
        horizons_min: The horizons.
    """

    higher_is_better = False

    def __init__(self, events: Sequence[str], horizons_min: Sequence[float]) -> None:
        super().__init__()
        self.events = list(events)
        self.horizons_min = list(horizons_min)

    def update(
        self, minutes: Tensor, time_to_event_s: Tensor, is_valid: Tensor | None = None
    ) -> None:
        """Add predictions.

        Args:
            minutes: The predictions, shape [..., events, horizons].
            time_to_event_s: The targets, without a horizon, shape [..., events].
            is_valid: Which entries to score, shape [...]. Default: all.
        """
        self._append_rows(is_valid, *time_to_event_s.unbind(-1), *minutes.flatten(-2).unbind(-1))

    def gather_prediction(self) -> EventPrediction:
        """Return the rows of all ranks. Every rank must call it."""
        targets, minutes = np.hsplit(self._gather_columns().T, [len(self.events)])
        shape = (len(targets), len(self.events), len(self.horizons_min))
        # Undo the float32 rounding of a prediction at the horizon.
        return EventPrediction(self.events, targets, minutes.reshape(shape).round(5))

    def compute(self) -> Tensor:
        prediction = self.gather_prediction()
        return self._compute_mean_tensor(compute_mean_weighted_mae([prediction], self.horizons_min))


class ImageIoU(_RowMetric):
    """IoU for each image, averaged over the images that contain a class, then over classes.

    torchmetrics' `MeanIoU` cannot ignore pixels of unknown state, and scores absent classes.

    Args:
        classes: The number of classes.
    """

    higher_is_better = True

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def update(
        self, predicted: Tensor, target: Tensor, class_index: Tensor, is_valid: Tensor | None = None
    ) -> None:
        """Add N (class, image) pairs.

        Args:
            predicted: Boolean masks, shape [N, H, W].
            target: 1, 0, or -1 for unknown, shape [N, H, W].
            class_index: The class of each mask, shape [N].
            is_valid: Which pairs to score, shape [N]. Default: all.
        """
        # torchmetrics' `binary_stat_scores` fails on a single image, and on none.
        is_positive = target == 1
        is_negative = target == 0
        tp = (predicted & is_positive).flatten(1).sum(1)
        fp = (predicted & is_negative).flatten(1).sum(1)
        fn, tn = is_positive.flatten(1).sum(1) - tp, is_negative.flatten(1).sum(1) - fp
        self._append_rows(is_valid, class_index, tp, fp, fn, tn)

    def update_counts(
        self, class_index: Tensor, tp: Tensor, fp: Tensor, fn: Tensor, tn: Tensor | None = None
    ) -> None:
        """Add N (class, image) pairs whose pixels are counted. All arguments have the shape [N].

        Args:
            class_index: The class of each pair.
            tp: True positives.
            fp: False positives.
            fn: False negatives.
            tn: True negatives, which only the false alarm rate needs. Default: 0.
        """
        self._append_rows(None, class_index, tp, fp, fn, torch.zeros_like(tp) if tn is None else tn)

    def by_class(self) -> list[float]:
        """Return each class's IoU, or NaN if no image contains it. Every rank must call it."""
        class_index, tp, fp, fn, _ = self._gather_columns()
        scores = compute_iou(tp, fp, fn)
        return [compute_mean(scores[class_index == index]) for index in range(self.classes)]

    def compute_false_alarm_rate(self, alarm_areas: Sequence[float]) -> float:
        """Return the false alarm rate, or NaN if no class is absent. Every rank must call it.

        Args:
            alarm_areas: For each class, the fraction of the image that a false alarm exceeds.
        """
        class_index, tp, fp, fn, tn = self._gather_columns()
        areas = [alarm_areas[int(index)] for index in class_index]
        alarms = detect_false_alarms(np.stack([tp, fp, fn, tn], axis=1), areas)
        return compute_mean(alarms[(tp + fn == 0) & (fp + tn > 0)].astype(float))

    def compute(self) -> Tensor:
        return self._compute_mean_tensor(self.by_class())
