"""GNNAutoScale (Fey et al. 2021, arXiv:2106.05609): history for the edges that leave a batch.

For a batch B, P h is estimated by Σ_{u ∈ B} P_vu h_u + Σ_{u ∉ B} P_vu h̄_u, where h̄ is history.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from harness import Batch, Graph, Method, Partitioner, Rng, partition, register, setting

from .clustergcn import draw_unions


@register("gas")
@dataclass
class GNNAutoScale(Method):
    """Batches of clusters that drop no edge: neighbours outside the batch are read from history."""

    parts: int | None = setting(None, "Parts of the partition", low=1, spread=4)
    q: int | None = setting(None, "Parts a batch", low=1, spread=2)
    partitioner: Partitioner = setting("metis", "How the graph is cut")

    # Stale history biases it. With fresh history its forward pass is exact.
    claim = "biased"
    size_setting = "q"
    accepts_fractional_size = True

    def prepare(self, graph: Graph) -> None:
        self.parts = self.parts or max(graph.num_nodes // 1600, 24)
        self.q = self.q or 8
        self.clusters = partition(graph, self.parts, self.rng("partition"), self.partitioner)

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        assert self.q
        for nodes in draw_unions(self.clusters, self.q, rng):
            block = self.exact.restrict(nodes, nodes).with_history()
            yield Batch(self.labelled(nodes), [block] * self.hops)
