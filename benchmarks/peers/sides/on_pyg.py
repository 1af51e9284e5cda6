"""PyG: pyg-lib's and torch-sparse's samplers, and aggregation by torch.sparse on CSR."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.index import index2ptr

from benchmarks.peers.rows import Row
from benchmarks.peers.sides.library import Pattern, Sampled, minibatches
from benchmarks.peers.sides.model import Aggregation, with_transpose


def set_threads(count: int) -> None:
    """Its kernels use torch's threads."""


def block(pattern: Pattern, left: Tensor, right: Tensor | None = None) -> Aggregation:
    weights = _weighted(pattern, left, right)
    matrix, transposed = _csr(weights), cache(lambda: _csr(weights.T.tocsr()))
    apply = with_transpose(lambda h: _times(matrix, h), lambda h: _times(transposed(), h))
    return Aggregation(apply, pattern.rows, pattern.columns, len(pattern.indices))


def normalised(graph: Pattern) -> Aggregation:
    scale = graph.lengths.float().rsqrt()
    matrix = _csr(_weighted(graph, scale, scale))
    apply = with_transpose(lambda h: _times(matrix, h), lambda h: _times(matrix, h))
    return Aggregation(apply, graph.rows, graph.rows, len(graph.indices))


def neighbour_sampler(graph: Pattern, train: Tensor, row: Row) -> Callable[[], Iterator[Sampled]]:
    from pyg_lib.sampler import neighbor_sample

    indptr, indices = _long(graph)

    def epoch() -> Iterator[Sampled]:
        for targets in minibatches(train, row.batch_size):
            rows, columns, inputs, _, per_hop, _ = neighbor_sample(
                indptr, indices, targets, list(row.fanouts), return_edge_id=False
            )
            if row.kind == "loader":
                yield Sampled(inputs, targets, [])
                continue
            # Layer trimming: each layer keeps the rows within one hop less of the targets.
            within = list(accumulate(per_hop))
            sample = _pattern(rows, columns, within[-2], within[-1])
            trimmed = [
                sample.span(0, within[hop])._replace(columns=within[hop + 1])
                for hop in reversed(range(row.layers))
            ]
            yield Sampled(inputs, targets, [block(p, 1 / p.lengths.clamp(min=1)) for p in trimmed])

    return epoch


def subgraph_sampler(graph: Pattern) -> Callable[[Tensor], Aggregation]:
    import torch_sparse  # noqa: F401

    indptr, indices = _long(graph)
    entry_rows = torch.repeat_interleave(indptr.diff())

    def induced(nodes: Tensor) -> Aggregation:
        rows, columns, _ = torch.ops.torch_sparse.saint_subgraph(nodes, indptr, entry_rows, indices)
        return normalised(_pattern(rows, columns, len(nodes), len(nodes)))

    return induced


def partitioner(graph: Pattern) -> Callable[[int], Tensor]:
    from pyg_lib.partition import metis

    indptr, indices = _long(graph)
    return lambda parts: metis(indptr, indices, parts)


def _times(matrix: Tensor, h: Tensor) -> Tensor:
    # Naming the reduction selects torch's own kernel, which beats MKL's on large graphs.
    return torch.sparse.mm(matrix, h, "sum")


def _long(graph: Pattern) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(graph.indptr).long(), torch.from_numpy(graph.indices).long()


def _pattern(rows: Tensor, columns: Tensor, num_rows: int, num_columns: int) -> Pattern:
    return Pattern(index2ptr(rows, num_rows).int().numpy(), columns.int().numpy(), num_columns)


def _weighted(pattern: Pattern, left: Tensor, right: Tensor | None) -> scipy.sparse.csr_array:
    values = np.repeat(left.numpy(), np.diff(pattern.indptr))
    if right is not None:
        values *= right.index_select(0, torch.from_numpy(pattern.indices)).numpy()
    shape = pattern.rows, pattern.columns
    return scipy.sparse.csr_array((values, pattern.indices, pattern.indptr), shape)


def _csr(matrix: scipy.sparse.csr_array) -> Tensor:
    indptr, indices, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(indptr, indices, values, matrix.shape, check_invariants=False)
