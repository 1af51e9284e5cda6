"""Renumbering, transposing and removing entries, with the same output order as on the CPU."""

import torch
import triton.language as tl
from torch import Tensor

from harness.kernels.cuda.launching import (
    BLOCK_SIZE,
    count_blocks,
    define_kernel,
    find_rows,
    get_block_indices,
)
from harness.kernels.matrix import Csr


def relabel_columns(matrix: Csr, first: Tensor) -> tuple[Tensor, Csr]:
    indices, nnz, num_first = matrix.indices, matrix.num_entries, first.shape[0]
    if nnz == 0:
        return first.clone(), Csr(matrix.indptr, indices, matrix.values, num_first)
    owners = first.new_full((matrix.num_columns,), nnz)
    ranks, local = first.new_empty(nnz), torch.empty_like(indices)
    nodes = first.new_empty(num_first + min(nnz, matrix.num_columns))
    inputs = indices, nnz, owners
    _assign_owners.launch(count_blocks(max(nnz, num_first)), *inputs, first, num_first, nodes)
    _flag_owners.launch(count_blocks(nnz), *inputs, ranks)
    _renumber_columns.launch(count_blocks(nnz), *inputs, ranks.cumsum_(0), num_first, nodes, local)
    num_nodes = num_first + int(ranks[-1])
    return nodes[:num_nodes], Csr(matrix.indptr, local, matrix.values, num_nodes)


def transpose(matrix: Csr) -> Csr:
    (num_rows, num_columns), nnz = matrix.shape, matrix.num_entries
    sorted_columns, order = matrix.indices.sort(stable=True)
    column_ids = torch.arange(num_columns + 1, dtype=torch.int32, device=matrix.device)
    out = torch.empty_like(matrix.indices), torch.empty_like(matrix.values)
    _permute_entries.launch(
        count_blocks(nnz), matrix.indptr, num_rows, matrix.values, order, nnz, *out
    )
    return Csr(torch.searchsorted(sorted_columns, column_ids), *out, num_rows)


def remove_negative_columns(matrix: Csr) -> Csr:
    """Return `matrix` without the entries whose column index is negative."""
    if (nnz := matrix.num_entries) == 0:
        return matrix
    ranks = (matrix.indices >= 0).cumsum(0)
    num_kept, indptr_size = int(ranks[-1]), matrix.indptr.shape[0]
    arrays = matrix.indptr, matrix.indices, matrix.values
    out = (
        arrays[0].new_empty(indptr_size),
        arrays[1].new_empty(num_kept),
        arrays[2].new_empty(num_kept),
    )
    _compact_entries.launch(
        count_blocks(max(nnz, indptr_size)), *arrays, indptr_size, nnz, ranks, *out
    )
    return Csr(*out, matrix.num_columns)


@define_kernel()
def _assign_owners(
    indices: tl.tensor,
    nnz: tl.int64,
    owners: tl.tensor,
    first: tl.tensor,
    num_first: tl.int64,
    nodes: tl.tensor,
) -> None:
    """Set each node's owner to its first entry, or to -1 - i if the node is `first[i]`."""
    index = get_block_indices(BLOCK_SIZE)
    node = tl.load(first + index, index < num_first, 0)
    tl.store(nodes + index, node, index < num_first)
    tl.atomic_min(owners + node, -1 - index, index < num_first, sem="relaxed")
    tl.atomic_min(
        owners + tl.load(indices + index, index < nnz, 0), index, index < nnz, sem="relaxed"
    )


@define_kernel()
def _flag_owners(indices: tl.tensor, nnz: tl.int64, owners: tl.tensor, out: tl.tensor) -> None:
    entry = get_block_indices(BLOCK_SIZE)
    owner = tl.load(owners + tl.load(indices + entry, entry < nnz, 0))
    tl.store(out + entry, (owner == entry).to(tl.int64), entry < nnz)


@define_kernel()
def _renumber_columns(
    indices: tl.tensor,
    nnz: tl.int64,
    owners: tl.tensor,
    ranks: tl.tensor,
    num_first: tl.int64,
    nodes: tl.tensor,
    local: tl.tensor,
) -> None:
    entry = get_block_indices(BLOCK_SIZE)
    mask = entry < nnz
    node = tl.load(indices + entry, mask, 0)
    owner = tl.load(owners + node, mask, -1)
    position = tl.where(
        owner < 0, -1 - owner, num_first + tl.load(ranks + owner, owner >= 0, 0) - 1
    )
    tl.store(local + entry, position.to(tl.int32), mask)
    tl.store(nodes + position, node.to(tl.int64), owner == entry)


@define_kernel()
def _permute_entries(
    indptr: tl.tensor,
    num_rows: tl.int64,
    values: tl.tensor,
    order: tl.tensor,
    nnz: tl.int64,
    out_indices: tl.tensor,
    out_values: tl.tensor,
) -> None:
    entry = get_block_indices(BLOCK_SIZE)
    source = tl.load(order + entry, entry < nnz, 0)
    tl.store(out_indices + entry, find_rows(source, indptr, num_rows).to(tl.int32), entry < nnz)
    tl.store(out_values + entry, tl.load(values + source), entry < nnz)


@define_kernel()
def _compact_entries(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    indptr_size: tl.int64,
    nnz: tl.int64,
    ranks: tl.tensor,
    out_indptr: tl.tensor,
    out_indices: tl.tensor,
    out_values: tl.tensor,
) -> None:
    index = get_block_indices(BLOCK_SIZE)
    start = tl.load(indptr + index, index < indptr_size, 0)
    tl.store(out_indptr + index, tl.load(ranks + start - 1, start > 0, 0), index < indptr_size)
    column = tl.load(indices + index, index < nnz, -1)
    is_kept = column >= 0
    out_index = tl.load(ranks + index, is_kept, 0) - 1
    tl.store(out_indices + out_index, column, is_kept)
    tl.store(out_values + out_index, tl.load(values + index, is_kept, 0.0), is_kept)
