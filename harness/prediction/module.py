"""A saved model as an ordinary torch module."""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from harness.data import Dataset, load_dataset
from harness.data.cleaning import (
    as_dense,
    as_matrix,
    build_undirected_csr,
    concatenate_features,
    get_endpoints,
)
from harness.data.columns import get_starts, store_numbers
from harness.data.graph import Graph
from harness.data.structural import compute_node_keys, compute_structural_features
from harness.errors import UsageError
from harness.kernels import Aggregation, Csr
from harness.kernels.dense import set_bfloat16
from harness.nn.binding import configure_method
from harness.nn.model import Model, ModelInputs
from harness.plugin.features import Features, densify
from harness.plugin.hop import Hop
from harness.plugin.method import Method, trains_network
from harness.plugin.rng import Rng
from harness.prediction.alignment import align_features
from harness.prediction.logits import (
    KnownSplit,
    assemble_logits,
    create_inference_factory,
    find_split,
    restore_method,
    restore_model,
)
from harness.prediction.registry import Plugins, create_registry
from harness.prediction.selection import find_method_class, find_models, select_best_model
from harness.tasks.node import GraphView
from harness.training.devices import CPU
from harness.training.preprocessing import convert_storage
from harness.training.protocol import Protocol
from harness.training.sampled_inference import SampledInference, uses_sampled_inference
from harness.training.saved_model import SavedModel, read_model
from harness.training.task import create_graph

_PLACEHOLDER_NODES = 8


def load_model(
    directory: str | os.PathLike[str],
    method: str | type[Method] | None = None,
    dataset: Any = None,
    *,
    plugins: Plugins = (),
    data_dir: str | Path | None = None,
) -> "TrainedModel":
    """Return a saved model as a torch module, on the CPU and in evaluation mode.

    Args:
        directory: A results directory, whose best model by validation score is taken, or a file.
        method: Take only this method's models. A class also supplies the method's code.
        dataset: Take only the models trained on this data set. On its graph, the module then
            knows the nodes' ids, on which structural features and random walks depend.
        plugins: The files that define the model's method and layer, or the layer's class.
    """
    registry = create_registry(plugins, method)
    name = method.name if isinstance(method, type) else method
    candidates = find_models(Path(directory).expanduser(), name, registry)
    data = None if dataset is None else load_dataset(dataset, data_dir)
    if data is not None:
        names = ", ".join(sorted({description.dataset for description in candidates.values()}))
        candidates = {
            path: description
            for path, description in candidates.items()
            # With `split_seed`, a run's data set has a suffix and another digest.
            if description.data_digest == data.digest
            or description.dataset.startswith(f"{data.name}@")
        }
        if not candidates:
            raise UsageError(f"no model in {directory} was trained on this {data.name}: {names}")
    candidates = {p: d for p, d in candidates.items() if "hidden" in d.protocol} or candidates
    path = select_best_model(candidates, data or cast(Dataset, SimpleNamespace(digest="")))
    saved = read_model(path)
    method_class = find_method_class(saved.description, registry)
    if not trains_network(method_class):
        raise UsageError(f"{method_class.name} trains no network; apply its model with predict")
    restored = restore_method(saved.description, method_class, registry.layers)
    return TrainedModel(saved, *restored, data).eval()


