"""What a peer library supplies to the workloads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from benchmarks.peers.rows import Row
from benchmarks.peers.sides.model import Aggregation


class Pattern(NamedTuple):
    """Where a sparse matrix has entries, as int32 compressed rows."""

    indptr: np.ndarray
    indices: np.ndarray
    columns: int

    @property
    def rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def lengths(self) -> Tensor:
        return torch.from_numpy(np.diff(self.indptr))

    def with_loops(self) -> "Pattern":
        nodes = np.arange(self.rows + 1, dtype=np.int32)
        indices = np.insert(self.indices, self.indptr[1:], nodes[:-1])
        return Pattern(self.indptr + nodes, indices, self.columns)

    def span(self, start: int, stop: int) -> "Pattern":
        indptr = self.indptr[start : stop + 1]
        return Pattern(indptr - indptr[0], self.indices[indptr[0] : indptr[-1]], self.columns)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """With values of one byte, so that slicing copies little else than the indices."""
        ones = np.ones(len(self.indices), np.int8)
        return scipy.sparse.csr_array((ones, self.indices, self.indptr), (self.rows, self.columns))


def to_pattern(matrix: scipy.sparse.csr_array) -> Pattern:
    indptr, indices = (a.astype(np.int32, copy=False) for a in (matrix.indptr, matrix.indices))
    return Pattern(indptr, indices, matrix.shape[1])


class Sampled(NamedTuple):
    inputs: Tensor
    targets: Tensor
    means: list[Aggregation]


class Library(Protocol):
    """A call that takes a graph converts it to the library's own form, off the clock."""

    def set_threads(self, count: int) -> None: ...

    def block(self, pattern: Pattern, left: Tensor, right: Tensor | None = None) -> Aggregation:
        """diag(left) A diag(right)."""

    def normalised(self, graph: Pattern) -> Aggregation:
        """D^(-1/2) A D^(-1/2), for a graph that has its loops."""

    def neighbour_sampler(
        self, graph: Pattern, train: Tensor, row: Row
    ) -> Callable[[], Iterator[Sampled]]:
        """Each call gives an epoch. For a loader's row it stops at the library's own batches."""

    def create_mean(self, graph: Pattern) -> Aggregation:
        """The mean over each row's entries. Only DGL has it."""

    def create_edge_sampler(self, graph: Pattern, row: Row) -> Iterator[Sampled]:
        """One epoch of link batches, whose blocks exclude their positives. Only DGL has it."""

    def subgraph_sampler(self, graph: Pattern) -> Callable[[Tensor], Aggregation]:
        """Each call gives the normalised subgraph of some nodes."""

    def partitioner(self, graph: Pattern) -> Callable[[int], Tensor]:
        """Each call gives every node's part, by METIS."""


def minibatches(items: Tensor, size: int) -> tuple[Tensor, ...]:
    return items[torch.randperm(len(items))].split(size)
