"""Dropout keyed by node and column, fused with ReLU. The gradient needs one bit per element."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numba.extending import register_jitable
from torch import Tensor

from harness.kernels.cpu.arrays import CSR, DENSE, INT64, Array, to_array, to_csr, unpack_csr
from harness.kernels.cpu.buffers import allocate
from harness.kernels.cpu.compilation import compile_kernel, compile_parallel_kernel
from harness.kernels.cpu.vectors import get_nonzero_mask, load, scale_masked, store, zeros
from harness.kernels.matrix import Csr

# The work of hashing one element, relative to reading it.
_HASH_WORK = 4
_NO_SIGNS = np.empty((0, 0), np.int64)


def apply_dropout(x: Tensor, ids: Tensor, rate: float, key: int) -> Tensor:
    out, work = allocate(*x.shape), _HASH_WORK * x.numel()
    _apply_dropout(work, to_array(x), ids.numpy(), rate, key, -np.inf, out.numpy(), _NO_SIGNS)
    return out


def apply_relu_dropout(
    x: Tensor, ids: Tensor, rate: float, key: int, inplace: bool
) -> tuple[Tensor, Tensor]:
    out, work = x if inplace else allocate(*x.shape), _HASH_WORK * x.numel()
    signs = np.empty((x.shape[0], -(-x.shape[1] // 64)), np.int64)
    _apply_dropout(work, to_array(x), ids.numpy(), rate, key, 0.0, to_array(out), signs)
    return out, torch.from_numpy(signs)


def drop_entries(matrix: Csr, ids: Tensor, rate: float, key: int) -> Csr:
    arrays = unpack_csr(matrix)
    indptr, indices, values = map(np.empty_like, arrays)
    kept_count = _drop_entries(*arrays, ids.numpy(), rate, key, indptr, indices, values)
    return to_csr((indptr, indices[:kept_count], values[:kept_count]), matrix.num_columns)


def mask_gradient(gradient: Tensor, signs: Tensor, scale: float, inplace: bool) -> Tensor:
    out = gradient if inplace else allocate(*gradient.shape)
    _apply_mask(gradient.numel(), to_array(gradient), signs.numpy(), scale, to_array(out))
    return out


@register_jitable
def _hash(state: Any, counter: Any) -> Any:
    """MurmurHash3's finaliser. In 32 bits it vectorises, which SplitMix64 does poorly."""
    z = np.uint32(np.uint32(state) + np.uint32(counter) * np.uint32(0x9E3779B9))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(z ^ (z >> np.uint32(16)))


@register_jitable
def _hash_node(key: int, node: int) -> Any:
    return np.uint32(_hash(key, node) ^ np.uint32(key >> 32))


@register_jitable(forceinline=True)
def drop_row(
    row: Array, node: int, rate: float, key: int, floor: Any, signs: Array, index: Any
) -> None:
    """`_apply_dropout` on one row in place, whose mask is signs[index]."""
    state = _hash_node(key, node)
    threshold, scale = np.uint32(rate * 2.0**32), np.float32(1 / (1 - rate))
    for j in range(len(row)):
        value = row[j]
        dropped = (_hash(state, j) < threshold) | (value < floor)
        row[j] = np.float32(0) if dropped else value * scale
    for word in range(signs.shape[1]):
        address = np.int64(row.ctypes.data) + 4 * 64 * word
        signs[index, word] = get_nonzero_mask(load(zeros(64), address, len(row) - 64 * word))


@register_jitable(forceinline=True)
def mask_row(source: Array, signs: Array, scale: float, target: Array) -> None:
    """target = source * scale where the bits of `signs` are set, and zero elsewhere."""
    for word in range(len(signs)):
        offset, count = 4 * 64 * word, len(source) - 64 * word
        values = load(zeros(64), np.int64(source.ctypes.data) + offset, count)
        store(
            scale_masked(values, scale, signs[word]), np.int64(target.ctypes.data) + offset, count
        )


@compile_parallel_kernel(f"{DENSE}, {INT64}, f8, i8, f4, {DENSE}, i8[:, ::1]")
def _apply_dropout(
    x: Array, ids: Array, rate: float, key: int, floor: float, out: Array, signs: Array
) -> None:
    """Also zeroes the values below `floor`. Marks the non-zeros in `signs`, if not empty."""
    for i in prange(x.shape[0]):
        source, target = x[i], out[i]
        # Copy first: a loop from `source` to `target` is not vectorised when they are one array.
        if x.ctypes.data != out.ctypes.data:
            for j in range(x.shape[1]):
                target[j] = source[j]
        drop_row(target, ids[i], rate, key, floor, signs, np.int64(i))


@compile_kernel(f"{CSR}, {INT64}, f8, i8, {CSR}")
def _drop_entries(
    indptr: Array,
    indices: Array,
    values: Array,
    ids: Array,
    rate: float,
    key: int,
    out_indptr: Array,
    out_indices: Array,
    out_values: Array,
) -> int:
    threshold, scale = np.uint32(rate * 2.0**32), np.float32(1 / (1 - rate))
    kept_count = np.uint64(0)
    out_indptr[0] = 0
    for i in range(len(ids)):
        state = _hash_node(key, ids[i])
        for e in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            # Always write, and advance only when kept: a branch would be unpredictable.
            column = out_indices[kept_count] = indices[e]
            out_values[kept_count] = values[e] * scale
            kept_count += np.uint64(_hash(state, column) >= threshold)
        out_indptr[i + 1] = kept_count
    return int(kept_count)


@compile_parallel_kernel(f"{DENSE}, i8[:, ::1], f4, {DENSE}")
def _apply_mask(gradient: Array, signs: Array, scale: float, out: Array) -> None:
    for i in prange(len(out)):
        mask_row(gradient[i], signs[i], scale, out[i])
