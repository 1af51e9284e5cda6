"""Rows with sorted, distinct columns, which torch.sparse requires. It is compiled on first use."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from harness.kernels.cpu.arrays import CSR, FLOAT32, INT64, Array, unpack_csr
from harness.kernels.cpu.compilation import (
    RANDOM_READ_WORK,
    compile_parallel_kernel,
    compile_pending,
    split_rows,
)
from harness.kernels.matrix import Csr

# Sorting by rank has no unpredictable branch, but takes time quadratic in a row's length.
_MAX_RANKED_LENGTH = 64


def coalesce_rows(matrix: Csr) -> tuple[Tensor, Tensor, Tensor]:
    """Return new int64 indptr and indices, and values. Repeated entries are added up."""
    arrays, nnz = unpack_csr(matrix), matrix.num_entries
    bounds, indices, values = split_rows(arrays[0]), np.empty(nnz, np.int64), np.empty(nnz, "f4")
    is_sorted = np.zeros(len(bounds) - 1, np.int64)
    _sort_rows(RANDOM_READ_WORK * nnz, bounds, *arrays, indices, values, is_sorted)
    if is_sorted.all():
        return matrix.indptr.clone(), torch.from_numpy(indices), torch.from_numpy(values)
    csr = matrix.to_scipy()
    csr.sum_duplicates()
    indptr, columns, weights = map(torch.from_numpy, (csr.indptr, csr.indices, csr.data))
    return indptr.long(), columns.long(), weights


@compile_parallel_kernel(f"{INT64}, {CSR}, {INT64}, {FLOAT32}, {INT64}")
def _sort_rows(
    bounds: Array,
    indptr: Array,
    indices: Array,
    values: Array,
    out_indices: Array,
    out_values: Array,
    is_sorted: Array,
) -> None:
    """Each thread stops at a long row or a repeated column, and otherwise sets its `is_sorted`."""
    for part in prange(len(bounds) - 1):
        is_valid, row = True, bounds[part]
        while is_valid and row < bounds[part + 1]:
            length = indptr[row + 1] - indptr[row]
            start, stop, rank_sum = np.uint64(indptr[row]), np.uint64(indptr[row + 1]), 0
            for e in range(start, stop if length <= _MAX_RANKED_LENGTH else start):
                rank = 0
                for other in range(start, stop):
                    rank += indices[other] < indices[e]
                position = start + np.uint64(rank)
                out_indices[position], out_values[position] = indices[e], values[e]
                rank_sum += rank
            # Equal columns share the lower rank, which lowers the sum.
            is_valid, row = 2 * rank_sum == length * (length - 1), row + 1
        is_sorted[part] = is_valid


compile_pending()
