"""GAT with the dropout of its authors' code, for the study `gat`.

Each head has its own mask on the input, and the projected features have dropout too.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness import Hop, Layer, Linear, register


@register("gat-released")
class ReleasedGATLayer(Layer):
    """The layer's dropout rate applies to inputs, projected features and attention."""

    reads_self = True
    is_linear = False
    takes_sparse = True
    places_dropout = True

    def __init__(
        self,
        in_width: int,
        out_width: int,
        heads: int = 8,
        output_heads: int = 1,
        is_output: bool = False,
    ) -> None:
        super().__init__(in_width, out_width)
        heads, width = (output_heads, out_width) if is_output else (heads, out_width // heads)
        self.is_output = is_output
        self.projections = nn.ModuleList(Linear(in_width, width, bias=False) for _ in range(heads))
        bound = (6 / (width + 1)) ** 0.5  # Glorot's, for one score from one head.
        self.attention = nn.Parameter(torch.empty(2, heads, width).uniform_(-bound, bound))
        self.score_bias = nn.Parameter(torch.zeros(2, heads))
        self.bias = nn.Parameter(torch.zeros(heads, width))

    def forward(self, h: Any, hop: Hop) -> Tensor:
        rate = hop.dropout_rate if self.training else 0.0
        z = torch.stack([project(drop_values(h, rate)) for project in self.projections], dim=1)
        src_scores, dst_scores = ((z[:, None] * self.attention).sum(3) + self.score_bias).unbind(1)
        values, scores = drop_values(z, rate), (src_scores, hop.own(dst_scores))
        output = hop.attend(values, *scores, dropout=rate, self_loops=True) + self.bias
        return output.mean(1) if self.is_output else output.flatten(1)


def drop_values(h: Any, rate: float) -> Any:
    if isinstance(h, Tensor):
        return functional.dropout(h, rate)
    return h.with_values(functional.dropout(h.values, rate))
