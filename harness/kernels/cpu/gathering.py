"""Copying rows out of a large matrix."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from harness.kernels.cpu.arrays import DENSE, INT64, Array, to_array
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_parallel_kernel
from harness.kernels.cpu.vectors import prefetch_range

# The rows of a larger matrix are prefetched this many reads early, which halves the time.
MAX_CACHED_BYTES = 2**22
PREFETCH_DISTANCE = 24


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    out = allocate(rows.shape[0], x.shape[1])
    if x.nbytes <= MAX_CACHED_BYTES:
        return torch.index_select(x.detach(), 0, rows, out=out)
    copy_rows(out.numel(), to_array(x), rows.numpy(), 0, out.numpy())
    return out


def get_prefetch_distance(x: Array) -> int:
    """For a sum over rows of x. Narrow rows take less time each, so they need a longer distance."""
    if x.nbytes <= MAX_CACHED_BYTES:
        return 0
    return PREFETCH_DISTANCE if x[0].size > 128 else 2 * PREFETCH_DISTANCE


@compile_parallel_kernel(f"{DENSE}, {INT64}, i8, {DENSE}")
def copy_rows(x: Array, rows: Array, first_column: int, out: Array) -> None:
    width, x_address = out.shape[1], np.int64(x.ctypes.data) + 4 * first_column
    for i in prange(len(rows)):
        upcoming = rows[np.minimum(np.int64(i) + PREFETCH_DISTANCE, len(rows) - 1)]
        prefetch_range(x_address + 4 * x.shape[1] * upcoming, 4 * width)
        prefetch_range(np.int64(out.ctypes.data) + 4 * width * (np.int64(i) + 4), 4 * width)
        source, target = x[rows[i]][first_column:], out[i]
        for j in range(width):
            target[j] = source[j]
