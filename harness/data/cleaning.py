"""Validates edges and features, and converts them to the form that a Dataset holds."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse as sp

from harness.data.disk import allocate_array, convert_array, is_disk_enabled, split_range
from harness.data.limits import check_dense_size, check_graph_size, check_node_count
from harness.errors import UsageError

type Features = np.ndarray | sp.csr_array

SPARSE_DENSITY = 0.15
PARTS = ("train", "valid", "test")


def as_array(value: Any) -> Any:
    """A NumPy or SciPy view of a list, array, sparse matrix or torch tensor."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        is_sparse = "sparse" in str(value.layout)
        # SciPy has no type narrower than float32, and NumPy has only float16.
        is_dense_half = str(value.dtype) == "torch.float16" and not is_sparse
        if value.is_floating_point() and value.itemsize < 4 and not is_dense_half:
            value = value.float()
        if is_sparse:
            value = value.to_sparse_coo().coalesce()
            entries = (value.values().numpy(), tuple(value.indices().numpy()))
            return sp.coo_array(entries, shape=tuple(value.shape))
    return value if sp.issparse(value) else np.asarray(value)


def as_float32(x: Features) -> Features:
    """Return stored features in the precision that is computed in."""
    if x.dtype != np.float16:
        return x
    import torch  # Its conversion is many times faster than NumPy's.

    return torch.from_numpy(np.require(x, requirements=["C", "W"])).float().numpy()


