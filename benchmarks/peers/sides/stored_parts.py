"""A plugin, so that the product's Cluster-GCN steps are measured without its partitioning."""

import os
from dataclasses import dataclass

import numpy as np
import torch

from harness import Graph, register
from methods.clustergcn import ClusterGCN


@register("stored-parts")
@dataclass
class StoredParts(ClusterGCN):
    """Cluster-GCN on the parts in $PARTS_FILE, which the peers read too."""

    def prepare(self, graph: Graph) -> None:
        # The warm-up's graph is smaller.
        part = torch.from_numpy(np.load(os.environ["PARTS_FILE"]))[: graph.num_nodes]
        self.clusters = list(
            part.argsort(stable=True).split(part.unique(return_counts=True)[1].tolist())
        )
