"""ShaDow-GNN (Zeng et al. 2021, arXiv:2201.07858): a subgraph for each target.

Every layer runs on the subgraph that a few sampled hops around the target induce, in training and
in evaluation. The model may therefore be deeper than the subgraph, at a cost linear in its depth.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness import Batch, Method, Operator, Rng, register, setting


@register("shadow")
@dataclass
class ShaDow(Method):
    """Each target has a subgraph of its own, on which all layers run."""

    depth: int = setting(2, "Hops that a subgraph reaches from its target", low=1)
    fanout: int = setting(5, "Neighbours a node, at every hop", low=1, spread=2)
    batch_size: int = setting(512, "Targets a step", low=1, spread=4)

    claim = "biased"
    paper_layer = "sage"
    evaluates_on_samples = True
    size_setting = "fanout"
    accepts_fractional_size = True

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        adjacency, n = Operator.sum(self.graph), self.graph.num_nodes
        # Node v in subgraph i has the key i n + v. The targets' own copies come first.
        keys = frontier = torch.arange(len(targets), device=targets.device) * n + targets
        for _ in range(self.depth):
            drawn = adjacency.sample(frontier % n, self.fanout, rng)
            frontier = (drawn.per_entry(frontier // n) * n + drawn.columns).unique()
            frontier = frontier[~torch.isin(frontier, keys, assume_unique=True)]
            keys = torch.cat([keys, frontier])
        return Batch(targets, [self.copy_subgraphs(keys % n, keys // n)] * self.hops)
