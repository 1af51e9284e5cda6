"""GAT (Veličković et al. 2018, arXiv:1710.10903).

For each head, h'_v = Σ_u softmax_u(leaky_relu(a · W h_u + b · W h_v)) W h_u, where u runs over v
and its neighbours.
"""

from typing import Any

import torch
from torch import Tensor, nn

from harness import Hop, Layer, Linear, affine, register


@register("gat")
class GATLayer(Layer):
    """Attention. A hidden layer's heads share its width, and an output layer's are averaged."""

    reads_self = True
    is_linear = False
    takes_sparse = True

    def __init__(
        self,
        in_width: int,
        out_width: int,
        heads: int = 4,
        output_heads: int = 1,
        attention_dropout: float = 0.0,
        is_output: bool = False,
    ) -> None:
        super().__init__(in_width, out_width)
        if min(heads, output_heads) < 1 or not 0 <= attention_dropout < 1:
            raise ValueError("heads must be at least 1, and attention_dropout from 0 to below 1")
        if not is_output and out_width % heads:
            raise ValueError(f"heads={heads} must divide the hidden width, {out_width}")
        self.head_shape = (output_heads, out_width) if is_output else (heads, out_width // heads)
        self.attention_dropout, self.is_output = attention_dropout, is_output
        self.linear = Linear(in_width, self.head_shape[0] * self.head_shape[1], bias=False)
        self.src_attention, self.dst_attention = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.head_shape))) for _ in range(2)
        )
        self.bias = nn.Parameter(torch.zeros(out_width))

    def forward(self, h: Any, hop: Hop) -> Tensor:
        weight = self.linear.weight.unflatten(1, self.head_shape)
        # a · W h is (W a) · h, so the scores need no W h.
        attention = torch.stack([self.src_attention, self.dst_attention])
        score_weight = (weight[:, None] * attention).sum(3).flatten(1)
        src_scores, dst_scores = affine(h, score_weight).chunk(2, dim=1)
        output = hop.attend(
            h,
            src_scores,
            hop.own(dst_scores),
            dropout=self.attention_dropout,
            self_loops=True,
            weight=weight,
            bias=self.bias.view(-1, self.head_shape[1]).expand(self.head_shape),
        )
        return output.mean(1) if self.is_output else output.flatten(1)
