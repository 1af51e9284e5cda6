"""Opening the models that release 0.2.2 saved."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from harness.nn.model import Model
from harness.plugin.layer import Layer
from harness.plugin.method import Method


def migrate_method_class(method_class: type[Method], protocol: Mapping[str, Any]) -> type[Method]:
    """In 0.2.2, `--layer` replaced a method's own layers and, by default, its own operator."""
    if "activation" in protocol or not protocol["layer"]:
        return method_class

    def network(self: Method, widths: Sequence[int]) -> list[Layer]:
        layers = method_class.network(self, widths)
        return Method.network(self, widths) if any(x.aggregates for x in layers) else layers

    members: dict[str, Any] = {"check": Method.check, "network": network}
    if not getattr(method_class, "keeps_operator", False):
        members["operator"] = Method.operator
    return type(method_class.__name__, (method_class,), members)


def migrate_weight_names(weights: dict[str, Tensor], model: Model) -> dict[str, Tensor]:
    """What SageLayer calls `linear` may have been saved as `neighbours`."""
    expected = model.state_dict()
    return {
        name if name in expected else name.replace(".neighbours.", ".linear."): tensor
        for name, tensor in weights.items()
    }
