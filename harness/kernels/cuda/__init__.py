"""The Triton back end.

An operation whose output size depends on device data synchronises with the device once.
"""

import torch

from harness.kernels.cuda.aggregation import aggregate, aggregate_maximum, multiply_csr
from harness.kernels.cuda.launching import MAX_VECTOR_SIZE
from harness.kernels.cuda.masks import (
    apply_dropout,
    apply_relu_dropout,
    drop_entries,
    mask_gradient,
)
from harness.kernels.cuda.products import (
    compute_product,
    compute_transposed_product,
    empty_like,
    gather_rows,
    scatter_gradient,
)
from harness.kernels.cuda.reindexing import relabel_columns, transpose
from harness.kernels.cuda.selection import (
    argsort,
    draw_uniform,
    draw_walks,
    restrict_columns,
    sample_entries,
    searchsorted,
    take_rows,
)
from harness.kernels.matrix import Csr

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
    "load",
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


def set_threads(count: int) -> None:
    torch.set_num_threads(count)


def release_buffers() -> None:
    """Nothing to do: all work on the device shares torch's allocator."""


def load(device: torch.device) -> None:
    """Launch every variant of every kernel, which compiles it or reads it from Triton's cache."""
    ids = torch.arange(1, device=device)
    matrix = Csr(torch.arange(2, device=device), ids.int(), torch.ones(1, device=device), 1)
    draw_uniform(ids, 0)
    draw_walks(matrix, ids, 1, 0.0, 0)
    relabel_columns(sample_entries(matrix, ids, 1, False, 0), ids)
    transpose(matrix)
    drop_entries(matrix, ids, 0.5, 0)
    for width in (1, MAX_VECTOR_SIZE):
        x = torch.ones(1, width, device=device)
        aggregate(matrix, x)
        aggregate_maximum(matrix, x)
        mask_gradient(*apply_relu_dropout(x, ids, 0.5, 0, False), 1.0, False)
