"""The residual blocks of Platonov et al. 2023 (arXiv:2302.11640), for the study `platonov`.

A block computes h + F(aggregate(LayerNorm(h))), where F is two linear layers. The first block also
has the input layer and the last one the head, so the model needs activation="none".
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness import Hop, Layer, Operator, register


@register("platonov-resnet")
class ResidualBlock(Layer):
    """The block without edges."""

    aggregates = False
    places_dropout = True
    # The width of the aggregation's result, as a multiple of the block's.
    width_factor = 1

    def __init__(
        self, in_width: int, out_width: int, index: int = 0, is_output: bool = False
    ) -> None:
        super().__init__(in_width, out_width)
        if index == 0 and is_output:
            raise ValueError("layers must be at least 2")
        self.width = width = in_width if is_output else out_width
        self.input = nn.Linear(in_width, width) if index == 0 else None
        self.norm = nn.LayerNorm(width)
        self.first = nn.Linear(self.width_factor * width, width)
        self.second = nn.Linear(width, width)
        head = [nn.LayerNorm(width), nn.Linear(width, out_width)] if is_output else []
        self.head = nn.Sequential(*head)

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        if self.input is not None:
            h = functional.gelu(functional.dropout(self.input(h), hop.dropout_rate, self.training))
        hidden = functional.gelu(hop.dropout(self.first(self.aggregate(self.norm(h), hop))))
        return self.head(h[: len(hop.rows)] + hop.dropout(self.second(hidden)))

    def aggregate(self, h: Tensor, hop: Hop) -> Tensor:
        return h


@register("platonov-gcn")
class GCNBlock(ResidualBlock):
    """The block with GCN's symmetrically normalised sum."""

    aggregates = True
    reads_self = True
    create_operator = staticmethod(Operator.symmetric)

    def aggregate(self, h: Tensor, hop: Hop) -> Tensor:
        return hop.aggregate(h)


@register("platonov-sage")
class SageBlock(ResidualBlock):
    """The block with a node's own row beside its neighbours' mean."""

    aggregates = True
    reads_self = True
    width_factor = 2

    def aggregate(self, h: Tensor, hop: Hop) -> Tensor:
        return torch.cat([hop.own(h), hop.aggregate(h)], dim=1)


@register("platonov-gat")
class GATBlock(ResidualBlock):
    """The block with 8 attention heads."""

    aggregates = True
    reads_self = True
    num_heads = 8

    def __init__(
        self, in_width: int, out_width: int, index: int = 0, is_output: bool = False
    ) -> None:
        super().__init__(in_width, out_width, index, is_output)
        if self.width % self.num_heads:
            raise ValueError(f"hidden={self.width} must be a multiple of {self.num_heads}")
        self.projection = nn.Linear(self.width, self.width)
        self.src_attention = nn.Linear(self.width, self.num_heads)
        self.dst_attention = nn.Linear(self.width, self.num_heads, bias=False)

    def aggregate(self, h: Tensor, hop: Hop) -> Tensor:
        z = self.projection(h)
        scores = self.src_attention(z), self.dst_attention(hop.own(z))
        return hop.attend(z.unflatten(1, (self.num_heads, -1)), *scores, self_loops=True).flatten(1)
