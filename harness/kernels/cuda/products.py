"""Dense operations, which use torch's own kernels."""

import torch
from torch import Tensor

from harness.kernels import rounding

_CHUNK_ROWS = 2**20


def empty_like(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(rows, x.shape[1])


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def compute_product(
    x: Tensor, weight: Tensor, start: Tensor | None, rounded: bool = False
) -> Tensor:
    inplace = start is not None and start.ndim == 2
    if rounded:
        out = start if start is not None and inplace else x.new_empty(x.shape[0], weight.shape[1])
        return rounding.compute_product(x, weight, start, out, _CHUNK_ROWS)
    if start is None:
        return x @ weight
    return start.addmm_(x, weight) if inplace else torch.addmm(start, x, weight)


def compute_transposed_product(x: Tensor, y: Tensor, rounded: bool = False) -> Tensor:
    return rounding.compute_transposed_product(x, y, _CHUNK_ROWS) if rounded else x.T @ y


def scatter_gradient(gradient: Tensor, sources: Tensor, rows: int) -> Tensor:
    # An extra first row receives the gradient of the empty rows, whose source is -1.
    total = gradient.new_zeros(rows + 1, gradient.shape[1])
    return total.scatter_add_(0, sources.long() + 1, gradient)[1:]
