"""The two sparse layouts that the kernels read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Csr:
    """Compressed rows. A row may be unsorted and may repeat a column."""

    indptr: Tensor  # int64
    indices: Tensor  # int32
    values: Tensor  # float32
    num_columns: int

    @classmethod
    def from_scipy(cls, matrix: Any, device: torch.device) -> Self:
        csr = scipy.sparse.csr_array(matrix)
        return cls(
            torch.as_tensor(np.require(csr.indptr, np.int64, ["C", "W"]), device=device),
            torch.as_tensor(np.require(csr.indices, np.int32, ["C", "W"]), device=device),
            torch.as_tensor(np.require(csr.data, np.float32, ["C", "W"]), device=device),
            csr.shape[1],
        )

    @classmethod
    def from_entries(
        cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> Self:
        order = rows.argsort(stable=True)
        indptr = compute_indptr(torch.bincount(rows, minlength=shape[0]))
        return cls(indptr, columns[order].int(), values[order].float(), shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.indptr.shape[0] - 1, self.num_columns

    @property
    def device(self) -> torch.device:
        return self.indptr.device

    @property
    def num_entries(self) -> int:
        return self.indices.shape[0]

    def entry_rows(self) -> Tensor:
        return torch.repeat_interleave(self.indptr.diff(), output_size=self.num_entries)

    def to(self, device: torch.device) -> "Csr":
        parts = (self.indptr, self.indices, self.values)
        indptr, indices, values = (part.to(device) for part in parts)
        return Csr(indptr, indices, values, self.num_columns)

    def with_values(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def plus(self, other: "Csr") -> "Csr":
        return Csr.from_entries(
            torch.cat([self.entry_rows(), other.entry_rows()]),
            torch.cat([self.indices, other.indices]),
            torch.cat([self.values, other.values]),
            self.shape,
        )

    def add_identity(self) -> "Csr":
        """Return the matrix with a further entry (i, i) of weight 1 at the end of each row i."""
        rows = torch.arange(self.shape[0] + 1, device=self.device)
        indptr = self.indptr + rows
        indices = torch.repeat_interleave(
            indptr.diff(), output_size=self.num_entries + len(rows) - 1
        )
        positions = torch.arange(self.num_entries, device=self.device) + self.entry_rows()
        values = self.values.new_ones(len(indices)).index_copy_(0, positions, self.values)
        return Csr(
            indptr, indices.int().index_copy_(0, positions, self.indices), values, self.num_columns
        )

    def to_scipy(self) -> scipy.sparse.csr_array:
        parts = (self.values, self.indices, self.indptr)
        return scipy.sparse.csr_array(
            tuple(part.cpu().numpy() for part in parts), shape=self.shape, copy=True
        )

    def to_dense(self) -> Tensor:
        position = self.entry_rows() * self.num_columns + self.indices
        dense = self.values.new_zeros(self.shape)
        dense.view(-1).index_add_(0, position, self.values)
        return dense


@dataclass(frozen=True, eq=False)
class Scaled:
    """diag(left) (A + loop I) diag(right), which shares the graph's arrays and stores no entry.

    A non-zero `loop` stands last in each row.
    """

    indptr: Tensor
    indices: Tensor
    left: Tensor
    right: Tensor
    loop: float

    @property
    def num_columns(self) -> int:
        return self.indptr.shape[0] - 1

    @cached_property
    def scales_columns(self) -> bool:
        """A mean does not, which saves one random read per entry."""
        return bool((self.right != 1).any())


Matrix = Csr | Scaled
# Node features or activations, one row per node.
Rows = Tensor | Csr


def compute_indptr(lengths: Tensor) -> Tensor:
    """The row pointers of rows with these lengths."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def get_row_lengths(matrix: Matrix) -> Tensor:
    return matrix.indptr.diff() + int(isinstance(matrix, Scaled) and matrix.loop != 0)
