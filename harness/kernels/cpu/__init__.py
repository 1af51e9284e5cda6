"""The Numba back end.

Each kernel has one explicit signature, so importing this package compiles it, and no compilation is
timed as part of a run. Indices are often cast to unsigned types, for which Numba omits its check
for a negative index.
"""

import numba
import torch

from harness.kernels.cpu import grouping
from harness.kernels.cpu.aggregation import aggregate, multiply_csr
from harness.kernels.cpu.buffers import empty_like, release_buffers
from harness.kernels.cpu.compilation import compile_pending
from harness.kernels.cpu.gathering import gather_rows
from harness.kernels.cpu.masks import apply_dropout, apply_relu_dropout, drop_entries, mask_gradient
from harness.kernels.cpu.maxima import aggregate_maximum, scatter_gradient
from harness.kernels.cpu.ordering import argsort, searchsorted
from harness.kernels.cpu.products import compute_product, compute_transposed_product
from harness.kernels.cpu.reindexing import relabel_columns, transpose
from harness.kernels.cpu.restriction import restrict_columns
from harness.kernels.cpu.selection import draw_uniform, draw_walks, sample_entries, take_rows

__all__ = [
    "aggregate",
    "aggregate_maximum",
    "apply_dropout",
    "apply_relu_dropout",
    "argsort",
    "compute_product",
    "compute_transposed_product",
    "draw_uniform",
    "draw_walks",
    "drop_entries",
    "empty_like",
    "gather_rows",
    "grouping",
    "mask_gradient",
    "multiply_csr",
    "relabel_columns",
    "release_buffers",
    "restrict_columns",
    "sample_entries",
    "scatter_gradient",
    "searchsorted",
    "set_threads",
    "take_rows",
    "transpose",
]

compile_pending()


def set_threads(count: int) -> None:
    # Numba first: starting its pool resets torch's count.
    numba.set_num_threads(count)
    torch.set_num_threads(count)
