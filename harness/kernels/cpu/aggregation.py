"""Sums over each row's neighbours."""

from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor

from harness.kernels.cpu.arrays import (
    CSR,
    DENSE,
    EMPTY,
    FLOAT32,
    INT64,
    Array,
    to_array,
    unpack_csr,
)
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_parallel_kernel, split_rows
from harness.kernels.cpu.gathering import PREFETCH_DISTANCE, get_prefetch_distance
from harness.kernels.cpu.target import HAS_AVX512
from harness.kernels.cpu.tiling import count_bands, iterate_tiles, should_tile
from harness.kernels.cpu.vectors import (
    LINE_LANES,
    add,
    add_scaled,
    load_overlapped,
    prefetch_range,
    store_overlapped,
    zeros,
)
from harness.kernels.matrix import Csr


def aggregate(matrix: Csr, x: Tensor, bias: Tensor | None = None) -> Tensor:
    out = allocate(matrix.shape[0], x.shape[1])
    work = (matrix.num_entries + matrix.shape[0]) * max(x.shape[1], LINE_LANES)
    sources, bias_array = to_array(x), EMPTY if bias is None else to_array(bias)
    if should_tile(matrix, x):
        for arrays, tile, band, first_column in iterate_tiles(matrix, sources):
            band_bias = bias_array if band == count_bands(matrix) - 1 else EMPTY
            options = PREFETCH_DISTANCE, band > 0, first_column
            _aggregate(work, split_rows(arrays[0]), *arrays, tile, band_bias, *options, out.numpy())
    else:
        arrays, options = unpack_csr(matrix), (get_prefetch_distance(sources), False, 0)
        _aggregate(work, split_rows(arrays[0]), *arrays, sources, bias_array, *options, out.numpy())
    return out


def multiply_csr(left: Csr, right: Csr) -> Csr:
    return Csr.from_scipy(left.to_scipy() @ right.to_scipy(), left.device)


@njit(inline="always")
def _sum_columns(zero: Any, count: int, indices: Array, row: Any, x: Any, out: Any) -> int:
    """Writes `count` columns of one row's sum, and returns `count`.

    `row` is its first entry, its end and the address of the matrix's values. `x` is an address, a
    row stride and a prefetch distance. `out` is an address, whether to add to what it holds, and
    the address of a bias or 0.
    """
    (start, stop, values), (source, stride, distance), (target, accumulate, bias) = row, x, out
    total, last = load_overlapped(zero, target, count) if accumulate else zero, len(indices) - 1
    for e in range(start, stop):
        if distance:
            prefetch_range(source + indices[np.uint64(min(e + distance, last))] * stride, 4 * count)
        neighbour = load_overlapped(zero, source + indices[np.uint64(e)] * stride, count)
        total = add_scaled(total, neighbour, values + 4 * e)
    total = add(total, load_overlapped(zero, bias, count)) if bias else total
    store_overlapped(total, target, count)
    return count


@compile_parallel_kernel(f"{INT64}, {CSR}, {DENSE}, {FLOAT32}, i8, b1, i8, {DENSE}")
def _aggregate(
    bounds: Array,
    indptr: Array,
    indices: Array,
    values: Array,
    x: Array,
    bias: Array,
    prefetch_distance: int,
    accumulate: bool,
    first_column: int,
    out: Array,
) -> None:
    """Writes or adds matrix @ x + bias to the columns of `out` from `first_column` on."""
    width, x_address, weights = x.shape[1], np.int64(x.ctypes.data), np.int64(values.ctypes.data)
    out_address, stride = np.int64(out.ctypes.data) + 4 * first_column, 4 * out.shape[1]
    bias_address = np.int64(bias.ctypes.data) + 4 * first_column if len(bias) else 0
    for part in prange(len(bounds) - 1):
        for i in range(bounds[part], bounds[part + 1]):
            row, j = (indptr[i], indptr[i + 1], weights), 0
            if accumulate or prefetch_distance:
                prefetch_range(out_address + (i + 3) * stride, 4 * width)
            while j < width:
                remaining, source = width - j, (x_address + 4 * j, 4 * width, prefetch_distance)
                row_bias = bias_address + 4 * j if bias_address else 0
                target = out_address + i * stride + 4 * j, accumulate, row_bias
                if HAS_AVX512 and remaining >= 256:
                    j += _sum_columns(zeros(256), 256, indices, row, source, target)
                elif HAS_AVX512 and remaining > 64:
                    j += _sum_columns(zeros(128), min(remaining, 128), indices, row, source, target)
                elif remaining > LINE_LANES:
                    j += _sum_columns(zeros(64), min(remaining, 64), indices, row, source, target)
                else:
                    j += _sum_columns(zeros(LINE_LANES), remaining, indices, row, source, target)
