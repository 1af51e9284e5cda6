"""The inner loops of dense products: c = initial + a @ b, for one block that fits the cache.

An operand is a tuple of its address and its strides in bytes: `a` has a row and a column stride,
and the others a row stride. An `initial` at address 0 is zero. `streams` holds two addresses to
prefetch and their steps. The loops advance it as they compute, and return it.
"""

from typing import Any

from numba.extending import register_jitable

from harness.kernels.cpu.arrays import Array
from harness.kernels.cpu.target import REGISTER_COUNT, VECTOR_LANES
from harness.kernels.cpu.vectors import (
    LINE_LANES,
    add_scaled,
    count_trailing_zeros,
    load,
    load_overlapped,
    prefetch,
    store,
    store_overlapped,
    zeros,
)

# The dense loop keeps this many rows and columns of c in three quarters of the registers.
DENSE_ROWS, DENSE_COLUMNS = 6, VECTOR_LANES * REGISTER_COUNT // 8
# The sparse loop keeps one row of c in registers, and a tile of b in 26 KiB of the L1 cache.
# A tile has at most 64 rows, one for each bit of a mask.
TILE_COLUMNS = min(VECTOR_LANES * REGISTER_COUNT // 2, 128)
TILE_ROWS = min(26 * 1024 // (4 * TILE_COLUMNS), 64)
TILE_BYTES = 4 * TILE_ROWS * TILE_COLUMNS
_HALF_TILE_COLUMNS = TILE_COLUMNS // 2
# The sparse loop's prefetches in each stream, for each row of c.
ROW_PREFETCHES = 6


@register_jitable
def multiply_dense(shape: Any, a: Any, b: Any, c: int, initial: Any, streams: Any) -> Any:
    """`shape` is the rows of a, its columns, and the columns of the contiguous b and c.

    `b` is its address, and that of a buffer into which each panel of it is packed, or 0.
    """
    (_, depth, width), (unpacked, buffer) = shape, b
    for j in range(0, width, DENSE_COLUMNS):
        count = min(width - j, DENSE_COLUMNS)
        start = initial[0] + 4 * j if initial[0] else 0, initial[1]
        panel = unpacked + 4 * j, 4 * width
        if buffer and count == DENSE_COLUMNS:
            for k in range(depth):
                row = load(zeros(DENSE_COLUMNS), panel[0] + k * panel[1], DENSE_COLUMNS)
                store(row, buffer + 4 * k * DENSE_COLUMNS, DENSE_COLUMNS)
            panel = buffer, 4 * DENSE_COLUMNS
        operands = a, panel, (c + 4 * j, 4 * width), start
        if count == DENSE_COLUMNS:  # a constant count needs no mask
            streams = _multiply_panel(zeros(DENSE_COLUMNS), DENSE_COLUMNS, shape, operands, streams)
        elif count > VECTOR_LANES:
            streams = _multiply_panel(zeros(DENSE_COLUMNS), count, shape, operands, streams)
        else:
            streams = _multiply_panel(zeros(VECTOR_LANES), count, shape, operands, streams)
    return streams


@register_jitable(forceinline=True)
def _multiply_panel(zero: Any, count: int, shape: Any, operands: Any, streams: Any) -> Any:
    """`count` columns of c, DENSE_ROWS rows at a time."""
    (row_count, depth, _), (a, b, c, initial) = shape, operands
    first, second, first_step, second_step = streams
    # Without `initial`, load no lane from c: a masked load from an unmapped page is slow.
    initial, initial_count = (initial, count) if initial[0] else (c, 0)
    last = row_count - 1
    for r0 in range(0, row_count, DENSE_ROWS):
        # Past the end, the last row is computed again.
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
        t0 = load(zero, initial[0] + r0 * initial[1], initial_count)
        t1 = load(zero, initial[0] + r1 * initial[1], initial_count)
        t2 = load(zero, initial[0] + r2 * initial[1], initial_count)
        t3 = load(zero, initial[0] + r3 * initial[1], initial_count)
        t4 = load(zero, initial[0] + r4 * initial[1], initial_count)
        t5 = load(zero, initial[0] + r5 * initial[1], initial_count)
        for k in range(depth):
            prefetch(first := first + first_step)
            prefetch(second := second + second_step)
            row, column = load(zero, b[0] + k * b[1], count), a[0] + k * a[2]
            t0 = add_scaled(t0, row, column + r0 * a[1])
            t1 = add_scaled(t1, row, column + r1 * a[1])
            t2 = add_scaled(t2, row, column + r2 * a[1])
            t3 = add_scaled(t3, row, column + r3 * a[1])
            t4 = add_scaled(t4, row, column + r4 * a[1])
            t5 = add_scaled(t5, row, column + r5 * a[1])
        store(t0, c[0] + r0 * c[1], count)
        store(t1, c[0] + r1 * c[1], count)
        store(t2, c[0] + r2 * c[1], count)
        store(t3, c[0] + r3 * c[1], count)
        store(t4, c[0] + r4 * c[1], count)
        store(t5, c[0] + r5 * c[1], count)
    return first, second, first_step, second_step


@register_jitable
def multiply_sparse(
    shape: Any, masks: Array, a: Any, b: Any, c: int, initial: Any, streams: Any
) -> Any:
    """As `multiply_dense`, but skips the zeros of a. `masks` marks the non-zeros of each row.

    `b` is 0 and the address of the tiles from `pack_tiles`, or else the address of b and that of
    a buffer into which each tile is packed in turn.
    """
    _, depth, width = shape
    (unpacked, tile), j = b, 0
    while j < width:
        count = _get_tile_width(width - j)
        if unpacked:
            _pack_tile(unpacked + 4 * j, depth, width, count, tile)
        start = initial[0] + 4 * j if initial[0] else 0, initial[1]
        operands = a, tile, (c + 4 * j, 4 * width), start
        if count == TILE_COLUMNS:  # a constant count has constant offsets
            streams = _multiply_tile(zeros(TILE_COLUMNS), TILE_COLUMNS, masks, operands, streams)
        elif count > _HALF_TILE_COLUMNS:
            streams = _multiply_tile(zeros(TILE_COLUMNS), count, masks, operands, streams)
        else:
            streams = _multiply_tile(zeros(_HALF_TILE_COLUMNS), count, masks, operands, streams)
        j += count
        tile += 0 if unpacked else TILE_BYTES
    return streams


@register_jitable(forceinline=True)
def _multiply_tile(zero: Any, count: int, masks: Array, operands: Any, streams: Any) -> Any:
    """`count` columns of c. Each non-zero of a adds one row of the tile."""
    (a, tile, c, initial), (first, second, first_step, second_step) = operands, streams
    for r in range(len(masks)):
        total = load_overlapped(zero, initial[0] + r * initial[1], count) if initial[0] else zero
        for _ in range(ROW_PREFETCHES):
            prefetch(first := first + first_step)
            prefetch(second := second + second_step)
        mask = masks[r]
        while mask:
            k = count_trailing_zeros(mask)
            mask &= mask - 1
            row = load(zero, tile + 4 * k * TILE_COLUMNS, TILE_COLUMNS)
            total = add_scaled(total, row, a[0] + r * a[1] + k * a[2])
        store_overlapped(total, c[0] + r * c[1], count)
    return first, second, first_step, second_step


@register_jitable
def pack_tiles(b: Any, depth: int, width: int, tile: Any) -> None:
    """Copies all of b into consecutive tiles."""
    for k in range(0, depth, TILE_ROWS):
        j = 0
        while j < width:
            count = _get_tile_width(width - j)
            _pack_tile(b + 4 * (k * width + j), min(TILE_ROWS, depth - k), width, count, tile)
            j, tile = j + count, tile + TILE_BYTES


@register_jitable
def _pack_tile(source: int, depth: int, width: int, count: int, tile: int) -> None:
    """In b itself, rows a power of two apart would compete for a few sets of the cache."""
    for k in range(depth):
        row = load_overlapped(zeros(TILE_COLUMNS), source + 4 * k * width, count)
        store(row, tile + 4 * k * TILE_COLUMNS, TILE_COLUMNS)


@register_jitable
def _get_tile_width(remaining: int) -> int:
    """Leaves the last tile at least LINE_LANES columns, which overlapped loads need."""
    return remaining if remaining <= TILE_COLUMNS else min(TILE_COLUMNS, remaining - LINE_LANES)
