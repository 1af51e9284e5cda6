"""Layer norm and batch norm, fused with ReLU and dropout. It is compiled on first use.

Sums over rows are kept for each block of rows, so they do not depend on the number of threads.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from harness.kernels.cpu.arrays import DENSE, FLOAT32, INT64, Array, to_array
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_parallel_kernel, compile_pending
from harness.kernels.cpu.masks import drop_row, mask_row
from harness.kernels.cpu.vectors import compute_dot

_BLOCK_ROWS = 256
_COLUMNS = f"{FLOAT32}, {FLOAT32}"
_SIGNS, _SUMS = "i8[:, ::1]", "f4[:, :, ::1]"


def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    sums = _allocate_sums(x)
    _sum_moments(x.numel(), to_array(x), sums)
    first, second = torch.from_numpy(sums).double().sum(0) / len(x)
    return (first + x[0]).float(), (second - first**2).clamp(min=0).float()


def normalise(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    bias: Tensor,
    eps: float,
    row_statistics: Tensor,
    ids: Tensor,
    rate: float,
    key: int,
) -> tuple[Tensor, Tensor]:
    out, signs = allocate(*x.shape), np.empty((len(x), -(-x.shape[1] // 64)), np.int64)
    ones, columns = np.ones(x.shape[1], np.float32), map(to_array, (means, scales, bias))
    inputs = to_array(x), ones, *columns, eps, ids.numpy(), rate, key
    _normalise(4 * x.numel(), *inputs, row_statistics.numpy(), signs, out.numpy())
    return out, torch.from_numpy(signs)


def backpropagate(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    row_statistics: Tensor,
    signs: Tensor,
    dropout_scale: float,
    gradient: Tensor,
) -> Tensor:
    sums, inputs = _allocate_sums(x), map(to_array, (x, means, scales, row_statistics, signs))
    _backpropagate(4 * x.numel(), *inputs, dropout_scale, to_array(gradient), sums)
    return torch.from_numpy(sums)


def subtract_projections(
    x: Tensor, means: Tensor, scales: Tensor, slopes: Tensor, offsets: Tensor, gradient: Tensor
) -> None:
    _subtract_projections(x.numel(), *map(to_array, (x, means, scales, slopes, offsets, gradient)))


def _allocate_sums(x: Tensor) -> Array:
    return np.zeros((-(-len(x) // _BLOCK_ROWS), 2, x.shape[1]), np.float32)


@compile_parallel_kernel(f"{DENSE}, {_SUMS}")
def _sum_moments(x: Array, sums: Array) -> None:
    """Sums of differences from the first row and of their squares, which cancel less than x's."""
    for block in prange(len(sums)):
        start: Any = np.int64(block) * _BLOCK_ROWS
        origin, first, second = x[0], sums[block, 0], sums[block, 1]
        for i in range(start, min(start + _BLOCK_ROWS, len(x))):
            row = x[i]
            for j in range(x.shape[1]):
                difference = row[j] - origin[j]
                first[j] += difference
                second[j] += difference * difference


@compile_parallel_kernel(
    f"{DENSE}, {FLOAT32}, {_COLUMNS}, {FLOAT32}, f4, {INT64}, f8, i8, {DENSE}, {_SIGNS}, {DENSE}"
)
def _normalise(
    x: Array,
    ones: Array,
    column_means: Array,
    scales: Array,
    bias: Array,
    eps: float,
    ids: Array,
    rate: float,
    key: int,
    row_statistics: Array,
    signs: Array,
    out: Array,
) -> None:
    width = x.shape[1]
    for i in prange(len(x)):
        source, target, mean, inverse_std = x[i], out[i], np.float32(0), np.float32(1)
        if len(row_statistics):
            total = compute_dot(np.int64(source.ctypes.data), np.int64(ones.ctypes.data), width)
            mean = total / np.float32(width)
        for j in range(width):
            target[j] = source[j] - mean - column_means[j]
        if len(row_statistics):
            squares = compute_dot(np.int64(target.ctypes.data), np.int64(target.ctypes.data), width)
            inverse_std = np.float32(1) / np.sqrt(squares / np.float32(width) + eps)
            row_statistics[i, 0], row_statistics[i, 1] = mean, inverse_std
        for j in range(width):
            target[j] = target[j] * inverse_std * scales[j] + bias[j]
        drop_row(target, ids[i], rate, key, np.float32(0), signs, np.int64(i))


@compile_parallel_kernel(f"{DENSE}, {FLOAT32}, {FLOAT32}, {DENSE}, {_SIGNS}, f4, {DENSE}, {_SUMS}")
def _backpropagate(
    x: Array,
    column_means: Array,
    scales: Array,
    row_statistics: Array,
    signs: Array,
    dropout_scale: float,
    gradient: Array,
    sums: Array,
) -> None:
    width = x.shape[1]
    for block in prange(len(sums)):
        start: Any = np.int64(block) * _BLOCK_ROWS
        first, second = sums[block, 0], sums[block, 1]
        centred = np.empty(width, np.float32)
        for i in range(start, min(start + _BLOCK_ROWS, len(x))):
            source, row, mean, inverse_std = x[i], gradient[i], np.float32(0), np.float32(1)
            if len(row_statistics):
                mean, inverse_std = row_statistics[i, 0], row_statistics[i, 1]
            mask_row(row, signs[i], dropout_scale, row)
            for j in range(width):
                centred[j] = (source[j] - mean - column_means[j]) * inverse_std
            for j in range(width):
                first[j] += row[j]
                second[j] += row[j] * centred[j]
            if len(row_statistics):
                address, factor = np.int64(row.ctypes.data), np.float32(1) / np.float32(width)
                offset = compute_dot(address, np.int64(scales.ctypes.data), width) * factor
                for j in range(width):
                    row[j] *= scales[j]
                slope = compute_dot(address, np.int64(centred.ctypes.data), width) * factor
                for j in range(width):
                    row[j] = (row[j] - offset - slope * centred[j]) * inverse_std


@compile_parallel_kernel(f"{DENSE}, {FLOAT32}, {FLOAT32}, {FLOAT32}, {FLOAT32}, {DENSE}")
def _subtract_projections(
    x: Array, column_means: Array, scales: Array, slopes: Array, offsets: Array, gradient: Array
) -> None:
    for i in prange(len(x)):
        source, row = x[i], gradient[i]
        for j in range(x.shape[1]):
            row[j] = (row[j] - offsets[j] - slopes[j] * (source[j] - column_means[j])) * scales[j]


compile_pending()
