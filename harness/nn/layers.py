"""The harness's own layers. The model runs them fused unless a plugin could observe that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.data.graph import Graph
from harness.kernels import Rows
from harness.kernels.autograd import split_leading_rows
from harness.kernels.dense import accumulate_product
from harness.plugin.features import multiply_rows
from harness.plugin.hop import Hop
from harness.plugin.layer import Layer
from harness.plugin.operator import Operator
from harness.plugin.registry import register


@dataclass(frozen=True)
class AggregatedRows:
    """The input of a fused layer whose aggregation the feature store has already computed."""

    neighbours: Tensor
    own: Rows | None


class _HookTracking(nn.Module):
    """Records whether a hook was registered, for which torch has no public query."""

    has_hooks = False

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self.has_hooks = True
        return super().register_forward_pre_hook(*args, **kwargs)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self.has_hooks = True
        return super().register_forward_hook(*args, **kwargs)

    def register_full_backward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self.has_hooks = True
        return super().register_full_backward_pre_hook(*args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self.has_hooks = True
        return super().register_full_backward_hook(*args, **kwargs)


class Linear(_HookTracking):
    """h W + b for dense or sparse h, with Glorot initialisation."""

    def __init__(self, in_width: int, out_width: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_width, out_width)))
        self.bias = nn.Parameter(torch.zeros(out_width)) if bias else None

    def forward(self, h: Rows) -> Tensor:
        return multiply_rows(h, self.weight, self.bias)


class Dense(Layer, _HookTracking):
    """h W + b, with no aggregation."""

    name = "dense"
    aggregates = False
    takes_sparse = True

    def __init__(self, in_width: int, out_width: int, bias: bool = True) -> None:
        super().__init__(in_width, out_width)
        self.linear = Linear(in_width, out_width, bias)

    def forward(self, h: Rows, hop: Hop) -> Tensor:
        return self.linear(h)

    def forward_fused(self, h: Any, hop: Hop, history_term: Tensor | None = None) -> Tensor:
        """Like `forward`. The output and the gradient of `h` are newly allocated."""
        return multiply_rows(h, self.linear.weight, self.linear.bias)


@register("gcn")
class GCNLayer(Dense):
    """P h W + b, where P is the symmetrically normalised A + I.

    With `late_dropout`, dropout applies to P h instead of h.
    """

    aggregates = True
    reads_self = False
    is_linear = True
    takes_sparse = True
    create_operator = staticmethod(Operator.symmetric)

    def __init__(
        self,
        in_width: int,
        out_width: int,
        bias: bool = True,
        *,
        late_dropout: bool = False,
        is_output: bool = False,
    ) -> None:
        # Layer-wise samplers leave rows empty, which an output bias would learn to fit.
        super().__init__(in_width, out_width, bias and not is_output)
        self.late_dropout = late_dropout
        self.places_dropout |= late_dropout
        self._has_own_term = False

    @staticmethod
    def adjust_defaults(
        shared: Mapping[str, float], settings: Mapping[str, Any]
    ) -> Mapping[str, float]:
        # Late dropout is not averaged over neighbours, so the same rate adds more noise.
        names = ("dropout", "input_dropout") if settings.get("late_dropout") else ()
        return {name: min(shared[name], 0.2) for name in names}

    def add_residual(self) -> None:
        """Add the term h W_self, unless the layer already has it."""
        if not self._has_own_term:
            self.own = Linear(self.in_width, self.out_width, bias=False)
            self.reads_self = self._has_own_term = True

    def get_own_linear(self) -> Linear | None:
        return self.own if self._has_own_term else None

    def forward(self, h: Rows, hop: Hop) -> Tensor:
        if self.late_dropout or not _is_unobserved(self.linear):
            output = self.linear(self._apply_late_dropout(hop.aggregate(h), hop))
        else:
            output = hop.aggregate(h, self.linear.weight, self.linear.bias)
        own = self.get_own_linear()
        return output if own is None else output + own(hop.own(h))

    def forward_fused(self, h: Any, hop: Hop, history_term: Tensor | None = None) -> Tensor:
        own, weight, bias = self.get_own_linear(), self.linear.weight, self.linear.bias
        neighbours = own_rows = None
        if isinstance(h, AggregatedRows):
            neighbours, own_rows = h.neighbours, h.own
        elif own is not None and isinstance(h, Tensor):
            h, own_rows = split_leading_rows(h, len(hop.rows))
        elif own is not None:
            own_rows = hop.own(h)
        if history_term is not None:
            neighbours = hop.aggregate(h).add_(history_term)
        elif neighbours is None and self.late_dropout:
            neighbours = hop.aggregate(h)
        if neighbours is None:
            output = hop.aggregate(h, weight, bias)
        else:
            output = multiply_rows(self._apply_late_dropout(neighbours, hop), weight, bias)
        return self.add_own_term(output, own_rows)

    def add_own_term(self, output: Tensor, own_rows: Rows | None) -> Tensor:
        """Add own_rows W_self to `output` in place."""
        if own_rows is None:
            return output
        if isinstance(own_rows, Tensor):
            return accumulate_product(own_rows, self.own.weight, output)
        return output.add_(multiply_rows(own_rows, self.own.weight))

    def _apply_late_dropout(self, neighbours: Rows, hop: Hop) -> Rows:
        return hop.dropout(neighbours) if self.late_dropout else neighbours


@register("sage")
class SageLayer(GCNLayer):
    """h W_self + P h W + b, where P is the mean over the neighbours."""

    def __init__(self, in_width: int, out_width: int, bias: bool = True) -> None:
        super().__init__(in_width, out_width, bias)
        self.add_residual()

    @staticmethod
    def create_operator(graph: Graph) -> Operator:
        return Operator.mean(graph)

    @staticmethod
    def adjust_defaults(
        shared: Mapping[str, float], settings: Mapping[str, Any]
    ) -> Mapping[str, float]:
        # The own term overfits easily. It needs more dropout wherever weight decay is strong too.
        return {"dropout": 0.8} if shared["weight_decay"] >= 1e-3 else {}


def is_fusable(layer: Layer) -> bool:
    """Return whether no plugin code runs inside the layer, or can see its tensors."""
    if type(layer).forward not in (Dense.forward, GCNLayer.forward):
        return False
    own = layer.get_own_linear() if isinstance(layer, GCNLayer) else None
    has_own_bias = getattr(own, "bias", None) is not None
    return all(map(_is_unobserved, [layer, *layer.children()])) and not has_own_bias


def _is_unobserved(module: nn.Module) -> bool:
    is_own_code = isinstance(module, Dense) or type(module) is Linear
    return is_own_code and not module.has_hooks and "forward" not in vars(module)
