"""Graph partitioning."""

import heapq
from importlib import import_module
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from harness.data.graph import Graph
from harness.errors import PluginError, create_unknown_name_error
from harness.plugin.metis import partition_with_metis
from harness.plugin.rng import Rng

Partitioner = Literal["metis", "louvain", "random"]


def partition(graph: Graph, parts: int, rng: Rng, by: Partitioner = "metis") -> list[Tensor]:
    """Split the nodes into at most `parts` disjoint, non-empty sets."""
    if by not in _PARTITIONERS:
        raise create_unknown_name_error("partitioner", by, _PARTITIONERS)
    if parts < 1:
        raise PluginError(f"a partition needs at least 1 part, not {parts}")
    if by in _LIBRARIES:  # Import it even for a trivial partition, so that the warm-up loads it.
        import_module(_LIBRARIES[by])
    num_parts = min(parts, graph.num_nodes)
    # The libraries do not handle the cases in which all partitions are equivalent.
    is_trivial = num_parts in (1, graph.num_nodes) or graph.num_entries == 0
    partitioner = _PARTITIONERS["random" if is_trivial else by]
    membership = torch.as_tensor(partitioner(graph, num_parts, rng))
    sizes = membership.unique(return_counts=True)[1]
    return list(membership.argsort(stable=True).to(graph.device).split(sizes.tolist()))


def _partition_randomly(graph: Graph, num_parts: int, rng: Rng) -> np.ndarray:
    return (rng.permutation(graph.num_nodes) % num_parts).cpu().numpy()


def _partition_by_modularity(graph: Graph, num_parts: int, rng: Rng) -> np.ndarray:
    """Find communities with Leiden, which is Louvain plus a refinement step, and bin-pack them."""
    from graspologic_native import leiden_csr

    _, community_by_node = leiden_csr(
        graph.indptr.cpu().numpy().astype(np.int64, copy=False),
        graph.indices.cpu().numpy().astype(np.int32, copy=False),
        np.ones(graph.num_entries),
        graph.num_nodes,
        seed=rng.key() % 2**31,
    )
    community = np.array([community_by_node[node] for node in range(graph.num_nodes)])
    sizes = np.bincount(community)
    loads = [(0, part) for part in range(num_parts)]
    part_by_community = np.empty(len(sizes), np.int64)
    for index in np.argsort(-sizes, kind="stable"):
        load, part = loads[0]
        part_by_community[index] = part
        heapq.heapreplace(loads, (load + sizes[index], part))
    return part_by_community[community]


_PARTITIONERS = {
    "metis": partition_with_metis,
    "louvain": _partition_by_modularity,
    "random": _partition_randomly,
}
_LIBRARIES = {"metis": "pymetis", "louvain": "graspologic_native"}
