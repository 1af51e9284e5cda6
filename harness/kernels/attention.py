"""Differentiable aggregation with learned edge weights. No array is edges x width in size.

The kernels compute in float32. Other floating-point inputs are converted, and so is the result.
"""

from functools import cache
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.errors import PluginError
from harness.kernels.autograd import Pattern
from harness.kernels.dense import AGGREGATION_COST, affine, is_full_precision
from harness.kernels.interface import AttentionBackend, backend
from harness.kernels.matrix import Csr, Rows

# Entry ids are int32.
_MAX_ENTRIES = 2**31 - 1
_MASK_WIDTH = 256
# Aggregating before the product is for the CPU: a GPU's products are too fast to gain from it.
_SHARED_HEADS, _MIN_SHARED_WIDTH = "harness.kernels.cpu.shared_heads", 16
# Aggregating first takes more calls, which a smaller saving does not repay.
_MIN_SAVED_MULTIPLY_ADDS = 2**25


def attend(
    matrix: Csr,
    values: Tensor,
    src_scores: Tensor,
    dst_scores: Tensor,
    negative_slope: float = 0.2,
    dropout_rate: float = 0.0,
    key: int = 0,
) -> Tensor:
    """out[v, h] = the sum over the entries (v, u) of a[v, u, h] * values[u, h], as in GAT.

    `a` is the softmax, over the row's entries, of leaky_relu(src_scores[u, h] + dst_scores[v, h]).
    `matrix.values` is ignored, and an empty row gives zeros. The dropout mask of `a` is a function
    of `key`, the entry's index and the head.
    """
    _check_tensor(matrix, "values", values, (matrix.num_columns, "heads", "width"))
    pattern = Pattern(matrix)
    options = negative_slope, dropout_rate, key
    weights = _compute_weights(pattern, values.shape[1], src_scores, dst_scores, *options)
    return _HeadAggregation.apply(weights, values.float(), pattern).to(values.dtype)


def attend_projected(
    matrix: Csr,
    x: Rows,
    weight: Tensor,
    bias: Tensor | None,
    src_scores: Tensor,
    dst_scores: Tensor,
    negative_slope: float = 0.2,
    dropout_rate: float = 0.0,
    key: int = 0,
) -> Tensor:
    """`attend` with values[:, h] = x @ weight[:, h], in the cheaper order, plus bias[h]."""
    if isinstance(x, Tensor):
        _check_tensor(matrix, "x", x, (matrix.num_columns, "width"))
    _check_tensor(matrix, "weight", weight, (x.shape[1], "heads", "width"))
    if bias is not None:
        _check_tensor(matrix, "bias", bias, tuple(weight.shape[1:]))
    # On the first call, whatever its size, so that a run's warm-up compiles it.
    shared_heads = import_module(_SHARED_HEADS) if matrix.device.type == "cpu" else None
    arguments = src_scores, dst_scores, negative_slope, dropout_rate, key
    if isinstance(x, Csr) or not shared_heads or not _should_aggregate_first(matrix, x, weight):
        values = affine(x, weight.flatten(1)).unflatten(1, weight.shape[1:])
        output = attend(matrix, values, *arguments)
        return output if bias is None else output + bias
    pattern = Pattern(matrix)
    weights = _compute_weights(pattern, weight.shape[1], *arguments)
    return shared_heads.ProjectedAggregation.apply(
        weights, x.contiguous(), weight, None if bias is None else bias.float(), pattern
    )


def aggregate_weighted(matrix: Csr, edge_weights: Tensor, x: Tensor) -> Tensor:
    """matrix @ x, with `edge_weights` in place of `matrix.values`."""
    _check_tensor(matrix, "edge_weights", edge_weights, (matrix.num_entries,))
    _check_tensor(matrix, "x", x, (matrix.num_columns, "width"))
    return _WeightedAggregation.apply(edge_weights.float(), x.float(), Pattern(matrix)).to(x.dtype)


def load_attention(device: torch.device) -> None:
    """Compiles the kernels of both functions and of their gradients, or loads them from disk."""
    indptr = torch.arange(2, device=device)
    matrix = Csr(indptr, indptr[:1].int(), torch.ones(1, device=device), 1)
    with torch.inference_mode(False), torch.enable_grad():
        for width in (1, 4):  # Triton has a second binary for multiples of four
            x = torch.ones(1, 1, width, device=device, requires_grad=True)
            attend(matrix, x, x.sum(2), x.sum(2)).sum().backward()


@cache
def _get_kernels(device: torch.device) -> AttentionBackend:
    return cast(AttentionBackend, import_module(f"harness.kernels.{device.type}.attention"))


