"""Sorting and searching, which take several times as long in torch."""

import numpy as np
import torch
from torch import Tensor

from harness.kernels.cpu.arrays import INT64, Array
from harness.kernels.cpu.compilation import compile_kernel


def argsort(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().argsort())


def searchsorted(ascending: Tensor, values: Tensor) -> Tensor:
    out = np.zeros(values.shape[0], np.int64)
    _search(ascending.numpy(), values.numpy(), out)
    return torch.from_numpy(out)


@compile_kernel(f"f8[::1], f8[::1], {INT64}")
def _search(ascending: Array, values: Array, out: Array) -> None:
    # The binary searches advance in lockstep, so that their cache misses overlap.
    remaining = len(ascending) + 1
    while remaining > 1:
        half = remaining // 2
        for i in range(len(values)):
            out[i] += half * (ascending[np.uint64(out[i] + half - 1)] <= values[i])
        remaining -= half
