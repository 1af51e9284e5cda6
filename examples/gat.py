"""A PyG layer on sampled blocks: GAT (Veličković et al. 2018, arXiv:1710.10903).

gnn-harness run --plugin examples/gat.py --method gat --method graphsage
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor
from torch_geometric.nn import GATConv

from harness import Batch, Hop, Layer, Method, Rng, register, setting


@register("gat")
@dataclass
class SampledGAT(Method):
    """Attention over a uniform sample of each node's neighbours."""

    fanout: int = setting(10, "Neighbours a node, at every hop", low=1)
    heads: int = setting(2, "Attention heads, which are averaged", low=1)
    batch_size: int = setting(512, "Targets a step", low=1)

    # A softmax over a sample is not an unbiased estimate of the softmax over all neighbours.
    claim = "biased"
    # The mean's rows hold no loop. GATConv adds its own.
    paper_layer = "sage"

    def network(self, widths: Sequence[int]) -> list[Layer]:
        return [Attention(*shape, self.heads) for shape in pairwise(widths)]

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        for nodes in rng.minibatches(targets, self.batch_size):
            yield self.expand(nodes, lambda rows, hop: self.exact.sample(rows, self.fanout, rng))


class Attention(Layer):
    name = "gat"
    reads_self = True

    def __init__(self, in_width: int, out_width: int, heads: int) -> None:
        super().__init__(in_width, out_width)
        self.conv = GATConv(in_width, out_width, heads, concat=False)

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        return self.conv(*hop.bipartite(h))
