"""One training step's blocks in local indices, and the work that it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from harness.kernels import Csr, backend
from harness.plugin.block import Batch
from harness.plugin.hop import BlockSize, Hop


@dataclass(frozen=True)
class Work:
    """What steps touch. Counts carry over between machines, and seconds do not."""

    # Counts made on a GPU stay there until `to_host`, so that no step waits for them.
    nodes: Any = 0
    edges: int = 0
    block_rows: int = 0
    empty_rows: Any = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def to_host(self) -> "Work":
        return Work(*map(int, vars(self).values()))


@dataclass(frozen=True, eq=False)
class HistoryAccess:
    """How one layer uses its history in a step. All ids are global.

    Attributes:
        written_nodes: The fresh sources, whose activations are written after the forward pass.
        terms: For a fused layer, matrices whose products with the history are added up.
        read_nodes: For any other layer, the nodes whose history rows follow the fresh sources.
    """

    written_nodes: Tensor
    terms: Sequence[Csr] = ()
    read_nodes: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Step:
    """All tensors are on the data's device.

    Attributes:
        hops: In layer order.
        input_weights: If set, the first layer's block over global ids. The feature store then
            aggregates directly, and the first hop has no block.
        histories: By layer index.
    """

    batch: Batch
    targets: Tensor
    loss_weights: Tensor | None
    hops: Sequence[Hop]
    input_weights: Csr | None = None
    histories: Mapping[int, HistoryAccess] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> list[BlockSize]:
        """Each layer's size, including the entries that read history."""
        sizes = [hop.size for hop in self.hops]
        if (weights := self.input_weights) is not None:
            sizes[0] = BlockSize(weights.shape[0], weights.num_entries, weights.num_columns)
        for index, access in self.histories.items():
            stale_nnz = access.terms[0].num_entries if access.terms else 0
            sizes[index] = sizes[index]._replace(nnz=sizes[index].nnz + stale_nnz)
        return sizes

    @cached_property
    def work(self) -> Work:
        first, num_nodes = self.hops[0], len(self.hops[0].sources)
        lengths = [hop.lengths for hop in self.hops if hop.block is not None]
        if self.input_weights is not None:
            own_nodes = first.rows if first.rows_lead_sources else first.rows[:0]
            num_nodes = _count_sources(self.input_weights, own_nodes)
            lengths.append(self.input_weights.indptr.diff())
        return Work(
            nodes=num_nodes,
            edges=sum(size.nnz for size in self.sizes),
            block_rows=sum(map(len, lengths)),
            empty_rows=sum(_count_true(row_lengths == 0) for row_lengths in lengths),
        )


def _count_true(mask: Tensor) -> Any:
    return int(mask.sum()) if mask.is_cpu else mask.sum()


def _count_sources(weights: Csr, own_nodes: Tensor) -> Any:
    if own_nodes.is_cpu:
        return len(backend(own_nodes.device).relabel_columns(weights, own_nodes)[0])
    mask = own_nodes.new_zeros(weights.num_columns, dtype=torch.bool)
    return mask.index_fill_(0, own_nodes, True).index_fill_(0, weights.indices.long(), True).sum()
