"""The linear probe: a per-frame classifier that reduces features to class probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

MAX_PRINCIPAL_COMPONENTS = 512
MAX_LBFGS_ITERATIONS = 60


class Probe(nn.Module):
    """A linear classifier from features [N, inputs] to probabilities [N, outputs]."""

    def __init__(self, inputs: int, outputs: int, is_multilabel: bool = False) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.is_multilabel = is_multilabel

    def forward(self, features: Tensor) -> Tensor:
        logits = self.linear(features)
        return logits.sigmoid() if self.is_multilabel else logits.softmax(-1)


@dataclass(frozen=True)
class _PCAProjection:
    """Standardization and PCA, which bound the cost of fitting for any feature width."""

    mean: Tensor
    matrix: Tensor

    @staticmethod
    def from_features(features: Tensor) -> _PCAProjection:
        mean = features.mean(0)
        sd = features.std(0, correction=0)
        # The added variance bounds the scale of columns that are nearly constant in training.
        scale = 1 / (sd.square() + 0.1 * sd.square().mean() + 1e-12).sqrt()
        if len(mean) <= MAX_PRINCIPAL_COMPONENTS:
            matrix = scale.diag()
        else:
            rank = min(MAX_PRINCIPAL_COMPONENTS, len(features))
            matrix = scale[:, None] * torch.svd_lowrank((features - mean) * scale, rank, 1)[2]
        rms_norm = ((features - mean) @ matrix).square().sum(1).mean().sqrt()
        return _PCAProjection(mean, matrix / rms_norm.clamp(min=1e-6))

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix


def fit_probes(
    features: Tensor, targets: Tensor, class_count: int, weights: Tensor, penalties: Tensor
) -> list[Probe]:
    """Fit several logistic regressions to the same frames in one optimization.

    Args:
        features: Frame features, shape [N, inputs].
        targets: Class indices [N], or binary labels [N, class_count] with NaN where missing.
        class_count: Number of classes or labels.
        weights: 1 for each frame that a probe trains on and otherwise 0, shape [probes, N]. Rare
            classes then get the same total weight as frequent ones.
        penalties: L2 penalty on each probe's coefficients, shape [probes].

    Returns:
        The frozen probes, with the projection folded into their weights.
    """
    projection = _PCAProjection.from_features(features)
    x = projection(features)
    is_multilabel = targets.ndim == 2
    if is_multilabel:
        masks = weights[:, None] * torch.stack([targets.T == 0, targets.T == 1])[:, None]
        weights = (masks / masks.sum(-1, keepdim=True).clamp(min=1)).sum(0)
    else:
        weights = weights / (weights @ nn.functional.one_hot(targets).float())[:, targets].clamp(1)
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-12)
    targets = (targets.T.nan_to_num() if is_multilabel else targets).expand_as(weights)
    compute_losses = binary_cross_entropy_with_logits if is_multilabel else cross_entropy
    # Equalize the loss curvature across coefficients, so that L-BFGS needs few iterations.
    preconditioner = (0.1 * x.square().mean(0) + 2 * penalties[:, None]).rsqrt()[:, None]
    raw_coefficients = torch.zeros(len(penalties), class_count, x.shape[1], requires_grad=True)
    bias = torch.zeros(len(penalties), class_count, 1, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [raw_coefficients, bias],
        max_iter=MAX_LBFGS_ITERATIONS,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        logits = (raw_coefficients * preconditioner) @ x.T + 3 * bias
        losses = compute_losses(logits, targets, reduction="none")
        total_loss = (losses * weights).sum() + (raw_coefficients * preconditioner).square().sum(
            (1, 2)
        ) @ penalties
        total_loss.backward()
        return total_loss

    optimizer.step(compute_objective)
    probes = []
    for coefficients, offset in zip(
        (raw_coefficients * preconditioner).detach(), 3 * bias.detach(), strict=True
    ):
        weight = coefficients @ projection.matrix.T
        probe = Probe(features.shape[1], class_count, is_multilabel).requires_grad_(False)
        probe.linear.load_state_dict(
            {"weight": weight, "bias": offset[:, 0] - weight @ projection.mean}
        )
        probes.append(probe)
    return probes
