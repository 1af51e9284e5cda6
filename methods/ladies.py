"""LADIES (Zou et al. 2019, arXiv:1911.07323): layer sampling that depends on the layer above.

For the rows R of a layer, it draws t nodes from q_u ∝ Σ_{v ∈ R} P_vu². Each draw of u adds the
weight P_vu / (t q_u).
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from harness import Batch, Block, Claim, Distribution, Method, Rng, register, setting


@register("ladies")
@dataclass
class LADIES(Method):
    """Each layer draws t nodes by their columns' squared norms in the rows that it computes."""

    samples: int = setting(512, "Nodes drawn a layer, t", low=1, spread=4)
    estimator: Literal["paper", "released"] = setting(
        "paper", "The paper's estimator, or the biased one of its released code"
    )
    batch_size: int = setting(512, "Targets a step", low=1, spread=4)

    size_setting = "samples"
    audit_settings = ({"estimator": "released"},)

    @property
    def claim(self) -> Claim:
        return "unbiased" if self.estimator == "paper" else "biased"

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        def draw(rows: Tensor, hop: int) -> Block:
            whole = self.exact.rows(rows)
            columns, squares = whole.column_norms()
            if len(columns) == 0:
                return whole
            q = Distribution(squares)
            if self.estimator == "paper":
                drawn, times = rng.choice(q, self.samples).unique(return_counts=True)
                scale = times / (self.samples * q.probabilities[drawn])
                return whole.restrict(columns[drawn], scale)
            # Without replacement, with the targets added, and each row scaled to sum to 1.
            kept = torch.isin(columns, targets)
            kept[rng.subset(squares, self.samples)] = True
            return whole.restrict(columns[kept], 1 / q.probabilities[kept]).row_normalised()

        return self.expand(targets, draw)
