"""The few hot primitives, behind one interface."""

from harness.kernels.autograd import Aggregation
from harness.kernels.interface import Backend, backend
from harness.kernels.matrix import Csr, Matrix, Rows, Scaled, compute_indptr, get_row_lengths

__all__ = [
    "Aggregation",
    "Backend",
    "Csr",
    "Matrix",
    "Rows",
    "Scaled",
    "backend",
    "compute_indptr",
    "get_row_lengths",
]
