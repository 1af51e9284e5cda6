"""VR-GCN (Chen, Zhu and Song 2018, arXiv:1710.10568): history h̄ as a control variate.

With P̂ a sample of k entries from each row's d, scaled by d / k, P h is estimated by

    ns:  P̂ h
    cv:  P̂ (h - h̄) + P h̄
    cvd: P̂ (h - μ) / √(d / k) + P̂ (μ - μ̄) + P μ̄, where μ is h without dropout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from torch import Tensor

from harness import (
    Batch,
    Block,
    Hop,
    Layer,
    Linear,
    Method,
    Rng,
    UnsupportedError,
    register,
    setting,
)


@register("vrgcn", roles=["default"])
@dataclass
class VRGCN(Method):
    """A few sampled neighbours correct the aggregate of everyone's history."""

    neighbours: int = setting(
        2, "Entries drawn a row; the node's own loop is one of them", low=1, search=(3, 4)
    )
    estimator: Literal["ns", "cv", "cvd"] = setting(
        "cv", "No history, the control variate, or the control variate for dropout"
    )
    precompute: bool | None = setting(None, "Aggregate the first layer exactly, once")
    batch_size: int = setting(1000, "Targets a step", low=1, spread=4)

    claim = "unbiased"
    # Dropout follows the aggregation, so that P X can be precomputed.
    paper_layer = "gcn:late_dropout=true"
    size_setting = "neighbours"
    accepts_fractional_size = True
    audit_settings = ({"estimator": "ns"}, {"estimator": "cvd"}, {"precompute": False})

    def check(self) -> None:
        if self.estimator == "cvd" and self.imposed_layer:
            raise UnsupportedError("estimator=cvd is a layer of its own, so it cannot take --layer")

    @property
    def precomputed(self) -> int:
        return int(self.can_precompute() if self.precompute is None else self.precompute)

    def optimiser(self, shared: Mapping[str, float]) -> Mapping[str, float]:
        return self.get_layer_defaults(shared)

    def network(self, widths: Sequence[int]) -> list[Layer]:
        if self.estimator != "cvd":
            return super().network(widths)
        return [
            CVDLayer(*shape, self.exact.lengths, i >= self.precomputed, i == len(widths) - 2)
            for i, shape in enumerate(pairwise(widths))
        ]

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        def draw(rows: Tensor, hop: int) -> Block:
            block = self.exact.sample(rows, self.neighbours, rng)
            return block if self.estimator == "ns" else block.with_history()

        return self.expand(targets, draw)


class CVDLayer(Layer):
    """In training a hidden layer returns the pair (h, μ), of which history stores the last."""

    name = "gcn-cvd"
    reads_self = False
    takes_sparse = True
    places_dropout = True

    def __init__(
        self, in_width: int, out_width: int, degrees: Tensor, aggregates: bool, is_last: bool
    ) -> None:
        super().__init__(in_width, out_width)
        self.linear = Linear(in_width, out_width, bias=not is_last)
        self.aggregates, self.is_last = aggregates, is_last
        self.degrees: Tensor  # A buffer, so that it moves with the layer.
        self.register_buffer("degrees", degrees, persistent=False)

    def forward(self, h: Any, hop: Hop) -> Any:
        h, mean = h if isinstance(h, tuple) else (h, h)
        z = z_mean = hop.aggregate(mean) if self.aggregates else mean
        if h is not mean:
            scale = (self.degrees[hop.rows] / hop.lengths).rsqrt()
            z = z_mean + hop.sampled(h - mean) * scale[:, None]
        output = self.linear(hop.dropout(z))
        return (output, self.linear(z_mean)) if self.training and not self.is_last else output
