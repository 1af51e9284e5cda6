"""LABOR-0 (Balın and Çatalyürek 2023, arXiv:2210.13339): neighbour samples that overlap.

Row v keeps entry u if r_u < p_v = min(1, k / d_v), with weight P_vu / p_v.
"""

from dataclasses import dataclass

from torch import Tensor

from harness import Batch, Block, Method, Rng, register, setting


@register("labor")
@dataclass
class LABOR(Method):
    """All rows share one random number a source node, so that they keep the same neighbours."""

    fanout: int = setting(10, "Neighbours a node, on average, at every hop", low=1, spread=2)
    batch_size: int = setting(512, "Targets a step", low=1, spread=4)

    claim = "unbiased"
    paper_layer = "sage"
    size_setting = "fanout"
    accepts_fractional_size = True

    def sample_batch(self, targets: Tensor, rng: Rng) -> Batch:
        def draw(rows: Tensor, hop: int) -> Block:
            whole = self.exact.rows(rows)
            probability = (self.fanout / whole.lengths).clamp(max=1)
            kept = whole.where(rng.uniform_at(whole.columns) < whole.per_entry(probability))
            return kept.with_values(kept.values / kept.per_entry(probability))

        return self.expand(targets, draw)
