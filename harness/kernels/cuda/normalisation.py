"""The kernels of layer norm and batch norm. They use no atomics, so they are deterministic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.kernels.cuda.launching import count_blocks, define_kernel, get_tile, hint_multiple
from harness.kernels.cuda.masks import get_mask_arguments, is_dropped, load_key

# A program takes this many whole rows, in steps of this many columns.
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(64)


def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, 0, correction=0)
    return mean, variance


def normalise(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    bias: Tensor,
    eps: float,
    row_statistics: Tensor,
    ids: Tensor,
    rate: float,
    key: int | Tensor,
) -> tuple[Tensor, Tensor]:
    out, signs = torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
    inputs = *_get_inputs(x, means, scales, row_statistics), bias, eps
    mask_arguments = get_mask_arguments(ids, rate, key)
    _normalise.launch(count_blocks(len(x), _ROWS), *inputs, *mask_arguments, signs, out)
    return out, signs


def backpropagate(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    row_statistics: Tensor,
    signs: Tensor,
    dropout_scale: float,
    gradient: Tensor,
) -> Tensor:
    sums = x.new_empty(count_blocks(len(x), _ROWS), 2, x.shape[1])
    inputs = _get_inputs(x, means, scales, row_statistics)
    _backpropagate.launch(len(sums), *inputs, signs, dropout_scale, gradient, sums)
    return sums


def subtract_projections(
    x: Tensor, means: Tensor, scales: Tensor, slopes: Tensor, offsets: Tensor, gradient: Tensor
) -> None:
    num_programs = count_blocks(len(x), _ROWS) * count_blocks(x.shape[1], _COLUMNS)
    columns = means, scales, slopes, offsets
    _subtract_projections.launch(num_programs, x, *x.shape, *columns, gradient)


def _get_inputs(x: Tensor, means: Tensor, scales: Tensor, statistics: Tensor) -> tuple[Any, ...]:
    # An empty tensor has no valid pointer, so `means` stands in. The kernels do not read it.
    by_row = (statistics, 1) if len(statistics) else (means, 0)
    return x, *x.shape, means, scales, *by_row


@triton.jit
def _locate_tile(row: tl.tensor, num_rows: tl.tensor, first: tl.tensor, width: tl.tensor) -> Any:
    """Return the columns from `first` on, the tile's offsets, and its mask."""
    column = first + tl.arange(0, _COLUMNS).to(tl.int64)
    mask = (row < num_rows)[:, None] & (column < width)[None, :]
    return column, row[:, None] * width + column[None, :], mask


