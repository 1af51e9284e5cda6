"""Sums and maxima over each row's neighbours. Sums use no atomics, so they are deterministic."""

import torch
import triton.language as tl
from torch import Tensor

from harness.kernels.cuda.launching import (
    count_blocks,
    define_kernel,
    get_tile,
    hint_multiple,
    require_dense,
)
from harness.kernels.cuda.selection import take_rows
from harness.kernels.matrix import Csr, compute_indptr

_TILE_ROWS, _TILE_COLUMNS = tl.constexpr(16), tl.constexpr(64)
# A longer row is summed separately, in chunks of this many entries.
_MAX_SHORT_ROW = tl.constexpr(32)


def aggregate(matrix: Csr, x: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = matrix.shape[0], x.shape[1]
    out = matrix.values.new_empty(shape)
    inputs = matrix.indptr, matrix.indices, matrix.values, require_dense(x)
    bias_arguments = (out, 0) if bias is None else (require_dense(bias), 1)
    _aggregate.launch(_count_tiles(*shape), *inputs, *bias_arguments, *shape, out)
    return out


def aggregate_maximum(matrix: Csr, x: Tensor) -> tuple[Tensor, Tensor]:
    shape = matrix.shape[0], x.shape[1]
    out = matrix.values.new_empty(shape), matrix.indices.new_empty(shape)
    inputs = matrix.indptr, matrix.indices, require_dense(x)
    _compute_maximum.launch(_count_tiles(*shape), *inputs, *shape, *out)
    return out


def multiply_csr(left: Csr, right: Csr) -> Csr:
    """Expand all products of two entries, sort them by output entry, and sum each segment."""
    products, width = take_rows(right, left.indices.long()), right.num_columns
    left_entry = products.entry_rows()
    keys, order = (left.entry_rows()[left_entry] * width + products.indices).sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    sums = Csr(
        compute_indptr(counts), left_entry[order].int(), products.values[order], left.num_entries
    )
    row_keys = torch.arange(left.shape[0] + 1, device=left.device) * width
    values = aggregate(sums, left.values[:, None]).flatten()
    return Csr(torch.searchsorted(keys, row_keys), (keys % width).int(), values, width)


def _count_tiles(num_rows: int, width: int) -> int:
    return count_blocks(num_rows, _TILE_ROWS) * count_blocks(width, _TILE_COLUMNS)


@define_kernel("x", "bias", "width", "out")
def _aggregate(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.int32,
    num_rows: tl.int64,
    width: tl.int64,
    out: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    width = hint_multiple(width, vector_size)
    first_row, column = get_tile(width, _TILE_ROWS, _TILE_COLUMNS)
    row, column_mask = first_row + tl.arange(0, _TILE_ROWS), (column < width)[None, :]
    start = tl.load(indptr + row, row < num_rows, 0)
    length = tl.load(indptr + row + 1, row < num_rows, 0) - start
    short_length = tl.where(length <= _MAX_SHORT_ROW, length, 0)
    bias_row = tl.load(bias + column, column < width * has_bias, 0.0)
    total = tl.full((_TILE_ROWS, _TILE_COLUMNS), 0, tl.float32)
    for k in range(tl.max(short_length)):
        mask = k < short_length
        src = tl.load(indices + start + k, mask, 0).to(tl.int64)
        h = tl.load(x + src[:, None] * width + column[None, :], mask[:, None] & column_mask, 0.0)
        total += tl.load(values + start + k, mask, 0.0)[:, None] * h
    store_mask = ((row < num_rows) & (length <= _MAX_SHORT_ROW))[:, None] & column_mask
    tl.store(out + row[:, None] * width + column[None, :], total + bias_row[None, :], store_mask)
    if tl.max(length) > _MAX_SHORT_ROW:
        for long_row in range(first_row, tl.minimum(first_row + _TILE_ROWS, num_rows)):
            begin, end = tl.load(indptr + long_row), tl.load(indptr + long_row + 1)
            if end - begin > _MAX_SHORT_ROW:
                partial_sum = tl.full((_MAX_SHORT_ROW, _TILE_COLUMNS), 0, tl.float32)
                for base in range(begin, end, _MAX_SHORT_ROW):
                    entry = base + tl.arange(0, _MAX_SHORT_ROW).to(tl.int64)
                    in_row = entry < end
                    offset = tl.load(indices + entry, in_row, 0).to(tl.int64)[:, None] * width
                    chunk_mask = in_row[:, None] & column_mask
                    chunk = tl.load(x + offset + column[None, :], chunk_mask, 0.0)
                    partial_sum += tl.load(values + entry, in_row, 0.0)[:, None] * chunk
                row_sum = bias_row + tl.sum(partial_sum, 0)
                tl.store(out + width.to(tl.int64) * long_row + column, row_sum, column < width)


@define_kernel("x", "width", "out", "sources")
def _compute_maximum(
    indptr: tl.tensor,
    indices: tl.tensor,
    x: tl.tensor,
    num_rows: tl.int64,
    width: tl.int64,
    out: tl.tensor,
    sources: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    width = hint_multiple(width, vector_size)
    first_row, column = get_tile(width, _TILE_ROWS, _TILE_COLUMNS)
    row, column_mask = first_row + tl.arange(0, _TILE_ROWS), (column < width)[None, :]
    start = tl.load(indptr + row, row < num_rows, 0)
    length = tl.load(indptr + row + 1, row < num_rows, 0) - start
    largest = tl.full((_TILE_ROWS, _TILE_COLUMNS), 0, tl.float32)
    argmax = tl.full((_TILE_ROWS, _TILE_COLUMNS), -1, tl.int32)
    for k in range(tl.max(length)):
        mask = (k < length)[:, None] & column_mask
        src = tl.load(indices + start + k, k < length, 0)[:, None]
        candidate = tl.load(x + src.to(tl.int64) * width + column[None, :], mask, 0.0)
        is_larger = mask & ((argmax < 0) | (candidate > largest))
        largest, argmax = tl.where(is_larger, candidate, largest), tl.where(is_larger, src, argmax)
    offset = row[:, None] * width + column[None, :]
    store_mask = (row < num_rows)[:, None] & column_mask
    tl.store(out + offset, largest, store_mask)
    tl.store(sources + offset, argmax, store_mask)
