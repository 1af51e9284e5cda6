"""Rebuilding a saved model, and computing its outputs as its run did."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data import Dataset, make_split
from harness.data.device_transfer import create_transfer
from harness.data.feature_store import FeatureStore
from harness.data.graph import Graph
from harness.errors import UsageError
from harness.kernels.dense import set_bfloat16
from harness.nn.binding import build_layers, configure_method, get_binding
from harness.nn.model import Model
from harness.plugin.features import Features, densify
from harness.plugin.layer import Layer
from harness.plugin.method import Method, trains_network
from harness.plugin.settings import parse_settings
from harness.plugin.source import format_error, get_source_files
from harness.prediction.migration import migrate_method_class, migrate_weight_names
from harness.tasks.node import GraphView, TrainingLabels
from harness.training.calibration import get_size_setting
from harness.training.correct_and_smooth import ALPHAS_KEY, correct_and_smooth
from harness.training.devices import CPU, configure_device, run_with_placement_fallback
from harness.training.evaluation import Inference
from harness.training.inference import ExactInference
from harness.training.predictor import prepare_predictor
from harness.training.protocol import PlacementName, Protocol
from harness.training.sampled_inference import (
    SampledInference,
    prepare_sampler,
    uses_sampled_inference,
)
from harness.training.saved_model import Description, SavedModel
from harness.training.task import create_graph


class KnownSplit(NamedTuple):
    train: TrainingLabels
    test: Tensor


def compute_outputs(
    saved: SavedModel,
    method_class: type[Method],
    data: Dataset,
    features: Features,
    device: torch.device,
    embed: bool,
    layer_classes: Mapping[str, type[Layer]] | None = None,
) -> Tensor:
    """Return every node's logits, or with `embed` the last layer's input."""
    description = saved.description
    method, protocol = restore_method(description, method_class, layer_classes)
    view = GraphView(create_graph(data), features)

    def attempt(placement: PlacementName) -> Tensor:
        placed = view.to(device if placement == "device" else CPU)
        fresh = configure_method(method, protocol)
        return _run_inference(saved, fresh, protocol, data, placed, device, embed).cpu()

    configure_device(device, protocol.precision)
    set_bfloat16(protocol.precision == "bfloat16")
    try:
        return run_with_placement_fallback(device, "auto", attempt)
    except Exception as error:  # The plugin's own code runs here.
        raise UsageError(
            f"{description.method}: {format_error(error, get_source_files(method))}"
        ) from error
    finally:
        set_bfloat16(False)


def restore_method(
    description: Description,
    method_class: type[Method],
    layer_classes: Mapping[str, type[Layer]] | None,
) -> tuple[Method, Protocol]:
    """Return the configured method and the protocol that the model was trained with."""
    options = {entry.name for entry in fields(Protocol)} & description.protocol.keys()
    protocol = Protocol(**{name: description.protocol[name] for name in options})
    settings = parse_settings(method_class, description.settings, "")
    if protocol.nodes_per_step or protocol.edges_per_step:
        # The calibrated size may define the operator or the layers.
        settings |= {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in description.settings_in_force.items()
            if name == get_size_setting(method_class)
        }
    method_class = migrate_method_class(method_class, description.protocol)
    return configure_method(method_class(**settings), protocol, layer_classes), protocol


def restore_model(
    saved: SavedModel,
    method: Method,
    protocol: Protocol,
    view: GraphView,
    train: Tensor,
    device: torch.device,
) -> tuple[Model, Features]:
    """Return the trained model and its inputs on `view`. `method` must be freshly configured."""
    description, (graph, x) = saved.description, view
    widths = description.protocol["hidden"], len(description.class_names)
    with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay as they were.
        torch.default_generator.manual_seed(description.seed)
        inputs, layers = build_layers(method, graph, x, train, widths, description.seed)
        options = protocol.norm, protocol.activation, protocol.residual
        model = Model(layers, device, *options, sampler=get_binding(method).sampler)
    weights = {name: x for name, x in saved.weights.items() if name != ALPHAS_KEY}
    model.load_weights(migrate_weight_names(weights, model))
    return model, inputs


def find_split(data: Dataset | None, description: Description, device: torch.device) -> KnownSplit:
    """Return the run's split if `data` is the data set that it trained on, and else empty parts."""
    if data is None or data.digest != description.data_digest:
        no_ids = torch.zeros(0, dtype=torch.int64, device=device)
        return KnownSplit(TrainingLabels(no_ids, no_ids, 0), no_ids)
    split = make_split(data, description.split, description.seed)
    arrays = split.train, data.labels[split.train], split.test
    nodes, labels, test = (torch.tensor(array).to(device) for array in arrays)
    return KnownSplit(TrainingLabels(nodes, labels, data.num_classes), test)


