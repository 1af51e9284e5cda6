"""Features for a graph that has none. They mean the same on a subgraph and on a grown graph."""

import hashlib
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from harness.errors import UsageError

POSITION_WIDTH = 60
POSITION_HOPS = 3
SAMPLED_EDGES = 256


class Anchors(NamedTuple):
    """The keys of the training graph's nodes, and of the two ends of a sample of its edges."""

    nodes: np.ndarray
    edges: np.ndarray

    @classmethod
    def from_graph(cls, indptr: np.ndarray, indices: np.ndarray, keys: np.ndarray) -> Self:
        entries = np.linspace(0, len(indices) - 1, min(SAMPLED_EDGES, len(indices)), dtype=np.int64)
        rows = np.searchsorted(indptr, entries, side="right") - 1
        return cls(keys, np.column_stack([keys[rows], keys[indices[entries]]]))

    def check(self, indptr: np.ndarray, indices: np.ndarray, keys: np.ndarray) -> None:
        """Refuse a graph that is not the training graph grown. Equal ids alone may be chance."""
        (rows,) = np.nonzero(np.isin(keys, self.edges[:, 0]))
        around = {keys[row]: keys[indices[indptr[row] : indptr[row + 1]]] for row in rows}
        kept = sum(end in around.get(start, ()) for start, end in self.edges)
        if 2 * kept < len(self.edges):
            raise UsageError(
                "the model's structural features place nodes within its training graph, and this "
                "graph lacks most of that graph's edges; keep them and their ids, or add features"
            )


def compute_node_keys(node_ids: np.ndarray | None, num_nodes: int) -> np.ndarray:
    """A hash of each id as text, by which a node is known in any graph that holds it."""
    ids = range(num_nodes) if node_ids is None else node_ids.tolist()
    hashes = (hashlib.blake2b(str(id).encode(), digest_size=8).digest() for id in ids)
    return np.fromiter((int.from_bytes(h, signed=True) for h in hashes), np.int64, num_nodes)


def compute_structural_features(
    indptr: np.ndarray, indices: np.ndarray, keys: np.ndarray, anchors: Anchors | None = None
) -> np.ndarray:
    """Four statistics of degrees, which tell a node's role, and 60 numbers for its position.

    Degrees are relative to the mean, since a subgraph thins them all. The position is random
    signs averaged over three hops, so close nodes get similar rows. Only `anchors` (by default,
    all nodes) have signs, since a model can read no others. No label enters.
    """
    num_nodes = len(indptr) - 1
    degree = np.diff(indptr).astype(np.float32)
    weights = np.repeat(1 / np.maximum(degree, 1), np.diff(indptr))
    mean = sp.csr_array((weights, indices, indptr), shape=(num_nodes, num_nodes))
    own = np.log1p(degree * (num_nodes / max(len(indices), 1)))
    around = mean @ own
    spread = np.sqrt(np.maximum(mean @ own**2 - around**2, 0))
    bits = np.unpackbits(keys.astype("<i8").view(np.uint8).reshape(-1, 8), axis=1)
    position = 2 * bits[:, :POSITION_WIDTH].astype(np.float32) - 1
    if anchors is not None:
        position[~np.isin(keys, anchors.nodes)] = 0
    for _ in range(POSITION_HOPS):
        position += 3 * (mean @ position)  # A lazy walk, which mixes on bipartite graphs too.
    position /= np.maximum(np.linalg.norm(position, axis=1, keepdims=True), 1e-12)
    position *= POSITION_WIDTH**0.5
    return np.column_stack([own, around, spread, mean @ around, position])
