"""Sparse matrices in plain torch, for the baselines."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    indptr: Tensor
    columns: Tensor
    values: Tensor
    width: int

    def get_entry_rows(self) -> Tensor:
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.columns))

    def select_rows(self, rows: Tensor) -> "Matrix":
        starts = self.indptr[rows]
        lengths = self.indptr[rows + 1] - starts
        indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        shifts = torch.repeat_interleave(starts - indptr[:-1], lengths)
        entries = shifts + torch.arange(len(shifts), device=rows.device)
        return Matrix(indptr, self.columns[entries], self.values[entries], self.width)

    def select_columns(self, columns: Tensor) -> "Matrix":
        """Keep the distinct `columns`, renumbered in their order."""
        position = columns.new_full((self.width,), -1)
        position[columns] = torch.arange(len(columns), device=columns.device)
        local = position[self.columns]
        kept = (local >= 0).nonzero().squeeze(1)
        indptr = torch.searchsorted(kept, self.indptr)
        return Matrix(indptr, local[kept], self.values[kept], len(columns))

    def to_sparse_csr(self) -> Tensor:
        """With 32-bit indices, for which cuSPARSE is faster."""
        arrays = self.indptr.int(), self.columns.int(), self.values
        shape = len(self.indptr) - 1, self.width
        return torch.sparse_csr_tensor(*arrays, shape, check_invariants=False)

    def multiply(self, h: Tensor) -> Tensor:
        """Return the differentiable product; fastest for a small matrix that is used once."""
        terms = h.index_select(0, self.columns) * self.values[:, None]
        out = h.new_zeros(len(self.indptr) - 1, h.shape[1])
        return out.index_add_(0, self.get_entry_rows(), terms)


def build_mean_operator(indptr: Tensor, indices: Tensor) -> Matrix:
    degrees = indptr.diff()
    values = (1 / degrees).repeat_interleave(degrees, output_size=len(indices))
    return Matrix(indptr, indices, values, len(degrees))


def build_gcn_operator(indptr: Tensor, indices: Tensor) -> Matrix:
    """Each row's first entry is its self-loop."""
    lengths, nodes = indptr.diff() + 1, len(indptr) - 1
    looped = indptr + torch.arange(nodes + 1, device=indptr.device)
    rows = torch.repeat_interleave(lengths.int(), output_size=len(indices) + nodes)
    is_edge = torch.ones_like(rows, dtype=torch.bool).index_fill_(0, looped[:-1], False)
    columns, scale = rows.masked_scatter(is_edge, indices), lengths.rsqrt()
    values = scale.index_select(0, rows) * scale.index_select(0, columns)
    return Matrix(looped, columns, values, nodes)


class Product(torch.autograd.Function):
    """matrix @ h, given the transpose, which torch would compute in every backward pass."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, transposed: Tensor, h: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ h

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed @ gradient
