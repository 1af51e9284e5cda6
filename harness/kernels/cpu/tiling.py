"""Cache blocking for aggregation, where rows are long and each row of x is read often.

A band is a range of 2**BAND_BITS rows of x, and a tile is some columns of one band.
"""

from collections.abc import Iterator

import numpy as np
from numba import prange
from torch import Tensor

from harness.kernels.cpu.arrays import CSR, FLOAT32, INT32, INT64, Array, allocate_csr, unpack_csr
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import RANDOM_READ_WORK, compile_parallel_kernel, split_rows
from harness.kernels.cpu.gathering import copy_rows
from harness.kernels.matrix import Csr

BAND_BITS, _TILE_WIDTH = 14, 128
_MIN_BYTES, _MIN_READS_PER_SOURCE, _MIN_ROW_ENTRIES_PER_BAND = 2**24, 8, 6


def should_tile(matrix: Csr, x: Tensor) -> bool:
    return x.nbytes > _MIN_BYTES and matrix.num_entries >= max(
        _MIN_READS_PER_SOURCE * x.shape[0],
        _MIN_ROW_ENTRIES_PER_BAND * count_bands(matrix) * matrix.shape[0],
    )


def count_bands(matrix: Csr) -> int:
    return (matrix.num_columns >> BAND_BITS) + 1


def iterate_tiles(matrix: Csr, x: Array) -> Iterator[tuple[tuple[Array, ...], Array, int, int]]:
    """Yields the entries that read a tile, the tile, its band and its first column."""
    arrays, row_count, band_count = unpack_csr(matrix), matrix.shape[0], count_bands(matrix)
    work, bounds = RANDOM_READ_WORK * matrix.num_entries, split_rows(arrays[0])
    counts = np.zeros(band_count * row_count + 1, np.int64)
    _count_by_band(work, bounds, *arrays[:2], BAND_BITS, counts[1:].reshape(band_count, row_count))
    indptr, *entries = allocate_csr(counts.cumsum(out=counts))
    cursors = indptr[:-1].reshape(band_count, row_count).copy()
    _sort_by_band(work, bounds, *arrays, BAND_BITS, cursors, *entries)
    del cursors
    buffer = allocate(_TILE_WIDTH << BAND_BITS).numpy()
    for first_column in range(0, x.shape[1], _TILE_WIDTH):
        width = min(_TILE_WIDTH, x.shape[1] - first_column)
        for band in range(band_count):
            sources = np.arange(band << BAND_BITS, min((band + 1) << BAND_BITS, len(x)))
            tile = buffer[: len(sources) * width].reshape(-1, width)
            copy_rows(tile.size, x, sources, first_column, tile)
            band_indptr = indptr[band * row_count : (band + 1) * row_count + 1]
            yield (band_indptr, *entries), tile, band, first_column


@compile_parallel_kernel(f"{INT64}, {INT64}, {INT32}, i8, i8[:, ::1]")
def _count_by_band(bounds: Array, indptr: Array, indices: Array, bits: int, counts: Array) -> None:
    for part in prange(len(bounds) - 1):
        for row in range(bounds[part], bounds[part + 1]):
            for e in range(indptr[row], indptr[row + 1]):
                counts[np.uint64(indices[np.uint64(e)] >> bits), row] += 1


@compile_parallel_kernel(f"{INT64}, {CSR}, i8, i8[:, ::1], {INT32}, {FLOAT32}")
def _sort_by_band(
    bounds: Array,
    indptr: Array,
    indices: Array,
    values: Array,
    bits: int,
    cursors: Array,
    out_indices: Array,
    out_values: Array,
) -> None:
    for part in prange(len(bounds) - 1):
        for row in range(bounds[part], bounds[part + 1]):
            for e in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                band = np.uint64(indices[e] >> bits)
                index = np.uint64(cursors[band, row])
                cursors[band, row] += 1
                out_indices[index], out_values[index] = indices[e] & ((1 << bits) - 1), values[e]
