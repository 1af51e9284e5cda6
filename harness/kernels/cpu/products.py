"""Dense products of a tall matrix, which skip its zeros where ReLU and dropout leave many.

On AMD processors torch's BLAS leaves AVX-512 unused, which on Zen 5 halves its rate. oneDNN uses
it, but compiles anew for every number of rows, and each batch has its own.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numba.extending import register_jitable
from torch import Tensor

from harness.kernels import rounding
from harness.kernels.cpu.arrays import DENSE, EMPTY, FLOAT32, Array, to_array
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_kernel, compile_parallel_kernel
from harness.kernels.cpu.microkernels import (
    DENSE_COLUMNS,
    DENSE_ROWS,
    ROW_PREFETCHES,
    TILE_BYTES,
    TILE_COLUMNS,
    TILE_ROWS,
    multiply_dense,
    multiply_sparse,
    pack_tiles,
)
from harness.kernels.cpu.target import HAS_AVX512, REGISTER_COUNT, VECTOR_LANES
from harness.kernels.cpu.vectors import LINE_LANES, get_nonzero_mask, load, zeros

# With fewer multiply-adds, calling a kernel costs more than it saves.
MIN_MULTIPLY_ADDS = 2**17 if HAS_AVX512 else 2**21
# Above this fraction of non-zeros, skipping zeros is the slower product.
# With only SSE's registers, torch's BLAS is the faster at any density.
MAX_SPARSE_DENSITY = 0.6 if VECTOR_LANES * REGISTER_COUNT > 64 else 0.0
# The widest result of the dense microkernel. With AVX2, torch's BLAS is as fast on wider ones.
MAX_DENSE_WIDTH = math.inf if HAS_AVX512 else 256 if VECTOR_LANES == 8 else 0
# bfloat16 copies of this many rows stay in the cache.
BFLOAT16_CHUNK_ROWS = 2048
# The rows and the depth of a block, which stays in the L2 cache.
_DENSE_BLOCK_ROWS, _SPARSE_BLOCK_ROWS, _DENSE_BLOCK_DEPTH = 96, 192, 256


def compute_product(
    x: Tensor, weight: Tensor, start: Tensor | None, rounded: bool = False
) -> Tensor:
    inplace = start is not None and start.ndim == 2
    out = start if start is not None and inplace else allocate(x.shape[0], weight.shape[1])
    x = x.contiguous()
    sparse = should_skip_zeros(x, weight)
    if rounded and not sparse:
        return rounding.compute_product(x, weight, start, out, BFLOAT16_CHUNK_ROWS)
    if sparse or _should_use_dense_kernel(x, weight):
        initial = EMPTY if start is None else to_array(start).reshape(-1)
        stride = 4 * weight.shape[1] * inplace
        _run_product(x, weight, initial, stride, sparse, False, torch.get_num_threads(), out)
        return out
    return torch.mm(x, weight, out=out) if start is None else torch.addmm(start, x, weight, out=out)


def compute_transposed_product(x: Tensor, y: Tensor, rounded: bool = False) -> Tensor:
    x, y = x.contiguous(), y.contiguous()
    if swapped := should_skip_zeros(y, x):
        x, y = y, x
    sparse = swapped or should_skip_zeros(x, y)
    if rounded and not sparse:
        return rounding.compute_transposed_product(x, y, BFLOAT16_CHUNK_ROWS)
    if not (sparse or _should_use_dense_kernel(x, y)):
        return x.T @ y
    part_count = min(torch.get_num_threads(), -(-x.shape[0] // _DENSE_BLOCK_DEPTH))
    partial_sums = x.new_empty(part_count, x.shape[1], y.shape[1])
    _run_product(x, y, EMPTY, 0, sparse, True, part_count, partial_sums.flatten(0, 1))
    total = partial_sums.sum(0) if part_count > 1 else partial_sums[0]
    return total.T if swapped else total


def _is_large(x: Tensor, y: Tensor) -> bool:
    # With AVX2, torch's BLAS is several times slower on a narrow result.
    factor = 16 if y.shape[1] <= LINE_LANES and not HAS_AVX512 else 1
    return factor * x.numel() * y.shape[1] >= MIN_MULTIPLY_ADDS


def _should_use_dense_kernel(x: Tensor, y: Tensor) -> bool:
    return y.shape[1] <= MAX_DENSE_WIDTH and _is_large(x, y)


def should_skip_zeros(x: Tensor, y: Tensor) -> bool:
    if y.shape[1] <= LINE_LANES or not _is_large(x, y):
        return False
    return _estimate_density(to_array(x)) < MAX_SPARSE_DENSITY


def _run_product(
    x: Tensor,
    y: Tensor,
    initial: Array,
    initial_stride: int,
    sparse: bool,
    transposed: bool,
    part_count: int,
    out: Tensor,
) -> None:
    depth, width = y.shape
    tile_count = part_count if transposed else -(-depth // TILE_ROWS) * -(-width // TILE_COLUMNS)
    # torch aligns memory with cache lines, and NumPy does not.
    tiles = to_array(x.new_empty(tile_count * TILE_BYTES // 4)) if sparse else EMPTY
    operands = to_array(x), to_array(y), initial, initial_stride, to_array(out)
    _multiply(x.numel() * width // VECTOR_LANES, *operands, tiles, transposed, part_count)


@compile_kernel(DENSE)
def _estimate_density(x: Array) -> float:
    nonzero_count = element_count = 0
    for row in range(0, len(x), len(x) // 32 + 1):
        element_count += x.shape[1]
        for j in range(x.shape[1]):
            nonzero_count += x[row, j] != 0
    return nonzero_count / element_count


@register_jitable
def _find_nonzeros(x: Array, row: int, k: int, depth: int, transposed: bool, masks: Array) -> None:
    """Sets bit i of masks[r] if element (row + r, k + i) of x, or of x.T, is not zero."""
    if transposed:
        for r in range(len(masks)):
            masks[r] = 0
        for i in range(depth):
            values, bit = x[k + i], 1 << i
            for r in range(len(masks)):
                masks[r] |= bit if values[r] != 0 else 0
    else:
        for r in range(len(masks)):
            address = np.int64(x.ctypes.data) + 4 * ((row + r) * x.shape[1] + k)
            masks[r] = get_nonzero_mask(load(zeros(64), address, depth))


@register_jitable
def multiply_blocks(
    x: Array, start: Any, stop: Any, width: int, addresses: Any, initial: Any, transposed: bool
) -> None:
    """Multiplies rows start:stop of x, one block at a time, while it prefetches the next block.

    `addresses` are those of y, of the result and of the tiles, which is 0 for a dense product.
    """
    (y, out, tiles), x_width = addresses, x.shape[1]
    if transposed:  # the rows of x are the depth, and all rows of the result are one block
        rows, depths, strides = (0, x_width), (start, stop), (4, 4 * x_width)
        block_rows, block_depth = x_width, TILE_ROWS if tiles else _DENSE_BLOCK_DEPTH // 2
        prefetched_rows = prefetch_depth = block_depth
    else:
        rows, depths, strides = (start, stop), (0, x_width), (4 * x_width, 4)
        block_rows = _SPARSE_BLOCK_ROWS if tiles else _DENSE_BLOCK_ROWS
        block_depth = TILE_ROWS if tiles else _DENSE_BLOCK_DEPTH
        prefetched_rows, prefetch_depth = block_rows, x_width
    tiles_across = -(-width // TILE_COLUMNS)
    if tiles:
        prefetches = ROW_PREFETCHES * block_rows * -(-prefetch_depth // TILE_ROWS) * tiles_across
    else:
        prefetches = -(-block_rows // DENSE_ROWS) * prefetch_depth * -(-width // DENSE_COLUMNS)
    x_bytes, other_bytes = 4 * prefetched_rows * x_width, 4 * prefetched_rows * width
    x_step, other_step = min(x_bytes // prefetches + 1, 64), min(other_bytes // prefetches + 1, 64)
    streams, all_masks = (0, 0, x_step, other_step), np.empty(block_rows, np.int64)
    # Packed, a panel of a wide y stays in the L1 cache. With AVX-512 it is too large for that.
    buffer = np.empty((_DENSE_BLOCK_DEPTH + 1) * DENSE_COLUMNS + LINE_LANES, np.float32)
    panel = (np.int64(buffer.ctypes.data) + 63) & -64 if width > 64 and not HAS_AVX512 else 0
    for row in range(rows[0], rows[1], block_rows):
        for k in range(depths[0], depths[1], block_depth):
            shape = min(block_rows, rows[1] - row), min(block_depth, depths[1] - k), width
            a = np.int64(x.ctypes.data) + row * strides[0] + k * strides[1], strides[0], strides[1]
            b, c = y + 4 * k * width, out + 4 * row * width
            first_addend = initial[0] + row * initial[1], initial[1]
            addend = (c, 4 * width) if k > depths[0] else first_addend
            if transposed or k == 0:
                streams = a[0] + x_bytes, (b if transposed else c) + other_bytes, x_step, other_step
            if tiles:
                masks = all_masks[: shape[0]]
                _find_nonzeros(x, row, k, shape[1], transposed, masks)
                packed = tiles + k // TILE_ROWS * tiles_across * TILE_BYTES
                source = (b, tiles) if transposed else (0, packed)
                streams = multiply_sparse(shape, masks, a, source, c, addend, streams)
            else:
                streams = multiply_dense(shape, a, (b, panel), c, addend, streams)
    buffer[0] = 0  # Numba frees an array after its last use.


@compile_parallel_kernel(f"{DENSE}, {DENSE}, {FLOAT32}, i8, {DENSE}, {FLOAT32}, b1, i8")
def _multiply(
    x: Array,
    y: Array,
    initial: Array,
    initial_stride: int,
    out: Array,
    tiles: Array,
    transposed: bool,
    part_count: int,
) -> None:
    """out = initial + x @ y, skipping zeros if there are `tiles`. Each thread has a part of x.

    If `transposed`, `out` takes x.T @ y of each part, one below the other.
    """
    width, y_address, out_address = y.shape[1], np.int64(y.ctypes.data), np.int64(out.ctypes.data)
    tiles_address = np.int64(tiles.ctypes.data) if len(tiles) else 0
    initial_address = np.int64(initial.ctypes.data) if len(initial) else 0
    if tiles_address and not transposed:
        pack_tiles(y_address, len(y), width, tiles_address)
    for thread in prange(part_count):
        part = np.int64(thread)
        start, stop = len(x) * part // part_count, len(x) * (part + 1) // part_count
        own = part if transposed else 0
        own_tiles = tiles_address + own * TILE_BYTES if tiles_address else 0
        addresses = y_address, out_address + 4 * own * x.shape[1] * width, own_tiles
        addend = initial_address, initial_stride
        multiply_blocks(x, start, stop, width, addresses, addend, transposed)
