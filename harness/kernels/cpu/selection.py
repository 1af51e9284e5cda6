"""Choosing rows, entries and walks."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numba.extending import register_jitable
from torch import Tensor

from harness.kernels.cpu.arrays import (
    CSR,
    INT32,
    INT64,
    MATRIX,
    Array,
    allocate_csr,
    to_csr,
    unpack_matrix,
)
from harness.kernels.cpu.compilation import (
    RANDOM_READ_WORK,
    compile_kernel,
    compile_parallel_kernel,
)
from harness.kernels.cpu.vectors import prefetch
from harness.kernels.matrix import Csr, Matrix

_UNLIMITED_FANOUT = 2**62
# Rows and walks are processed in groups of this size, so that their cache misses overlap.
_GROUP_SIZE = 32
# A float32 for each of this many nodes stays in the cache.
_MAX_CACHED_NODES = 2**18


def draw_uniform(ids: Tensor, key: int) -> Tensor:
    out = np.empty(ids.shape[0])
    _fill_uniform(ids.numpy(), key, out)
    return torch.from_numpy(out)


def take_rows(matrix: Matrix, rows: Tensor) -> Csr:
    return sample_entries(matrix, rows, _UNLIMITED_FANOUT, False, 0)


def sample_entries(matrix: Matrix, rows: Tensor, fanout: int, replace: bool, key: int) -> Csr:
    arrays, ids = unpack_matrix(matrix), rows.numpy()
    indptr = np.empty(len(ids) + 1, np.int64)
    _count_draws(RANDOM_READ_WORK * len(ids), arrays[0], arrays[-1], ids, fanout, replace, indptr)
    out = allocate_csr(indptr)
    _draw_entries(RANDOM_READ_WORK * indptr[-1], *arrays, ids, replace, key, *out)
    return to_csr(out, matrix.num_columns)


def draw_walks(matrix: Matrix, starts: Tensor, length: int, restart: float, key: int) -> Tensor:
    out = np.empty((starts.shape[0], length), np.int64)
    pattern = matrix.indptr.numpy(), matrix.indices.numpy()
    _run_walks(RANDOM_READ_WORK * out.size, *pattern, starts.numpy(), restart, key, out)
    return torch.from_numpy(out)


@register_jitable
def _generate_bits(state: Any, counter: Any) -> Any:
    """Output number `counter` of the SplitMix64 generator that starts at `state`."""
    z = np.uint64(state) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@register_jitable
def _generate_uniform(state: Any, counter: Any) -> Any:
    """A float64 in [0, 1)."""
    return np.int64(_generate_bits(state, counter) >> np.uint64(11)) * 2.0**-53


@compile_kernel(f"{INT64}, i8, f8[::1]")
def _fill_uniform(ids: Array, key: int, out: Array) -> None:
    for i in range(len(ids)):
        out[i] = _generate_uniform(key, ids[i])


@compile_parallel_kernel(f"{INT64}, f4, {INT64}, i8, b1, {INT64}")
def _count_draws(
    indptr: Array, loop: float, rows: Array, fanout: int, replace: bool, out: Array
) -> None:
    out[0], indptr_address = 0, np.int64(indptr.ctypes.data)
    for i in prange(len(rows)):
        prefetch(indptr_address + 8 * rows[np.minimum(np.int64(i) + _GROUP_SIZE, len(rows) - 1)])
        degree = indptr[rows[i] + 1] - indptr[rows[i]] + (loop != 0)
        out[i + 1] = fanout if replace and degree else min(fanout, degree)
    for i in range(len(rows)):
        out[i + 1] += out[i]


@register_jitable(forceinline=True)
def _choose_offsets(
    state: Any, degree: int, replace: bool, out: Array, first: Any, count: int
) -> None:
    """Writes the positions drawn within a row. Without replacement it is Floyd's method."""
    # One bit for each drawn offset modulo 64. A row of up to 64 entries needs no other search.
    drawn_bits: Any = 0
    for k in range(count):
        last, end = degree - 1 if replace else degree - count + k, first + np.uint64(k)
        offset = np.int64(_generate_uniform(state, k) * (last + 1))
        is_duplicate: Any = (drawn_bits >> (offset & 63)) & 1
        if is_duplicate & (degree > 64):
            is_duplicate = 0
            for earlier in range(first, end):
                is_duplicate |= out[earlier] == offset
        out[end] = offset = offset + is_duplicate * (last - offset)
        drawn_bits |= np.int64(not replace) << (offset & 63)


