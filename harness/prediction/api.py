"""Classes, probabilities, embeddings or links for the nodes of a graph, from a saved model."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from harness.data import Dataset, load_dataset
from harness.data.link_split import find_nodes
from harness.data.structural import compute_node_keys, compute_structural_features
from harness.errors import UsageError, create_unknown_name_error
from harness.plugin.features import Features
from harness.plugin.method import Method, trains_network
from harness.prediction import links
from harness.prediction.alignment import align_features
from harness.prediction.logits import compute_outputs, reads_labels
from harness.prediction.registry import Plugins, create_registry
from harness.prediction.selection import find_method_class, find_models, select_best_model
from harness.training.devices import choose_device
from harness.training.preprocessing import convert_storage
from harness.training.saved_model import (
    Description,
    SavedModel,
    read_model,
)
from harness.training.task import create_graph

# By output, the tasks whose models can give it, in order of preference.
OUTPUTS = {
    "classes": ["node"],
    "probabilities": ["node"],
    "embeddings": ["node", "link"],
    "links": ["link"],
}
DEFAULT_TOP_K = 10


def predict(
    model: str | os.PathLike[str],
    dataset: Any,
    output: str = "classes",
    *,
    method: str | type[Method] | None = None,
    top_k: int | None = None,
    nodes: Any = None,
    plugins: Plugins = (),
    data_dir: str | Path | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """One row a node or link, under the graph's ids. `attrs["model"]` names the file used.

    Args:
        model: A saved model, or a results directory, whose best by validation score is taken.
        dataset: A name, an imported directory, a Dataset or a PyG Data object. It needs no labels.
        output: "classes", "probabilities", "embeddings" or "links".
        method: Take only this method's models. A class also supplies the method's code.
        top_k: For "links", how many new neighbours each node gets. By default, 10.
        nodes: For "links", one id or a list of the nodes that get them. By default, all.
        plugins: The files that define the model's method and layer, or the layer's class.
        device: "auto", "cpu" or "cuda", whichever the model was trained on.
    """
    if output not in OUTPUTS:
        raise create_unknown_name_error("output", output, OUTPUTS)
    if output != "links" and not (top_k is None and nodes is None):
        raise UsageError("--top-k and --node need --output links")
    if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
        raise UsageError(f"top_k={top_k} is impossible; give a whole number from 1")
    chosen = choose_device(device)
    name = method.name if isinstance(method, type) else method
    registry = create_registry(plugins, method)
    candidates = find_models(Path(model).expanduser(), name, registry, OUTPUTS[output])
    if output == "embeddings":
        candidates = {
            path: about for path, about in candidates.items() if "hidden" in about.protocol
        }
    if not candidates:
        raise UsageError(f"--output {output} needs a method that trains a network")
    data = load_dataset(dataset, data_dir)
    sources = np.arange(data.num_nodes) if nodes is None else find_nodes(data, nodes, "nodes")
    if output != "embeddings":  # A model that reads labels serves only the data set that has them.
        candidates = {
            path: about
            for path, about in candidates.items()
            if about.data_digest == data.digest or not reads_labels(about)
        } or candidates
    path = select_best_model(candidates, data)
    saved = read_model(path)
    about = saved.description
    method_class = find_method_class(about, registry)

    def infer_outputs() -> Tensor:
        network = links.extract_encoder(saved) if about.task == "link" else saved
        features, embed = _features(saved, data), output == "embeddings" and network is saved
        values = compute_outputs(
            network, method_class, data, features, chosen, embed, registry.layers
        )
        if not values.isfinite().all():
            raise UsageError(
                f"the outputs on {data.name} are not finite; check its features' units"
            )
        return values

    if output == "links":
        graph = create_graph(data)
        if trains_network(method_class):
            scorer = links.create_embedding_scorer(saved, infer_outputs().to(chosen))
        else:
            scorer = links.create_predictor_scorer(saved, method_class, registry.layers, graph)
        frame = links.recommend_links(
            scorer, data, graph, np.ravel(sources), top_k or DEFAULT_TOP_K
        )
    else:
        frame = _build_frame(infer_outputs(), about, output)
        frame.insert(0, "id", sources if data.node_ids is None else data.node_ids)
    frame.attrs["model"] = str(path)
    return frame


def _features(saved: SavedModel, data: Dataset) -> Features:
    if saved.anchors is None:
        x = align_features(data, saved.description.columns, saved.scaler)
    else:
        keys = compute_node_keys(data.node_ids, data.num_nodes)
        saved.anchors.check(data.indptr, data.indices, keys)
        x = compute_structural_features(data.indptr, data.indices, keys, saved.anchors)
    return Features(saved.scaler(convert_storage(x, saved.description.sparse)))


def _build_frame(values: Tensor, about: Description, output: str) -> pd.DataFrame:
    if output == "embeddings":
        return pd.DataFrame(values.numpy()).add_prefix("embedding_")
    names = np.array(about.class_names, dtype=object)
    if output == "probabilities":
        # In single precision, confident nodes would round to 1 and tie.
        probabilities = (
            values.double().sigmoid() if about.multilabel else values.double().softmax(1)
        )
        return pd.DataFrame(probabilities.numpy(), columns=names).add_prefix("probability_")
    if about.multilabel:
        return pd.DataFrame({"classes": ["|".join(names[row]) for row in (values > 0).numpy()]})
    return pd.DataFrame({"class": names[values.argmax(1).numpy()]})
