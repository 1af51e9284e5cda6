"""Matrices with one row per node: the features, history, and each layer of exact inference."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.device_transfer import HostTransfer, Transfer
from harness.data.disk import allocate_on_disk, is_disk_enabled, should_use_disk
from harness.data.graph import locate_ids
from harness.data.lazy_matrix import LazyMatrix
from harness.data.limits import check_allocation
from harness.kernels import Csr, Rows, backend

_active_counter: ContextVar["ReadCounter | None"] = ContextVar("active_counter", default=None)


class ReadCounter:
    """Within `with` blocks, it sums the bytes of the rows that are read from stores on disk."""

    def __init__(self) -> None:
        self.num_bytes, self.is_enabled = 0, is_disk_enabled()

    def get_mib_per_step(self, num_steps: int) -> float | None:
        """Return None if nothing was counted, as under any placement but the disk."""
        return self.num_bytes / num_steps / 2**20 if self.is_enabled else None

    def __enter__(self) -> None:
        _active_counter.set(self if self.is_enabled else None)

    def __exit__(self, *exception: object) -> None:
        _active_counter.set(None)


def allocate_matrix(num_rows: int, width: int, device: torch.device) -> Tensor:
    """Return an uninitialised matrix with a row per node, where the run's placement keeps those."""
    if device.type == "cpu":
        if is_disk_enabled():
            return torch.from_numpy(allocate_on_disk((num_rows, width), np.float32))
        check_allocation(4 * num_rows * width)
    return backend(device).empty_like(torch.empty(0, width, device=device), num_rows)


class FeatureStore:
    """Reads, writes and aggregates the rows of a matrix on the data's device.

    Ids and weights are given on the data's device. Rows are given and returned on the model's.
    """

    def __init__(self, matrix: Rows | LazyMatrix, transfer: Transfer) -> None:
        self._matrix, self.transfer = matrix, transfer
        self.num_rows: int = matrix.shape[0]
        self.width: int = matrix.shape[1]
        self.is_sparse = isinstance(matrix, Csr)
        # A write whose copy to the host may still be in flight.
        self._pending_write: tuple[Tensor | slice, Tensor, Any] | None = None

    @classmethod
    def allocate(
        cls, num_rows: int, width: int, device: torch.device, transfer: Transfer
    ) -> "FeatureStore":
        """Return an uninitialised store on `device`, or under the disk placement in a file."""
        return cls(allocate_matrix(num_rows, width, device), transfer)

    @property
    def matrix(self) -> Rows | LazyMatrix:
        self._finish_write()
        return self._matrix

    def read(self, ids: Tensor) -> Rows:
        """Return a copy of the rows `ids`."""
        matrix = self.matrix
        if isinstance(matrix, Csr):
            return self.transfer.send(backend(ids.device).take_rows(matrix, ids))
        self._count_read(ids)
        if isinstance(matrix, LazyMatrix):
            return self.transfer.send(matrix.read(ids))
        if isinstance(self.transfer, HostTransfer):
            return self.transfer.send_rows(matrix, ids)
        if should_use_disk(4 * ids.shape[0] * self.width):  # As for a full batch.
            out = allocate_matrix(len(ids), self.width, ids.device)
            return torch.index_select(matrix, 0, ids, out=out)
        return backend(ids.device).gather_rows(matrix, ids)

    def select_rows(self, ids: Tensor) -> "FeatureStore":
        """Return a store of copies of the rows `ids`, which it reads on the data's device."""
        matrix = self.matrix
        if isinstance(matrix, LazyMatrix) and matrix.source.dtype == torch.float16:
            return FeatureStore(matrix.select_rows(ids), Transfer())
        return FeatureStore(FeatureStore(matrix, Transfer()).read(ids), Transfer())

    def read_range(self, start: int, stop: int) -> Rows:
        """Return the rows from `start` to `stop`, which may share the store's memory."""
        matrix = self.matrix
        if isinstance(matrix, LazyMatrix):
            return self.transfer.send(matrix.read(slice(start, stop)))
        if stop - start == self.num_rows:
            return self.transfer.send(matrix)  # type: ignore[type-var]
        if isinstance(matrix, Csr):
            return self.read(torch.arange(start, stop, device=matrix.device))
        return self.transfer.send(matrix[start:stop])

    def aggregate(self, weights: Csr) -> Tensor:
        """Return weights @ matrix for a dense store, without a copy of all rows that it reads."""
        matrix = self.matrix
        self._count_read(weights.indices)
        if isinstance(matrix, LazyMatrix):
            return self.transfer.send(matrix.aggregate(weights))
        assert isinstance(matrix, Tensor)
        return self.transfer.send(backend(weights.device).aggregate(weights, matrix))

    def write(self, ids: Tensor | slice, rows: Tensor) -> None:
        """Replace the rows `ids` of a dense store."""
        self._finish_write()
        self._pending_write = ids, *self.transfer.receive(rows.detach())
        if self._pending_write[2] is None:
            self._finish_write()

    def _count_read(self, ids: Tensor) -> None:
        """Count each distinct row once, in its stored precision."""
        if (counter := _active_counter.get()) is None:
            return
        stored = self._matrix.source if isinstance(self._matrix, LazyMatrix) else self._matrix
        assert isinstance(stored, Tensor)
        num_distinct = len(locate_ids(ids, ids[:0].long(), self.num_rows)[0])
        counter.num_bytes += num_distinct * stored.shape[1] * stored.itemsize

    def _finish_write(self) -> None:
        if self._pending_write is None:
            return
        (ids, rows, event), self._pending_write = self._pending_write, None
        if event is not None:
            event.synchronize()
        assert isinstance(self._matrix, Tensor)
        if isinstance(ids, slice):
            self._matrix[ids] = rows
        else:
            self._matrix.index_copy_(0, ids, rows)
