"""The peers' model. Each library supplies the aggregations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.rows import Row

Map = Callable[[Tensor], Tensor]

# A multiply-add in an aggregation costs about this many in a dense product.
_AGGREGATION_COST = 12
_NORMS = {"none": nn.Identity, "layer": nn.LayerNorm, "batch": nn.BatchNorm1d}


@dataclass(frozen=True)
class Aggregation:
    """A sparse matrix of `rows` by `sources`. The rows' own nodes lead the sources."""

    apply: Map
    rows: int
    sources: int
    entries: int
    # From values and the sources' and rows' scores to GAT's weighted mean.
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def projects_first(self, in_width: int, out_width: int) -> bool:
        dense = (self.sources - self.rows) * in_width * out_width
        return dense < _AGGREGATION_COST * self.entries * (in_width - out_width)


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, h: Tensor, apply: Map, transposed: Map) -> Tensor:
        context.transposed = transposed
        return apply(h)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed(gradient.contiguous()), None, None


def with_transpose(apply: Map, transposed: Map) -> Map:
    """`apply`, whose gradient is `transposed`, so that no library derives the transpose anew."""
    return lambda h: _LinearMap.apply(h, apply, transposed)


class Layer(nn.Module):
    """P h W + b in the cheaper order, and for GraphSAGE also h W_self."""

    def __init__(self, in_width: int, out_width: int, own: bool) -> None:
        super().__init__()
        self.weight = _glorot(in_width, out_width)
        self.own = _glorot(in_width, out_width) if own else None
        self.bias = nn.Parameter(torch.zeros(out_width))

    def forward(self, h: Tensor, aggregation: Aggregation | None = None) -> Tensor:
        if aggregation is None:
            return torch.addmm(self.bias, h, self.weight)
        if aggregation.projects_first(*self.weight.shape):
            z = aggregation.apply(h @ self.weight) + self.bias
        else:
            z = torch.addmm(self.bias, aggregation.apply(h), self.weight)
        return z if self.own is None else z.addmm_(h[: aggregation.rows], self.own)


class GATLayer(nn.Module):
    """As DGL's GATConv, but its scores are products, which need no large temporary."""

    def __init__(self, in_width: int, out_width: int, head_count: int) -> None:
        super().__init__()
        self.weight, self.head_count = _glorot(in_width, out_width), head_count
        self.src, self.dst = (_glorot(head_count, out_width // head_count) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(out_width))

    def forward(self, h: Tensor, aggregation: Aggregation | None = None) -> Tensor:
        z = h @ self.weight
        if aggregation is None or aggregation.attend is None:
            return z
        scores = z @ torch.cat([torch.block_diag(*self.src), torch.block_diag(*self.dst)]).T
        src, dst = scores.chunk(2, dim=1)
        values = z.unflatten(1, (self.head_count, -1))
        return aggregation.attend(values, src, dst[: aggregation.rows]).flatten(1) + self.bias


class Model(nn.Module):
    def __init__(self, row: Row, features: int, classes: int) -> None:
        super().__init__()
        widths = [features, *[row.hidden] * (row.layers - 1) * (row.method != "sgc"), classes]
        self.layers: list[Any] = [
            GATLayer(*shape, head_count=4 if index < row.layers - 1 else 1)
            if row.layer == "gat"
            else Layer(*shape, own=row.method == "graphsage")
            for index, shape in enumerate(pairwise(widths))
        ]
        self.parts = nn.ModuleList(self.layers)
        self.norms = nn.ModuleList(_NORMS[row.norm](width) for width in widths[1:-1])
        self.rate = row.dropout

    def forward(self, h: Tensor, aggregations: Sequence[Aggregation | None]) -> Tensor:
        for index, (layer, aggregation) in enumerate(zip(self.layers, aggregations, strict=True)):
            h = layer(self.dropout(self.norms[index - 1](h).relu_()) if index else h, aggregation)
        return h

    def dropout(self, h: Tensor) -> Tensor:
        return functional.dropout(h, self.rate, self.training)


def adam(model: Model, row: Row) -> torch.optim.Adam:
    # torch has a fused Adam for the CPU from 2.4.
    fastest: Any = {"fused": True} if torch.__version__ >= "2.4" else {"foreach": True}
    return torch.optim.Adam(model.parameters(), row.lr, weight_decay=row.weight_decay, **fastest)


def _glorot(in_width: int, out_width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_width, out_width)))
