"""Dropout keyed by node and column, with the masks of the CPU back end."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.kernels.cuda.launching import (
    BLOCK_SIZE,
    count_blocks,
    define_kernel,
    find_rows,
    get_block_indices,
    get_tile,
    hint_multiple,
    require_dense,
)
from harness.kernels.cuda.reindexing import remove_negative_columns
from harness.kernels.matrix import Csr

_TILE_ROWS, _TILE_COLUMNS = tl.constexpr(16), tl.constexpr(128)
_GATE_BLOCK_SIZE = tl.constexpr(2048)


def apply_dropout(x: Tensor, ids: Tensor, rate: float, key: int | Tensor) -> Tensor:
    return _launch_dropout(x, ids, rate, key, -math.inf, x.new_empty(x.shape))


def apply_relu_dropout(
    x: Tensor, ids: Tensor, rate: float, key: int | Tensor, inplace: bool
) -> tuple[Tensor, Tensor]:
    out = _launch_dropout(x, ids, rate, key, 0.0, x if inplace else x.new_empty(x.shape))
    return out, out


def _launch_dropout(
    x: Tensor, ids: Tensor, rate: float, key: int | Tensor, minimum: float, out: Tensor
) -> Tensor:
    """Zero the values under `minimum` too."""
    num_rows, width = x.shape
    num_programs = count_blocks(num_rows, _TILE_ROWS) * count_blocks(width, _TILE_COLUMNS)
    mask_arguments = get_mask_arguments(ids, rate, key)
    _dropout.launch(num_programs, *mask_arguments, require_dense(x), *x.shape, minimum, out)
    return out


def get_mask_arguments(ids: Tensor, rate: float, key: int | Tensor) -> tuple[Any, ...]:
    """Return ids, the arguments of `load_key`, the threshold and the scale.

    A CUDA graph passes `key` as a tensor to vary it.
    """
    keys = (-1, key) if isinstance(key, Tensor) else (key, ids)
    return ids, *keys, int(rate * 2**32), 1 / (1 - rate)


def drop_entries(matrix: Csr, ids: Tensor, rate: float, key: int) -> Csr:
    nnz = matrix.num_entries
    mask_arguments = ids, ids.shape[0], key, int(rate * 2**32), 1 / (1 - rate)
    arrays = matrix.indptr, matrix.indices, matrix.values
    out = torch.empty_like(matrix.indices), torch.empty_like(matrix.values)
    _dropout_entries.launch(count_blocks(nnz), *mask_arguments, *arrays, nnz, *out)
    return remove_negative_columns(Csr(matrix.indptr, *out, matrix.num_columns))


def mask_gradient(gradient: Tensor, signs: Tensor, scale: float, inplace: bool) -> Tensor:
    size, out = gradient.numel(), gradient if inplace else gradient.new_empty(gradient.shape)
    inputs = require_dense(gradient), require_dense(signs)
    _gate.launch(count_blocks(size, _GATE_BLOCK_SIZE), *inputs, size, scale, out)
    return out


@triton.jit
def _compute_hash(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    z = state.to(tl.uint32) + counter.to(tl.uint32) * 0x9E3779B9
    z = (z ^ (z >> 16)) * 0x85EBCA6B
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


@triton.jit
def is_dropped(
    key: tl.tensor, node: tl.tensor, column: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    state = _compute_hash(key, node) ^ (key.to(tl.int64) >> 32).to(tl.uint32)
    return _compute_hash(state, column) < threshold.to(tl.uint32)


@triton.jit
def load_key(key: tl.tensor, key_tensor: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, tl.load(key_tensor), key)


@define_kernel("x", "width", "out")
def _dropout(
    ids: tl.tensor,
    key: tl.int64,
    key_tensor: tl.tensor,
    threshold: tl.int64,
    scale: tl.float32,
    x: tl.tensor,
    num_rows: tl.int64,
    width: tl.int64,
    minimum: tl.float32,
    out: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    width = hint_multiple(width, vector_size)
    first_row, columns = get_tile(width, _TILE_ROWS, _TILE_COLUMNS)
    row, column = (first_row + tl.arange(0, _TILE_ROWS))[:, None], columns[None, :]
    offset, mask = row * width + column, (row < num_rows) & (column < width)
    value = tl.load(x + offset, mask, 0.0)
    key = load_key(key, key_tensor)
    dropped = is_dropped(key, tl.load(ids + row, row < num_rows, 0), column, threshold)
    tl.store(out + offset, tl.where(dropped | (value < minimum), 0.0, value * scale), mask)


@define_kernel()
def _dropout_entries(
    ids: tl.tensor,
    num_rows: tl.int64,
    key: tl.int64,
    threshold: tl.int64,
    scale: tl.float32,
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    nnz: tl.int64,
    out_indices: tl.tensor,
    out_values: tl.tensor,
) -> None:
    entry = get_block_indices(BLOCK_SIZE)
    mask = entry < nnz
    column = tl.load(indices + entry, mask, 0)
    dropped = is_dropped(key, tl.load(ids + find_rows(entry, indptr, num_rows)), column, threshold)
    tl.store(out_indices + entry, tl.where(dropped, -1, column), mask)
    tl.store(out_values + entry, tl.load(values + entry, mask, 0.0) * scale, mask)


@define_kernel("gradient", "output", "size", "out")
def _gate(
    gradient: tl.tensor,
    output: tl.tensor,
    size: tl.int64,
    scale: tl.float32,
    out: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    size = hint_multiple(size, vector_size)
    index = get_block_indices(_GATE_BLOCK_SIZE)
    mask = index < size
    value = tl.load(gradient + index, mask, 0.0) * scale
    tl.store(out + index, tl.where(tl.load(output + index, mask, 0.0) != 0, value, 0.0), mask)