def reads_labels(description: Description) -> bool:
    """Return whether the model's logits are computed from the training labels."""
    is_predictor = description.task == "node" and "hidden" not in description.protocol
    return is_predictor or description.protocol.get("correct_and_smooth", False)


def assemble_logits(
    infer: Callable[[Tensor], Tensor], saved: SavedModel, graph: Graph, split: KnownSplit
) -> Tensor:
    """Return every node's logits as the run computed them. `infer` adds no logit offset."""
    description = saved.description
    if reads_labels(description) and len(split.train.nodes) == 0:
        raise UsageError(
            f"this model spreads the training labels of {description.dataset} along its edges, so "
            "it needs that data set unchanged; for another graph, train a network without "
            "--correct-and-smooth"
        )
    logits = infer(graph.nodes.clone()).to(graph.device, copy=True)
    if ALPHAS_KEY in saved.weights:
        logits = correct_and_smooth(logits, graph, split.train, *saved.weights[ALPHAS_KEY].tolist())
    elif len(split.test) and not reads_labels(description):
        # Rounding and sampling depend on which nodes are computed together.
        logits[split.test] = infer(split.test)
    offset = saved.weights.get("logit_offset")
    return logits if offset is None else logits + offset.to(logits.device)


def create_inference_factory(
    saved: SavedModel, model: Model, method: Method, inputs: Features, device: torch.device
) -> Callable[[Tensor], Inference]:
    """Return a function from target nodes to the run's kind of inference, without logit offset."""
    store = FeatureStore(inputs.matrix, create_transfer(method.graph.device, device))
    model.logit_offset = None
    if not uses_sampled_inference(method, saved.description.protocol.get("inference", "exact")):
        return partial(ExactInference, model, method.exact, store)
    prepare_sampler(method, saved.description.settings_in_force)
    return partial(SampledInference, model, method, store)


def _run_inference(
    saved: SavedModel,
    method: Method,
    protocol: Protocol,
    data: Dataset,
    view: GraphView,
    device: torch.device,
    embed: bool,
) -> Tensor:
    description, graph = saved.description, view.graph
    split = find_split(data, description, graph.device)
    if not trains_network(method):
        train = find_split(data, description, graph.device).train  # A copy for the plugin.
        predict = prepare_predictor(method, graph, train, description.seed)
        return assemble_logits(predict, saved, graph, split)
    model, inputs = restore_model(saved, method, protocol, view, split.train.nodes, device)
    if not embed:
        create = create_inference_factory(saved, model, method, inputs, device)
        return assemble_logits(lambda nodes: create(nodes).compute_logits(), saved, graph, split)
    last, depth = model.layers[-1], len(model.layers) - 1
    if depth == 0:
        return densify((inputs.propagate(method.exact) if last.aggregates else inputs).matrix)
    if uses_sampled_inference(method, "exact"):  # The model has never seen whole neighbourhoods.
        create = create_inference_factory(saved, model, method, inputs, device)
        remove_last_layer(model, method)
        return model.activate_output(depth - 1, create(graph.nodes).compute_logits())
    store = FeatureStore(inputs.matrix, create_transfer(graph.device, device))
    inference = ExactInference(model, method.exact, store, graph.nodes)
    return densify(inference.compute_activations([depth])[depth].matrix)


def remove_last_layer(model: Model, method: Method) -> None:
    if model.layers.pop().aggregates:
        binding, method.hops = get_binding(method), method.hops - 1
        binding.rows_lead_sources = binding.rows_lead_sources[1:]
