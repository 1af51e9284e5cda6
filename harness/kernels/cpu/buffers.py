"""A pool of large output buffers: a page fault takes longer than a kernel takes to fill the page.

A buffer returns to the pool only when its tensor's storage is freed, which is after the last view
or NumPy array of it. As on any tensor from NumPy, a `resize_` that needs more memory raises.
"""

import math
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

# malloc reuses smaller blocks by itself.
_MIN_POOLED_BYTES = 2**22
# Batches differ a little in size: a new buffer is this much larger than the request, and a free
# one may be at most this much larger.
_HEADROOM, _MAX_OVERSIZE = 1.06, 1.5
# The limit on all buffers, used and free, relative to the peak of those in use.
_MAX_POOL_RATIO = 1.25
_ALIGNMENT = 64

_lock = threading.RLock()  # a finalizer may run on a thread that holds it
_free_buffers: list[np.ndarray] = []
_used_bytes = _peak_bytes = 0


def allocate(*shape: int) -> Tensor:
    """An uninitialised float32 tensor."""
    global _used_bytes, _peak_bytes
    size = 4 * math.prod(shape)
    if size < _MIN_POOLED_BYTES:
        return torch.empty(shape, dtype=torch.float32)
    with _lock:
        buffer = _acquire_buffer(size)
        _used_bytes += len(buffer)
        _peak_bytes = max(_peak_bytes, _used_bytes)
    # The memoryview makes `array` the base of its views. They would otherwise refer to `buffer`.
    array = np.frombuffer(buffer.data, np.float32, size // 4)
    weakref.finalize(array, _recycle_buffer, buffer)
    return torch.from_numpy(array.reshape(shape))


def empty_like(x: Tensor, rows: int) -> Tensor:
    shape = rows, x.shape[1]
    return allocate(*shape) if x.dtype == torch.float32 else x.new_empty(shape)


def release_buffers() -> None:
    global _peak_bytes
    with _lock:
        _free_buffers.clear()
        _peak_bytes = _used_bytes


def _acquire_buffer(size: int) -> np.ndarray:
    _free_buffers.sort(key=len)
    for index, buffer in enumerate(_free_buffers):
        if size <= len(buffer) <= _MAX_OVERSIZE * size:
            return _free_buffers.pop(index)
    size = math.ceil(_HEADROOM * size)
    max_free_bytes = _MAX_POOL_RATIO * max(_peak_bytes, _used_bytes + size) - _used_bytes - size
    while sum(map(len, _free_buffers)) > max_free_bytes:
        _free_buffers.pop(0)
    unaligned = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
    return unaligned[-unaligned.ctypes.data % _ALIGNMENT :][:size]


def _recycle_buffer(buffer: np.ndarray) -> None:
    global _used_bytes
    with _lock:
        _used_bytes -= len(buffer)
        _free_buffers.append(buffer)
