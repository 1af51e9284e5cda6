"""A method's batches as plain torch tensors, for a user's own training loop."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.data import get_default_split, load_dataset, make_split
from harness.data.graph import validate_ids
from harness.errors import PluginError, UnsupportedError, UsageError
from harness.kernels import Csr
from harness.nn.binding import build_layers, compute_inputs, configure_method, get_binding
from harness.plugin.block import Batch, validate_block
from harness.plugin.copies import localise_copies
from harness.plugin.features import densify
from harness.plugin.layer import Layer
from harness.plugin.method import Method, get_hook, trains_network
from harness.plugin.registry import MethodSpec
from harness.plugin.rng import Rng
from harness.plugin.settings import get_settings, parse_settings
from harness.prediction.registry import Plugins, create_registry
from harness.tasks.node import NodeTask
from harness.training.calibration import calibrate_method
from harness.training.defaults import ResolvedProtocol, resolve_protocol
from harness.training.devices import choose_device
from harness.training.protocol import Protocol
from harness.training.task import create_task


@dataclass(frozen=True, eq=False)
class LoadedBatch:
    """One step. Node ids are the data set's row numbers.

    Attributes:
        input_nodes: The source nodes of the first matrix. They begin with `output_nodes`.
        loss_weights: The weight of each output node's loss in a sum.
        adjacencies: Sparse CSR matrices of shape (destinations, sources), input layer first.
            The destination nodes are the first of the source nodes.
    """

    input_nodes: Tensor
    output_nodes: Tensor
    loss_weights: Tensor
    adjacencies: list[Tensor]


def create_loader(
    method: MethodSpec,
    dataset: Any,
    *,
    num_layers: int = 2,
    seed: int = 0,
    device: str | torch.device = "cpu",
    layer: str | type[Layer] | None = None,
    nodes_per_step: int | None = None,
    edges_per_step: int | None = None,
    split: str | None = None,
    inductive: bool | None = None,
    plugins: Plugins = (),
    data_dir: str | Path | None = None,
) -> "BatchLoader":
    """Return an iterable over the batches that `run` would train on with the same arguments.

    Args:
        method: "name:key=value,...", or a Method class or instance. It must use no history.
        dataset: A name, an imported directory, a Dataset or a PyG Data object.
        device: Where batches are drawn and returned: "cpu", "cuda" or "auto".
        layer: The layer whose operator the matrices estimate. By default, the method's own.
    """
    registry = create_registry(plugins, layer)
    selected = registry.select([method])
    if len(selected) != 1:
        raise UsageError(f"a loader serves one method, not {method!r}")
    if not trains_network(selected[0]):
        raise UnsupportedError(f"{selected[0].name} trains no network, so it has no batches")
    if get_hook(selected[0], "create_sampler"):
        raise UnsupportedError(
            f"the sampler of {selected[0].name} learns from the loss, which a loader does not see; "
            "train it with harness.run"
        )
    if seed < 0:
        raise UsageError(f"seed={seed} is impossible; the least is 0")
    options = {
        "layers": num_layers,
        "layer": layer.name if isinstance(layer, type) else layer,
        "nodes_per_step": nodes_per_step,
        "edges_per_step": edges_per_step,
    }
    protocol = Protocol(**parse_settings(Protocol, options, ""))
    configured = configure_method(selected[0], protocol, registry.layers)
    name, _, index = str(device).partition(":")
    chosen = choose_device(name)
    if index and int(index) != (chosen.index or 0):
        raise UsageError(f"only the first GPU is used, not {device}; set CUDA_VISIBLE_DEVICES")
    data = load_dataset(dataset, data_dir)
    parts = make_split(data, split or get_default_split(data), seed)
    inductive = data.inductive if inductive is None else inductive
    task = create_task(data, parts, inductive, data.metric, protocol)[0].to(chosen, chosen)
    recipe = resolve_protocol(protocol, configured, task)
    node_ids = torch.tensor(parts.train, device=chosen) if inductive else None
    with torch.random.fork_rng(devices=[chosen] * (chosen.type != "cpu")):
        configured = calibrate_method(task, configured, recipe, seed)
        torch.manual_seed(seed)
        loader = BatchLoader(task, configured, recipe, seed, node_ids)
    loader.train_nodes, loader.valid_nodes, loader.test_nodes, loader.labels = (
        torch.tensor(array, device=chosen) for array in (*parts.parts.values(), data.labels)
    )
    return loader


class BatchLoader:
    """Each iteration draws a new epoch.

    Attributes:
        settings: The method's settings, with defaults and a calibrated size filled in.
        labels: One row for each node of the data set.
    """

    train_nodes: Tensor
    valid_nodes: Tensor
    test_nodes: Tensor
    labels: Tensor

    def __init__(
        self,
        task: NodeTask,
        method: Method,
        recipe: ResolvedProtocol,
        seed: int,
        node_ids: Tensor | None,
    ) -> None:
        """`node_ids` are the data set's ids of the training graph's nodes, if they differ."""
        self._task, self._method, self._node_ids = task, method, node_ids
        graph, x = task.train_view
        build_layers(method, graph, x, task.train.nodes, (recipe.hidden, task.output_width), seed)
        method.prepare(graph)
        self.settings = get_settings(method)
        self._rng = Rng(seed, "batches", graph.device)
        self._has_own_inputs = get_hook(method, "inputs") is not None
        self._unobserved: tuple[Batch, Tensor] | None = None
        # Only a batch shows whether a method needs history, so the first is drawn now.
        epoch = self._draw_epoch()
        first = list(islice(epoch, 1))
        self._started_epoch: Iterator[Batch] | None = chain(first, epoch)
        with warnings.catch_warnings():  # torch warns once per process.
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            for batch in first:
                self._convert(batch)

    @cached_property
    def features(self) -> Tensor:
        """The run's scaled features, dense. If the method defines its own inputs, these."""

        def compute(graph: Any, x: Any) -> Tensor:
            inputs = compute_inputs(self._method, graph, x) if self._has_own_inputs else x
            return densify(inputs.matrix)

        features = compute(*self._task.full_view).clone()
        if self._node_ids is not None:  # Training rows must not depend on held-out nodes.
            features[self._node_ids] = compute(*self._task.train_view)
        return features

    def __iter__(self) -> Iterator[LoadedBatch]:
        epoch, self._started_epoch = self._started_epoch or self._draw_epoch(), None
        is_adaptive = get_hook(self._method, "observe") is not None
        for batch in epoch:
            loaded, nodes = self._convert(batch)
            if len(loaded.output_nodes) == 0:
                continue
            self._unobserved = (batch, nodes) if is_adaptive else None
            yield loaded
            if self._unobserved:
                raise UsageError(
                    f"{self._method.name} adapts to training, so call "
                    "loader.observe(losses, outputs) after each batch"
                )

    def observe(self, losses: Tensor, outputs: Sequence[Tensor]) -> None:
        """Give an adaptive method the last batch's loss per node, and each layer's output."""
        if self._unobserved:
            (batch, nodes), self._unobserved = self._unobserved, None
            pairs = [(nodes[: len(h)].clone(), h.detach().clone()) for h in outputs]
            self._method.observe(batch, losses.detach().clone(), pairs)

    def _draw_epoch(self) -> Iterator[Batch]:
        return iter(self._method.batches(self._task.train.nodes.clone(), self._rng))

    def _convert(self, batch: Batch) -> tuple[LoadedBatch, Tensor]:
        """Return the batch, and its input nodes in the training graph's ids."""
        method, graph = self._method, self._method.graph
        if not isinstance(batch, Batch) or len(batch.blocks) != method.hops:
            raise PluginError(f"batches() must yield Batch objects with {method.hops} blocks")
        targets = validate_ids(batch.targets, graph.num_nodes, graph.device)
        if len(method.labelled(targets)) != len(targets):
            raise PluginError("a batch's targets must be training nodes")
        # Under a layer that does not read a node's own row, a method need not compute that row.
        has_all_rows = all(get_binding(method).rows_lead_sources)
        num_optional, matrices = 0, []
        blocks = [validate_block(block, graph) for block in batch.blocks]
        nodes, blocks, copied_nodes = localise_copies(targets, blocks)
        for block in blocks:
            if block.stale is not None:
                raise UnsupportedError(
                    f"{method.name} reads a history of activations, which a loader cannot keep; "
                    "train it with harness.run"
                )
            selected = block.select_rows(nodes, num_optional)
            num_optional = 0 if has_all_rows else len(nodes)
            nodes, weights = selected.relabel(rows_first=True)
            matrices.append(weights)
        nodes = nodes if copied_nodes is None else copied_nodes[nodes]
        # The user's model takes raw features, so it computes these aggregations exactly.
        for _ in range(0 if self._has_own_inputs else method.precomputed):
            if copied_nodes is not None:
                raise UnsupportedError(f"{method.name} precomputes hops for copies of nodes")
            nodes, weights = method.exact.rows(nodes).relabel(rows_first=True)
            matrices.append(weights)
        if batch.loss_weights is None:
            loss_weights = torch.ones(len(targets), device=graph.device) / len(targets)
        else:
            loss_weights = torch.as_tensor(batch.loss_weights).to(graph.device, torch.float32)
            if loss_weights.shape != targets.shape:
                raise PluginError("a batch needs one loss weight for each target")
        ids = nodes.clone() if self._node_ids is None else self._node_ids[nodes]
        convert = _convert_on_host if nodes.is_cpu else _convert_on_device
        adjacencies = [convert(matrix) for matrix in reversed(matrices)]
        outputs = ids[: len(targets)].clone()
        return LoadedBatch(ids, outputs, loss_weights.clone(), adjacencies), nodes


def _convert_on_host(matrix: Csr) -> Tensor:
    """Return a copy with sorted, distinct columns in each row, which torch requires."""
    from harness.kernels.cpu.coalescing import coalesce_rows  # Its import compiles the kernel.

    return torch.sparse_csr_tensor(*coalesce_rows(matrix), matrix.shape, check_invariants=False)


def _convert_on_device(matrix: Csr) -> Tensor:
    """Like `_convert_on_host`. One sort of all entries is fast on a GPU only."""
    indices = torch.stack([matrix.entry_rows(), matrix.indices.long()])
    coo = torch.sparse_coo_tensor(indices, matrix.values, matrix.shape, check_invariants=False)
    return coo.coalesce().to_sparse_csr()
