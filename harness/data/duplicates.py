"""Duplicate nodes: equal features, label and neighbours. Across partitions they leak labels."""

import numpy as np
import scipy.sparse as sp

from harness.data.cleaning import Features, as_float32, has_label
from harness.data.disk import split_range

CHUNK_ENTRIES = 2**22


def find_duplicates(
    indptr: np.ndarray, indices: np.ndarray, features: Features, labels: np.ndarray
) -> np.ndarray | None:
    """For each node, its first copy, or None if all nodes differ. Rows are compared by hash.

    Isolated nodes are not compared: with few features, many are equal by chance.
    """
    nodes = np.flatnonzero(has_label(labels) & (np.diff(indptr) > 0))
    rng = np.random.default_rng(0)
    node_hashes = rng.integers(2**64, size=len(labels), dtype=np.uint64)
    hashes = np.zeros(len(labels), dtype=np.uint64)
    boundaries = np.searchsorted(indptr[nodes], np.arange(0, indptr[-1], CHUNK_ENTRIES))
    for chunk in filter(len, np.split(nodes, boundaries)):
        start, stop = indptr[chunk[0]], indptr[chunk[-1] + 1]
        sums = np.zeros(stop - start + 1, dtype=np.uint64)
        np.cumsum(node_hashes[indices[start:stop]], out=sums[1:])
        hashes[chunk] = sums[indptr[chunk + 1] - start] - sums[indptr[chunk] - start]
    # Few nodes share their neighbours, so only those rows of the features are read.
    ordered = np.sort(hashes[nodes])
    nodes = nodes[np.isin(hashes[nodes], ordered[1:][ordered[1:] == ordered[:-1]])]
    if len(nodes) == 0:
        return None
    hashes = hashes[nodes] + _hash_rows(features, nodes, rng)
    hashes += _hash_rows(labels.reshape(len(labels), -1), nodes, rng)
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    if len(first) == len(nodes):
        return None
    first_copy = np.arange(len(labels))
    first_copy[nodes] = nodes[first][group]
    return first_copy


def count_duplicates(first_copy: np.ndarray | None) -> int:
    return 0 if first_copy is None else int((first_copy != np.arange(len(first_copy))).sum())


def describe_duplicates(first_copy: np.ndarray | None, given_roles: np.ndarray) -> list[str]:
    if first_copy is None:
        return []
    group_count = np.count_nonzero(np.bincount(first_copy) > 1)
    consequence = "a random split keeps each group in one partition"
    if len(given_roles):
        is_separated = given_roles[0] != given_roles[0][first_copy]
        consequence = f"the given split separates {len(np.unique(first_copy[is_separated])):,}"
    return [
        "Duplicate nodes (equal features, label and neighbours): "
        f"{count_duplicates(first_copy):,} extra copies in {group_count:,} groups; {consequence}"
    ]


def _hash_rows(matrix: Features, nodes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    factors = rng.integers(2**64, size=matrix.shape[1], dtype=np.uint64) | np.uint64(1)
    hashes = np.empty(len(nodes), np.uint64)
    for chunk in split_range(len(nodes), matrix.size // matrix.shape[0]):
        rows = sp.csr_array(as_float32(matrix[nodes[chunk]]), dtype=np.float32)
        rows.data = rows.data.view(np.uint32).astype(np.uint64)
        rows.data ^= rows.data >> np.uint64(20)  # The low bits of a small integer's float are zero.
        hashes[chunk] = rows @ factors
    return hashes
