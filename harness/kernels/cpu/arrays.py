"""Passing tensors to Numba and back, without copies."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.kernels.matrix import Csr, Matrix

Array = np.ndarray

# Argument types, in Numba's notation. All arrays are contiguous.
INT32, INT64, FLOAT32, DENSE = "i4[::1]", "i8[::1]", "f4[::1]", "f4[:, ::1]"
CSR = f"{INT64}, {INT32}, {FLOAT32}"
MATRIX = f"{CSR}, {FLOAT32}, {FLOAT32}, f4"
# Stands for an optional argument, where None would need a second signature.
EMPTY = np.empty(0, np.float32)

_lookup_tables = threading.local()


def to_array(x: Tensor) -> Array:
    return x.contiguous().numpy(force=True)


def unpack_csr(matrix: Csr) -> tuple[Array, Array, Array]:
    return matrix.indptr.numpy(), matrix.indices.numpy(), matrix.values.numpy()


def unpack_matrix(matrix: Matrix) -> tuple[Any, ...]:
    """indptr, indices, values, left, right and loop, with EMPTY for what the layout lacks."""
    if isinstance(matrix, Csr):
        return *unpack_csr(matrix), EMPTY, EMPTY, 0.0
    pattern = matrix.indptr.numpy(), matrix.indices.numpy()
    right = matrix.right.numpy() if matrix.scales_columns else EMPTY
    return *pattern, EMPTY, matrix.left.numpy(), right, matrix.loop


def allocate_csr(indptr: Array) -> tuple[Array, Array, Array]:
    return indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)


def to_csr(arrays: tuple[Array, Array, Array], num_columns: int) -> Csr:
    indptr, indices, values = map(torch.from_numpy, arrays)
    return Csr(indptr, indices, values, num_columns)


def get_lookup_table(size: int, fill_value: np.generic) -> Array:
    """At least `size` copies of `fill_value`. The caller must restore the elements that it writes.

    Each thread keeps one table for each dtype, so that a step does not take O(num_nodes) time.
    """
    tables, dtype = vars(_lookup_tables), fill_value.dtype.char
    if len(tables.get(dtype, ())) < max(size, 1):
        tables[dtype] = np.full(max(size, 1), fill_value)
    return tables[dtype]


def clear_lookup_tables() -> None:
    """Free this thread's tables."""
    vars(_lookup_tables).clear()