@triton.jit
def _load_columns(values: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(values + column, column < width, 0.0)[None, :]


@define_kernel("x", "width", "signs", "out")
def _normalise(
    x: tl.tensor,
    num_rows: tl.int64,
    width: tl.int64,
    means: tl.tensor,
    scales: tl.tensor,
    row_statistics: tl.tensor,
    is_layer_norm: tl.int32,
    bias: tl.tensor,
    eps: tl.float32,
    ids: tl.tensor,
    key: tl.int64,
    key_tensor: tl.tensor,
    threshold: tl.int64,
    dropout_scale: tl.float32,
    signs: tl.tensor,
    out: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    width = hint_multiple(width, vector_size)
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    mean, inverse_std = tl.full((_ROWS,), 0, tl.float32), tl.full((_ROWS,), 1, tl.float32)
    if is_layer_norm != 0:
        for first in range(0, width, _COLUMNS):
            column, offset, mask = _locate_tile(row, num_rows, first, width)
            mean += tl.sum(tl.load(x + offset, mask, 0.0), 1)
        mean, squares = mean / width.to(tl.float32), tl.full((_ROWS,), 0, tl.float32)
        for first in range(0, width, _COLUMNS):
            column, offset, mask = _locate_tile(row, num_rows, first, width)
            centred = tl.where(mask, tl.load(x + offset, mask, 0.0) - mean[:, None], 0.0)
            squares += tl.sum(centred * centred, 1)
        inverse_std = 1 / tl.sqrt(squares / width.to(tl.float32) + eps)
        tl.store(row_statistics + 2 * row, mean, row < num_rows)
        tl.store(row_statistics + 2 * row + 1, inverse_std, row < num_rows)
    node, key = tl.load(ids + row, row < num_rows, 0)[:, None], load_key(key, key_tensor)
    for first in range(0, width, _COLUMNS):
        column, offset, mask = _locate_tile(row, num_rows, first, width)
        value = tl.load(x + offset, mask, 0.0) - mean[:, None] - _load_columns(means, column, width)
        value = value * inverse_std[:, None] * _load_columns(scales, column, width)
        value += _load_columns(bias, column, width)
        is_zero = is_dropped(key, node, column[None, :], threshold) | (value <= 0)
        tl.store(out + offset, tl.where(is_zero, 0.0, value * dropout_scale), mask)
        tl.store(signs + offset, tl.where(is_zero, 0, 1).to(tl.int8), mask)


@define_kernel("x", "width", "signs", "gradient")
def _backpropagate(
    x: tl.tensor,
    num_rows: tl.int64,
    width: tl.int64,
    means: tl.tensor,
    scales: tl.tensor,
    row_statistics: tl.tensor,
    is_layer_norm: tl.int32,
    signs: tl.tensor,
    dropout_scale: tl.float32,
    gradient: tl.tensor,
    sums: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    width, block = hint_multiple(width, vector_size), tl.program_id(0).to(tl.int64)
    row = block * _ROWS + tl.arange(0, _ROWS)
    has_statistics = row < num_rows * is_layer_norm
    mean = tl.load(row_statistics + 2 * row, has_statistics, 0.0)[:, None]
    inverse_std = tl.load(row_statistics + 2 * row + 1, has_statistics, 1.0)[:, None]
    intercept, slope = tl.full((_ROWS,), 0, tl.float32), tl.full((_ROWS,), 0, tl.float32)
    # The first pass takes the sums. The second writes the gradient, which depends on the rows'.
    for index in tl.static_range(2):
        for first in range(0, width, _COLUMNS):
            column, offset, mask = _locate_tile(row, num_rows, first, width)
            is_kept = tl.load(signs + offset, mask, 0) != 0
            masked = tl.where(is_kept, tl.load(gradient + offset, mask, 0.0) * dropout_scale, 0.0)
            centred = tl.load(x + offset, mask, 0.0) - mean - _load_columns(means, column, width)
            centred *= inverse_std
            scaled = masked * _load_columns(scales, column, width)
            if index == 0:
                first_sums = sums + 2 * block * width + column
                tl.store(first_sums, tl.sum(masked, 0), column < width)
                tl.store(first_sums + width, tl.sum(masked * centred, 0), column < width)
                intercept += tl.sum(scaled, 1) / width.to(tl.float32)
                slope += tl.sum(scaled * centred, 1) / width.to(tl.float32)
            else:
                projected = (scaled - intercept[:, None] - slope[:, None] * centred) * inverse_std
                tl.store(gradient + offset, tl.where(is_layer_norm != 0, projected, masked), mask)
        tl.debug_barrier()  # another thread may still read what this one overwrites next


@define_kernel("x", "width", "gradient")
def _subtract_projections(
    x: tl.tensor,
    num_rows: tl.int64,
    width: tl.int64,
    means: tl.tensor,
    scales: tl.tensor,
    slopes: tl.tensor,
    offsets: tl.tensor,
    gradient: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    width = hint_multiple(width, vector_size)
    first_row, column = get_tile(width, _ROWS, _COLUMNS)
    row = (first_row + tl.arange(0, _ROWS))[:, None]
    offset, mask = row * width + column[None, :], (row < num_rows) & (column < width)[None, :]
    centred = tl.load(x + offset, mask, 0.0) - _load_columns(means, column, width)
    value = tl.load(gradient + offset, mask, 0.0) - _load_columns(offsets, column, width)
    value -= _load_columns(slopes, column, width) * centred
    tl.store(gradient + offset, value * _load_columns(scales, column, width), mask)
