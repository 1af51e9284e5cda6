"""The kernels of attention. Only harness.kernels.attention imports them, on first use."""

from typing import Any

import numpy as np
from numba import prange
from numba.extending import register_jitable
from torch import Tensor

from harness.kernels.cpu.arrays import DENSE, INT32, INT64, Array, to_array
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import (
    RANDOM_READ_WORK,
    compile_parallel_kernel,
    compile_pending,
    split_rows,
)
from harness.kernels.cpu.gathering import PREFETCH_DISTANCE, get_prefetch_distance
from harness.kernels.cpu.vectors import (
    add_scaled,
    dot,
    load,
    prefetch,
    prefetch_range,
    store,
    zeros,
)
from harness.kernels.matrix import Csr

_HEADS = "f4[:, :, ::1]"
_PATTERN = f"{INT64}, {INT64}, {INT32}"
_NO_ENTRY_IDS, _NO_DOTS = np.empty(0, np.int32), np.empty((0, 0), np.float32)


def compute_softmax(matrix: Csr, src_scores: Tensor, dst_scores: Tensor, slope: float) -> Tensor:
    out, pattern = allocate(matrix.num_entries, src_scores.shape[1]), _unpack_pattern(matrix)
    work = RANDOM_READ_WORK * out.numel()
    _compute_logits(work, *pattern, to_array(src_scores), to_array(dst_scores), slope, out.numpy())
    out.exp_()  # torch's is vectorised, and Numba's is not
    _normalize_rows(work, *pattern[:2], out.numpy())
    return out


def backpropagate_softmax(
    matrix: Csr,
    src_scores: Tensor,
    dst_scores: Tensor,
    slope: float,
    probabilities: Tensor,
    gradient: Tensor,
) -> Tensor:
    dst_gradient, work = allocate(*dst_scores.shape), RANDOM_READ_WORK * gradient.numel()
    arrays = map(to_array, (src_scores, dst_scores, probabilities, gradient, dst_gradient))
    _backpropagate_softmax(work, *_unpack_pattern(matrix), slope, *arrays)
    return dst_gradient


def aggregate_heads(matrix: Csr, weights: Tensor, x: Tensor) -> Tensor:
    return _run_aggregation(matrix, _NO_ENTRY_IDS, weights, x, x, _NO_DOTS)


