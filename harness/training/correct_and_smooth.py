"""Correct and Smooth (Huang et al. 2021, arXiv:2010.13993), on any method's logits.

With S = D^(-1/2) A D^(-1/2), spread(X) iterates Z ← α S Z + (1 - α) X from Z = X. The training
nodes' errors are spread and added to the probabilities. The result is spread in turn, with the
training nodes' rows replaced by their labels.
"""

from collections.abc import Callable, Iterator, Sequence
from math import ceil, log

import torch
from torch import Tensor
from torch.nn import functional

from harness.data.graph import Graph
from harness.plugin.features import Features, densify
from harness.plugin.operator import Operator
from harness.tasks.node import TrainingLabels

# The candidates, among which validation chooses as in the paper. With 0 the step is left out.
CORRECTION_ALPHAS, SMOOTHING_ALPHAS = (0.0, 0.8), (0.0, 0.3, 0.6, 0.85)
# The name under which a saved model keeps the chosen pair.
ALPHAS_KEY = "correct_and_smooth"
_MAX_ITERATIONS, _TOLERANCE = 50, 1e-5
# An error that would have to be scaled up by more is too far from any training node to matter.
_MAX_ERROR_SCALE = 1000


def fit_correct_and_smooth(
    logits: Tensor, graph: Graph, train: TrainingLabels, score: Callable[[Tensor], float]
) -> tuple[Tensor, Tensor]:
    """Return the candidate logits with the highest `score`, and their two values of α."""
    candidates = _iterate_candidates(logits, graph, train, CORRECTION_ALPHAS, SMOOTHING_ALPHAS)
    logits, alphas = max(candidates, key=lambda candidate: score(candidate[0]))
    return logits, torch.tensor(alphas, dtype=torch.float64)


def correct_and_smooth(
    logits: Tensor, graph: Graph, train: TrainingLabels, correction: float, smoothing: float
) -> Tensor:
    """Map the logits of all nodes of `graph` to new ones, given each step's α."""
    return next(_iterate_candidates(logits, graph, train, [correction], [smoothing]))[0]


def _iterate_candidates(
    logits: Tensor,
    graph: Graph,
    train: TrainingLabels,
    correction_alphas: Sequence[float],
    smoothing_alphas: Sequence[float],
) -> Iterator[tuple[Tensor, tuple[float, float]]]:
    scale, logits = graph.degrees.clamp(min=1).rsqrt(), logits.detach().float()
    operator, (nodes, labels, _) = Operator.scaled(graph, scale, scale), train
    is_multilabel = labels.ndim == 2
    if is_multilabel:  # Each label is a problem of two classes. An unknown label has no error.
        probabilities = torch.cat([logits, -logits], dim=1).sigmoid()
        targets = torch.cat([labels, 1 - labels], dim=1).float()
        targets = targets.where(~targets.isnan(), probabilities[nodes])
    else:
        probabilities = logits.softmax(1)
        targets = functional.one_hot(labels, train.num_classes).float()
    for correction in correction_alphas:
        errors = torch.zeros_like(probabilities)
        errors[nodes] = targets - probabilities[nodes]
        mean_error = errors[nodes].abs().sum(1).mean()
        errors = _spread(errors, operator, correction, -1)
        # The paper's "autoscale": each error becomes as large as a training node's mean error.
        factors = mean_error / errors.abs().sum(1, keepdim=True)
        corrected = errors.mul_(factors.where(factors <= _MAX_ERROR_SCALE, 1)).add_(probabilities)
        corrected[nodes] = targets
        for smoothing in smoothing_alphas:
            result = _spread(corrected, operator, smoothing, 0).clamp(min=1e-12).log_()
            result = torch.sub(*result.chunk(2, dim=1)) if is_multilabel else result
            yield result, (correction, smoothing)


def _spread(start: Tensor, operator: Operator, alpha: float, minimum: float) -> Tensor:
    current = start
    for _ in range(min(ceil(log(_TOLERANCE, alpha)), _MAX_ITERATIONS) if alpha else 0):
        current = densify(Features(current).propagate(operator).matrix)
        current.lerp_(start, 1 - alpha).clamp_(minimum, 1)
    return current
