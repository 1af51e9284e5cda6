"""Removing edges from a graph, and from a batch's blocks. Edges are tensors of shape (n, 2)."""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from harness.data.graph import Graph
from harness.errors import UnsupportedError
from harness.kernels import Csr, Scaled
from harness.plugin.block import Block, SubgraphBlock, validate_block
from harness.plugin.method import Method, get_hook


class NotExcludableError(UnsupportedError):
    """The method reads edges outside its blocks, where a batch's edges cannot be excluded."""


def list_edges(graph: Graph) -> Tensor:
    """Return each edge once, as int32 with the lower id first."""
    src = graph.nodes.int().repeat_interleave(graph.degrees, output_size=graph.num_entries)
    is_kept = src < graph.indices
    return torch.stack([src[is_kept], graph.indices[is_kept]], dim=1)


def remove_edges(graph: Graph, edges: Tensor) -> Graph:
    """Return the graph without `edges`, in both directions. Absent edges are ignored."""
    src = graph.nodes.repeat_interleave(graph.degrees, output_size=graph.num_entries)
    is_kept = ~_contains(_sort_keys(edges), _compute_keys(src, graph.indices))
    indptr = _shift_indptr(graph.indptr, (~is_kept).nonzero().squeeze(1))
    return Graph(indptr, graph.indices[is_kept], False, graph.compute_keys)


class EdgeExcluder:
    """Turns blocks that estimate the method's operator into those of the graph without some edges.

    Dropping entries is not enough: the normalisation would still reveal who has lost an edge.
    """

    def __init__(self, method: Method) -> None:
        self._graph, matrix = method.graph, method.exact.matrix
        if method.precomputed or get_hook(method, "inputs"):
            raise NotExcludableError("its input features are computed from the edges")
        if not isinstance(matrix, Scaled):
            raise NotExcludableError("its operator is precomputed")
        self._laws = [_fit_degree_law(x, self._graph.degrees) for x in (matrix.left, matrix.right)]
        # By node, the factors of its row and of its column. Reset after each batch.
        self._factors = torch.ones(2, self._graph.num_nodes, device=self._graph.device)
        self._is_endpoint = torch.zeros_like(self._graph.nodes, dtype=torch.bool)

    def exclude_edges(self, blocks: list[Block], edges: Tensor) -> list[Block]:
        """`edges` are distinct edges of the graph. A repeated block stays one object."""
        endpoints, counts = edges.unique(return_counts=True)
        degrees, keys = self._graph.degrees[endpoints], _sort_keys(edges)
        for factors, (offset, power) in zip(self._factors, self._laws, strict=True):
            ratios = (degrees + offset) / (degrees + offset - counts).clamp(min=1)
            factors[endpoints] = ratios**power
        self._is_endpoint[endpoints] = True
        filtered = {block: self._filter_block(block, keys) for block in dict.fromkeys(blocks)}
        self._factors[:, endpoints], self._is_endpoint[endpoints] = 1, False
        return [filtered[block] for block in blocks]

    def _filter_block(self, block: Block, keys: Tensor) -> Block:
        block = validate_block(block, self._graph)
        if block.stale is not None:
            raise NotExcludableError("its history is computed from the edges")
        if not block.is_rescalable:
            raise NotExcludableError("its blocks hold copies of nodes or learned weights")
        rows, weights = block.rows, block.weights
        # Only the entries in an endpoint's column can be removed, or need a column factor.
        entries = self._is_endpoint.index_select(0, weights.indices).nonzero().squeeze(1)
        src = rows[torch.searchsorted(weights.indptr[1:], entries, right=True)]
        dst = weights.indices[entries]
        removed = entries[_contains(keys, _compute_keys(src, dst))]
        values = self._factors[0][rows].repeat_interleave(
            block.lengths, output_size=weights.num_entries
        )
        values *= weights.values
        values[entries] *= self._factors[1].index_select(0, dst)
        if isinstance(block, SubgraphBlock):
            local = _remove_entries(block.local.with_values(values), removed)
            return SubgraphBlock(rows, local, block.num_nodes)
        return Block(rows, _remove_entries(weights.with_values(values), removed))


def _fit_degree_law(scales: Tensor, degrees: Tensor) -> tuple[int, float]:
    """Return the offset and power for which scales = (degrees + offset) ** -power."""
    for power, offset in product((0, 1, 0.5), (0, 1)):
        expected = (degrees + offset).clamp(min=1).float() ** -power
        if (torch.isclose(scales, expected, rtol=1e-5, atol=0) | (degrees == 0)).all():
            return offset, power
    raise NotExcludableError("its operator's normalisation is not a power of the degrees")


def _remove_entries(matrix: Csr, removed: Tensor) -> Csr:
    is_kept = torch.ones_like(matrix.indices, dtype=torch.bool).index_fill_(0, removed, False)
    kept = is_kept.nonzero().squeeze(1)
    indices, values = (x.index_select(0, kept) for x in (matrix.indices, matrix.values))
    indptr = _shift_indptr(matrix.indptr, removed)
    return replace(matrix, indptr=indptr, indices=indices, values=values)


def _shift_indptr(indptr: Tensor, removed: Tensor) -> Tensor:
    return indptr - torch.searchsorted(removed, indptr)


def _compute_keys(src: Tensor, dst: Tensor) -> Tensor:
    return (src.long() << 32).add_(dst)


def _sort_keys(edges: Tensor) -> Tensor:
    """Return the keys of both directions, ascending, and a last one that exceeds every key."""
    src, dst = edges.T
    sentinel = torch.full([1], torch.iinfo(torch.int64).max, device=edges.device)
    return torch.cat([_compute_keys(src, dst), _compute_keys(dst, src), sentinel]).sort().values


def _contains(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    indices = torch.searchsorted(sorted_keys, keys, out_int32=True)
    return sorted_keys.index_select(0, indices) == keys