def backpropagate_heads(
    transposed: Csr, entry_ids: Tensor, weights: Tensor, x: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    dots = allocate(*weights.shape).zero_()
    return _run_aggregation(transposed, entry_ids.numpy(), weights, gradient, x, dots.numpy()), dots


def _unpack_pattern(matrix: Csr) -> tuple[Array, Array, Array]:
    indptr = matrix.indptr.numpy()
    return split_rows(indptr), indptr, matrix.indices.numpy()


def _run_aggregation(
    matrix: Csr, entry_ids: Array, weights: Tensor, x: Tensor, row_vectors: Tensor, dots: Array
) -> Tensor:
    out, sources = allocate(matrix.shape[0], *x.shape[1:]), to_array(x)
    work = (matrix.num_entries + matrix.shape[0]) * x.shape[1] * max(x.shape[2], RANDOM_READ_WORK)
    inputs = entry_ids, to_array(weights), sources, get_prefetch_distance(sources)
    second_operand = to_array(row_vectors) if len(dots) else sources
    _aggregate_heads(work, *_unpack_pattern(matrix), *inputs, second_operand, dots, out.numpy())
    return out


@register_jitable(forceinline=True)
def _get_slope(score: float, negative_slope: float) -> Any:
    """The derivative of leaky_relu, by arithmetic: a branch on the sign is unpredictable."""
    is_positive = np.float32(score > 0)
    return is_positive + (np.float32(1) - is_positive) * negative_slope


@compile_parallel_kernel(f"{_PATTERN}, {DENSE}, {DENSE}, f4, {DENSE}")
def _compute_logits(
    bounds: Array,
    indptr: Array,
    indices: Array,
    src_scores: Array,
    dst_scores: Array,
    slope: float,
    out: Array,
) -> None:
    """leaky_relu(src_score + dst_score), less its maximum over the row so that exp is finite."""
    head_count, last = np.uint64(out.shape[1]), len(indices) - 1
    scores_address, stride = np.int64(src_scores.ctypes.data), 4 * out.shape[1]
    for part in prange(len(bounds) - 1):
        for row in range(bounds[part], bounds[part + 1]):
            for e in range(indptr[row], indptr[row + 1]):
                upcoming = indices[np.uint64(min(e + PREFETCH_DISTANCE, last))]
                prefetch(scores_address + stride * upcoming)
            start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
            for head in range(head_count):
                dst_score, largest = dst_scores[row, head], np.float32(-np.inf)
                for entry in range(start, stop):
                    score = src_scores[np.uint32(indices[entry]), head] + dst_score
                    logit = out[entry, head] = score * _get_slope(score, slope)
                    largest = logit if logit > largest else largest
                for entry in range(start, stop):
                    out[entry, head] -= largest


@compile_parallel_kernel(f"{INT64}, {INT64}, {DENSE}")
def _normalize_rows(bounds: Array, indptr: Array, weights: Array) -> None:
    for part in prange(len(bounds) - 1):
        for row in range(bounds[part], bounds[part + 1]):
            start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
            for head in range(np.uint64(weights.shape[1])):
                total = 0.0  # float64, for hubs
                for e in range(start, stop):
                    total += weights[e, head]
                scale = np.float32(1 / total)
                for e in range(start, stop):
                    weights[e, head] *= scale


@compile_parallel_kernel(f"{_PATTERN}, f4, {DENSE}, {DENSE}, {DENSE}, {DENSE}, {DENSE}")
def _backpropagate_softmax(
    bounds: Array,
    indptr: Array,
    indices: Array,
    slope: float,
    src_scores: Array,
    dst_scores: Array,
    probabilities: Array,
    gradient: Array,
    dst_gradient: Array,
) -> None:
    last = len(indices) - 1
    scores_address, stride = np.int64(src_scores.ctypes.data), 4 * src_scores.shape[1]
    for part in prange(len(bounds) - 1):
        for row in range(bounds[part], bounds[part + 1]):
            for e in range(indptr[row], indptr[row + 1]):
                upcoming = indices[np.uint64(min(e + PREFETCH_DISTANCE, last))]
                prefetch(scores_address + stride * upcoming)
            start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
            for head in range(np.uint64(gradient.shape[1])):
                mean = total = 0.0
                for entry in range(start, stop):
                    mean += probabilities[entry, head] * gradient[entry, head]
                for entry in range(start, stop):
                    score = src_scores[np.uint32(indices[entry]), head] + dst_scores[row, head]
                    centred = gradient[entry, head] - np.float32(mean)
                    value = probabilities[entry, head] * centred * _get_slope(score, slope)
                    gradient[entry, head] = value
                    total += value
                dst_gradient[row, head] = total


@register_jitable(forceinline=True)
def _sum_columns(zero: Any, count: int, row: Any, entries: Any, addresses: Any) -> int:
    """Writes `count` columns of one head of one row, adds to its `dots`, and returns `count`."""
    (start, stop, head, stride, distance), (indices, entry_ids, weights, dots) = row, entries
    (source, row_vector, target), last = addresses, len(indices) - 1
    weights_address, weights_stride = np.int64(weights.ctypes.data) + 4 * head, 4 * weights.shape[1]
    total, own = zero, load(zero, row_vector, count) if len(dots) else zero
    for e in range(start, stop):
        upcoming = np.uint64(min(e + distance, last))
        if distance:
            prefetch_range(source + indices[upcoming] * stride, 4 * count)
        neighbour = load(zero, source + indices[np.uint64(e)] * stride, count)
        if len(dots):
            if head == 0:
                prefetch(weights_address + entry_ids[upcoming] * weights_stride)
                prefetch(np.int64(dots.ctypes.data) + entry_ids[upcoming] * weights_stride)
            entry = np.int64(entry_ids[np.uint64(e)])
            dots[np.uint64(entry), np.uint64(head)] += dot(own, neighbour)
        else:
            entry = np.int64(e)
        total = add_scaled(total, neighbour, weights_address + entry * weights_stride)
    store(total, target, count)
    return count


@compile_parallel_kernel(f"{_PATTERN}, {INT32}, {DENSE}, {_HEADS}, i8, {_HEADS}, {DENSE}, {_HEADS}")
def _aggregate_heads(
    bounds: Array,
    indptr: Array,
    indices: Array,
    entry_ids: Array,
    weights: Array,
    x: Array,
    prefetch_distance: int,
    row_vectors: Array,
    dots: Array,
    out: Array,
) -> None:
    """out[row, head] = the sum of weights[entry, head] * x[column, head] over the row's entries.

    The backward pass runs on the transposed matrix, and passes `dots`. Then `entry_ids` gives each
    entry's index in `weights`, and dots[entry, head] += row_vectors[row, head] . x[column, head].
    One read of x so serves both gradients.
    """
    _, head_count, width = x.shape
    x_address, out_address = np.int64(x.ctypes.data), np.int64(out.ctypes.data)
    vectors_address, stride = np.int64(row_vectors.ctypes.data), 4 * head_count * width
    for part in prange(len(bounds) - 1):
        entries = indices, entry_ids, weights, dots
        for i in range(bounds[part], bounds[part + 1]):
            for head in range(head_count):
                row, j = (indptr[i], indptr[i + 1], head, stride, prefetch_distance), 0
                while j < width:
                    remaining, column = width - j, 4 * (head * width + j)
                    offset = i * stride + column
                    addresses = x_address + column, vectors_address + offset, out_address + offset
                    if remaining >= 64:
                        j += _sum_columns(zeros(64), 64, row, entries, addresses)
                    elif remaining >= 32:
                        j += _sum_columns(zeros(32), 32, row, entries, addresses)
                    elif remaining > 8:
                        j += _sum_columns(zeros(16), min(remaining, 16), row, entries, addresses)
                    else:
                        j += _sum_columns(zeros(8), remaining, row, entries, addresses)


compile_pending()
