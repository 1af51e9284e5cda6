"""Renumbering and transposing. Both are one serial pass that is memory-bound."""

import numpy as np
import torch
from torch import Tensor

from harness.kernels.cpu.arrays import (
    CSR,
    INT32,
    INT64,
    Array,
    get_lookup_table,
    to_csr,
    unpack_csr,
)
from harness.kernels.cpu.compilation import compile_kernel
from harness.kernels.cpu.vectors import prefetch
from harness.kernels.matrix import Csr


def relabel_columns(matrix: Csr, first: Tensor) -> tuple[Tensor, Csr]:
    indices = matrix.indices.numpy()
    local = np.empty_like(indices)
    nodes = np.empty(first.shape[0] + min(len(indices), matrix.num_columns) + 1, np.int64)
    position = get_lookup_table(matrix.num_columns, np.int32(-1))
    count = _relabel(indices, first.numpy(), position, nodes, local)
    relabelled = Csr(matrix.indptr, torch.from_numpy(local), matrix.values, count)
    return torch.from_numpy(nodes[:count]), relabelled


def transpose(matrix: Csr) -> Csr:
    indptr, indices, values = unpack_csr(matrix)
    cursors = np.zeros(matrix.num_columns + 2, np.int64)
    out = np.empty_like(indices), np.empty_like(values)
    _transpose(indptr, indices, values, cursors, *out)
    return to_csr((cursors[:-1], *out), matrix.shape[0])


@compile_kernel(f"{INT32}, {INT64}, {INT32}, {INT64}, {INT32}")
def _relabel(indices: Array, first: Array, position: Array, nodes: Array, local: Array) -> int:
    count = len(first)
    for i in range(count):
        nodes[i] = first[i]
        position[first[i]] = i
    table_address, last = np.int64(position.ctypes.data), len(indices) - 1
    for e in range(len(indices)):
        prefetch(table_address + 4 * np.int64(indices[min(e + 32, last)]))
        # Always write, and advance only for a new node: a branch would be unpredictable.
        node = nodes[np.uint64(count)] = np.uint32(indices[e])
        is_new = position[node] < 0
        local[e] = position[node] = count if is_new else position[node]
        count += is_new
    for i in range(count):
        position[nodes[i]] = -1
    return count


@compile_kernel(f"{CSR}, {CSR}")
def _transpose(
    indptr: Array,
    indices: Array,
    values: Array,
    cursors: Array,
    out_indices: Array,
    out_values: Array,
) -> None:
    # A counting sort. Column c is counted at c + 2, so its write cursor at c + 1 ends as indptr.
    for e in range(len(indices)):
        cursors[np.uint64(indices[e] + 2)] += 1
    for column in range(2, len(cursors)):
        cursors[column] += cursors[column - 1]
    for row in range(len(indptr) - 1):
        for e in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            cursor = np.uint64(indices[e] + 1)
            index = np.uint64(cursors[cursor])
            cursors[cursor] += 1
            out_indices[index] = row
            out_values[index] = values[e]
