"""GraphSAGE over random-walk neighbourhoods, as in PinSAGE (Ying et al. 2018, arXiv:1806.01973).

P_vu is u's fraction of the visits to the k nodes that a walk from v visits most.
"""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from harness import Batch, Block, Graph, Method, Operator, Rng, random_walks, register, setting


@register("graphsage-rwr")
@dataclass
class GraphSAGERWR(Method):
    """Each node averages the nodes that a walk with restart visits most, by their visits."""

    neighbours: int = setting(10, "Most visited nodes kept", low=1, spread=2)
    steps: int = setting(200, "Steps walked from each node", low=1)
    restart: float = setting(
        0.5, "Chance of returning to the start before a step", low=0, below=1, search=(0.25, 0.75)
    )
    batch_size: int = setting(512, "Targets a step", low=1, spread=4)

    # The walks define an operator of their own, which training and evaluation both use whole.
    claim = "exact"
    paper_layer = "sage"
    keeps_operator = True  # Read when a model of 0.2.2 is opened.
    size_setting = "neighbours"
    accepts_fractional_size = True

    def operator(self, graph: Graph) -> Operator:
        # Walking in the order of the nodes' keys makes P independent of an import's row order.
        order = graph.keys.argsort(stable=True)
        adjacency = graph.subgraph(order).to_scipy().sorted_indices()
        indptr, indices = (
            torch.as_tensor(x).to(graph.device) for x in (adjacency.indptr, adjacency.indices)
        )
        ranks = order.argsort().cpu().numpy()
        return Operator(self.count_visits(Graph(indptr, indices)).to_scipy()[ranks][:, ranks])

    def count_visits(self, graph: Graph) -> Operator:
        rng, blocks = self.rng("walks"), []
        for starts in graph.nodes.split(max(2**17 // self.steps, 1)):
            visited = random_walks(graph, starts, self.steps, rng, self.restart).sort().values
            visits = torch.searchsorted(visited, visited, right=True)
            visits -= torch.searchsorted(visited, visited)
            # Count each node at its first index only, and never the start.
            visits[:, 1:] *= visited[:, 1:] != visited[:, :-1]
            visits *= visited != starts[:, None]
            counts, indices = visits.topk(ceil(k := min(self.neighbours, self.steps)))
            if k % 1:  # That fraction of the nodes keeps one more.
                counts[:, -1] *= self.rng("rounding").uniform_at(starts) < k % 1
            block = Block.from_table(starts, visited.gather(1, indices), counts, graph.num_nodes)
            blocks.append(block.row_normalised())
        return Operator.from_blocks(blocks)

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        return self.expand(targets, lambda rows, hop: self.exact.rows(rows))
