"""The kernels of attention. They use no atomics, so they are deterministic."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from harness.kernels.cuda.launching import (
    count_blocks,
    define_kernel,
    find_rows,
    get_tile,
    hint_multiple,
    require_dense,
)
from harness.kernels.matrix import Csr

# A program processes this many entries at a time, with this many heads or columns of each.
_ENTRIES, _HEADS, _COLUMNS = tl.constexpr(32), tl.constexpr(4), tl.constexpr(32)


def compute_softmax(matrix: Csr, src_scores: Tensor, dst_scores: Tensor, slope: float) -> Tensor:
    out = src_scores.new_empty(matrix.num_entries, src_scores.shape[1])
    _compute_softmax.launch(*_get_softmax_arguments(matrix, src_scores, dst_scores, slope), out)
    return out


def backpropagate_softmax(
    matrix: Csr,
    src_scores: Tensor,
    dst_scores: Tensor,
    slope: float,
    probabilities: Tensor,
    gradient: Tensor,
) -> Tensor:
    arguments = _get_softmax_arguments(matrix, src_scores, dst_scores, slope)
    dst_gradient = gradient.new_empty(dst_scores.shape)
    _backpropagate_softmax.launch(*arguments, probabilities, gradient, dst_gradient)
    return dst_gradient


def aggregate_heads(
    matrix: Csr, weights: Tensor, x: Tensor, entry_ids: Tensor | None = None
) -> Tensor:
    num_rows, (_, num_heads, width) = matrix.shape[0], x.shape
    out = x.new_empty(num_rows, num_heads, width)
    permutation = (matrix.indices, 0) if entry_ids is None else (entry_ids, 1)
    inputs = matrix.indptr, matrix.indices, *permutation, require_dense(weights), require_dense(x)
    num_programs = num_rows * num_heads * count_blocks(width, _COLUMNS)
    _aggregate_heads.launch(num_programs, *inputs, num_heads, width, out)
    return out


def backpropagate_heads(
    transposed: Csr, entry_ids: Tensor, weights: Tensor, x: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    x, gradient, dots = require_dense(x), require_dense(gradient), x.new_empty(weights.shape)
    pattern, nnz = (transposed.indptr, transposed.indices, entry_ids), transposed.num_entries
    num_programs = count_blocks(nnz, _ENTRIES) * x.shape[1]
    _multiply_sampled.launch(num_programs, *pattern, nnz, x, gradient, *x.shape, dots)
    return aggregate_heads(transposed, weights, gradient, entry_ids), dots


def _get_softmax_arguments(
    matrix: Csr, src_scores: Tensor, dst_scores: Tensor, slope: float
) -> tuple[Any, ...]:
    num_rows, num_heads = dst_scores.shape
    num_programs = num_rows * count_blocks(num_heads, _HEADS)
    scores = require_dense(src_scores), require_dense(dst_scores)
    return num_programs, matrix.indptr, matrix.indices, *scores, num_heads, slope


@triton.jit
def _load_scores(
    indices: tl.tensor,
    src_scores: tl.tensor,
    dst_score: tl.tensor,
    first_entry: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    num_heads: tl.tensor,
) -> Any:
    """Return a tile of src_score + dst_score, its offsets in [entries, heads], and its mask."""
    entry = (first_entry + tl.arange(0, _ENTRIES).to(tl.int64))[:, None]
    mask = (entry < end) & (head < num_heads)[None, :]
    src = tl.load(indices + entry, entry < end, 0).to(tl.int64)
    score = tl.load(src_scores + src * num_heads + head[None, :], mask, 0.0) + dst_score[None, :]
    return score, entry * num_heads + head[None, :], mask


@define_kernel()
def _compute_softmax(
    indptr: tl.tensor,
    indices: tl.tensor,
    src_scores: tl.tensor,
    dst_scores: tl.tensor,
    num_heads: tl.int64,
    slope: tl.float32,
    out: tl.tensor,
) -> None:
    row, head = get_tile(num_heads, 1, _HEADS)
    begin, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    dst_score = tl.load(dst_scores + row * num_heads + head, head < num_heads, 0.0)
    # The least finite float32: with -inf, a first tile of -inf logits would give NaN.
    largest, total = (
        tl.full((_HEADS,), -3.4028234e38, tl.float32),
        tl.full((_HEADS,), 0, tl.float32),
    )
    for first in range(begin, end, _ENTRIES):
        score, _, mask = _load_scores(indices, src_scores, dst_score, first, end, head, num_heads)
        logit = tl.where(mask, tl.where(score > 0, score, score * slope), -float("inf"))
        new_largest = tl.maximum(largest, tl.max(logit, 0))
        total *= tl.exp(largest - new_largest)
        total += tl.sum(tl.exp(logit - new_largest[None, :]), 0)
        largest = new_largest
    total = tl.where(head < num_heads, total, 1.0)
    for first in range(begin, end, _ENTRIES):
        score, offset, mask = _load_scores(
            indices, src_scores, dst_score, first, end, head, num_heads
        )
        logit = tl.where(mask, tl.where(score > 0, score, score * slope), -float("inf"))
        tl.store(out + offset, tl.exp(logit - largest[None, :]) / total[None, :], mask)


@define_kernel()
def _backpropagate_softmax(
    indptr: tl.tensor,
    indices: tl.tensor,
    src_scores: tl.tensor,
    dst_scores: tl.tensor,
    num_heads: tl.int64,
    slope: tl.float32,
    probabilities: tl.tensor,
    gradient: tl.tensor,
    dst_gradient: tl.tensor,
) -> None:
    row, head = get_tile(num_heads, 1, _HEADS)
    begin, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    dst_score = tl.load(dst_scores + row * num_heads + head, head < num_heads, 0.0)
    mean, total = tl.full((_HEADS,), 0, tl.float32), tl.full((_HEADS,), 0, tl.float32)
    for first in range(begin, end, _ENTRIES):
        score, offset, mask = _load_scores(
            indices, src_scores, dst_score, first, end, head, num_heads
        )
        probability = tl.load(probabilities + offset, mask, 0.0)
        mean += tl.sum(probability * tl.load(gradient + offset, mask, 0.0), 0)
    for first in range(begin, end, _ENTRIES):
        score, offset, mask = _load_scores(
            indices, src_scores, dst_score, first, end, head, num_heads
        )
        centred = tl.load(gradient + offset, mask, 0.0) - mean[None, :]
        value = tl.load(probabilities + offset, mask, 0.0) * centred
        value = tl.where(score > 0, value, value * slope)
        tl.debug_barrier()  # another thread may have yet to load an element that this one stores
        tl.store(gradient + offset, value, mask)
        total += tl.sum(value, 0)
    tl.store(dst_gradient + row * num_heads + head, total, head < num_heads)


@define_kernel("x", "width", "out")
def _aggregate_heads(
    indptr: tl.tensor,
    indices: tl.tensor,
    entry_ids: tl.tensor,
    has_entry_ids: tl.int32,
    weights: tl.tensor,
    x: tl.tensor,
    num_heads: tl.int64,
    width: tl.int64,
    out: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    """`entry_ids`, if given, holds each entry's index in `weights`."""
    width = hint_multiple(width, vector_size)
    row_and_head, column = get_tile(width, 1, _COLUMNS)
    row, head = row_and_head // num_heads, row_and_head % num_heads
    begin, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    total = tl.full((_ENTRIES, _COLUMNS), 0, tl.float32)
    for first in range(begin, end, _ENTRIES):
        entry = first + tl.arange(0, _ENTRIES).to(tl.int64)
        in_row = entry < end
        entry_id = tl.where(has_entry_ids != 0, tl.load(entry_ids + entry, in_row, 0), entry)
        weight = tl.load(weights + entry_id * num_heads + head, in_row, 0.0)
        src = tl.load(indices + entry, in_row, 0).to(tl.int64)
        offset = (src * num_heads + head)[:, None] * width + column[None, :]
        mask = in_row[:, None] & (column < width)[None, :]
        total += weight[:, None] * tl.load(x + offset, mask, 0.0)
    tl.store(out + row_and_head * width + column, tl.sum(total, 0), column < width)


