"""The baseline without edges: h' = h W + b."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from harness import Batch, Dense, Layer, Method, Rng, register, setting


@register("mlp", roles=["default", "baseline"])
@dataclass
class MLP(Method):
    """A multilayer perceptron on each node's own features."""

    batch_size: int = setting(1024, "Targets a step", low=1, spread=4)

    claim = "exact"

    def network(self, widths: Sequence[int]) -> list[Layer]:
        return [Dense(*shape) for shape in pairwise(widths)]

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        return Batch(targets)
