"""Row selection, sampling and random walks. Draws are bit-identical to the CPU back end's."""

from math import ceil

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
)
from harness.kernels.cuda.reindexing import remove_negative_columns
from harness.kernels.matrix import Csr, Matrix

_UNLIMITED_FANOUT = 2**62
_WARP_SIZE = tl.constexpr(32)


def draw_uniform(ids: Tensor, key: int) -> Tensor:
    out = ids.new_empty(ids.shape[0], dtype=torch.float64)
    _write_uniform.launch(count_blocks(ids.shape[0]), ids, ids.shape[0], key, out)
    return out


def argsort(values: Tensor) -> Tensor:
    return values.argsort()


def searchsorted(ascending: Tensor, values: Tensor) -> Tensor:
    return torch.searchsorted(ascending, values, right=True)


def take_rows(matrix: Matrix, rows: Tensor) -> Csr:
    return sample_entries(matrix, rows, _UNLIMITED_FANOUT, False, 0)


def sample_entries(matrix: Matrix, rows: Tensor, fanout: int, replace: bool, key: int) -> Csr:
    if isinstance(matrix, Csr):
        weights, loop = (matrix.values, matrix.values, 0), 0.0
    else:
        weights, loop = (matrix.left, matrix.right, 1), float(matrix.loop)
    count = rows.shape[0]
    indptr = rows.new_empty(count + 1)
    inputs = matrix.indptr, int(loop != 0), rows, count, indptr
    _count_draws.launch(count_blocks(count + 1), *inputs, fanout, int(replace))
    nnz = int(indptr.cumsum_(0)[-1])
    indices = rows.new_empty(nnz, dtype=torch.int32)
    values = rows.new_empty(nnz, dtype=torch.float32)
    positions = indices  # a placeholder, which the kernel does not read
    if nnz and not replace and fanout < _UNLIMITED_FANOUT:
        positions = torch.empty_like(indices)
        _sample_positions.launch(count_blocks(count, _WARP_SIZE), *inputs, key, positions)
    draw_arguments = int(replace), key, positions, nnz, indices, values
    _write_samples.launch(
        count_blocks(nnz), *inputs, matrix.indices, *weights, loop, *draw_arguments
    )
    return Csr(indptr, indices, values, matrix.num_columns)


def restrict_columns(matrix: Matrix, rows: Tensor, columns: Tensor) -> Csr:
    selected, num_columns = take_rows(matrix, rows), columns.shape[0]
    position = selected.indices.new_full((matrix.num_columns,), -1)
    position.index_copy_(
        0, columns, torch.arange(num_columns, dtype=torch.int32, device=rows.device)
    )
    local = position.index_select(0, selected.indices)
    return remove_negative_columns(Csr(selected.indptr, local, selected.values, num_columns))


def draw_walks(matrix: Matrix, starts: Tensor, length: int, restart: float, key: int) -> Tensor:
    count = starts.shape[0]
    out = starts.new_empty(count, length)
    graph, threshold = (matrix.indptr, matrix.indices), ceil(restart * 2**53)
    _write_walks.launch(
        count_blocks(count, _WARP_SIZE), *graph, starts, count, length, threshold, key, out
    )
    return out