def _check_tensor(matrix: Csr, name: str, x: Tensor, shape: tuple[int | str, ...]) -> None:
    """The kernels check no bounds. A string in `shape` names a dimension of any size."""
    if x.ndim != len(shape) or any(
        isinstance(expected, int) and size != expected
        for size, expected in zip(x.shape, shape, strict=True)
    ):
        expected_shape = ", ".join(map(str, shape))
        raise PluginError(f"{name} must have the shape [{expected_shape}], got {list(x.shape)}")
    if not x.is_floating_point():
        raise PluginError(f"{name} must have a floating-point dtype, got {x.dtype}")
    if x.device != matrix.device:
        raise PluginError(f"{name} must be on the matrix's device {matrix.device}, got {x.device}")
    if matrix.num_entries > _MAX_ENTRIES:
        raise PluginError(
            f"at most {_MAX_ENTRIES} edges can have weights, got {matrix.num_entries}"
        )


def _should_aggregate_first(matrix: Csr, x: Tensor, weight: Tensor) -> bool:
    """Aggregating first multiplies fewer rows, but each head then aggregates the whole of x."""
    (num_dst, num_src), (in_width, head_count, head_width) = matrix.shape, weight.shape
    saved = (num_src - num_dst) * in_width * head_width
    added = AGGREGATION_COST * matrix.num_entries * (in_width - head_width)
    is_supported = is_full_precision(x, weight.flatten(1)) and in_width >= _MIN_SHARED_WIDTH
    return is_supported and saved > max(added, _MIN_SAVED_MULTIPLY_ADDS / max(head_count, 1))


def _compute_weights(
    pattern: Pattern,
    head_count: int,
    src_scores: Tensor,
    dst_scores: Tensor,
    slope: float,
    rate: float,
    key: int,
) -> Tensor:
    """The attention coefficients after dropout, of shape [entries, heads]."""
    matrix = pattern.matrix
    _check_tensor(matrix, "src_scores", src_scores, (matrix.num_columns, head_count))
    _check_tensor(matrix, "dst_scores", dst_scores, (matrix.shape[0], head_count))
    if not 0 <= rate < 1:
        raise PluginError(f"dropout_rate must be at least 0 and less than 1, got {rate}")
    scores = src_scores.float().contiguous(), dst_scores.float().contiguous()
    return _EdgeSoftmax.apply(*scores, pattern, float(slope), float(rate), key)


def _make_dropout_mask(weights: Tensor, rate: float, key: int) -> Tensor:
    """0 or 1 / (1 - rate) for each weight. The dropout kernel is fast only on long rows."""
    row_ids = torch.arange(-(-weights.numel() // _MASK_WIDTH), device=weights.device)
    ones = weights.new_ones(len(row_ids), _MASK_WIDTH)
    mask = backend(weights.device).apply_dropout(ones, row_ids, rate, key)
    return mask.view(-1)[: weights.numel()].view(weights.shape)


class _EdgeSoftmax(torch.autograd.Function):
    """Its backward pass overwrites the gradient, which the aggregations allocate for it."""

    @staticmethod
    def forward(
        ctx: Any,
        src_scores: Tensor,
        dst_scores: Tensor,
        pattern: Pattern,
        slope: float,
        rate: float,
        key: int,
    ) -> Tensor:
        kernels = _get_kernels(src_scores.device)
        probabilities = kernels.compute_softmax(pattern.matrix, src_scores, dst_scores, slope)
        ctx.save_for_backward(src_scores, dst_scores, probabilities)
        ctx.pattern, ctx.slope, ctx.rate, ctx.key = pattern, slope, rate, key
        if rate:
            return _make_dropout_mask(probabilities, rate, key).mul_(probabilities)
        return probabilities

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (src_scores, dst_scores, probabilities), matrix = ctx.saved_tensors, ctx.pattern.matrix
        if ctx.rate:
            gradient.mul_(_make_dropout_mask(probabilities, ctx.rate, ctx.key))
        dst_gradient = _get_kernels(matrix.device).backpropagate_softmax(
            matrix, src_scores, dst_scores, ctx.slope, probabilities, gradient
        )
        # Each source sums the gradients of its entries.
        (transposed, entry_ids), nnz = ctx.pattern.transposed, matrix.num_entries
        incidence = Csr(transposed.indptr, entry_ids, gradient.new_ones(nnz), nnz)
        src_gradient = backend(matrix.device).aggregate(incidence, gradient)
        return src_gradient, dst_gradient, None, None, None, None


class _HeadAggregation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(weights, values)
        ctx.pattern = pattern
        return _get_kernels(values.device).aggregate_heads(pattern.matrix, weights, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weights, values), (transposed, entry_ids) = ctx.saved_tensors, ctx.pattern.transposed
        values_gradient, weights_gradient = _get_kernels(gradient.device).backpropagate_heads(
            transposed, entry_ids, weights, values, gradient
        )
        return weights_gradient, values_gradient, None


class _WeightedAggregation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edge_weights: Tensor, x: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(edge_weights, x)
        ctx.pattern = pattern
        weighted = pattern.matrix.with_values(edge_weights.detach().contiguous())
        return backend(x.device).aggregate(weighted, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        one_head = (tensor.unsqueeze(1) for tensor in (*ctx.saved_tensors, gradient))
        kernels = _get_kernels(gradient.device)
        x_gradient, dots = kernels.backpropagate_heads(*ctx.pattern.transposed, *one_head)
        return dots.squeeze(1), x_gradient.squeeze(1), None
