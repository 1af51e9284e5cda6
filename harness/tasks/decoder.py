"""From the embeddings of two nodes to the logit of a link between them."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from harness.nn.layers import Linear
from harness.plugin.hop import drop_rows
from harness.plugin.rng import Rng

# Pairs are scored in chunks whose temporary tensors have about this many elements.
_CHUNK_ELEMENTS = 2**21


class LinkDecoder(nn.Module):
    """An MLP on the elementwise product of the embeddings, or with no layers their dot product."""

    def __init__(self, width: int, num_layers: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        shapes = pairwise([*[width] * num_layers, 1])
        self.linears = nn.ModuleList(Linear(*shape) for shape in shapes)

    def forward(self, embeddings: Tensor, pairs: Tensor, rng: Rng | None = None) -> Tensor:
        """`pairs` has shape (n, 2), and indexes `embeddings`. Without `rng` there is no dropout."""
        src, dst = embeddings.index_select(0, pairs.T.flatten()).chunk(2)
        h = src * dst
        for index, linear in enumerate(self.linears):
            if index:
                h = drop_rows(h.relu(), torch.arange(len(h), device=h.device), self.dropout, rng)
            h = linear(h)
        return h.sum(1)

    @torch.no_grad()
    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        chunks = pairs.split(max(_CHUNK_ELEMENTS // embeddings.shape[1], 1))
        return torch.cat([self(embeddings, chunk) for chunk in chunks])
