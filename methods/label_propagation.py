"""Label propagation (Zhu and Ghahramani 2002), which reads no feature and trains no network.

From the training nodes' one-hot labels Y₀ it iterates Y ← clamp(α A D⁻¹ Y + (1 - α) Y₀, 0, 1).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from harness import Features, Method, Operator, register, setting


@register("label-propagation", roles=["default", "baseline"], tasks=["node"])
@dataclass
class LabelPropagation(Method):
    """The training labels, spread along the edges."""

    alpha: float = setting(0.9, "Weight of the neighbours", low=0, below=1, search=(0.5, 0.99))
    iterations: int = setting(50, "Hops of propagation", low=1)

    claim = "exact"

    def predict_targets(self, targets: Tensor, train: Any) -> Tensor:
        graph, labels = self.graph, train.labels
        operator = Operator.scaled(graph, torch.ones(1), 1 / graph.degrees.clamp(min=1))
        is_multilabel = labels.ndim == 2
        if is_multilabel:  # Each label has a column for its positives and one for its negatives.
            known = torch.cat([labels == 1, labels == 0], dim=1).float()
        else:
            known = one_hot(labels, train.num_classes).float()
        y = start = known.new_zeros(graph.num_nodes, known.shape[1])
        start[train.nodes] = known
        for _ in range(self.iterations):
            y = Features(y).propagate(operator).matrix  # type: ignore[assignment]
            y.lerp_(start, 1 - self.alpha).clamp_(0, 1)
        # A node that no label reaches gets the classes' frequencies.
        logits = (y[targets] + 1e-30 * (known.sum(0) + 0.5)).log()
        return torch.sub(*logits.chunk(2, dim=1)) if is_multilabel else logits
