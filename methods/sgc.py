"""SGC (Wu et al. 2019, arXiv:1902.07153): softmax(P^K X W + b)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from harness import Batch, Dense, Features, Graph, Layer, Method, Operator, Rng, register, setting


@register("sgc", roles=["default"])
@dataclass
class SGC(Method):
    """Logistic regression on features that are propagated once, before training."""

    k: int = setting(2, "Hops of propagation", low=0)
    normalisation: Literal["symmetric", "row"] = setting("symmetric", "How A + I is normalised")
    batch_size: int = setting(4096, "Targets a step", low=1, spread=4)

    claim = "exact"
    keeps_operator = True  # Read when a model of 0.2.2 is opened.

    def optimiser(self, shared: Mapping[str, float]) -> Mapping[str, float]:
        # One linear layer must grow the logits that two layers multiply up.
        return {"lr": 0.05, "weight_decay": shared["weight_decay"] / 4}

    def operator(self, graph: Graph) -> Operator:
        if self.normalisation == "row":
            return Operator.mean(graph, loop=True)
        return Operator.symmetric(graph)

    @property
    def precomputed(self) -> int:
        return self.k

    def inputs(self, graph: Graph, x: Features) -> Features:
        return x.propagate(self.operator_on(graph), self.k)

    def network(self, widths: Sequence[int]) -> list[Layer]:
        return [Dense(widths[0], widths[-1])]

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        return Batch(targets)
