"""SIGN (Frasca et al. 2020, arXiv:2004.11198): an MLP on [X Θ₀ ‖ P X Θ₁ ‖ ... ‖ P^r X Θ_r]."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from harness import (
    Batch,
    Dense,
    Features,
    Graph,
    Hop,
    Layer,
    Linear,
    Method,
    Operator,
    Rng,
    register,
    setting,
)


@register("sign")
@dataclass
class SIGN(Method):
    """Features propagated 0 to r hops before training, each with a projection of its own."""

    r: int = setting(3, "Most hops of propagation", low=0)
    batch_size: int = setting(1024, "Targets a step", low=1, spread=4)

    claim = "exact"

    def check(self) -> None:
        if self.num_layers < 2:
            raise ValueError("it needs at least 2 layers: the projections, and a classifier")

    def operator(self, graph: Graph) -> Operator:
        return Operator.symmetric(graph)

    @property
    def precomputed(self) -> int:
        return self.r

    def inputs(self, graph: Graph, x: Features) -> Features:
        powers = [x]
        for _ in range(self.r):
            powers.append(powers[-1].propagate(self.operator_on(graph)))
        return x.concat(*powers[1:])

    def network(self, widths: Sequence[int]) -> list[Layer]:
        first = Projections(widths[0], widths[1], self.r + 1)
        return [first, *(Dense(*shape) for shape in pairwise([first.out_width, *widths[2:]]))]

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        return Batch(targets)


class Projections(Layer):
    """Each of `count` equal slices of the input is projected to `width` on its own."""

    name = "projections"
    aggregates = False

    def __init__(self, in_width: int, width: int, count: int) -> None:
        super().__init__(in_width, count * width)
        self.parts = nn.ModuleList(Linear(in_width // count, width) for _ in range(count))

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        slices = h.chunk(len(self.parts), dim=1)
        return torch.cat([part(x) for part, x in zip(self.parts, slices, strict=True)], dim=1)
