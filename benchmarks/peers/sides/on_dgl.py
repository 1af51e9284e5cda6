"""DGL, with its fused neighbour sampler."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dgl
import numpy as np
import torch
from torch import Tensor

from benchmarks.peers.rows import Row
from benchmarks.peers.sides.library import Pattern, Sampled, minibatches
from benchmarks.peers.sides.model import Aggregation, with_transpose


def set_threads(count: int) -> None:
    dgl.utils.set_num_threads(count)


def block(pattern: Pattern, left: Tensor, right: Tensor | None = None) -> Aggregation:
    graph = dgl.create_block(_csc(pattern), pattern.columns, pattern.rows)

    # Only the unweighted sum has a LIBXSMM kernel, so the weights scale the dense sides.
    def apply(h: Tensor) -> Tensor:
        total = dgl.ops.copy_u_sum(graph, h if right is None else h * right[:, None])
        return total.mul_(left[:, None])

    return Aggregation(apply, pattern.rows, pattern.columns, len(pattern.indices))


def normalised(graph: Pattern) -> Aggregation:
    return _normalised(_whole(graph))


def neighbour_sampler(graph: Pattern, train: Tensor, row: Row) -> Callable[[], Iterator[Sampled]]:
    whole = _whole(graph, torch.int64)
    sampler = dgl.dataloading.NeighborSampler(list(reversed(row.fanouts)))

    def epoch() -> Iterator[Sampled]:
        for targets in minibatches(train, row.batch_size):
            inputs, _, blocks = sampler.sample_blocks(whole, targets)
            yield Sampled(
                inputs,
                targets,
                [] if row.kind == "loader" else list(map(create_mean_aggregation, blocks)),
            )

    return epoch


def create_mean(graph: Pattern) -> Aggregation:
    return create_mean_aggregation(_whole(graph))


def create_edge_sampler(graph: Pattern, row: Row) -> Iterator[Sampled]:
    """One epoch. A batch's targets are pairs of rows: positives, and then as many negatives."""
    whole = _whole(graph, torch.int64).formats(["csc", "coo"])
    whole.create_formats_()
    # In a symmetric matrix with sorted rows, transposing moves each entry to its reverse.
    numbered = graph.to_scipy()
    numbered.data = np.arange(numbered.nnz)
    reverse_ids = torch.from_numpy(numbered.T.tocsr().data)
    edge_ids = (reverse_ids > torch.arange(len(reverse_ids))).nonzero().squeeze(1)
    sampler = dgl.dataloading.as_edge_prediction_sampler(
        dgl.dataloading.NeighborSampler(list(reversed(row.fanouts))),
        exclude="reverse_id",
        reverse_eids=reverse_ids,
        negative_sampler=dgl.dataloading.negative_sampler.Uniform(1),
    )

    def sample_edges() -> Iterator[Sampled]:
        for chosen in minibatches(edge_ids, row.batch_size):
            inputs, positives, negatives, blocks = sampler.sample(whole, chosen)
            pairs = torch.cat([torch.stack(x.edges(), dim=1) for x in (positives, negatives)])
            yield Sampled(inputs, pairs, list(map(create_mean_aggregation, blocks)))

    return sample_edges()


def subgraph_sampler(graph: Pattern) -> Callable[[Tensor], Aggregation]:
    # Subgraphs are cut from CSR and sums read CSC. The graph is symmetric, so reversing is free.
    whole = dgl.reverse(_whole(graph))
    return lambda nodes: _normalised(dgl.reverse(whole.subgraph(nodes.int(), store_ids=False)))


def partitioner(graph: Pattern) -> Callable[[int], Tensor]:
    return partial(dgl.metis_partition_assignment, _whole(graph, torch.int64))


def create_mean_aggregation(graph: Any) -> Aggregation:
    share = 1 / graph.in_degrees().clamp(min=1)[:, None]
    return Aggregation(
        lambda h: dgl.ops.copy_u_sum(graph, h).mul_(share),
        graph.num_dst_nodes(),
        graph.num_src_nodes(),
        graph.num_edges(),
        partial(_attend, graph),
    )


def _attend(graph: Any, values: Tensor, src_scores: Tensor, dst_scores: Tensor) -> Tensor:
    scores = dgl.ops.u_add_v(graph, src_scores.contiguous(), dst_scores.contiguous())
    weights = dgl.ops.edge_softmax(graph, torch.nn.functional.leaky_relu(scores, 0.2))
    return dgl.ops.u_mul_e_sum(graph, values, weights.unsqueeze(2))


def _csc(pattern: Pattern, index: torch.dtype = torch.int32) -> tuple[str, tuple[Tensor, ...]]:
    indptr, indices = (torch.from_numpy(array).to(index) for array in pattern[:2])
    # Without edge ids the fast kernel crashes.
    return "csc", (indptr, indices, torch.arange(len(indices), dtype=index))


def _whole(graph: Pattern, index: torch.dtype = torch.int32) -> Any:
    return dgl.graph(_csc(graph, index), num_nodes=graph.rows)


def _normalised(graph: Any) -> Aggregation:
    scale = graph.in_degrees().float().rsqrt()[:, None]

    def apply(h: Tensor) -> Tensor:
        return dgl.ops.copy_u_sum(graph, h * scale).mul_(scale)

    return Aggregation(with_transpose(apply, apply), len(scale), len(scale), graph.num_edges())
