"""METIS for any graph size: a large graph is reduced first, and its partition refined after.

METIS needs about 80 bytes an entry, or 10 GiB for a graph like ogbn-products.
"""

from math import ceil
from typing import Any

import numpy as np
import scipy.sparse
import torch

from harness.data.graph import Graph
from harness.kernels import backend
from harness.plugin.operator import Operator
from harness.plugin.rng import Rng

MAX_DIRECT_NNZ = 8_000_000
SPARSIFIED_DEGREE = 16
MAX_CLUSTER_SIZE = 40
MAX_COARSE_DEGREE = 32
MAX_IMBALANCE = 1.05


def partition_with_metis(graph: Graph, num_parts: int, rng: Rng) -> np.ndarray:
    """Return each node's part index."""
    from harness.kernels.cpu.grouping import propagate_labels

    indptr, indices = graph.indptr.cpu().numpy(), graph.indices.cpu().numpy()
    if graph.num_entries <= MAX_DIRECT_NNZ:
        return _run_metis(indptr, indices, num_parts, rng)
    part_size = graph.num_nodes / num_parts
    # Sparsification gives the smaller edge cut, but it cannot reduce the number of nodes.
    if SPARSIFIED_DEGREE * graph.num_nodes <= MAX_DIRECT_NNZ or part_size < 8:
        part = _run_metis(*_sparsify_graph(graph, rng), num_parts, rng)
    else:
        cluster, coarse = _coarsen_graph(indptr, indices, min(int(part_size / 4), MAX_CLUSTER_SIZE))
        weights = {"vweights": np.bincount(cluster), "eweights": coarse.data.astype(np.int64)}
        part = _run_metis(coarse.indptr, coarse.indices, num_parts, rng, **weights)[cluster]
    propagate_labels(indptr, indices, part, ceil(MAX_IMBALANCE * part_size), 3)
    return part


def _run_metis(indptr: Any, indices: Any, num_parts: int, rng: Rng, **weights: Any) -> np.ndarray:
    import pymetis

    index_dtype = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(indptr.astype(index_dtype), indices.astype(index_dtype))
    options = pymetis.Options(seed=rng.key() % 2**31)
    try:
        result = pymetis.part_graph(num_parts, adjacency, options=options, **weights)
    except RuntimeError as error:  # The input is valid, and pymetis does not name the cause.
        message = f"METIS could not partition {len(indices):,} entries in the available memory"
        raise MemoryError(message) from error
    return np.asarray(result.vertex_part, np.int32)


def _sparsify_graph(graph: Graph, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Sample edges uniformly, with a higher probability where a node would keep fewer than 2."""
    fraction = SPARSIFIED_DEGREE * graph.num_nodes / graph.num_entries
    probability = (2 / graph.degrees).clamp(min=fraction)
    key, sampled_blocks = rng.key(), []
    for block in Operator.sum(graph).chunks():
        rows, columns = block.per_entry(block.rows), block.columns
        edges = rows.minimum(columns) * graph.num_nodes + rows.maximum(columns)
        draw = backend(graph.device).draw_uniform(edges, key)  # the same for both directions
        sampled_blocks.append(
            block.where(draw < torch.maximum(probability[rows], probability[columns]))
        )
    sparsified = Operator.from_blocks(sampled_blocks).matrix
    return sparsified.indptr.cpu().numpy(), sparsified.indices.cpu().numpy()


def _coarsen_graph(indptr: np.ndarray, indices: np.ndarray, size: int) -> tuple[np.ndarray, Any]:
    """Return clusters of at most `size` nodes, and the graph of the heaviest edges between them."""
    from harness.kernels.cpu.grouping import find_heaviest_edges, propagate_labels

    cluster = np.arange(len(indptr) - 1, dtype=np.int32)
    propagate_labels(indptr, indices, cluster, size, 4)
    cluster = np.unique(cluster, return_inverse=True)[1].astype(np.int32)
    starts = np.concatenate([[0], np.bincount(cluster).cumsum()])
    num_clusters = len(starts) - 1
    neighbours, edge_weights = np.zeros((2, num_clusters, MAX_COARSE_DEGREE), np.int32)
    find_heaviest_edges(
        indptr, indices, cluster, cluster.argsort(kind="stable"), starts, neighbours, edge_weights
    )
    rows = np.arange(num_clusters + 1) * MAX_COARSE_DEGREE
    coarse = scipy.sparse.csr_array(
        (edge_weights.ravel(), neighbours.ravel(), rows), (num_clusters, num_clusters)
    )
    coarse.eliminate_zeros()
    return cluster, coarse.maximum(coarse.T).tocsr()
