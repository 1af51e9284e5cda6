"""HAG (Jia et al. 2020, arXiv:1906.03707): full-batch GCN that sums shared neighbours once.

If r nodes all aggregate u and w, an added node that holds h_u + h_w saves r - 1 additions. The
paper adds the best pair, one at a time. Here each round adds many disjoint pairs, so that the
search and the sums are both a few array operations.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from math import ceil
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import embedding_bag

from harness import (
    Batch,
    Graph,
    Hop,
    Layer,
    Linear,
    Method,
    Rng,
    UnsupportedError,
    register,
    setting,
)

# Pairs are counted within segments of a row, so that a hub's cost is linear in its degree.
SEGMENT_LENGTH, CHUNK_COLUMNS = 128, 4096


@register("hag", tasks=["node"])
@dataclass
class HAG(Method):
    """Full batch, with partial sums that several nodes share."""

    capacity: float = setting(0.25, "Most added nodes, as a fraction of the graph's", low=0)
    rounds: int = setting(4, "Rounds of the search; each may pair earlier sums", low=1)

    claim = "exact"

    def check(self) -> None:
        if self.layer not in ("gcn", "gcnii", "sage"):
            raise UnsupportedError(f"the aggregation of {self.layer} is not known to be a sum")

    def optimiser(self, shared: Mapping[str, float]) -> Mapping[str, float]:
        return self.get_layer_defaults(shared)

    def network(self, widths: Sequence[int]) -> list[Layer]:
        self.sums: SharedSums | None = None
        layers = super().network(widths)
        for layer in layers:
            if layer.aggregates:
                layer.register_forward_pre_hook(self.replace_hop)
        return layers

    def prepare(self, graph: Graph) -> None:
        capacity = int(self.capacity * graph.num_nodes)
        self.sums = SharedSums(graph, self.layer == "sage", capacity, self.rounds)
        self.batch = self.expand(self.train, lambda rows, hop: self.exact.rows(rows))

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        yield self.batch

    def replace_hop(self, layer: Any, arguments: tuple[Any, Hop]) -> tuple[Any, Hop]:
        h, hop = arguments
        # Evaluation may see another graph, and a few rows are cheaper without the shared sums.
        if not (layer.training and self.sums and hop.size.nnz >= self.sums.num_reads):
            return arguments
        values = {entry.name: getattr(hop, entry.name) for entry in fields(Hop)}
        return h, SharedHop(**values, sums=self.sums, linear=layer.linear)


class SharedSums:
    """Multiplies by GCN's operator or by the mean. `num_reads` counts the rows that it adds up."""

    def __init__(self, graph: Graph, is_mean: bool, capacity: int, rounds: int) -> None:
        reads, degrees = graph.to_scipy().astype(np.int32), graph.degrees[:, None]
        if is_mean:
            self.scales = [1 / degrees.clamp(min=1), torch.ones_like(degrees).float()]
        else:
            reads += scipy.sparse.eye_array(graph.num_nodes, dtype=np.int32)
            self.scales = [(degrees + 1).rsqrt()] * 2
        self.levels: list[Tensor] = []
        for remaining in range(rounds, 0, -1):
            quota = ceil((capacity + graph.num_nodes - reads.shape[1]) / remaining)
            if not (quota and len(pairs := find_pairs(reads, quota))):
                break
            reads = replace_pairs(reads, pairs)
            self.levels.append(torch.from_numpy(pairs))
        self.reads = [torch.from_numpy(x).int() for x in (reads.indices, reads.indptr[:-1])]
        self.num_sums, self.num_reads = reads.shape[1], reads.nnz + 2 * sum(map(len, self.levels))

    def multiply(self, h: Tensor, sources: Tensor, rows: Tensor, transposes: bool) -> Tensor:
        """Return the product's `rows`, for the matrix with `h` at `sources` and zero elsewhere."""
        for tensors in self.scales, self.levels, self.reads:
            tensors[:] = [tensor.to(h.device) for tensor in tensors]
        # The adjacency matrix is symmetric, so the transpose takes the same sums.
        left, right = self.scales[::-1] if transposes else self.scales
        start, sums = len(left), h.new_zeros(self.num_sums, h.shape[1])
        sums.index_copy_(0, sources, h * right[sources])
        for pairs in self.levels:
            sums[start : start + len(pairs)] = embedding_bag(pairs, sums, mode="sum")
            start += len(pairs)
        total = embedding_bag(self.reads[0], sums, self.reads[1], mode="sum")
        return total.index_select(0, rows).mul_(left[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedHop(Hop):
    """A hop over whole rows of the operator, which aggregates through the shared sums."""

    sums: SharedSums
    linear: Linear

    def aggregate(self, h: Any, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        if weight is None:
            return _Aggregate.apply(h, self) if isinstance(h, Tensor) else super().aggregate(h)
        if isinstance(h, Tensor) and not self.size.should_project_first(*weight.shape):
            return self.linear(_Aggregate.apply(h, self))
        output = _Aggregate.apply(functional_call(self.linear, {"bias": None}, (h,)), self)  # type: ignore[dict-item]
        return output if bias is None else output + bias


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, hop: SharedHop) -> Tensor:
        ctx.hop = hop
        return hop.sums.multiply(h, hop.sources, hop.rows, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.hop.sums.multiply(gradient, ctx.hop.rows, ctx.hop.sources, True), None


def find_pairs(reads: scipy.sparse.csr_array, quota: int) -> np.ndarray:
    """Return up to `quota` disjoint pairs of columns, those that most rows read first."""
    indptr = np.union1d(reads.indptr, np.arange(0, reads.nnz, SEGMENT_LENGTH)).astype(np.int32)
    width = reads.shape[1]
    segments = scipy.sparse.csr_array((reads.data, reads.indices, indptr), (len(indptr) - 1, width))
    readers, best = segments.T.tocsr(), np.zeros(width, np.int64)
    for start in range(0, width, CHUNK_COLUMNS):
        shared = (readers[start : start + CHUNK_COLUMNS] @ segments).tocoo()
        columns = shared.row + start
        is_candidate = (shared.data > 1) & (shared.col < columns)
        keys = shared.data[is_candidate].astype(np.int64) * width + shared.col[is_candidate]
        np.maximum.at(best, columns[is_candidate], keys)
    pairs, used = list[tuple[int, int]](), set[int]()
    for column in np.argsort(-best, kind="stable")[: np.count_nonzero(best)].tolist():
        if len(pairs) < quota and used.isdisjoint(pair := (column, int(best[column] % width))):
            pairs.append(pair)
            used.update(pair)
    return np.array(pairs, np.int64).reshape(-1, 2)


def replace_pairs(reads: scipy.sparse.csr_array, pairs: np.ndarray) -> scipy.sparse.csr_array:
    """Add a column for each pair, which the rows that read both of its members read instead."""
    entries = np.ones(pairs.size, np.int32), pairs.ravel(), 2 * np.arange(len(pairs) + 1)
    members = scipy.sparse.csr_array(entries, (len(pairs), reads.shape[1]))
    reads_both = (reads @ members.T == 2).astype(np.int32)
    return scipy.sparse.hstack([reads - reads_both @ members, reads_both], "csr").sorted_indices()