@define_kernel("left", "right", "width")
def _multiply_sampled(
    indptr: tl.tensor,
    indices: tl.tensor,
    entry_ids: tl.tensor,
    nnz: tl.int64,
    left: tl.tensor,
    right: tl.tensor,
    num_rows: tl.int64,
    num_heads: tl.int64,
    width: tl.int64,
    out: tl.tensor,
    vector_size: tl.constexpr,
) -> None:
    """out[entry_id, head] = left[row, head] . right[column, head], for each entry."""
    width = hint_multiple(width, vector_size)
    head, entry = get_tile(nnz, 1, _ENTRIES)
    in_range = entry < nnz
    left_row = find_rows(entry, indptr, num_rows) * num_heads + head
    right_row = tl.load(indices + entry, in_range, 0).to(tl.int64) * num_heads + head
    total = tl.full((_ENTRIES, _COLUMNS), 0, tl.float32)
    for first in range(0, width, _COLUMNS):
        column = (first + tl.arange(0, _COLUMNS))[None, :]
        mask = in_range[:, None] & (column < width)
        left_tile = tl.load(left + left_row[:, None] * width + column, mask, 0.0)
        total += left_tile * tl.load(right + right_row[:, None] * width + column, mask, 0.0)
    entry_id = tl.load(entry_ids + entry, in_range, 0).to(tl.int64)
    tl.store(out + entry_id * num_heads + head, tl.sum(total, 1), in_range)
