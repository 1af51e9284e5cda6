"""From a data set's stored features to the model's inputs, fitted on the training graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from harness.data import Dataset, Split
from harness.data.cleaning import as_float32, count_nonzero
from harness.data.disk import is_disk_enabled, take_rows
from harness.data.graph import Graph
from harness.data.lazy_matrix import LazyMatrix
from harness.data.structural import Anchors, compute_node_keys, compute_structural_features
from harness.plugin.features import SPARSE_UP_TO
from harness.training.protocol import Scaling
from harness.training.transforms import (
    FeatureTransform,
    fit_column_transforms,
    fit_uniform_transform,
)


@dataclass(frozen=True)
class Preprocessing:
    """What was fitted, so that a saved model can compute its inputs again."""

    scaler: FeatureTransform
    sparse: bool
    anchors: Anchors | None
    scaling: Scaling
    # Of the training graph. Defaults depend on them.
    bag_of_words: bool
    words_per_node: float


def preprocess_features(
    dataset: Dataset, split: Split, train_graph: Graph, inductive: bool, scaling: Scaling | None
) -> tuple[Any, Any, Preprocessing]:
    """The scaled features of the training graph and of the whole graph, and their transform."""
    x, anchors = dataset.features, None
    seen_x = x
    if inductive:
        seen_x = take_rows(x, split.train) if isinstance(x, np.ndarray) else x[split.train]
    if dataset.structural:
        keys = compute_node_keys(dataset.node_ids, dataset.num_nodes)
        seen_keys = keys[split.train] if inductive else keys
        edges = train_graph.indptr.cpu().numpy(), train_graph.indices.cpu().numpy()
        anchors = Anchors.from_graph(*edges, seen_keys)
        if inductive:  # The stored features were computed with the held-out edges.
            seen_x = compute_structural_features(*edges, seen_keys)
            x = compute_structural_features(dataset.indptr, dataset.indices, keys, anchors)
    nnz, sparse = count_nonzero(seen_x), scipy.sparse.issparse(x)
    if inductive:
        # Whether the data set is stored sparse depends on its held-out rows. The run must not.
        sparse = nnz <= SPARSE_UP_TO * seen_x.shape[0] * seen_x.shape[1]
        x, seen_x = convert_storage(x, sparse), convert_storage(seen_x, sparse)
    if dataset.is_published or dataset.structural:
        transform, scaling, bag_of_words = fit_uniform_transform(seen_x, scaling)
    else:
        is_train = np.full(seen_x.shape[0], inductive)
        if not inductive:
            is_train[split.train] = True
        columns = dataset.feature_columns
        transform, scaling, bag_of_words = fit_column_transforms(seen_x, columns, is_train, scaling)
    words_per_node = nnz / seen_x.shape[0]
    fitted = Preprocessing(transform, bool(sparse), anchors, scaling, bag_of_words, words_per_node)
    whole = _scale_features(x, transform)
    return _scale_features(seen_x, transform) if inductive else whole, whole, fitted


def _scale_features(x: Any, transform: FeatureTransform) -> Any:
    if is_disk_enabled() and isinstance(x, np.ndarray):
        return LazyMatrix(x, transform.transform_rows)
    return transform(x)


def convert_storage(x: Any, sparse: bool) -> Any:
    if sparse:
        return scipy.sparse.csr_array(as_float32(x))
    return x.toarray() if scipy.sparse.issparse(x) else x
