"""Cluster-GCN (Chiang et al. 2019, arXiv:1905.07953): each batch is a few parts of a partition.

A batch B uses the operator of its induced subgraph, P(A[B, B]), in place of P.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness import (
    Batch,
    Graph,
    Method,
    Operator,
    Partitioner,
    Rng,
    UnsupportedError,
    partition,
    register,
    setting,
)


def draw_unions(clusters: Sequence[Tensor], q: float, rng: Rng) -> Iterator[Tensor]:
    """Yield one epoch of unions. With a float q, from calibration, they average q clusters.

    The clusters that would fill only part of a union are then left out of this epoch.
    """
    if isinstance(q, int):
        yield from rng.unions(clusters, q)
        return
    q = min(q, len(clusters))
    num_unions = int(len(clusters) / q)
    num_used = int(num_unions * q + float(rng.uniform(1)))
    for indices in rng.permutation(len(clusters))[:num_used].tensor_split(num_unions):
        yield torch.cat([clusters[index] for index in indices.tolist()])


@register("clustergcn", roles=["default"])
@dataclass
class ClusterGCN(Method):
    """Several small parts a batch, regrouped each epoch, with the edges between them."""

    parts: int | None = setting(None, "Parts of the partition, p", low=1, spread=4)
    q: int | None = setting(None, "Parts a batch", low=1, spread=2)
    partitioner: Partitioner = setting("metis", "How the graph is cut")
    diagonal: float | None = setting(
        None, "Diagonal enhancement: use T + λ diag(T), where T = (D + I)⁻¹ (A + I)", low=0
    )

    # Nothing makes up for the edges that leave the batch.
    claim = "biased"
    size_setting = "q"
    accepts_fractional_size = True
    # A batch that holds every part loses none.
    audit_settings = ({"parts": 4, "q": 4},)

    def check(self) -> None:
        if self.diagonal is not None and self.layer not in ("gcn", "sage", "gcnii"):
            raise UnsupportedError(f"diagonal sets edge weights, which {self.layer} may not read")

    def operator(self, graph: Graph) -> Operator:
        if self.diagonal is None:
            return super().operator(graph)
        inverse_degrees = 1 / (graph.degrees + 1)
        return Operator.scaled(
            graph, inverse_degrees, torch.ones_like(inverse_degrees), loop=1 + self.diagonal
        )

    def get_default_parts(self, nodes: int) -> int:
        return max(nodes // 160, 10)  # the size of the paper's parts on Reddit and Amazon2M

    def prepare(self, graph: Graph) -> None:
        self.parts = self.parts or self.get_default_parts(graph.num_nodes)
        self.q = self.q or min(max(self.parts // 3, 2), 20)
        self.clusters = partition(graph, self.parts, self.rng("partition"), self.partitioner)

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        assert self.q
        for nodes in draw_unions(self.clusters, self.q, rng):
            # The batch is normalised with its own degrees.
            subgraph_operator = self.operator_on(self.graph.subgraph(nodes))
            block = subgraph_operator.placed(nodes, self.graph.num_nodes)
            yield Batch(self.labelled(nodes), [block] * self.hops)


@register("clustergcn-vanilla", roles=["default"])
@dataclass
class VanillaClusterGCN(ClusterGCN):
    """One large part a batch, so that no cut edge is ever seen."""

    q: int | None = setting(1, "Parts a batch", low=1)

    size_setting = "parts"
    accepts_fractional_size = False

    def get_default_parts(self, nodes: int) -> int:
        return max(nodes // 3200, 10)  # batches as large as with 20 small parts
