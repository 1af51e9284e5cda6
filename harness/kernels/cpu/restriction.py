"""The entries of some rows that lie in some columns."""

from itertools import pairwise

import numpy as np
from numba import prange
from torch import Tensor

from harness.kernels.cpu.arrays import (
    CSR,
    INT32,
    INT64,
    MATRIX,
    Array,
    get_lookup_table,
    to_csr,
    unpack_matrix,
)
from harness.kernels.cpu.compilation import compile_kernel, compile_parallel_kernel, split_rows
from harness.kernels.cpu.vectors import prefetch_range
from harness.kernels.matrix import Csr, Matrix

# The work of looking up one entry, relative to reading a float32.
_LOOKUP_WORK = 8


def restrict_columns(matrix: Matrix, rows: Tensor, columns: Tensor) -> Csr:
    arrays, ids, kept = unpack_matrix(matrix), rows.numpy(), columns.numpy()
    # Every entry looks its column up, in a bitset because that stays in the cache.
    position = get_lookup_table(matrix.num_columns, np.int32(-1))
    bitset = get_lookup_table(matrix.num_columns // 32 + 1, np.uint32(0))
    starts, indptr = np.empty(len(ids) + 1, np.int64), np.empty(len(ids) + 1, np.int64)
    _accumulate_lengths(arrays[0], ids, starts)
    bounds = split_rows(starts)
    # Large enough for every entry. The pages beyond the kept entries are never touched.
    buffer = np.empty((2, starts[-1]), np.int32)
    entries = buffer[0], buffer[1].view(np.float32)
    _mark_columns(kept, True, position, bitset)
    try:
        work = _LOOKUP_WORK * starts[-1]
        _filter_entries(work, *arrays, ids, position, bitset, starts, bounds, indptr, *entries)
    finally:
        _mark_columns(kept, False, position, bitset)
    parts = [slice(starts[a], starts[a] + indptr[b] - indptr[a]) for a, b in pairwise(bounds)]
    indices, values = (np.concatenate([array[part] for part in parts]) for array in entries)
    return to_csr((indptr, indices, values), len(kept))


@compile_kernel(f"{INT64}, b1, {INT32}, u4[::1]")
def _mark_columns(columns: Array, is_kept: bool, position: Array, bitset: Array) -> None:
    for i, column in enumerate(columns):
        position[column] = i if is_kept else -1
        bitset[column >> 5] = bitset[column >> 5] | (1 << (column & 31)) if is_kept else 0


@compile_kernel(f"{INT64}, {INT64}, {INT64}")
def _accumulate_lengths(indptr: Array, rows: Array, starts: Array) -> None:
    """Where each row would start if it kept every entry and had a self-loop."""
    starts[0] = total = 0
    for i, row in enumerate(rows):
        starts[i + 1] = total = total + indptr[row + 1] - indptr[row] + 1


@compile_parallel_kernel(f"{MATRIX}, {INT64}, {INT32}, u4[::1], {INT64}, {INT64}, {CSR}")
def _filter_entries(
    indptr: Array,
    indices: Array,
    values: Array,
    left: Array,
    right: Array,
    loop: float,
    rows: Array,
    position: Array,
    bitset: Array,
    starts: Array,
    bounds: Array,
    out_indptr: Array,
    out_indices: Array,
    out_values: Array,
) -> None:
    """Each thread takes the rows between two `bounds`, and writes from the first one's start."""
    indices_address = np.int64(indices.ctypes.data)
    shift, bit_mask = np.uint32(5), np.uint32(31)
    for part in prange(len(bounds) - 1):
        cursor = np.uint64(starts[bounds[part]])
        for i in range(bounds[part], bounds[part + 1]):
            row, upcoming, first = rows[i], rows[min(i + 2, len(rows) - 1)], cursor
            upcoming_count = min(indptr[upcoming + 1] - indptr[upcoming], 1024)
            prefetch_range(indices_address + 4 * indptr[upcoming], 4 * upcoming_count)
            columns = indices[indptr[row] : indptr[row + 1]]
            for offset in range(len(columns)):
                # Always write, and advance only when kept: a branch would be unpredictable.
                column, out_indices[cursor] = np.uint32(columns[offset]), offset
                cursor += np.uint64((bitset[column >> shift] >> (column & bit_mask)) & np.uint32(1))
            for k in range(first, cursor):
                e = np.uint64(indptr[row] + out_indices[k])
                column, weight = np.uint32(indices[e]), left[row] if len(left) else values[e]
                out_indices[k] = position[column]
                out_values[k] = weight * right[column] if len(right) else weight
            if loop != 0 and position[row] >= 0:
                out_indices[cursor] = position[row]
                out_values[cursor] = (left[row] * right[row] if len(right) else left[row]) * loop
                cursor += np.uint64(1)
            out_indptr[i + 1] = cursor - first
    out_indptr[0] = 0
    for i in range(len(rows)):
        out_indptr[i + 1] += out_indptr[i]