@compile_parallel_kernel(f"{MATRIX}, {INT64}, b1, i8, {CSR}")
def _draw_entries(
    indptr: Array,
    indices: Array,
    values: Array,
    left: Array,
    right: Array,
    loop: float,
    rows: Array,
    replace: bool,
    key: int,
    out_indptr: Array,
    out_indices: Array,
    out_values: Array,
) -> None:
    indices_address, right_address = np.int64(indices.ctypes.data), np.int64(right.ctypes.data)
    indptr_address, left_address = np.int64(indptr.ctypes.data), np.int64(left.ctypes.data)
    # Each pass over a group of rows prefetches what the next one reads.
    for group in prange(-(-len(rows) // _GROUP_SIZE)):
        low: Any = np.int64(group) * _GROUP_SIZE
        high, one = min(low + _GROUP_SIZE, len(rows)), np.uint64(1)
        for i in range(high, min(high + _GROUP_SIZE, len(rows))):
            prefetch(indptr_address + 8 * rows[np.uint64(i)])
            prefetch(left_address + 4 * rows[np.uint64(i)] * (len(left) > 0))
        for i in range(np.uint64(low), np.uint64(high)):
            row, first, end = np.uint64(rows[i]), out_indptr[i], out_indptr[i + one]
            degree = indptr[row + one] - indptr[row] + (loop != 0)
            row_address = indices_address + 4 * indptr[row]
            if replace or end - first < degree:
                state = _generate_bits(key, rows[i])
                _choose_offsets(state, degree, replace, out_indices, np.uint64(first), end - first)
                for e in range(np.uint64(first), np.uint64(end)):
                    prefetch(row_address + 4 * np.int64(out_indices[e]))
            else:
                prefetch(row_address)
        for i in range(np.uint64(low), np.uint64(high)):
            row, first, end = np.uint64(rows[i]), out_indptr[i], out_indptr[i + one]
            start, length, count = indptr[row], indptr[row + one] - indptr[row], end - first
            scale = np.float32((length + (loop != 0)) / max(count, 1))
            is_whole = not replace and count == length + (loop != 0)
            scale = scale * left[row] if len(left) else scale
            if is_whole and length > 16:  # these loops are vectorised
                for k in range(length):
                    out_indices[np.uint64(first + k)] = indices[np.uint64(start + k)]
                for k in range(length):
                    weight = scale * values[np.uint64(start + k)] if len(values) else scale
                    out_values[np.uint64(first + k)] = weight
                if loop != 0:
                    out_indices[first + length], out_values[first + length] = row, scale * loop
                continue
            for e in range(np.uint64(first), np.uint64(end)):
                offset = np.int64(e) - first if is_whole else out_indices[e]
                if offset < length:
                    entry = np.uint64(start + offset)
                    out_indices[e] = indices[entry]
                    out_values[e] = scale * values[entry] if len(values) else scale
                else:
                    out_indices[e], out_values[e] = row, scale * loop
                if len(right) > _MAX_CACHED_NODES:
                    prefetch(right_address + 4 * np.int64(out_indices[e]))
        if len(right):
            for e in range(out_indptr[low], out_indptr[high]):
                out_values[np.uint64(e)] *= right[np.uint32(out_indices[np.uint64(e)])]


@compile_parallel_kernel(f"{INT64}, {INT32}, {INT64}, f8, i8, i8[:, ::1]")
def _run_walks(
    indptr: Array, indices: Array, starts: Array, restart: float, key: int, out: Array
) -> None:
    for group in prange(-(-len(starts) // _GROUP_SIZE)):
        low: Any = np.int64(group) * _GROUP_SIZE
        for step in range(out.shape[1]):
            column, previous_column = np.uint64(step), np.uint64(max(step - 1, 0))
            for i in range(np.uint64(low), np.uint64(min(low + _GROUP_SIZE, len(starts)))):
                # By index, so that two walks from one node differ.
                state = _generate_bits(key, np.int64(i))
                restarts = (step == 0) | (_generate_uniform(state, 2 * step) < restart)
                # Arithmetic, since a branch on `restarts` would be unpredictable.
                previous = out[i, previous_column]
                origin = previous ^ ((previous ^ starts[i]) & -np.int64(restarts))
                node, first = origin, indptr[np.uint64(origin)]
                degree = indptr[np.uint64(origin + 1)] - first
                if degree:
                    offset = int(_generate_uniform(state, 2 * step + 1) * degree)
                    node = indices[np.uint64(first + offset)]
                out[i, column] = node
