"""The differentiable kernels, written once over any back end."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.errors import PluginError
from harness.kernels.interface import backend
from harness.kernels.matrix import Csr


class Aggregation:
    """x -> matrix @ x + bias. It caches the transposed matrix for repeated backward passes."""

    def __init__(self, matrix: Csr) -> None:
        self.matrix = matrix

    @cached_property
    def transposed(self) -> "Aggregation":
        return Aggregation(backend(self.matrix.device).transpose(self.matrix))

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        _check_row_count(x, self.matrix.num_columns)
        if bias is not None and (bias.shape != x.shape[1:] or bias.dtype != x.dtype):
            return self(x) + bias
        if x.ndim != 2 or x.dtype != torch.float32:
            output = _restore_layout(self(_flatten_rows(x)), x)
            return output if bias is None else output + bias
        if torch.is_grad_enabled() and (x.requires_grad or bias is not None):
            return _Aggregate.apply(x, self, bias)
        return backend(x.device).aggregate(self.matrix, x, bias)


class Pattern:
    """A matrix whose transpose the backward passes of one call share."""

    def __init__(self, matrix: Csr) -> None:
        self.matrix = matrix

    @cached_property
    def transposed(self) -> tuple[Csr, Tensor]:
        """The transposed pattern, and the index in `matrix` of each of its entries."""
        matrix = self.matrix
        entry_ids = torch.arange(matrix.num_entries, dtype=torch.int32, device=matrix.device)
        # Transposing only copies the values, so their bits can carry integers.
        numbered = matrix.with_values(entry_ids.view(torch.float32))
        transposed = backend(matrix.device).transpose(numbered)
        return transposed, transposed.values.view(torch.int32)


def aggregate_maximum(matrix: Csr, x: Tensor) -> Tensor:
    _check_row_count(x, matrix.num_columns)
    return _restore_layout(_Maximum.apply(_flatten_rows(x), matrix), x)


def split_leading_rows(x: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Return x and x[:row_count]. The backward pass overwrites the first result's gradient.

    The backward pass of a plain slice would allocate a second gradient of x's size.
    """
    return _SplitLeadingRows.apply(x, row_count) if x.requires_grad else (x, x[:row_count])


def apply_dropout(x: Tensor, ids: Tensor, rate: float, key: int) -> Tensor:
    """Inverted dropout, whose mask is a function of `key`, each row's id and the column."""
    _check_row_count(x, len(ids))
    return _restore_layout(_Dropout.apply(_flatten_rows(x), ids, rate, key), x)


def apply_relu_dropout(
    x: Tensor, ids: Tensor, rate: float, key: int, inplace: bool, inplace_gradient: bool
) -> Tensor:
    """ReLU and then `apply_dropout`, in one pass.

    With `inplace`, the result is written to `x`. With `inplace_gradient`, the backward pass
    overwrites the result's gradient, and the caller must not modify the result.
    """
    return _ReluDropout.apply(x, ids, rate, key, inplace, inplace_gradient)


def _check_row_count(x: Tensor, expected: int) -> None:
    # Plugins' layers reach the kernels through here, and the kernels check no bounds.
    if x.shape[:1] != (expected,):
        raise PluginError(f"expected a tensor with {expected} rows, got shape {tuple(x.shape)}")


def _flatten_rows(x: Tensor) -> Tensor:
    """The kernels take float32 matrices only."""
    return (x if x.ndim == 2 else x.reshape(len(x), x.shape[1:].numel())).float()


def _restore_layout(output: Tensor, x: Tensor) -> Tensor:
    output = output if x.ndim == 2 else output.view(len(output), *x.shape[1:])
    return output.to(x.dtype) if x.is_floating_point() else output


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, aggregation: Aggregation, bias: Tensor | None) -> Tensor:
        ctx.aggregation = aggregation
        return backend(x.device).aggregate(aggregation.matrix, x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_gradient = ctx.aggregation.transposed(gradient) if ctx.needs_input_grad[0] else None
        return x_gradient, None, gradient.sum(0) if ctx.needs_input_grad[2] else None


class _SplitLeadingRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
        leading = x.detach()[:row_count]
        # A view that is saved for the backward pass would keep all of x allocated.
        return x.detach(), leading.clone() if 2 * row_count < x.shape[0] else leading

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, leading_gradient: Tensor) -> tuple[Tensor, None]:
        gradient[: len(leading_gradient)].add_(leading_gradient)
        return gradient, None


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Csr) -> Tensor:
        maxima, ctx.argmax = backend(x.device).aggregate_maximum(matrix, x)
        ctx.num_sources = x.shape[0]
        return maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return backend(gradient.device).scatter_gradient(
            gradient, ctx.argmax, ctx.num_sources
        ), None


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, rate: float, key: int) -> Tensor:
        ctx.mask = ids, rate, key
        return backend(x.device).apply_dropout(x, *ctx.mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.apply(gradient, *ctx.mask), None, None, None


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        ids: Tensor,
        rate: float,
        key: int,
        inplace: bool,
        inplace_gradient: bool,
    ) -> Tensor:
        output, mask = backend(x.device).apply_relu_dropout(x, ids, rate, key, inplace)
        if inplace:
            ctx.mark_dirty(x)
        # The CUDA back end uses the output as its mask, and a plugin may modify the output.
        ctx.save_for_backward(mask.clone() if mask is output and not inplace_gradient else mask)
        ctx.scale, ctx.inplace_gradient = 1 / (1 - rate), inplace_gradient
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inplace = ctx.inplace_gradient and gradient.is_contiguous()
        masked = backend(gradient.device).mask_gradient(
            gradient, ctx.saved_tensors[0], ctx.scale, inplace
        )
        return masked, None, None, None, None, None
