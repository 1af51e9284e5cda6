"""Class weights and decision thresholds for rare labels."""

import torch
from torch import Tensor

# Labels are imbalanced if a class has less than this fraction of the commonest class's nodes, or
# if a multi-label matrix has less than this fraction of positives.
_MAX_RARE_FRACTION = 0.1


def is_imbalanced(labels: Tensor) -> bool:
    if labels.ndim == 2:
        return bool(labels.nanmean() < _MAX_RARE_FRACTION)
    counts = labels.bincount()
    return bool(counts[counts > 0].min() < _MAX_RARE_FRACTION * counts.max())


def compute_class_weights(labels: Tensor, num_classes: int) -> Tensor:
    """Return weights by inverse square-root frequency, which keeps the loss's variance moderate."""
    if labels.ndim == 2:
        num_positives = (labels > 0).sum(0).clamp(min=1)
        return ((labels == 0).sum(0) / num_positives).sqrt().clamp(min=1)
    weights = labels.bincount(minlength=num_classes).clamp(min=1).rsqrt()
    return weights / weights[labels].mean()


def find_minority_class(labels: Tensor, num_classes: int) -> int:
    """Return the rarest class that occurs, and of equally rare ones the last."""
    counts = labels.bincount(minlength=num_classes)
    return num_classes - 1 - int(counts.where(counts > 0, len(labels) + 1).flip(0).argmin())


def find_best_threshold(scores: Tensor, is_positive: Tensor) -> float:
    """Return the t for which predicting `scores > t` has the highest F1, or 0 without positives."""
    if not is_positive.any():
        return 0.0
    scores, order = scores.sort(descending=True)
    counts = torch.arange(1, len(scores) + 1, device=scores.device)
    f1 = is_positive[order].cumsum(0) / (counts + is_positive.sum())
    next_scores = torch.cat([scores[1:], scores[-1:] - 1])
    best = f1.where(scores > next_scores, -1).argmax()  # A threshold cannot separate a tie.
    return float(scores[best] + next_scores[best]) / 2
