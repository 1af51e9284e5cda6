"""Pairing a method with a model, and building that model's layers on a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from harness.data.graph import Graph
from harness.errors import PluginError, UnsupportedError, UsageError
from harness.nn.layers import Dense, GCNLayer, SageLayer
from harness.plugin.features import Features
from harness.plugin.layer import Layer
from harness.plugin.layer_spec import LayerSpec
from harness.plugin.method import Method, get_hook
from harness.plugin.operator import Operator
from harness.plugin.registry import get_installed_layers
from harness.plugin.source import format_error, get_source_files


class ModelOptions(Protocol):
    """The options of a run that decide its layers."""

    @property
    def layers(self) -> int: ...
    @property
    def layer(self) -> str | None: ...
    @property
    def residual(self) -> bool: ...
    @property
    def linear_head(self) -> bool: ...


@dataclass
class Binding:
    """The harness's state for one method. It is kept apart so that it reserves no setting name."""

    layer: LayerSpec
    residual: bool
    linear_head: bool
    # Set by `build_layers`. For each hop from the targets, whether its rows lead its sources.
    rows_lead_sources: Sequence[bool] = ()
    train_mask: Tensor = cast(Any, None)
    inputs: Features = cast(Any, None)
    # What `create_sampler` returned. It stays on the data's device.
    sampler: nn.Module | None = None

    @cached_property
    def operators(self) -> WeakKeyDictionary[Graph, Operator]:
        return WeakKeyDictionary()

    @property
    def can_precompute(self) -> bool:
        """Whether a dense layer on propagated features computes the same function as the layer."""
        layer_class = self.layer.layer_class
        return layer_class is SageLayer or (layer_class is GCNLayer and not self.residual)

    @property
    def has_head(self) -> bool:
        return self.linear_head or self.layer.layer_class.reads_initial

    def create_layers(self, widths: Sequence[int], num_precomputed: int) -> list[Layer]:
        layers: list[Layer] = []
        if self.layer.layer_class.reads_initial:
            layers.append(Dense(widths[0], widths[1]))
            widths = [widths[1], *widths[1:]]
        for index, shape in enumerate(pairwise(widths)):
            is_output = index == len(widths) - 2 and not self.has_head
            if index < num_precomputed:
                has_bias = not is_output or self.layer.layer_class is SageLayer
                layers.append(Dense(*shape, has_bias))
                layers[-1].name = self.layer.label
            else:
                layers.append(self.layer.create_layer(*shape, index, is_output))
        return layers


def get_binding(method: Method) -> Binding:
    return method._binding


def get_layer_classes(method: Method) -> dict[str, type[Layer]]:
    """Return the installed layers, and the one that `method` is paired with, if any."""
    paired = [method._binding.layer.layer_class] if "_binding" in vars(method) else []
    return get_installed_layers() | {layer_class.name: layer_class for layer_class in paired}


def parse_layer(
    method: Method, options: ModelOptions, layer_classes: Mapping[str, type[Layer]] | None
) -> LayerSpec:
    """Return the layer that `options` impose, or else the method's own."""
    classes = get_layer_classes(method) if layer_classes is None else layer_classes
    return LayerSpec.parse(options.layer or method.paper_layer, classes)


def configure_method(
    method: Method, options: ModelOptions, layer_classes: Mapping[str, type[Layer]] | None = None
) -> Method:
    """Return a fresh copy with the same settings, paired with a model and checked against it."""
    layer = parse_layer(method, options, layer_classes)
    try:
        copy = cast(Method, replace(cast(Any, method)))
        copy.num_layers = options.layers
        copy.imposed_layer = options.layer and layer.layer_class.name
        copy._binding = Binding(layer, options.residual, options.linear_head)
        copy.check()
        claim = copy.claim
    except UnsupportedError:
        raise
    except ValueError as error:
        raise UsageError(f"{method.name}: {error}") from None
    except Exception as error:
        raise PluginError(
            f"{method.name}: {format_error(error, get_source_files(method))}"
        ) from error
    if claim not in ("exact", "unbiased", "biased"):
        raise PluginError(
            f"{method.name}: the claim must be 'exact', 'unbiased' or 'biased', not {claim!r}"
        )
    return copy


def build_layers(
    method: Method, graph: Graph, x: Features, train: Tensor, widths: tuple[int, int], seed: int
) -> tuple[Features, list[Layer]]:
    """Run the hooks that exact inference needs, and return the model's inputs and layers.

    `widths` are those of the hidden layers and of the output.
    """
    binding, (hidden_width, output_width) = method._binding, widths
    _check_precomputation(method)
    method.seed, method.graph, method.train = seed, graph, train.clone()
    binding.train_mask = torch.zeros_like(graph.nodes, dtype=torch.bool).index_fill_(0, train, True)
    method.exact = method.operator_on(graph)
    inputs = binding.inputs = compute_inputs(method, graph, x)
    leading_widths = [inputs.width, *[hidden_width] * (method.num_layers - 1)]
    layers = []
    if binding.has_head:
        layers = [*_call_network(method, [*leading_widths, hidden_width]), Dense(*widths)]
    if not any(layer.aggregates for layer in layers):  # An MLP already ends in a dense layer.
        layers = _call_network(method, [*leading_widths, output_width])
    _check_imposed_layer(method, layers)
    binding.rows_lead_sources = [
        binding.residual or layer.reads_self is not False
        for layer in reversed(layers)
        if layer.aggregates
    ]
    method.hops = len(binding.rows_lead_sources)
    if get_hook(method, "create_sampler"):
        if not isinstance(sampler := method.create_sampler(inputs.width), nn.Module):
            raise PluginError("create_sampler() must return a torch.nn.Module")
        binding.sampler = sampler.to(graph.device)
    return inputs, layers


def compute_inputs(method: Method, graph: Graph, x: Features) -> Features:
    inputs = method.inputs(graph, x)
    if not isinstance(inputs, Features) or inputs.num_nodes != graph.num_nodes:
        raise PluginError("inputs() must return Features with one row for each node")
    return inputs.to(graph.device)


def _call_network(method: Method, widths: list[int]) -> list[Layer]:
    layers = method.network(widths)
    if not (isinstance(layers, list) and layers and all(isinstance(x, Layer) for x in layers)):
        raise PluginError("network() must return a list of Layers")
    if (layers[0].in_width, layers[-1].out_width) != (widths[0], widths[-1]):
        raise PluginError(f"network() must lead from width {widths[0]} to width {widths[-1]}")
    return layers


def _check_imposed_layer(method: Method, layers: list[Layer]) -> None:
    """Refuse to label a method's own model with the name of the layer that --layer asked for."""
    spec = method._binding.layer
    if not method.imposed_layer:
        return
    for layer in layers:
        if layer.aggregates and not (type(layer) is spec.layer_class and layer.name == spec.label):
            raise UnsupportedError(
                f"it defines its own layer, {type(layer).__name__}, so it cannot use {spec.label}"
            )


def _check_precomputation(method: Method) -> None:
    binding, spec = method._binding, method._binding.layer
    if type(method).inputs is Method.inputs:
        is_valid = binding.can_precompute
    else:  # Like SGC, it defines what is precomputed. That stands only for a linear layer.
        is_valid = not method.imposed_layer or spec.layer_class in (GCNLayer, SageLayer)
    if method.precomputed and not is_valid:
        model = f"{spec.label}{' with a residual term' * binding.residual}"
        raise UnsupportedError(f"the aggregation of {model} cannot be precomputed")
