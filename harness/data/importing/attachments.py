"""Features and labels from a matrix or a JSON file, and their alignment with the nodes."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from harness.data.cleaning import as_array, as_dense, as_matrix
from harness.data.columns import EncodedColumn, FeatureColumn, encode_numbers
from harness.data.importing.files import get_suffix, read_json, read_matrix
from harness.data.importing.node_index import NodeIndex
from harness.data.importing.sources import build_table, resolve_path
from harness.data.importing.table import Column, Table
from harness.data.limits import check_class_count
from harness.errors import UsageError

MAX_FEATURE_ID = 2**20  # Larger ids are hashes or keys, not column numbers.


def is_matrix_source(source: Any) -> bool:
    if (path := resolve_path(source)) is not None:
        return get_suffix(path) in ("npy", "npz", "mtx")
    return hasattr(source, "shape") and not hasattr(source, "iloc")


def is_json_source(source: Any) -> bool:
    return (path := resolve_path(source)) is not None and get_suffix(path) == "json"


def load_matrix(source: Any, role: str, nodes: NodeIndex, notes: list[str]) -> tuple[str, Any]:
    """A name for messages, and the matrix in node order. It may omit the unlisted nodes."""
    path = resolve_path(source)
    name, matrix = (
        (f"the {role} matrix", as_array(source)) if path is None else (str(path), read_matrix(path))
    )
    row_count, ids = (matrix.shape or (0,))[0], nodes.to_numpy()
    if row_count == nodes.listed_count:
        notes.append(f"The rows of {name} are taken in the order of {nodes.source}")
        return name, matrix
    if row_count == len(ids) and np.array_equal(np.sort(ids), np.arange(row_count)):
        notes.append(f"Row i of {name} is taken as the node with id i")
        return name, (sp.csr_array(matrix) if sp.issparse(matrix) else matrix)[ids]
    raise UsageError(f"{name} has {row_count:,} rows, for {nodes.listed_count:,} nodes")


def read_feature_matrix(source: Any, nodes: NodeIndex, notes: list[str]) -> EncodedColumn:
    name, matrix = load_matrix(source, "features", nodes, notes)
    matrix = as_matrix(matrix, name)
    if padding := len(nodes) - matrix.shape[0]:
        if sp.issparse(matrix):
            matrix = sp.vstack([matrix, sp.csr_array((padding, matrix.shape[1]))], format="csr")
        else:
            matrix = np.vstack([matrix, np.full((padding, matrix.shape[1]), np.nan, np.float32)])
    column, matrix = encode_numbers(name, matrix)
    notes.append(f"Features from {name}: {column.width:,} columns")
    return EncodedColumn(replace(column, name="x"), matrix)


def read_label_matrix(source: Any, nodes: NodeIndex, notes: list[str]) -> np.ndarray:
    """The argument `y` of `Dataset.from_arrays`."""
    name, labels = load_matrix(source, "labels", nodes, notes)
    if sp.issparse(labels):
        check_class_count(name, labels.shape[1])
        labels = as_dense(labels.astype(np.float32))
    if padding := len(nodes) - len(labels):
        missing = "" if labels.dtype.kind in "US" else np.nan
        labels = np.concatenate([labels, np.full((padding, *labels.shape[1:]), missing)])
    return labels


def read_json_mapping(source: Any, role: str) -> tuple[Column, list[Any]]:
    """The keys, which are node ids, and their values."""
    path = Path(source).expanduser()
    if not isinstance(mapping := read_json(path), dict) or not mapping:
        raise UsageError(f"{path} must map each node id to its {role}")
    (keys,) = build_table(str(path), ["id"], [pa.array(list(mapping))], True).columns
    return keys, list(mapping.values())


def read_json_labels(source: Any) -> Table:
    keys, values = read_json_mapping(source, "label")
    if any(isinstance(item, dict) or item == [[]] for item in values):
        raise UsageError(f"{keys.source} must map each node id to a label or a list of labels")
    cells = pa.array(["" if value is None else str(value) for value in values])
    return build_table(keys.source, ["id", "label"], [keys.values, cells], True)


def encode_json_features(
    keys: Column, values: list[Any], row_nodes: np.ndarray, node_count: int, notes: list[str]
) -> EncodedColumn:
    """Each node's list holds the ids of its features that are 1, or else a vector of decimals."""
    for index, items in enumerate(values):
        if not isinstance(items, list) or not all(type(i) in (int, float, str) for i in items):
            key = keys.values[index].as_py()
            raise UsageError(f"{keys.source}: id {key!r} has {items!r:.40}, not a list of features")
    is_kept = row_nodes >= 0
    values = [items for items, keep in zip(values, is_kept, strict=True) if keep]
    row_nodes, items = row_nodes[is_kept], list(chain.from_iterable(values))
    if absent_count := node_count - len(row_nodes):
        notes.append(f"Nodes without features in {keys.source}: {absent_count:,}")
    if not items:
        raise UsageError(f"{keys.source} holds no feature")
    if (types := set(map(type, items))) & {float}:
        if str in types or len(set(map(len, values))) > 1:
            raise UsageError(f"{keys.source}: expected vectors of numbers, all of one length")
        matrix = np.full((node_count, len(values[0])), np.nan)
        matrix[row_nodes] = values
        return encode_numbers("x", matrix)
    words = list(map(str, items))
    vocabulary = sorted(set(words))
    is_numbered = all(word.isdecimal() and int(word) < MAX_FEATURE_ID for word in vocabulary)
    index_of = {word: int(word) if is_numbered else i for i, word in enumerate(vocabulary)}
    coords = (np.repeat(row_nodes, list(map(len, values))), [index_of[word] for word in words])
    width = max(index_of.values()) + 1
    notes.append(f"Features from {keys.source}: {width:,} feature ids")
    names = () if is_numbered else tuple(vocabulary)
    matrix = sp.csr_array((np.ones(len(words), dtype=bool), coords), shape=(node_count, width))
    return EncodedColumn(FeatureColumn("(feature ids)", "feature ids", width, names), matrix)
