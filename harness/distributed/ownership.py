"""Which rank owns each node."""

import torch
from torch import Tensor

from harness.data.graph import Graph
from harness.distributed.group import RankGroup
from harness.plugin.partitioning import Partitioner, partition
from harness.plugin.rng import Rng


class Ownership:
    """A partition of the nodes with one part for each rank."""

    def __init__(self, graph: Graph, group: RankGroup, partitioner: Partitioner, seed: int) -> None:
        owners = torch.empty(graph.num_nodes, dtype=torch.int16)

        def assign_owners() -> Tensor:
            parts = partition(graph, group.size, Rng(seed, "ranks"), partitioner)
            for rank, nodes in enumerate(parts):
                owners[nodes] = rank
            return owners.view(torch.uint8)

        # One rank partitions, since METIS may give different parts on different machines.
        group.compute_on_first_rank(assign_owners, owners.view(torch.uint8))
        self.group, self.owners = group, owners
        self.nodes = (owners == group.rank).nonzero().squeeze(1)

    def is_owned(self, ids: Tensor) -> Tensor:
        return self.owners[ids] == self.group.rank

    def group_by_owner(self, ids: Tensor) -> list[Tensor]:
        """Return for each rank the indices in `ids` of the nodes that it owns."""
        owners = self.owners[ids].long()
        counts = owners.bincount(minlength=self.group.size)
        return list(owners.argsort(stable=True).split(counts.tolist()))
