"""FastGCN (Chen, Ma and Xiao 2018, arXiv:1801.10247): all rows of a layer share one sample.

Each layer draws t nodes from q, and each draw of u adds the weight P_vu / (t q_u).

The released scripts differ from the paper. Those that precompute the first layer use the biased
estimator "released". The one that samples both layers uses "conditional", whose q depends on the
rows that the layer computes. Both use unsquared column norms.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from harness import Batch, Block, Claim, Distribution, Graph, Method, Rng, register, setting


@register("fastgcn-uniform", roles=["default"])
@dataclass
class FastGCN(Method):
    """Each layer draws t nodes uniformly, whatever the batch."""

    samples: int | None = setting(None, "Nodes drawn a layer, t", low=1, spread=4)
    precompute: bool | None = setting(None, "Aggregate the first layer exactly, once")
    estimator: Literal["paper", "released", "conditional"] = setting(
        "paper", "The paper's estimator, or that of a released script"
    )
    batch_size: int = setting(1024, "Targets a step", low=1, spread=4)

    size_setting = "samples"
    audit_settings = (
        {"precompute": False},
        {"estimator": "released"},
        {"estimator": "conditional"},
    )
    is_uniform = True

    @property
    def claim(self) -> Claim:
        return "biased" if self.estimator == "released" else "unbiased"

    @property
    def precomputed(self) -> int:
        return int(self.can_precompute() if self.precompute is None else self.precompute)

    def compute_importance(self, squared_norms: Tensor) -> Tensor:
        if self.is_uniform or not squared_norms.any():  # The latter is a mean over no edges.
            return torch.ones_like(squared_norms)
        return squared_norms if self.estimator == "paper" else squared_norms.sqrt()

    def prepare(self, graph: Graph) -> None:
        squared_norms = (
            torch.ones_like(graph.nodes) if self.is_uniform else self.exact.column_norms()
        )
        self.q = Distribution(self.compute_importance(squared_norms))
        # Enough for a row of mean length to expect a draw, within bounds.
        needed = graph.num_nodes**2 // (graph.num_entries + graph.num_nodes)
        self.samples = self.samples or min(max(needed, 1600), 16384)

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        t, q = self.samples, self.q.probabilities
        assert t

        def draw_as_in_paper(rows: Tensor, hop: int) -> Block:
            nodes, counts = rng.choice(self.q, t).unique(return_counts=True)
            return self.exact.restrict(rows, nodes, counts / (t * q[nodes]))

        def draw_as_released(rows: Tensor, hop: int) -> Block:
            # Without replacement from the batch's own columns, yet weighted as if drawn from q.
            whole = self.exact.rows(rows)
            support = whole.columns.unique()
            nodes = support[rng.subset(q[support], t)]
            # The importance script divides by t even where the batch has fewer columns to draw.
            return whole.restrict(nodes, 1 / ((len(nodes) if self.is_uniform else t) * q[nodes]))

        def draw_conditionally(rows: Tensor, hop: int) -> Block:
            whole = self.exact.rows(rows)
            columns, squared_norms = whole.column_norms()
            if len(columns) == 0:
                return whole
            local_q = Distribution(self.compute_importance(squared_norms))
            drawn, counts = rng.choice(local_q, t).unique(return_counts=True)
            return whole.restrict(columns[drawn], counts / (t * local_q.probabilities[drawn]))

        draw = {
            "paper": draw_as_in_paper,
            "released": draw_as_released,
            "conditional": draw_conditionally,
        }
        return self.expand(targets, draw[self.estimator])


@register("fastgcn-is", roles=["default"])
@dataclass
class ImportanceFastGCN(FastGCN):
    """Each layer draws t nodes in proportion to their columns' squared norms."""

    is_uniform = False
