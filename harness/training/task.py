"""Building a task from a data set and a split."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.data import Dataset, Split
from harness.data.graph import Graph
from harness.data.link_split import LinkSplit
from harness.data.structural import compute_node_keys, compute_structural_features
from harness.plugin.features import Features
from harness.tasks.edges import remove_edges
from harness.tasks.imbalance import compute_class_weights, is_imbalanced
from harness.tasks.link import HeldOutLinks, LinkTask, TrainingLinks
from harness.tasks.node import LabelledNodes, NodeTask
from harness.tasks.task import GraphView
from harness.training.defaults import choose_hidden_width
from harness.training.preprocessing import preprocess_features
from harness.training.protocol import Protocol


def create_task(
    dataset: Dataset, split: Split, inductive: bool, metric: str, protocol: Protocol
) -> tuple[NodeTask, LabelledNodes]:
    """Return the task on the CPU and, apart from it, the test nodes."""
    train, valid, test = (
        LabelledNodes(_to_tensor(ids), _to_tensor(dataset.labels[ids]))
        for ids in split.parts.values()
    )
    graph = create_graph(dataset)
    train_graph = graph.subgraph(train.nodes) if inductive else graph
    train_x, x, fitted = preprocess_features(
        dataset, split, train_graph, inductive, protocol.scaling
    )
    train_view = full_view = GraphView(graph, Features(x))
    if inductive:
        train_view = GraphView(train_graph, Features(train_x))
        train = LabelledNodes(train_graph.nodes.clone(), train.labels)
    width, device = dataset.num_classes, graph.device
    task = NodeTask(train_view, full_view, train, valid, width, metric, fitted, device)
    task = replace(task, full_train_nodes=_to_tensor(split.train) if inductive else None)
    return _adapt_to_labels(task, dataset, protocol), test


def create_link_task(
    dataset: Dataset, split: LinkSplit, metric: str, protocol: Protocol
) -> tuple[LinkTask, HeldOutLinks]:
    """Return the task on the CPU and, apart from it, the test pairs."""
    held_out = _to_tensor(np.concatenate([split.valid_pos, split.test_pos]))
    graph = remove_edges(create_graph(dataset), held_out)
    nodes = graph.nodes.numpy()
    _, x, fitted = preprocess_features(
        _replace_graph(dataset, graph),
        Split(nodes, nodes[:0], nodes[:0]),
        graph,
        False,
        protocol.scaling,
    )
    view = GraphView(graph, Features(x))
    task = LinkTask(
        train_view=view,
        full_view=view,
        train=TrainingLinks.from_graph(graph),
        valid=HeldOutLinks.from_pairs(_to_tensor(split.valid_pos), _to_tensor(split.valid_neg)),
        output_width=protocol.embedding_width or protocol.hidden or choose_hidden_width(graph),
        metric=metric,
        preprocessing=fitted,
        device=graph.device,
        target_edges=protocol.target_edges or "exclude",
        decoder_layers=protocol.decoder_layers or 0,
    )
    # Structural features are a precomputation on the edges, for every method.
    if task.target_edges == "separate" or (task.target_edges == "exclude" and dataset.structural):
        task = task.separate_targets()
        if dataset.structural:
            graph = task.train_view.graph
            x = fitted.scaler(_replace_graph(dataset, graph).features)
            task = replace(task, train_view=GraphView(graph, Features(x)))
    return task, HeldOutLinks.from_pairs(_to_tensor(split.test_pos), _to_tensor(split.test_neg))


def create_graph(dataset: Dataset) -> Graph:
    def compute_keys() -> Tensor:
        return torch.from_numpy(
            compute_node_keys(dataset.node_ids, dataset.num_nodes).astype(np.int64)
        )

    has_ids = dataset.node_ids is not None
    edges = _to_tensor(dataset.indptr), _to_tensor(dataset.indices)
    return Graph(*edges, validate=False, compute_keys=compute_keys if has_ids else None)


def _replace_graph(dataset: Dataset, graph: Graph) -> Dataset:
    """Return the data set with these edges, and with its structural features computed from them."""
    indptr, indices, x = graph.indptr.numpy(), graph.indices.numpy(), dataset.features
    if dataset.structural:
        x = compute_structural_features(
            indptr, indices, compute_node_keys(dataset.node_ids, dataset.num_nodes)
        )
    return replace(dataset, indptr=indptr, indices=indices, features=x)


def _adapt_to_labels(task: NodeTask, dataset: Dataset, protocol: Protocol) -> NodeTask:
    """Choose class weights and a threshold from the training labels of a user's graph."""
    labels, balances, tunes = task.train.labels, protocol.balance_classes, protocol.tune_threshold
    is_multilabel = labels.ndim == 2
    # With one label per node these two metrics count nodes, which the plain loss serves best.
    counts_nodes = task.metric == "accuracy" or (task.metric == "micro-f1" and not is_multilabel)
    has_rare_labels = not (dataset.is_published or counts_nodes) and is_imbalanced(labels)
    if has_rare_labels if balances is None else balances:
        task = replace(task, class_weights=compute_class_weights(labels, task.output_width))
    has_threshold = is_multilabel or task.output_width == 2
    return replace(
        task, tunes_threshold=has_threshold and (has_rare_labels if tunes is None else tunes)
    )


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
