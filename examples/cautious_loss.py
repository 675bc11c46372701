"""A custom loss: `time_lstm.loss=cautious_loss:CautiousError`."""

import torch

from lapsight.models import DurationLoss


class CautiousError(DurationLoss):
    """Absolute error in which underestimating the remaining time is weighted by `penalty`."""

    def __init__(self, penalty=2.0):
        super().__init__()
        self.penalty = penalty

    def forward(self, predicted, truth):
        error = predicted - truth[:, None]
        return torch.where(error < 0, -self.penalty * error, error).mean(1)