@triton.jit
def _generate_uint64(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Return output number `counter` of the SplitMix64 generator that starts at `state`."""
    z = state.to(tl.uint64) + (counter + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _generate_uint53(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return (_generate_uint64(state, counter) >> 11).to(tl.int64)


@triton.jit
def _generate_uniform(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return _generate_uint53(state, counter).to(tl.float64) * 2.0**-53


@triton.jit
def _generate_integer(state: tl.tensor, counter: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return (_generate_uniform(state, counter) * bound.to(tl.float64)).to(tl.int64)


@triton.jit
def _load_row_length(indptr: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(indptr + row + 1, mask, 0) - tl.load(indptr + row, mask, 0)


@define_kernel()
def _write_uniform(ids: tl.tensor, count: tl.int64, key: tl.int64, out: tl.tensor) -> None:
    index = get_block_indices(BLOCK_SIZE)
    tl.store(
        out + index, _generate_uniform(key, tl.load(ids + index, index < count, 0)), index < count
    )


@define_kernel()
def _count_draws(
    indptr: tl.tensor,
    has_loop: tl.int32,
    rows: tl.tensor,
    count: tl.int64,
    out: tl.tensor,
    fanout: tl.int64,
    replace: tl.int32,
) -> None:
    """Write a zero and then each row's number of draws. Their cumulative sum is the indptr."""
    index = get_block_indices(BLOCK_SIZE)
    mask = (index > 0) & (index <= count)
    degree = _load_row_length(indptr, tl.load(rows + index - 1, mask, 0), mask) + has_loop
    num_draws = tl.where((degree > fanout) | ((replace != 0) & (degree > 0)), fanout, degree)
    tl.store(out + index, tl.where(mask, num_draws, 0), index <= count)


@define_kernel()
def _sample_positions(
    indptr: tl.tensor,
    has_loop: tl.int32,
    rows: tl.tensor,
    count: tl.int64,
    out_indptr: tl.tensor,
    key: tl.int64,
    positions: tl.tensor,
) -> None:
    """Sample distinct positions in each row with degree > num_draws, by Floyd's algorithm."""
    index = get_block_indices(_WARP_SIZE)
    mask = index < count
    row, first = tl.load(rows + index, mask, 0), tl.load(out_indptr + index, mask, 0)
    degree, num_draws = (
        _load_row_length(indptr, row, mask) + has_loop,
        _load_row_length(out_indptr, index, mask),
    )
    num_draws = tl.where(num_draws < degree, num_draws, 0)
    state = _generate_uint64(key, row)
    for k in range(tl.max(num_draws)):
        last = degree - num_draws + k
        position = _generate_integer(state, index * 0 + k, last + 1)
        num_duplicates = index * 0
        for base in range(0, k, _WARP_SIZE):
            previous = (base + tl.arange(0, _WARP_SIZE))[None, :]
            previous_positions = tl.load(
                positions + first[:, None] + previous, (previous < k) & (k < num_draws)[:, None], -1
            )
            num_duplicates += tl.sum((previous_positions == position[:, None]).to(tl.int32), 1)
        tl.store(
            positions + first + k,
            tl.where(num_duplicates > 0, last, position).to(tl.int32),
            k < num_draws,
        )
        tl.debug_barrier()  # other threads read this position in the next iteration


@define_kernel()
def _write_samples(
    indptr: tl.tensor,
    has_loop: tl.int32,
    rows: tl.tensor,
    count: tl.int64,
    out_indptr: tl.tensor,
    indices: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    is_scaled: tl.int32,
    loop: tl.float32,
    replace: tl.int32,
    key: tl.int64,
    positions: tl.tensor,
    nnz: tl.int64,
    out_indices: tl.tensor,
    out_values: tl.tensor,
) -> None:
    """Write one output entry per thread. Unless `is_scaled`, `left` holds the matrix's values."""
    entry = get_block_indices(BLOCK_SIZE)
    mask = entry < nnz
    index = find_rows(entry, out_indptr, count)
    row, first = tl.load(rows + index), tl.load(out_indptr + index)
    start, num_draws = tl.load(indptr + row), tl.load(out_indptr + index + 1) - first
    num_stored = tl.load(indptr + row + 1) - start
    degree, offset = num_stored + has_loop, entry - first
    if replace != 0:
        offset = _generate_integer(_generate_uint64(key, row), offset, degree)
    else:
        is_sampled = mask & (num_draws < degree)
        offset = tl.where(
            is_sampled, tl.load(positions + entry, is_sampled, 0).to(tl.int64), offset
        )
    is_stored = mask & (offset < num_stored)
    column = tl.where(is_stored, tl.load(indices + start + offset, is_stored, 0).to(tl.int64), row)
    if is_scaled != 0:
        weight = tl.load(left + row) * tl.load(right + column)
        weight = tl.where(is_stored, weight, weight * loop)
    else:
        weight = tl.load(left + start + offset, is_stored, 0.0)
    scale = degree.to(tl.float64) / tl.maximum(num_draws, 1).to(tl.float64)
    tl.store(out_indices + entry, column.to(tl.int32), mask)
    tl.store(out_values + entry, scale.to(tl.float32) * weight, mask)


@define_kernel()
def _write_walks(
    indptr: tl.tensor,
    indices: tl.tensor,
    starts: tl.tensor,
    count: tl.int64,
    length: tl.int64,
    restart_threshold: tl.int64,
    key: tl.int64,
    out: tl.tensor,
) -> None:
    index = get_block_indices(_WARP_SIZE)
    mask = index < count
    start, state = tl.load(starts + index, mask, 0), _generate_uint64(key, index)
    node = start
    for step in range(length):
        counter = index * 0 + 2 * step
        node = tl.where(_generate_uint53(state, counter) < restart_threshold, start, node)
        degree = _load_row_length(indptr, node, mask)
        entry = tl.load(indptr + node, mask, 0) + _generate_integer(state, counter + 1, degree)
        node = tl.where(degree > 0, tl.load(indices + entry, degree > 0, 0).to(tl.int64), node)
        tl.store(out + index * length + step, node, mask)