class TrainedModel(nn.Module):
    """The feature transform, the method's precomputation and the layers of a saved model.

    Attributes:
        network: Holds the parameters.
        class_names: The class of each column of the logits.
    """

    def __init__(
        self, saved: SavedModel, method: Method, protocol: Protocol, data: Dataset | None
    ) -> None:
        super().__init__()
        self.class_names = saved.description.class_names
        self._saved, self._method, self._protocol, self._data = saved, method, protocol, data
        graph = Graph(torch.zeros(_PLACEHOLDER_NODES + 1).long(), torch.zeros(0).int())
        width = sum(column.stored_width for column in saved.description.columns)
        x = np.ones((_PLACEHOLDER_NODES, width), np.float32)
        try:
            self.network = self._build(graph, x, graph.nodes[:0], CPU)[0]
        except Exception as error:  # A plugin's layers may need the graph that they were built on.
            if data is None:
                raise UsageError(
                    f"{method.name} needs its graph; give `dataset`: {error}"
                ) from error
            graph, split = self._create_graph(data.indptr, data.indices, CPU)
            self.network = self._build(graph, data.features, split.train.nodes, CPU)[0]

    def forward(self, x: Any, edge_index: Any) -> Tensor:
        """Return every node's logits, as `predict` computes them, on the module's device.

        Args:
            x: Raw features, as a tensor, an array, a sparse matrix or a DataFrame. A model that
                was trained on structural features reads only the number of rows, and takes None.
            edge_index: Of shape (2, edges). Directions, loops and repeats are dropped.
        """
        if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
            raise UsageError("gradients do not pass the feature transform; give x.detach()")
        num_nodes = self._count_nodes(x, edge_index)
        edges = build_undirected_csr(*get_endpoints(edge_index, None, num_nodes), num_nodes)
        device = next(self.parameters()).device
        graph, split = self._create_graph(*edges, device)
        # A plugin's layers may hold tensors of the graph, so they are built for each graph.
        model, inputs, method = self._build(
            graph, self._encode(x, graph, edge_index), split.train.nodes, device
        )
        shared = self.network.state_dict(keep_vars=True)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(shared[name].requires_grad)  # `assign` copies this flag.
        model.load_state_dict(shared, assign=True)
        set_bfloat16(self._protocol.precision == "bfloat16")
        try:
            return self._compute_logits(model.train(self.training), inputs, method, split)
        finally:
            set_bfloat16(False)

    def _compute_logits(
        self, model: Model, inputs: Features, method: Method, split: KnownSplit
    ) -> Tensor:
        graph, saved = method.graph, self._saved
        create = create_inference_factory(saved, model, method, inputs, graph.device)
        rng = None
        if self.training:
            rng = Rng(int(torch.randint(2**62, ())), "dropout", graph.device)
            rates = (
                self._protocol.input_dropout,
                *[self._protocol.dropout] * (len(model.layers) - 1),
            )
            model.dropout_rates = [rate or 0.0 for rate in rates]

        def infer(nodes: Tensor) -> Tensor:
            if not (self.training or torch.is_grad_enabled()):
                return create(nodes).compute_logits()
            if is_sampled:
                return cast(SampledInference, create(nodes)).run_model(rng)
            return self._run_full_batch(model, inputs, method, rng)

        is_sampled = uses_sampled_inference(method, self._protocol.inference)
        if self.training:  # Post-processing has no gradient, and would reveal the training labels.
            logits, offset = infer(graph.nodes), self.network.logit_offset
            return logits if offset is None else logits + offset
        return assemble_logits(
            infer, saved, graph, split if is_sampled else split._replace(test=split.test[:0])
        )

    def _run_full_batch(
        self, model: Model, inputs: Features, method: Method, rng: Rng | None
    ) -> Tensor:
        nodes = method.graph.nodes
        block = Aggregation(method.exact.rows().weights) if method.hops else None
        hops = [Hop(nodes, nodes, block if layer.aggregates else None) for layer in model.layers]
        # A layer may modify its input, which can be the caller's tensor.
        x = inputs.matrix if isinstance(inputs.matrix, Csr) else densify(inputs.matrix).clone()
        return model(ModelInputs(x, hops, {}), rng)[0]

    def _build(
        self, graph: Graph, x: Any, train: Tensor, device: torch.device
    ) -> tuple[Model, Features, Method]:
        saved, method = self._saved, configure_method(self._method, self._protocol)
        features = Features(saved.scaler(convert_storage(x, saved.description.sparse)))
        view = GraphView(graph, features).to(device)
        return *restore_model(saved, method, self._protocol, view, train.to(device), device), method

    def _create_graph(
        self, indptr: np.ndarray, indices: np.ndarray, device: torch.device
    ) -> tuple[Graph, KnownSplit]:
        """Return the graph, and the run's split if the graph is the training data set's."""
        data = self._data if self._is_known_graph(indptr, indices) else None
        split = find_split(data, self._saved.description, device)
        if data is None:
            return Graph(torch.from_numpy(indptr), torch.from_numpy(indices), validate=False), split
        return create_graph(data), split

    def _is_known_graph(self, indptr: Any, indices: Any) -> bool:
        data = self._data
        return data is not None and all(
            map(np.array_equal, (indptr, indices), (data.indptr, data.indices))
        )

    def _count_nodes(self, x: Any, edge_index: Any) -> int:
        if x is not None:
            return np.shape(x)[0]
        if self._saved.anchors is None:
            raise UsageError("x is None, and the model was trained on features")
        known_count = 0 if self._data is None else self._data.num_nodes
        return max(int(torch.as_tensor(edge_index).max()) + 1, known_count)

    def _encode(self, x: Any, graph: Graph, edge_index: Any) -> Any:
        """Return the features in the layout of a stored data set, which the transform takes."""
        saved, columns = self._saved, self._saved.description.columns
        if saved.anchors is not None:
            edges = graph.indptr.numpy(), graph.indices.numpy()
            ids = self._data.node_ids if self._data and self._is_known_graph(*edges) else None
            keys = compute_node_keys(ids, graph.num_nodes)
            saved.anchors.check(*edges, keys)
            return compute_structural_features(*edges, keys, saved.anchors)
        if isinstance(x, pd.DataFrame):
            data = Dataset.from_arrays("x", x=x, edge_index=edge_index, notes=[])
            return align_features(data, columns, saved.scaler)
        x = as_matrix(x, "x")
        stored_width = sum(column.stored_width for column in columns)
        is_numeric = all(column.kind == "numbers" for column in columns)
        raw_width = sum(column.width for column in columns) if is_numeric else stored_width
        if x.shape[1] not in (raw_width, stored_width):
            raise UsageError(f"x has {x.shape[1]} columns, and the model needs {raw_width}")
        has_missing = np.isnan(x if isinstance(x, np.ndarray) else x.data).any()
        is_encoded = any(column.offsets or column.missing for column in columns)
        if is_numeric and x.shape[1] == raw_width and (has_missing or is_encoded):
            x, fill = as_dense(x), saved.scaler.get_fill_values(stored_width)
            raw_starts = get_starts([replace(column, missing=()) for column in columns])
            blocks = [
                store_numbers(x[:, i : i + column.width], column, fill[j : j + column.width])
                for column, i, j in zip(columns, raw_starts, get_starts(columns), strict=True)
            ]
            return concatenate_features(blocks)
        if has_missing:
            raise UsageError("x holds NaN; for a table with missing cells, give a DataFrame")
        return x.astype(np.float32, copy=False)
