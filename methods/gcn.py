"""The exact baselines: GCN (Kipf and Welling 2017, arXiv:1609.02907), h' = P h W + b."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from harness import Batch, Graph, Method, Rng, register, setting


@register("gcn", roles=["default", "baseline", "reference"])
@dataclass
class GCN(Method):
    """Full batch: one exact step an epoch."""

    claim = "exact"

    def prepare(self, graph: Graph) -> None:
        self.batch = self.sample_batch(self.train, self.rng("batch"))

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        return self.expand(targets, lambda rows, hop: self.exact.rows(rows))

    def batches(self, targets: Tensor, rng: Rng) -> Iterator[Batch]:
        yield self.batch


@register("gcn-batched", roles=["baseline"])
@dataclass
class BatchedGCN(Method):
    """Mini-batches of targets, each with its whole neighbourhood."""

    batch_size: int = setting(512, "Targets a step", low=1, spread=4)
    precompute: bool = setting(False, "Aggregate the first layer once, as FastGCN's baseline does")

    claim = "exact"

    @property
    def precomputed(self) -> int:
        return int(self.precompute)

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        return self.expand(targets, lambda rows, hop: self.exact.rows(rows))
