"""AS-GCN (Huang et al. 2018, arXiv:1809.05343): layer sampling whose distribution is learned.

For the rows R of a layer, q_u ∝ Σ_{v ∈ R} P_vu |g(x_u)|, where g is linear. Node u is kept with
probability p_u = min(1, t q_u), and gets the weights P_vu / p_u. Through these weights g learns
from the loss, and from the variance of the top layer's aggregation.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from harness import Batch, Block, Hop, Linear, Method, Rng, register, setting

# Added to |g| relative to its mean, so that no node's probability vanishes where g changes sign.
IMPORTANCE_FLOOR = 1.0


@register("asgcn")
@dataclass
class ASGCN(Method):
    """Each layer keeps about t nodes, by a learned function of their features."""

    samples: int = setting(512, "Nodes kept a layer, t, at most on average", low=1, spread=4)
    variance_weight: float = setting(0.5, "Weight of the variance in the loss, λ", low=0)
    batch_size: int = setting(512, "Targets a step", low=1, spread=4)

    claim = "unbiased"
    size_setting = "samples"

    def create_sampler(self, width: int) -> nn.Module:
        self.g = Linear(width, 1, bias=False)
        return self.g

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        def draw(rows: Tensor, hop: int) -> Block:
            whole = self.exact.rows(rows)
            nodes, indices = whole.columns.unique(return_inverse=True)
            g = self.g(self.read_inputs(nodes)).abs().squeeze(1) + 1e-12
            q = g.new_zeros(len(nodes)).index_add_(0, indices, whole.values.abs())
            q = q * (g + IMPORTANCE_FLOOR * g.mean())
            p = (self.samples * q / q.sum()).clamp(max=1)
            is_kept = rng.uniform_at(nodes) < p
            return whole.restrict(nodes[is_kept], 1 / p[is_kept])

        return self.expand(targets, draw)

    def compute_penalty(self, h: Tensor, hop: Hop) -> Tensor:
        # Row v has the variance Σ_u P_vu² |h_u|² (1 / p_u - 1). Over the kept entries W_vu, the
        # gradient of Σ_u W_vu² |h_u|² / 2 is an unbiased estimate of its gradient.
        _, sources, weights = hop.entries()
        squares = weights.square() @ h.square().mean(1)[sources]
        return self.variance_weight * squares / (2 * len(hop.rows))
