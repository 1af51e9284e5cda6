"""GCNII (Chen et al. 2020, arXiv:2007.02133).

Layer l computes ((1 - α) P h + α h₀)((1 - β) I + β W), with β = ln(θ / l + 1), where h₀ is the
output of a dense input layer.
"""

from math import log

from torch import Tensor, nn

from harness import Hop, Layer, Linear, Operator, register


@register("gcnii")
class GCNIILayer(Layer):
    """GCN with an initial residual and an identity mapping, for deep models."""

    reads_self = True
    reads_initial = True
    is_linear = True
    create_operator = staticmethod(Operator.symmetric)

    def __init__(
        self,
        in_width: int,
        out_width: int,
        alpha: float = 0.1,
        theta: float = 0.5,
        extra_decay: float = 0.0,
        index: int = 0,
    ) -> None:
        super().__init__(in_width, out_width)
        if not (0 <= alpha <= 1 and min(theta, extra_decay) >= 0):
            raise ValueError("alpha must be from 0 to 1, and theta and extra_decay at least 0")
        self.alpha, self.beta = alpha, log(theta / (index + 1) + 1)
        self.linear = Linear(in_width, out_width, bias=False)
        nn.init.uniform_(self.linear.weight, -(out_width**-0.5), out_width**-0.5)
        if extra_decay:  # The paper decays these weights more than those of the dense layers.
            weight = self.linear.weight
            weight.register_hook(lambda gradient: gradient.add(weight.detach(), alpha=extra_decay))

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        mixed = hop.aggregate(h).lerp(hop.initial, self.alpha)
        return mixed.lerp(self.linear(mixed), self.beta)
