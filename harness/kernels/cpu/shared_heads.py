"""For each attention head, (matrix @ x) @ weight + bias. It is compiled on first use.

Both passes aggregate x a block of rows at a time, and multiply the block while it is in the cache.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numba.extending import register_jitable
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels.autograd import Pattern
from harness.kernels.cpu.aggregation import aggregate
from harness.kernels.cpu.arrays import DENSE, INT32, INT64, Array, to_array
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_parallel_kernel, compile_pending, split_rows
from harness.kernels.cpu.gathering import PREFETCH_DISTANCE
from harness.kernels.cpu.microkernels import TILE_BYTES, TILE_COLUMNS, TILE_ROWS, pack_tiles
from harness.kernels.cpu.products import multiply_blocks, should_skip_zeros
from harness.kernels.cpu.vectors import (
    LINE_LANES,
    add_scaled,
    compute_dot,
    load_overlapped,
    prefetch_range,
    store_overlapped,
    zeros,
)
from harness.kernels.matrix import Csr

_BLOCK_ROWS = 96
_HEADS = "f4[:, :, ::1]"
_NO_MATRIX, _NO_HEADS = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


class ProjectedAggregation(torch.autograd.Function):
    """`weights` are [entries, heads], and `weight` [in_width, heads, width].

    x is at least LINE_LANES wide.
    """

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern
    ) -> Tensor:
        ctx.save_for_backward(weights, x, weight)
        ctx.pattern, out = pattern, allocate(pattern.matrix.shape[0], *weight.shape[1:])
        inputs = _unpack_inputs(pattern.matrix, weights, x, weight.transpose(0, 1))
        biases = _NO_MATRIX if bias is None else to_array(bias)
        _run_heads(*inputs, biases, out.numpy(), _NO_HEADS, _NO_MATRIX, _NO_HEADS, _NO_HEADS)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weights, x, weight), matrix = ctx.saved_tensors, ctx.pattern.matrix
        (in_width, head_count, width), part_count = weight.shape, torch.get_num_threads()
        gradient, needs_x = gradient.contiguous(), ctx.needs_input_grad[1]
        # For each thread and head, the tiles of the weight and one more.
        tile_count = 1 + -(-width // TILE_ROWS) * -(-in_width // TILE_COLUMNS)
        tile_count *= should_skip_zeros(gradient.flatten(1), x)
        tiles = x.new_empty(part_count, head_count, tile_count * TILE_BYTES // 4)
        dots, sums_gradient = (
            allocate(*weights.shape),
            allocate(needs_x * len(gradient), head_count, in_width),
        )
        weight_gradients = x.new_zeros(part_count * head_count, width, in_width)
        bias_gradients = x.new_zeros(part_count * head_count, width)
        arrays = bias_gradients, gradient, tiles, dots, weight_gradients, sums_gradient
        _run_heads(
            *_unpack_inputs(matrix, weights, x, weight.permute(1, 2, 0)), *map(to_array, arrays)
        )
        x_gradient = None
        if needs_x:
            x_gradient = aggregate(
                _transpose_heads(ctx.pattern, weights), sums_gradient.flatten(0, 1)
            )
        weight_gradient, bias_gradient = (
            parts.unflatten(0, (part_count, head_count)).sum(0)
            for parts in (weight_gradients, bias_gradients)
        )
        bias_gradient = bias_gradient if ctx.needs_input_grad[3] else None
        return dots, x_gradient, weight_gradient.permute(2, 0, 1), bias_gradient, None


def _unpack_inputs(matrix: Csr, weights: Tensor, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    indptr, work = matrix.indptr.numpy(), matrix.shape[0] * weight.numel()
    return (
        work,
        split_rows(indptr),
        indptr,
        matrix.indices.numpy(),
        *map(to_array, (weights, x, weight)),
    )


def _transpose_heads(pattern: Pattern, weights: Tensor) -> Csr:
    """The transposed matrix, with one column and one entry for each head."""
    (transposed, entry_ids), head_count = pattern.transposed, weights.shape[1]
    heads = torch.arange(head_count, dtype=torch.int32)
    indices = (head_count * transposed.indices[:, None] + heads).flatten()
    values = weights.index_select(0, entry_ids).flatten()
    return Csr(head_count * transposed.indptr, indices, values, head_count * transposed.num_columns)


@register_jitable(forceinline=True)
def _sum_columns(zero: Any, count: int, indices: Array, row: Any, source: Any, target: Any) -> int:
    """Writes `count` columns of one head of one row, and returns `count`."""
    (start, stop, stride, weight, weight_stride), total = row, zero
    for e in range(start, stop):
        neighbour = load_overlapped(zero, source + indices[np.uint64(e)] * stride, count)
        total = add_scaled(total, neighbour, weight + e * weight_stride)
    store_overlapped(total, target, count)
    return count


@register_jitable
def _aggregate_block(
    indptr: Array,
    indices: Array,
    weights: Array,
    x: Array,
    sums: Array,
    gradient: Array,
    dots: Array,
) -> None:
    """sums[head] = matrix @ x. Unless `dots` is empty, it takes the gradient of `weights`."""
    head_count, row_count, width = sums.shape
    x_address, weights_address = np.int64(x.ctypes.data), np.int64(weights.ctypes.data)
    stride, last = 4 * width, len(indices) - 1
    for i in range(len(indptr) - 1):
        start, stop = indptr[i], indptr[i + 1]
        for head in range(head_count):
            # The heads take turns to prefetch, so that reads overlap all of their arithmetic.
            for e in range(start + head, stop, head_count):
                upcoming = indices[np.uint64(min(e + PREFETCH_DISTANCE, last))]
                prefetch_range(x_address + upcoming * stride, stride)
            offset, j = (head * row_count + i) * stride, 0
            row = start, stop, stride, weights_address + 4 * head, 4 * head_count
            while j < width:
                j = min(j, width - LINE_LANES)
                source, target = x_address + 4 * j, np.int64(sums.ctypes.data) + offset + 4 * j
                j += _sum_columns(zeros(64), min(width - j, 64), indices, row, source, target)
            if len(dots):
                own = np.int64(gradient.ctypes.data) + offset
                for entry in range(np.uint64(start), np.uint64(stop)):
                    dot = compute_dot(own, x_address + indices[entry] * stride, width)
                    dots[entry, np.uint64(head)] = dot


@register_jitable(forceinline=True)
def _get_address(array: Array) -> Any:
    return np.int64(array.ctypes.data) if array.size else np.int64(0)


@register_jitable(forceinline=True)
def _copy_row(source: Array, target: Array) -> None:
    for j in range(len(source)):
        target[j] = source[j]


@register_jitable
def _run_part(part: Any, inputs: Any, backward_arrays: Any) -> None:
    bounds, indptr, indices, weights, x, weight, bias, out = inputs
    tiles, dots, weight_gradients, sums_gradient = backward_arrays
    (_, head_count, width), in_width = out.shape, x.shape[1]
    is_backward, none = len(weight_gradients) > 0, (np.int64(0), np.int64(0))
    sums = np.empty((head_count, _BLOCK_ROWS, in_width), np.float32)
    block_gradient = np.empty((head_count, _BLOCK_ROWS, in_width), np.float32)
    block = np.empty((head_count, _BLOCK_ROWS, width), np.float32)
    for head in range(head_count if tiles.size else 0):
        pack_tiles(
            _get_address(weight[head]),
            width,
            in_width,
            _get_address(tiles[part, head]) + TILE_BYTES,
        )
    for first in range(bounds[part], bounds[part + 1], _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, bounds[part + 1] - first)
        for head in range(head_count if is_backward else 0):
            bias_gradient = bias[part * head_count + head]
            for i in range(count):
                source, target = out[first + i, head], block[head, i]
                for j in range(width):
                    target[j] = source[j]
                    bias_gradient[j] += source[j]
            packed = _get_address(tiles[part, head]) + TILE_BYTES if tiles.size else 0
            addresses = _get_address(weight[head]), _get_address(block_gradient[head]), packed
            multiply_blocks(block[head], 0, count, in_width, addresses, none, False)
            for i in range(count if len(sums_gradient) else 0):
                _copy_row(block_gradient[head, i], sums_gradient[first + i, head])
        _aggregate_block(
            indptr[first : first + count + 1], indices, weights, x, sums, block_gradient, dots
        )
        for head in range(head_count):
            if is_backward:
                total = _get_address(weight_gradients[part * head_count + head])
                addresses = _get_address(sums[head]), total, _get_address(tiles[part, head])
                multiply_blocks(
                    block[head], 0, count, in_width, addresses, (total, 4 * in_width), True
                )
            else:
                addresses = _get_address(weight[head]), _get_address(block[head]), none[0]
                initial = _get_address(bias[head]) if len(bias) else none[0], none[1]
                multiply_blocks(sums[head], 0, count, width, addresses, initial, False)
                for i in range(count):
                    _copy_row(block[head, i], out[first + i, head])


@compile_parallel_kernel(
    f"{INT64}, {INT64}, {INT32}, {DENSE}, {DENSE}, {_HEADS}, {DENSE}, {_HEADS}, {_HEADS}, {DENSE}, "
    f"{_HEADS}, {_HEADS}"
)
def _run_heads(
    bounds: Array,
    indptr: Array,
    indices: Array,
    weights: Array,
    x: Array,
    weight: Array,
    bias: Array,
    out: Array,
    tiles: Array,
    dots: Array,
    weight_gradients: Array,
    sums_gradient: Array,
) -> None:
    """The forward pass writes `out`. The two passes are one kernel, to compile the products once.

    The backward pass has `weight_gradients`, and each head of `weight` transposed. It reads the
    result's gradient from `out`, and adds the bias's to `bias`, in one row a thread and head.
    """
    for part in prange(len(bounds) - 1):
        inputs = bounds, indptr, indices, weights, x, weight, bias, out
        _run_part(np.int64(part), inputs, (tiles, dots, weight_gradients, sums_gradient))


compile_pending()
