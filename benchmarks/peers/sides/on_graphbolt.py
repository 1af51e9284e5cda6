"""DGL, with GraphBolt's neighbour sampler. Only the GraphSAGE rows use it."""

from collections.abc import Callable, Iterator

import dgl.graphbolt as gb
import torch
from torch import Tensor

from benchmarks.peers.rows import Row
from benchmarks.peers.sides.library import Pattern, Sampled
from benchmarks.peers.sides.on_dgl import block, create_mean_aggregation, set_threads

__all__ = ["block", "neighbour_sampler", "set_threads"]


def neighbour_sampler(graph: Pattern, train: Tensor, row: Row) -> Callable[[], Iterator[Sampled]]:
    whole = gb.fused_csc_sampling_graph(*map(torch.from_numpy, graph[:2]))
    items = gb.ItemSet(train.int(), names="seed_nodes")
    pipeline = gb.ItemSampler(items, batch_size=row.batch_size, shuffle=True)
    loader = gb.DataLoader(pipeline.sample_neighbor(whole, list(reversed(row.fanouts))))

    def epoch() -> Iterator[Sampled]:
        for batch in loader:
            blocks = batch.blocks
            means = [] if row.kind == "loader" else list(map(create_mean_aggregation, blocks))
            yield Sampled(batch.input_nodes, batch.seed_nodes, means)

    return epoch
