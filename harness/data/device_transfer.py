"""Moving tensors from the device that holds the data to the device that holds the model."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from harness.kernels import Csr

# The host may run this many steps ahead of the device, which bounds the buffers in flight.
_MAX_STEPS_AHEAD = 2


class Transfer:
    """The data and the model are on one device, so nothing is copied."""

    def send[T: (Tensor, Csr)](self, x: T) -> T:
        """Return `x` on the model's device."""
        return x

    def receive(self, x: Tensor) -> tuple[Tensor, Any]:
        """Return `x` on the data's device, and the event to wait for before reading it, if any."""
        return x, None

    def begin_step(self) -> None:
        """Called once per training step, before its transfers."""


class HostTransfer(Transfer):
    """Asynchronous copies between host memory and a GPU, through pinned buffers."""

    def __init__(self, device: torch.device) -> None:
        self.device, runtime = device, torch.get_device_module(device)
        self._compute_stream, self._copy_stream = runtime.current_stream(), runtime.Stream()
        self._step_events: deque[Any] = deque()

    def send(self, x: Any) -> Any:
        if isinstance(x, Csr):
            indptr, indices, values = map(self.send, (x.indptr, x.indices, x.values))
            return Csr(indptr, indices, values, x.num_columns)
        return self.send_pinned(allocate_pinned(x.shape, x.dtype).copy_(x))

    def send_rows(self, x: Tensor, ids: Tensor) -> Tensor:
        """Return x[ids] on the device, gathered directly into the pinned buffer."""
        buffer = allocate_pinned((len(ids), x.shape[1]), x.dtype)
        return self.send_pinned(torch.index_select(x, 0, ids, out=buffer))

    def send_pinned(self, buffer: Tensor) -> Tensor:
        with self._copy_stream:
            copy = buffer.to(self.device, non_blocking=True)
        self._compute_stream.wait_stream(self._copy_stream)
        copy.record_stream(self._compute_stream)  # Otherwise the next copy could reuse its memory.
        return copy

    def receive(self, x: Tensor) -> tuple[Tensor, Any]:
        buffer = allocate_pinned(x.shape, x.dtype).copy_(x, non_blocking=True)
        return buffer, self._compute_stream.record_event()

    def begin_step(self) -> None:
        self._step_events.append(self._compute_stream.record_event())
        if len(self._step_events) > _MAX_STEPS_AHEAD:
            self._step_events.popleft().synchronize()


def create_transfer(data_device: torch.device, model_device: torch.device) -> Transfer:
    return Transfer() if data_device.type == model_device.type else HostTransfer(model_device)


def allocate_pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a page-locked buffer. torch reuses it once its copies have finished."""
    return torch.empty(shape, dtype=dtype, pin_memory=True)
