"""Recommending new neighbours with a saved link model."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from harness.data import Dataset
from harness.data.graph import Graph
from harness.errors import UsageError
from harness.plugin.layer import Layer
from harness.plugin.method import Method
from harness.plugin.operator import Operator
from harness.plugin.source import format_error, get_source_files
from harness.prediction.logits import restore_method
from harness.tasks.decoder import LinkDecoder
from harness.tasks.link import TrainingLinks
from harness.training.predictor import prepare_predictor
from harness.training.saved_model import SavedModel

# At most this many pairs are scored at a time, or all pairs of one node if they are more.
MAX_CHUNK_PAIRS = 2**22
_DECODER_PREFIX = "decoder."

# Maps n source nodes to their logits with every node, of shape (n, num_nodes).
type RowScorer = Callable[[Tensor], Tensor]


def extract_encoder(saved: SavedModel) -> SavedModel:
    """Return a link model as one whose outputs are the embeddings, and that has no node split."""
    names = list(map(str, range(saved.description.protocol["embedding_width"])))
    description = replace(saved.description, class_names=names, data_digest="")
    weights = {k: v for k, v in saved.weights.items() if not k.startswith(_DECODER_PREFIX)}
    return replace(saved, description=description, weights=weights)


def create_embedding_scorer(saved: SavedModel, embeddings: Tensor) -> RowScorer:
    if not (num_layers := saved.description.protocol["decoder_layers"]):
        return lambda sources: embeddings[sources.to(embeddings.device)] @ embeddings.T
    with torch.random.fork_rng(devices=[]):
        decoder = LinkDecoder(embeddings.shape[1], num_layers).to(embeddings.device)
    decoder.load_state_dict({k: saved.weights[_DECODER_PREFIX + k] for k in decoder.state_dict()})
    return _create_row_scorer(
        lambda pairs: decoder.score_pairs(embeddings, pairs.to(embeddings.device)), len(embeddings)
    )


def create_predictor_scorer(
    saved: SavedModel,
    method_class: type[Method],
    layer_classes: Mapping[str, type[Layer]],
    graph: Graph,
) -> RowScorer:
    """For a method that trains no network."""
    method, _ = restore_method(saved.description, method_class, layer_classes)
    train = TrainingLinks.from_graph(graph)
    try:
        predict = prepare_predictor(method, graph, train, saved.description.seed)
    except Exception as error:  # The plugin's own code runs here.
        raise UsageError(
            f"{method.name}: {format_error(error, get_source_files(method))}"
        ) from error
    return _create_row_scorer(predict, graph.num_nodes)


def recommend_links(
    score_rows: RowScorer, data: Dataset, graph: Graph, sources: np.ndarray, top_k: int
) -> pd.DataFrame:
    """Return each source's `top_k` best nodes, other than itself and its neighbours."""
    adjacency, k = Operator.sum(graph), min(top_k, graph.num_nodes)
    scores = torch.empty(len(sources), k)
    neighbours = torch.empty(len(sources), k, dtype=torch.int64)
    size = max(MAX_CHUNK_PAIRS // graph.num_nodes, 1)
    for start in range(0, len(sources), size):
        chunk = slice(start, start + size)
        known = adjacency.rows(sources[chunk])
        logits = score_rows(known.rows).float().cpu()
        logits[known.weights.entry_rows(), known.columns] = -torch.inf
        logits[torch.arange(len(logits)), known.rows] = -torch.inf
        scores[chunk], neighbours[chunk] = logits.topk(k)
    rows, ranks = (scores > -torch.inf).nonzero().numpy().T
    ids = np.arange(data.num_nodes) if data.node_ids is None else data.node_ids
    return pd.DataFrame(
        {
            "id": ids[sources[rows]],
            "rank": ranks + 1,
            "neighbour": ids[neighbours.numpy()[rows, ranks]],
            "score": scores.numpy()[rows, ranks],
        }
    )


def _create_row_scorer(score_pairs: Callable[[Tensor], Tensor], num_nodes: int) -> RowScorer:
    def score_rows(sources: Tensor) -> Tensor:
        pairs = torch.cartesian_prod(sources, torch.arange(num_nodes))
        return score_pairs(pairs).reshape(len(sources), num_nodes)

    return score_rows
