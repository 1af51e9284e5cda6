"""A user's PyG `Data` object as a Dataset."""

import logging
from typing import Any

import numpy as np

from harness.data.dataset import Dataset
from harness.errors import UsageError

# The names under which PyG, OGB and users' .npz files hold each part of a split.
SPLIT_KEYS = {
    f"{stem}{suffix}": "valid" if stem == "val" else stem
    for stem in ("train", "val", "valid", "test")
    for suffix in ("_mask", "_idx", "_index", "")
}


def convert_pyg_graph(data: Any) -> Dataset:
    """Logs the attributes that are dropped, such as edge weights."""
    name = data.name if isinstance(getattr(data, "name", None), str) else "graph"
    if hasattr(data, "node_types"):
        raise UsageError("HeteroData is not supported; convert it with to_homogeneous()")
    keys = set(data.keys())
    edge_key = next((key for key in ("edge_index", "adj_t", "adj") if key in keys), "edge_index")
    split_keys = {part: key for key, part in reversed(SPLIT_KEYS.items()) if key in keys}
    arrays = {part: data[key] for part, key in split_keys.items()}
    arrays["edge_index" if edge_key == "edge_index" else "adjacency"] = getattr(data, edge_key)
    y = np.full(data.num_nodes or 0, -1) if data.y is None else data.y
    dataset = Dataset.from_arrays(name, x=data.x, y=y, **arrays)
    if unused := keys - {"x", "y", "name", "num_nodes", edge_key, *split_keys.values()}:
        logging.getLogger("harness").warning(
            "%s: Dropped attributes (edges are unweighted, and only x holds features): %s",
            name,
            ", ".join(sorted(unused)),
        )
    return dataset
