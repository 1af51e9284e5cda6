"""The contract that every layer implements."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from harness.data.graph import Graph
from harness.plugin.hop import Hop
from harness.plugin.operator import Operator

# What these attributes say is a fact about one `forward`, so a new `forward` does not inherit it.
_FORWARD_ATTRIBUTES = "reads_self", "is_linear", "takes_sparse"


class Layer(nn.Module):
    """An ordinary torch module: `forward(h, hop)` maps the sources' inputs to the rows' outputs.

    The harness adds the normalisation, activation and dropout between layers. In training a hidden
    layer may return a tuple: each element is treated alike, and the next layer gets the tuple.
    """

    name = "custom"
    # Whether it takes a block.
    aggregates = True
    # Whether its rows must be the first of its sources. None gives the same order, but a lower
    # block may then omit those rows, which count as having no entries.
    reads_self: bool | None = None
    # Whether its aggregation is linear in the block's weights. None infers it from the hop
    # methods that `forward` calls.
    is_linear: bool | None = None
    # Whether `h` may be sparse. Linear, hop.aggregate, hop.own and hop.dropout accept that.
    takes_sparse = False
    # Whether it calls hop.dropout itself, instead of getting its input after dropout.
    places_dropout = False
    # Whether it reads hop.initial. The model then has a dense input layer and a linear head.
    reads_initial = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            for attribute in _FORWARD_ATTRIBUTES:
                setattr(cls, attribute, vars(cls).get(attribute, getattr(Layer, attribute)))

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.in_width, self.out_width = in_width, out_width

    @staticmethod
    def create_operator(graph: Graph) -> Operator:
        """Return the matrix that a method estimates for this layer, unless it defines its own."""
        return Operator.mean(graph)

    @staticmethod
    def adjust_defaults(
        shared: Mapping[str, float], settings: Mapping[str, Any]
    ) -> Mapping[str, float]:
        """Return overrides for the `shared` optimiser defaults, given its non-default settings."""
        return {}

    def forward(self, h: Any, hop: Hop) -> Any:
        raise NotImplementedError
