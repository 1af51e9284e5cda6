"""Readers of the published raw layouts. Each returns arguments for `Dataset.from_arrays`."""

import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from harness.data.cleaning import PARTS, stack_csr_edges, validate_node_ids
from harness.data.npz import read_npz_array

Arrays = dict[str, Any]


def read_planetoid(directory: Path) -> Arrays:
    # PyG uses the deprecated TorchScript, and the pickles name deprecated NumPy and SciPy modules.
    with warnings.catch_warnings(action="ignore"):
        from torch_geometric.io import read_planetoid_data

        data = read_planetoid_data(str(directory / "raw"), directory.name)
    # The reader fills Citeseer's gaps with featureless nodes, and labels them 0.
    data.y[~data.x.any(dim=1)] = -1
    split = {"train": data.train_mask, "valid": data.val_mask, "test": data.test_mask}
    return {"x": data.x, "y": data.y, "edge_index": data.edge_index} | split


def read_shchur(directory: Path, file: str) -> Arrays:
    """Amazon and Coauthor. Features are binarised as PyG does, but never made dense."""
    with np.load(directory / file) as raw:
        x, adjacency = _read_csr(raw, "attr_"), _read_csr(raw, "adj_")
        return {"x": x > 0, "y": raw["labels"], "edge_index": adjacency.tocoo().coords}


def read_heterophilous(directory: Path, file: str) -> Arrays:
    with np.load(directory / file) as raw:
        return {
            "x": raw["node_features"],
            "y": raw["node_labels"],
            "edge_index": raw["edges"].T,
            "train": raw["train_masks"].T,
            "valid": raw["val_masks"].T,
            "test": raw["test_masks"].T,
        }


def read_reddit(directory: Path) -> Arrays:
    with np.load(directory / "raw/reddit_data.npz") as raw:
        node_types = raw["node_types"]
        arrays = {"x": raw["feature"].astype(np.float32), "y": raw["label"]}
    edges = sp.load_npz(directory / "raw/reddit_graph.npz").tocoo().coords
    return arrays | {
        "edge_index": edges,
        "train": node_types == 1,
        "valid": node_types == 2,
        "test": node_types == 3,
    }


def read_graphsaint(directory: Path) -> Arrays:
    """Read GraphSAINT's four files from `directory`. A label is a class or a list of 0 and 1."""
    x = np.load(directory / "feats.npy", mmap_mode="r")
    classes = json.loads((directory / "class_map.json").read_bytes())
    labels = np.array(list(classes.values()))
    y = np.full((len(x), *labels.shape[1:]), -1 if labels.ndim == 1 else np.nan)
    nodes = validate_node_ids("class_map.json", np.array(list(classes), dtype=np.int64), len(x))
    y[nodes] = labels
    role = json.loads((directory / "role.json").read_bytes())
    indptr, indices = (read_npz_array(directory / "adj_full.npz", x) for x in ("indptr", "indices"))
    edges = stack_csr_edges("adj_full.npz", indptr, indices, len(x))
    split = {"train": role["tr"], "valid": role["va"], "test": role["te"]}
    return {"x": x, "y": y, "edge_index": edges} | split


def read_ppi(directory: Path) -> Arrays:
    """The 24 graphs as one, with no edge between them: train first, then valid, then test."""
    x, y, edges, split = [], [], [], {}
    start = 0
    for part in PARTS:
        x.append(np.load(directory / f"raw/{part}_feats.npy"))
        y.append(np.load(directory / f"raw/{part}_labels.npy"))
        links = json.loads((directory / f"raw/{part}_graph.json").read_bytes())["links"]
        ends = np.array([[link[end] for link in links] for end in ("source", "target")])
        edges.append(start + validate_node_ids(f"{part}_graph.json", ends, len(x[-1])))
        split[part] = start + np.arange(len(x[-1]))
        start += len(x[-1])
    return {"x": np.vstack(x), "y": np.vstack(y), "edge_index": np.hstack(edges)} | split


def read_ogb(directory: Path, split: str, features: str | None) -> Arrays:
    """Read the table `features`, if any. Edge features are averaged over each node's edges."""
    read_table = partial(_read_ogb_table, directory)
    y = read_table("raw/node-label", np.float32)
    edges = validate_node_ids("edge.csv.gz", read_table("raw/edge", np.int64).T, len(y))
    x = read_table(f"raw/{features}", np.float32) if features else None
    if x is not None and features == "edge-feat":
        sums = [sum(np.bincount(end, column, len(y)) for end in edges) for column in x.T]
        degree = sum(np.bincount(end, minlength=len(y)) for end in edges)
        x = (np.array(sums) / np.maximum(degree, 1)).T
    return {"x": x, "y": y, "edge_index": edges} | _read_ogb_split(directory, split)


def read_binary_ogb(directory: Path, split: str) -> Arrays:
    """OGB's layout for its largest graphs. An unlabelled node's label is NaN."""
    return {
        "x": read_npz_array(directory / "raw/data.npz", "node_feat"),
        "y": read_npz_array(directory / "raw/node-label.npz", "node_label"),
        "edge_index": read_npz_array(directory / "raw/data.npz", "edge_index"),
    } | _read_ogb_split(directory, split)


def _read_ogb_split(directory: Path, split: str) -> Arrays:
    tables = {part: _read_ogb_table(directory, f"split/{split}/{part}", np.int64) for part in PARTS}
    return {part: ids.ravel() for part, ids in tables.items()}


def _read_ogb_table(directory: Path, name: str, dtype: type) -> np.ndarray:
    import pandas as pd

    return pd.read_csv(directory / f"{name}.csv.gz", header=None, dtype=dtype).to_numpy()


def _read_csr(raw: Any, prefix: str) -> sp.csr_array:
    parts = tuple(raw[prefix + part] for part in ("data", "indices", "indptr"))
    matrix = sp.csr_array(parts, shape=tuple(raw[f"{prefix}shape"]))
    matrix.check_format()
    return matrix
