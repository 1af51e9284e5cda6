"""A normalisation module, ReLU and dropout in one differentiable pass."""

from functools import cache
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from harness.kernels.autograd import apply_relu_dropout
from harness.kernels.interface import NormalisationBackend, backend


def apply_norm_relu_dropout(
    norm: nn.Module, x: Tensor, ids: Tensor, rate: float, key: int, inplace_gradient: bool
) -> Tensor:
    """`apply_relu_dropout` of norm(x)."""
    is_batch_norm = isinstance(norm, nn.BatchNorm1d) and norm.training and len(x) > 1
    # Distributed training replaces a batch norm's `forward`.
    is_standard = (is_batch_norm or isinstance(norm, nn.LayerNorm)) and "forward" not in vars(norm)
    if not (is_standard and x.dtype == torch.float32):
        return apply_relu_dropout(norm(x).contiguous(), ids, rate, key, True, inplace_gradient)
    x = x.contiguous()
    moments = _get_kernels(x.device).compute_moments(x.detach()) if is_batch_norm else None
    if moments:
        _update_running_statistics(norm, *moments, len(x))
    options = moments, norm.eps, (ids, rate, key), inplace_gradient
    return _NormReluDropout.apply(x, norm.weight, norm.bias, *options)


@cache
def _get_kernels(device: torch.device) -> NormalisationBackend:
    return cast(NormalisationBackend, import_module(f"harness.kernels.{device.type}.normalisation"))


def _update_running_statistics(norm: Any, mean: Tensor, variance: Tensor, row_count: int) -> None:
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (row_count / (row_count - 1)), norm.momentum)
    norm.num_batches_tracked += 1


class _NormReluDropout(torch.autograd.Function):
    """With the columns' `moments` of x it is batch norm, and with None layer norm."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        moments: tuple[Tensor, Tensor] | None,
        eps: float,
        mask: tuple[Tensor, float, int],
        inplace_gradient: bool,
    ) -> Tensor:
        means, ctx.inverse_std = torch.zeros_like(weight), torch.ones_like(weight)
        if moments:
            means, ctx.inverse_std = moments[0], (moments[1] + eps).rsqrt()
        scales, row_statistics = weight * ctx.inverse_std, x.new_empty(0 if moments else len(x), 2)
        output, signs = _get_kernels(x.device).normalise(
            x, means, scales, bias, eps, row_statistics, *mask
        )
        ctx.save_for_backward(x, means, scales, row_statistics, signs)
        ctx.dropout_scale, ctx.is_batch_norm = 1 / (1 - mask[1]), bool(moments)
        ctx.inplace_gradient = inplace_gradient
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, means, scales, row_statistics, signs = ctx.saved_tensors
        kernels = _get_kernels(x.device)
        if not (ctx.inplace_gradient and gradient.is_contiguous()):
            gradient = backend(x.device).empty_like(x, len(x)).copy_(gradient)
        arguments = x, means, scales, row_statistics, signs, ctx.dropout_scale
        bias_gradient, centred_sum = kernels.backpropagate(*arguments, gradient).sum(0)
        weight_gradient = centred_sum * ctx.inverse_std
        if ctx.is_batch_norm:
            slopes, offsets = weight_gradient * ctx.inverse_std / len(x), bias_gradient / len(x)
            kernels.subtract_projections(x, means, scales, slopes, offsets, gradient)
        return gradient, weight_gradient, bias_gradient, None, None, None, None
