"""Differentiable dense products, in float32 or bfloat16."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from harness.errors import PluginError
from harness.kernels.autograd import Aggregation
from harness.kernels.interface import backend
from harness.kernels.matrix import Csr, Rows

# A multiply-add in an aggregation takes about as long as this many in a dense product.
AGGREGATION_COST = 12
# Below this many input elements, intercepting torch's calls costs more than the kernels save.
_MIN_ROUTED_ELEMENTS = 2**16
_MATMULS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}

_uses_bfloat16 = False


def set_bfloat16(enabled: bool) -> None:
    """Round the operands and results of this process's dense products. Weights stay float32."""
    global _uses_bfloat16
    _uses_bfloat16 = enabled


def affine(x: Rows, weight: Tensor, start: Tensor | None = None) -> Tensor:
    """Return start + x @ weight, where `start` is a bias or a matrix. `x` may be sparse."""
    if isinstance(x, Csr):
        return Aggregation(x)(weight, start)
    if start is not None and start.shape != weight.shape[1:]:
        return affine(x, weight) + start
    return accumulate_product(x, weight, start)


def accumulate_product(x: Tensor, weight: Tensor, start: Tensor | None) -> Tensor:
    """Like `affine`, but the result is written to a `start` that is a matrix."""
    if not (_is_supported(x, weight) and (start is None or start.dtype == torch.float32)):
        return x @ weight if start is None else x @ weight + start
    if x.shape[1] != weight.shape[0]:  # The kernels check no bounds.
        raise PluginError(
            f"cannot multiply a matrix of shape {tuple(x.shape)} "
            f"by weights of shape {tuple(weight.shape)}"
        )
    if torch.is_grad_enabled():
        return _Affine.apply(x, weight, start)
    return backend(x.device).compute_product(x, weight, start, _uses_bfloat16)


def is_full_precision(*matrices: Tensor) -> bool:
    """Return whether products of these matrices run in float32."""
    return _is_supported(*matrices) and not _uses_bfloat16


def route_products(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which torch's matrix products run on `affine`.

    A layer with input `x` then takes the same time on `nn.Linear` as on `harness.Linear`.
    """
    is_faster = x.is_cpu and x.numel() >= _MIN_ROUTED_ELEMENTS
    return _ProductRouter() if is_faster or _uses_bfloat16 else nullcontext()


class _ProductRouter(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs:
            if function is functional.linear and _is_supported(*args[:2]):
                return affine(args[0], args[1].T, *args[2:])
            if function in _MATMULS and _is_supported(*args):
                return affine(*args)
            if function is torch.addmm and len(args) == 3 and _is_supported(*args[1:]):
                return affine(args[1], args[2], args[0])
        return function(*args, **kwargs or {})


def _is_supported(*operands: Any) -> bool:
    return not torch.is_autocast_enabled("cpu") and all(
        isinstance(x, Tensor) and (x.ndim, x.dtype, x.layout) == (2, torch.float32, torch.strided)
        for x in operands
    )


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, start: Tensor | None) -> Tensor:
        # Like torch, save an operand only if the other's gradient needs it.
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.accumulates, ctx.uses_bfloat16 = start is not None and start.ndim == 2, _uses_bfloat16
        if ctx.accumulates:
            ctx.mark_dirty(start)
        return backend(x.device).compute_product(x, weight, start, _uses_bfloat16)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        kernels = backend(gradient.device)
        # The kernels record no graph, which a higher derivative needs.
        creates_graph = torch.is_grad_enabled()
        x_gradient = weight_gradient = start_gradient = None
        if weight is not None:
            x_gradient = (
                gradient @ weight.T
                if creates_graph
                else kernels.compute_product(gradient, weight.T, None, ctx.uses_bfloat16)
            )
        if x is not None:
            weight_gradient = (
                x.T @ gradient
                if creates_graph
                else kernels.compute_transposed_product(x, gradient, ctx.uses_bfloat16)
            )
        if ctx.needs_input_grad[2]:
            start_gradient = gradient if ctx.accumulates else gradient.sum(0)
        return x_gradient, weight_gradient, start_gradient
