"""GraphSAGE (Hamilton et al. 2017, arXiv:1706.02216): uniform samples of each node's neighbours.

Row v draws k of its d entries, each with the weight P_vu d / k.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

from torch import Tensor

from harness import (
    Batch,
    Block,
    Claim,
    Graph,
    Layer,
    Method,
    Operator,
    Rng,
    UnsupportedError,
    register,
    setting,
)

from .graphsage_layers import Aggregator, Classifier, GraphSAGELayer


@register("graphsage", roles=["default"])
@dataclass
class GraphSAGE(Method):
    """Each node draws a fixed number of its neighbours, hop by hop."""

    fanouts: tuple[int, ...] | None = setting(
        None,
        "Neighbours a node, outward from the targets; one value serves every hop",
        low=1,
        spread=2,
    )
    replace: bool = setting(False, "Draw with replacement")
    aggregator: Aggregator = setting("mean", "How the neighbours are summarised")
    combine: Literal["sum", "concat"] = setting("sum", "How own and neighbour terms are joined")
    normalise: bool = setting(False, "Scale hidden outputs to unit length")
    classifier: bool = setting(False, "End in a linear classifier on unit-length embeddings")
    batch_size: int = setting(512, "Targets a step", low=1, spread=4)

    paper_layer = "sage"
    size_setting = "fanouts"
    accepts_fractional_size = True
    audit_settings = ({"replace": True}, {"aggregator": "sum"}, {"aggregator": "gcn"})

    @property
    def claim(self) -> Claim:
        return "unbiased" if self.aggregator in ("mean", "sum") else "biased"

    def has_own_layer(self) -> bool:
        is_linear = self.aggregator in ("mean", "sum")
        return not is_linear or self.combine == "concat" or self.normalise or self.classifier

    def check(self) -> None:
        if self.imposed_layer and self.has_own_layer():
            raise UnsupportedError("these settings define a layer, so they cannot take --layer")
        if self.fanouts is not None and len(self.fanouts) not in (1, self.num_layers):
            raise ValueError(
                f"fanouts has {len(self.fanouts)} values for {self.num_layers} layers; "
                f"give {self.num_layers}, or --layers {len(self.fanouts)}"
            )

    def operator(self, graph: Graph) -> Operator:
        if self.aggregator == "sum":
            return Operator.sum(graph)
        return (
            Operator.mean(graph, loop=True) if self.aggregator == "gcn" else super().operator(graph)
        )

    def optimiser(self, shared: Mapping[str, float]) -> Mapping[str, float]:
        return self.get_layer_defaults(shared)

    def network(self, widths: Sequence[int]) -> list[Layer]:
        if not self.has_own_layer():
            return super().network(widths)
        layer = partial(GraphSAGELayer, aggregator=self.aggregator, message_width=widths[1])
        *hidden, output = pairwise(widths)
        concat = self.combine == "concat"
        layers = [layer(*shape, concat=concat, normalise=self.normalise) for shape in hidden]
        if self.classifier:
            return [*layers, Classifier(layer(output[0], widths[1], concat=concat), output[1])]
        return [*layers, layer(*output)]

    def prepare(self, graph: Graph) -> None:
        # The paper's fan-outs for two layers, and OGB's for three.
        fanouts = self.fanouts or {2: (10, 25), 3: (15, 10, 5)}.get(self.hops, (5,))
        self.fanouts = fanouts * (self.hops // len(fanouts))
        self.adjacency = Operator.sum(graph)

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        def draw(rows: Tensor, hop: int) -> Block:
            assert self.fanouts
            if self.aggregator != "gcn":
                return self.exact.sample(rows, self.fanouts[hop], rng, self.replace)
            # The node counts as one more draw: 1 / (k + 1) where the operator has 1 / (d + 1).
            drawn = self.adjacency.sample(rows, self.fanouts[hop], rng, self.replace)
            block = drawn + Block.diagonal(rows, drawn.num_nodes)
            return block.with_values(block.per_entry(1 / block.lengths))

        return self.expand(targets, draw)
