"""Dense products in bfloat16, of float32 matrices, `chunk_rows` rows at a time."""

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN compiles anew for every number of rows, so they are padded to a multiple of this.
_ROW_MULTIPLE = 256


def compute_product(
    x: Tensor, weight: Tensor, start: Tensor | None, out: Tensor, chunk_rows: int
) -> Tensor:
    """out = start + x @ weight, where a `start` that is a matrix is `out` itself."""
    weight = weight.bfloat16()
    for left, out_chunk in zip(x.split(chunk_rows), out.detach().split(chunk_rows), strict=True):
        rounded = (_round_and_pad(left) @ weight)[: left.shape[0]]
        if start is out:
            out_chunk.add_(rounded)
        elif start is None:
            out_chunk.copy_(rounded)
        else:
            torch.add(start, rounded, out=out_chunk)
    return out


def compute_transposed_product(x: Tensor, y: Tensor, chunk_rows: int) -> Tensor:
    total = x.new_zeros(x.shape[1], y.shape[1])
    for left, right in zip(x.split(chunk_rows), y.split(chunk_rows), strict=True):
        total += _round_and_pad(left).T @ _round_and_pad(right)
    return total


def _round_and_pad(x: Tensor) -> Tensor:
    padding = -x.shape[0] % _ROW_MULTIPLE
    return functional.pad(x.bfloat16(), (0, 0, 0, padding)) if padding else x.bfloat16()
