"""Batch normalisation with the statistics of all ranks. torch's own needs GPUs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.distributed.group import RankGroup


class SynchronisedBatchNorms:
    """Takes over a model's batch norms. If it has any, every rank must run every step.

    A rank's nodes are one region of the graph, so its own statistics would be biased.
    """

    def __init__(self, model: nn.Module, group: RankGroup) -> None:
        self.norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
        self._group = group
        # False while this rank runs a step only to take part in the sums.
        self.counts_rows = True
        for norm in self.norms:
            norm.forward = partial(self._forward, norm)  # type: ignore[method-assign]

    def _forward(self, norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
        if not norm.training:
            return type(norm).forward(norm, x)
        return _normalise(norm, x, self._group, float(self.counts_rows))


def _normalise(norm: nn.BatchNorm1d, x: Tensor, group: RankGroup, weight: float) -> Tensor:
    sums = _SumOverRanks.apply(weight * torch.cat([x.sum(0), x.new_full([1], len(x))]), group)
    row_count = sums[-1].detach().clamp(min=1)
    mean = sums[:-1] / row_count
    centred = x - mean
    variance = _SumOverRanks.apply(weight * centred.square().sum(0), group) / row_count
    if norm.running_mean is not None and norm.running_var is not None:
        momentum, correction = norm.momentum or 0.1, row_count / (row_count - 1).clamp(min=1)
        norm.running_mean.lerp_(mean.detach(), momentum)
        norm.running_var.lerp_(variance.detach() * correction, momentum)
    output = centred * (variance + norm.eps).rsqrt()
    return output * norm.weight + norm.bias if norm.affine else output


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: RankGroup) -> Tensor:
        context.group = group
        return group.sum_in_place(x.clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.sum_in_place(gradient.clone()), None
