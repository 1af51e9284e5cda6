"""Scores in percent. Labels are class indices, or a multi-label matrix with NaN for unknown."""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.errors import UsageError


def compute_score(metric: str, logits: Tensor, labels: Tensor, positive_class: int = 1) -> float:
    """With two classes, average precision is that of `positive_class`."""
    if metric in _RANKING_METRICS:
        return 100 * _average_over_classes(metric, logits, labels, positive_class)
    if labels.ndim == 1:
        predicted, num_classes = logits.argmax(1), logits.shape[1]
        is_correct = predicted == labels
        if metric != "macro-f1":  # With one label per node, micro-F1 is accuracy.
            return 100 * int(is_correct.sum()) / len(labels)
        true_positives = labels[is_correct].bincount(minlength=num_classes)
        totals = labels.bincount(minlength=num_classes) + predicted.bincount(minlength=num_classes)
    else:
        predicted, actual = (logits > 0) & ~labels.isnan(), labels > 0
        if metric == "accuracy":
            return 100 * int((predicted == actual).all(1).sum()) / len(labels)
        true_positives, totals = (predicted & actual).sum(0), predicted.sum(0) + actual.sum(0)
    if metric == "micro-f1":
        return 200 * int(true_positives.sum()) / max(int(totals.sum()), 1)
    # A class that is neither present nor predicted has no F1.
    return 200 * float((true_positives.double() / totals)[totals > 0].mean().nan_to_num())


def compute_link_score(metric: str, positives: Tensor, negatives: Tensor) -> float:
    """Score logits as OGB does. `negatives` is one shared vector, or has a row per positive."""
    if metric in _RANKING_METRICS:
        return 100 * _RANKING_METRICS[metric](positives, negatives.flatten())
    ascending = negatives.sort().values
    queries = positives[:, None] if negatives.ndim == 2 else positives
    num_not_below, num_above = (
        ascending.shape[-1] - torch.searchsorted(ascending, queries, right=right).flatten()
        for right in (False, True)
    )
    ranks = 1 + (num_above + num_not_below).double() / 2
    if metric == "mrr":
        return 100 * float(ranks.reciprocal().mean())
    if negatives.ndim == 1:  # Against shared negatives a tie is a miss.
        ranks = 1 + num_not_below
    return 100 * float((ranks <= float(metric.removeprefix("hits@"))).double().mean())


def compute_roc_auc(positives: Tensor, negatives: Tensor) -> float:
    negatives = negatives.sort().values
    num_below = torch.searchsorted(negatives, positives)
    num_not_above = torch.searchsorted(negatives, positives, right=True)
    return int((num_below + num_not_above).sum()) / (2 * len(negatives) * len(positives))


def compute_average_precision(positives: Tensor, negatives: Tensor) -> float:
    """Return the mean precision at each positive's score. Tied scores are predicted together."""
    positives, negatives = positives.sort().values, negatives.sort().values
    true_positives = len(positives) - torch.searchsorted(positives, positives)
    false_positives = len(negatives) - torch.searchsorted(negatives, positives)
    return float((true_positives.double() / (true_positives + false_positives)).mean())


_RANKING_METRICS: dict[str, Callable[[Tensor, Tensor], float]] = {
    "roc-auc": compute_roc_auc,
    "average-precision": compute_average_precision,
}


def _average_over_classes(metric: str, logits: Tensor, labels: Tensor, positive: int) -> float:
    """Average over the labels, or the classes against the rest, that have both outcomes."""
    if labels.ndim == 1:
        logits = _compute_log_odds(logits.double())
        labels = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        if logits.shape[1] == 2:
            logits, labels = logits[:, positive, None], labels[:, positive, None]
    groups = [(x[y > 0], x[y == 0]) for x, y in zip(logits.T, labels.T, strict=True)]
    values = [_RANKING_METRICS[metric](*pair) for pair in groups if all(map(len, pair))]
    if not values:
        raise UsageError(f"{metric} needs both outcomes among the validation and the test nodes")
    return sum(values) / len(values)


def _compute_log_odds(logits: Tensor) -> Tensor:
    """These rank like the softmax, whose confident outputs would round to 1 and tie."""
    log_p = logits.log_softmax(1)
    maxima, argmax = logits.max(1, keepdim=True)
    others = logits.scatter(1, argmax, -torch.inf).logsumexp(1, keepdim=True)
    return (log_p - torch.log1p(-log_p.exp())).scatter_(1, argmax, maxima - others)
