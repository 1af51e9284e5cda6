"""The exact matrix that a method estimates, and the ways to draw blocks from it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from harness.data.graph import Graph, Ids, are_ids_equal, validate_distinct_ids, validate_ids
from harness.errors import PluginError
from harness.kernels import Csr, Matrix, Scaled, backend, compute_indptr, get_row_lengths
from harness.plugin.block import (
    Block,
    SubgraphBlock,
    globalise_columns,
    restrict_matrix,
    validate_csr,
)
from harness.plugin.rng import Rng

CHUNK_ENTRIES = 2**21


def get_chunk_scale(device: torch.device) -> int:
    """A GPU needs larger chunks to be kept busy."""
    return 1 if device.type == "cpu" else 8


def stack_rows(matrices: Sequence[Csr]) -> Csr:
    indptr = compute_indptr(torch.cat([matrix.indptr.diff() for matrix in matrices]))
    indices = torch.cat([matrix.indices for matrix in matrices])
    values = torch.cat([matrix.values for matrix in matrices])
    return Csr(indptr, indices, values, matrices[0].num_columns)


class Operator:
    """A square matrix over the nodes. Use a named constructor, or give a SciPy sparse matrix."""

    def __init__(self, matrix: Any, device: torch.device | str = "cpu") -> None:
        if not isinstance(matrix, Csr | Scaled):
            matrix = validate_csr(matrix, torch.device(device))
        if isinstance(matrix, Csr) and matrix.shape[0] != matrix.shape[1]:
            raise PluginError(f"an operator must be square, not {matrix.shape}")
        self.matrix: Matrix = matrix
        self.num_nodes = matrix.num_columns
        self.device = matrix.indptr.device

    @classmethod
    def scaled(cls, graph: Graph, left: Tensor, right: Tensor, loop: float = 0.0) -> "Operator":
        """diag(left) (A + loop I) diag(right). It takes O(n) memory."""
        sides = (side.to(graph.device, torch.float32) for side in (left, right))
        left, right = (side.expand(graph.num_nodes).contiguous() for side in sides)
        return cls(Scaled(graph.indptr, graph.indices, left, right, loop))

    @classmethod
    def symmetric(cls, graph: Graph) -> "Operator":
        """GCN's D^(-1/2) (A + I) D^(-1/2), where D holds the degrees of A + I."""
        scale = (graph.degrees + 1).rsqrt()
        return cls.scaled(graph, scale, scale, loop=1.0)

    @classmethod
    def mean(cls, graph: Graph, loop: bool = False) -> "Operator":
        """The mean over a node's neighbours, and with `loop` over the node itself too."""
        inverse_degrees = 1 / (graph.degrees + loop).clamp(min=1)
        return cls.scaled(graph, inverse_degrees, inverse_degrees.new_ones(1), float(loop))

    @classmethod
    def sum(cls, graph: Graph) -> "Operator":
        return cls(graph.adjacency)

    @classmethod
    def from_blocks(cls, blocks: Sequence[Block]) -> "Operator":
        """The blocks, stacked vertically. Their rows must be all nodes, in order."""
        rows = torch.cat([block.rows for block in blocks])
        if not torch.equal(rows, torch.arange(blocks[0].num_nodes, device=rows.device)):
            raise PluginError("the rows of an operator's blocks must be all nodes, in order")
        return cls(stack_rows([block.weights for block in blocks]))

    @cached_property
    def lengths(self) -> Tensor:
        """The number of entries in each row, a loop included."""
        return get_row_lengths(self.matrix)

    def rows(self, rows: Ids | None = None) -> Block:
        """Whole rows: all of them by default."""
        ids = self._list_nodes() if rows is None else self._validate_ids(rows)
        return Block(ids, backend(self.device).take_rows(self.matrix, ids))

    def sample(self, rows: Ids, fanout: float, rng: Rng, replace: bool = False) -> Block:
        """k uniform draws from each row's d entries, scaled by d / k, which is unbiased.

        Without replacement k = min(fanout, d). A fractional `fanout` is rounded up or down at
        random for each row, so it is met on average and every row stays unbiased.
        """
        if fanout < 1:
            raise PluginError(f"a fan-out must be at least 1, not {fanout}")
        ids = self._validate_ids(rows)
        kernels, whole = backend(self.device), int(fanout)
        if whole == fanout:
            return Block(ids, kernels.sample_entries(self.matrix, ids, whole, replace, rng.key()))
        rounds_up = rng.uniform(len(ids)).to(self.device) < fanout - whole
        down = kernels.sample_entries(self.matrix, ids[~rounds_up], whole, replace, rng.key())
        up = kernels.sample_entries(self.matrix, ids[rounds_up], whole + 1, replace, rng.key())
        num_down = down.shape[0]
        order = torch.where(rounds_up, num_down + rounds_up.cumsum(0), (~rounds_up).cumsum(0)) - 1
        return Block(ids, kernels.take_rows(stack_rows([down, up]), order))

    def restrict(self, rows: Ids, columns: Ids, scale: Tensor | None = None) -> Block:
        """The entries of `rows` in the distinct `columns`, each column multiplied by its scale."""
        ids = self._validate_ids(rows)
        kept, local = restrict_matrix(self.matrix, ids, columns, scale)
        if are_ids_equal(ids, kept) and not local.values.requires_grad:
            return SubgraphBlock(kept, local, self.num_nodes)
        return Block(ids, globalise_columns(local, kept, self.num_nodes))

    def placed(self, nodes: Ids, num_nodes: int) -> Block:
        """This operator of `graph.subgraph(nodes)`, as a block of the whole graph."""
        ids = validate_distinct_ids(nodes, num_nodes, self.device)
        if len(ids) != self.num_nodes:
            raise PluginError(f"an operator on {self.num_nodes} nodes was placed on {len(ids)}")
        return SubgraphBlock(
            ids, backend(self.device).take_rows(self.matrix, self._list_nodes()), num_nodes
        )

    def chunks(self, rows: Tensor | None = None, entries: int | None = None) -> Iterator[Block]:
        """Whole rows, in order, in blocks of about `entries` entries and rows together."""
        ids = self._list_nodes() if rows is None else self._validate_ids(rows)
        chunk = (self.lengths[ids] + 1).cumsum(0) // (
            entries or CHUNK_ENTRIES * get_chunk_scale(self.device)
        )
        for chunk_rows in ids.split(chunk.unique_consecutive(return_counts=True)[1].tolist()):
            yield self.rows(chunk_rows)

    def column_norms(self) -> Tensor:
        """The sum of squared weights in each column."""
        squares = torch.zeros(self.num_nodes, dtype=torch.float64, device=self.device)
        for block in self.chunks():
            squares.index_add_(0, block.weights.indices, block.weights.values.double() ** 2)
        return squares

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy on the host."""
        return self.rows().weights.to_scipy()

    def to(self, device: torch.device) -> "Operator":
        return self if self.device == device else Operator(self.rows().weights.to(device))

    def _list_nodes(self) -> Tensor:
        return torch.arange(self.num_nodes, device=self.device)

    def _validate_ids(self, ids: Ids) -> Tensor:
        return validate_ids(ids, self.num_nodes, self.device)
