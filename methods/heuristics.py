"""Link heuristics, which train no network: score(u, v) = Σ_{w ∈ N(u) ∩ N(v)} f(d_w).

f is 1 for common neighbours, 1 / ln d for Adamic and Adar (2003), and 1 / d for resource
allocation (Zhou, Lü and Zhang 2009, arXiv:0901.0553).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness import Graph, Method, register

# Pairs are scored in chunks whose neighbour lists have about this many entries.
CHUNK_ENTRIES = 2**22


@register("common-neighbours", roles=["default", "baseline"], tasks=["link"])
@dataclass
class CommonNeighbours(Method):
    """The number of neighbours that two nodes share."""

    claim = "exact"

    def compute_weights(self, degrees: np.ndarray) -> np.ndarray:
        return np.ones(len(degrees))

    def prepare(self, graph: Graph) -> None:
        self.adjacency, self.degrees = graph.to_scipy(), graph.degrees.cpu().numpy()
        # A common neighbour of two nodes has degree 2 or more.
        self.weights = self.compute_weights(self.degrees.clip(min=2))

    def predict_targets(self, targets: Tensor, train: Any) -> Tensor:
        pairs = targets.cpu().numpy()
        chunk_ids = self.degrees[pairs].sum(axis=1).cumsum() // CHUNK_ENTRIES
        scores = [
            self.adjacency[chunk[:, 0]].multiply(self.adjacency[chunk[:, 1]]) @ self.weights
            for chunk in np.split(pairs, np.flatnonzero(np.diff(chunk_ids)) + 1)
        ]
        # Rounding to float32 restores the ties between equal sums of differently ordered terms.
        return torch.from_numpy(np.concatenate(scores)).float()


@register("adamic-adar", roles=["default", "baseline"], tasks=["link"])
@dataclass
class AdamicAdar(CommonNeighbours):
    """Shared neighbours, each weighted by the inverse logarithm of its degree."""

    def compute_weights(self, degrees: np.ndarray) -> np.ndarray:
        return 1 / np.log(degrees)


@register("resource-allocation", roles=["default", "baseline"], tasks=["link"])
@dataclass
class ResourceAllocation(CommonNeighbours):
    """Shared neighbours, each weighted by its inverse degree."""

    def compute_weights(self, degrees: np.ndarray) -> np.ndarray:
        return 1 / degrees