def iterate_row_chunks(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a few rows at a time, with float16 converted to float32."""
    return (as_float32(x[rows]) for rows in split_range(*x.shape))


def count_nonzero(x: Features) -> int:
    if not isinstance(x, np.ndarray):
        return int(np.count_nonzero(x.data))
    return sum(int(np.count_nonzero(chunk != 0)) for chunk in iterate_row_chunks(x))


def validate_node_ids(what: str, ids: np.ndarray, num_nodes: int) -> np.ndarray:
    """`ids` as integers. They are checked first, since a cast could wrap a bad id into range."""
    if ids.size == 0:
        return ids.astype(np.int64)
    if ids.dtype.kind not in "iuf":
        raise UsageError(f"{what} must hold integer node ids, not {ids.dtype}")
    extremes = [ids.min(), ids.max()]
    if ids.dtype.kind == "f":
        chunks = np.nditer(ids, ["external_loop", "buffered"], order="C")
        extremes += [value for chunk in chunks for value in chunk[chunk != np.floor(chunk)][:1]]
    for value in extremes:
        if not 0 <= value < num_nodes or value != int(value):
            raise UsageError(
                f"{what} holds the node id {value}, but ids run from 0 to {num_nodes - 1}"
            )
    return ids if ids.dtype.kind == "i" else convert_array(ids, np.int64)


def get_endpoints(edge_index: Any, adjacency: Any, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Sources and targets, from whichever of the two forms was given."""
    if (edge_index is None) == (adjacency is None):
        raise UsageError("give the edges as either edge_index or adjacency")
    if adjacency is not None:
        matrix = as_array(adjacency)
        if matrix.shape != (num_nodes, num_nodes):
            raise UsageError(f"adjacency has shape {matrix.shape}, but there are {num_nodes} nodes")
        source, target = matrix.nonzero()
        return source, target
    edges = validate_node_ids("edge_index", as_array(edge_index), num_nodes)
    if edges.size == 0:
        edges = edges.reshape(2, 0)
    if edges.ndim != 2 or 2 not in edges.shape:
        raise UsageError(f"edge_index must have shape (2, edges), not {edges.shape}")
    source, target = edges if len(edges) == 2 else edges.T
    return source, target


def has_weights(adjacency: Any) -> bool:
    matrix = as_array(adjacency)
    return not np.isin(sp.coo_array(matrix).data, (0, 1)).all()


def encode_pairs(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """One int64 a pair, which sorts by source and then by target."""
    keys = source.astype(np.int64)
    keys <<= 32
    keys |= target
    return keys


def deduplicate_in_place(keys: np.ndarray) -> np.ndarray:
    """Like `np.unique`, but in place, so `keys` may be on disk. It returns a prefix of `keys`."""
    keys.sort()
    count = 0
    for chunk in (keys[rows] for rows in split_range(len(keys))):
        is_first = np.empty(len(chunk), dtype=bool)
        is_first[0] = count == 0 or chunk[0] != keys[count - 1]
        np.not_equal(chunk[1:], chunk[:-1], out=is_first[1:])
        unique = chunk[is_first]
        keys[count : count + len(unique)] = unique
        count += len(unique)
    return keys[:count]


def expand_indptr(indptr: np.ndarray) -> np.ndarray:
    """Return the row of each entry of a CSR matrix."""
    entry_rows = allocate_array((int(indptr[-1]),), np.int32)
    for entries in split_range(len(entry_rows)):
        first, last = np.searchsorted(indptr, [entries.start, entries.stop - 1], side="right") - 1
        lengths = np.diff(indptr[first : last + 2].clip(entries.start, entries.stop))
        entry_rows[entries] = np.repeat(np.arange(first, last + 1, dtype=np.int32), lengths)
    return entry_rows


def stack_csr_edges(
    what: str, indptr: np.ndarray, indices: np.ndarray, num_nodes: int
) -> np.ndarray:
    """Return the `edge_index` of a user's CSR matrix."""
    is_valid = indptr.shape == (num_nodes + 1,) and indptr.dtype.kind in "iu" and indices.ndim == 1
    if not is_valid or indptr[0] or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise UsageError(
            f"{what}: indptr must be {num_nodes + 1:,} integers rising from 0 to {indices.size:,}"
        )
    edge_index = allocate_array((2, len(indices)), np.int32)
    edge_index[0] = expand_indptr(indptr.astype(np.int64))
    edge_index[1] = validate_node_ids(f"{what}: indices", indices, num_nodes)
    return edge_index


def build_undirected_csr(
    source: np.ndarray, target: np.ndarray, num_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """`indptr` and `indices` of the symmetric graph, with sorted rows and no loop or repeat."""
    check_node_count(num_nodes)
    if not is_disk_enabled():
        check_graph_size(num_nodes, len(source))
    keys = _sort_arcs((source, target), (target, source))
    indptr = np.searchsorted(keys, np.arange(num_nodes + 1, dtype=np.int64) << 32)
    return indptr.astype(np.int64), convert_array(keys, np.int32)  # The cast keeps the low half.


def _sort_arcs(*directions: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return the distinct keys of all (source, target) pairs that are not loops."""
    keys, count = allocate_array((sum(len(source) for source, _ in directions),), np.int64), 0
    for source, target in directions:
        for edges in split_range(len(source)):
            chunk = encode_pairs(source[edges], target[edges])[source[edges] != target[edges]]
            keys[count : count + len(chunk)] = chunk
            count += len(chunk)
    return deduplicate_in_place(keys[:count])


def describe_edges(source: np.ndarray, target: np.ndarray, num_edges: int) -> str | None:
    """What `build_undirected_csr` changed to get `num_edges` pairs, or None if nothing."""
    loop_count = sum(np.count_nonzero(source[x] == target[x]) for x in split_range(len(source)))
    arc_count = len(_sort_arcs((source, target)))
    if len(source) == arc_count == 2 * num_edges:
        return None
    return (
        f"Edge direction is dropped. Edges read: {len(source):,}; loops dropped: {loop_count:,}; "
        f"repeats merged: {len(source) - loop_count - arc_count:,}; "
        f"given both ways: {arc_count - num_edges:,}; "
        f"given one way and symmetrised: {2 * num_edges - arc_count:,}"
    )


def concatenate_features(blocks: list[Features]) -> Features:
    """The blocks side by side, as CSR if the result is sparse enough."""
    if len(blocks) == 1:
        return blocks[0]
    row_count, width = blocks[0].shape[0], sum(block.shape[1] for block in blocks)
    # The size of a sparse block is its number of entries.
    if sum(block.size for block in blocks) <= SPARSE_DENSITY * row_count * width:
        return sp.hstack([sp.csr_array(as_float32(block)) for block in blocks], format="csr")
    check_dense_size(row_count, width)
    return np.hstack([as_dense(block) for block in blocks])


def as_dense(x: Features) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return x
    check_dense_size(*x.shape)
    return x.toarray()


def as_matrix(x: Any, what: str) -> Features:
    """`x` as a numeric matrix of any dtype, in which None has become NaN."""
    x = as_array(x)
    if x.dtype == object:
        with suppress(TypeError, ValueError):
            x = x.astype(np.float64)
    if x.ndim == 1:
        x = x.reshape(-1, 1)
    if x.ndim != 2 or 0 in x.shape or x.dtype.kind not in "biuf":
        raise UsageError(
            f"{what} must be a matrix of numbers with a row a node, "
            f"not {x.dtype} of shape {x.shape}"
        )
    if sp.issparse(x):
        return sp.csr_array(x)
    if not is_disk_enabled():
        check_dense_size(*x.shape)
    return x


def compact_features(x: Features) -> Features:
    """CSR when sparse enough and dense otherwise, as float32 unless it is dense float16."""
    if isinstance(x, np.ndarray):
        x = convert_array(x, np.float16 if x.dtype == np.float16 else np.float32)
    else:
        x = sp.csr_array(x, dtype=np.float32, copy=True)
        x.sum_duplicates()
        x.eliminate_zeros()
    if (nnz := count_nonzero(x)) > SPARSE_DENSITY * x.shape[0] * x.shape[1]:
        return as_dense(x)
    # One index type for one content, whatever the input had, so that digests agree.
    index_dtype = np.int32 if max(nnz, *x.shape) < 2**31 else np.int64
    data, indices = allocate_array((nnz,), np.float32), allocate_array((nnz,), index_dtype)
    indptr = np.zeros(x.shape[0] + 1, index_dtype)
    for rows in split_range(*x.shape) if isinstance(x, np.ndarray) else [slice(0, x.shape[0])]:
        chunk, start = sp.csr_array(as_float32(x[rows])), indptr[rows.start]
        entries = slice(start, start + chunk.nnz)
        data[entries], indices[entries] = chunk.data, chunk.indices
        indptr[rows.start : rows.stop + 1] = start + chunk.indptr
    return sp.csr_array((data, indices, indptr), shape=x.shape)


def has_label(labels: np.ndarray) -> np.ndarray:
    """For each node, whether it has a class, or at least one known entry of a label matrix."""
    return ~np.isnan(labels).all(axis=1) if labels.ndim == 2 else labels >= 0
