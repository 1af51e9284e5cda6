"""Elementwise maxima over each row's neighbours, and their gradient."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from harness.kernels.cpu.arrays import DENSE, INT32, INT64, Array, to_array, unpack_csr
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_parallel_kernel, split_rows
from harness.kernels.cpu.gathering import PREFETCH_DISTANCE
from harness.kernels.cpu.vectors import LINE_LANES, prefetch_range
from harness.kernels.matrix import Csr


def aggregate_maximum(matrix: Csr, x: Tensor) -> tuple[Tensor, Tensor]:
    shape, (indptr, indices, _) = (matrix.shape[0], x.shape[1]), unpack_csr(matrix)
    out, argmax = allocate(*shape), allocate(*shape).view(torch.int32)
    work = (matrix.num_entries + shape[0]) * max(shape[1], LINE_LANES)
    bounds = split_rows(indptr)
    _find_maxima(work, bounds, indptr, indices, to_array(x), out.numpy(), argmax.numpy())
    return out, argmax


def scatter_gradient(gradient: Tensor, sources: Tensor, rows: int) -> Tensor:
    out = allocate(rows, gradient.shape[1]).zero_()
    work = 8 * gradient.numel()  # the loop is not vectorised
    _scatter_add(work, to_array(gradient), sources.numpy(), torch.get_num_threads(), out.numpy())
    return out


@compile_parallel_kernel(f"{INT64}, {INT64}, {INT32}, {DENSE}, {DENSE}, i4[:, ::1]")
def _find_maxima(
    bounds: Array, indptr: Array, indices: Array, x: Array, out: Array, argmax: Array
) -> None:
    width, x_address, last = x.shape[1], np.int64(x.ctypes.data), len(indices) - 1
    for part in prange(len(bounds) - 1):
        for row in range(bounds[part], bounds[part + 1]):
            largest, source = out[row], argmax[row]
            for j in range(width):
                largest[j] = 0
                source[j] = -1
            for e in range(indptr[row], indptr[row + 1]):
                upcoming = indices[min(e + PREFETCH_DISTANCE, last)]
                prefetch_range(x_address + 4 * width * upcoming, 4 * width)
                column = indices[e]
                candidate = x[column]
                for j in range(width):
                    is_larger = (source[j] < 0) | (candidate[j] > largest[j])
                    largest[j] = candidate[j] if is_larger else largest[j]
                    source[j] = column if is_larger else source[j]


@compile_parallel_kernel(f"{DENSE}, i4[:, ::1], i8, {DENSE}")
def _scatter_add(gradient: Array, argmax: Array, part_count: int, out: Array) -> None:
    """Any row may write to any other, so threads divide the columns, in whole cache lines."""
    width = out.shape[1]
    part_width = -(-width // (part_count * LINE_LANES)) * LINE_LANES
    for part in prange(part_count):
        first = np.int64(part) * part_width
        for row in range(len(gradient)):
            for j in range(first, min(first + part_width, width)):
                if argmax[row, j] >= 0:
                    out[argmax[row, j], j] += gradient[row, j]
