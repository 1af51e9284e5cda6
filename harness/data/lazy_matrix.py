"""Features that stay in their stored file and precision, and are scaled as rows are read."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from harness.data.disk import allocate_array, limit_chunk_size, split_range, take_rows
from harness.kernels import Csr, backend

# `aggregate` gathers about this many elements at a time.
_MAX_GATHERED_ELEMENTS = 2**21


class LazyMatrix:
    """`transform(source)` on the host, for a `transform` that maps each float32 row on its own."""

    device = torch.device("cpu")

    def __init__(self, source: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> None:
        self.source = torch.from_numpy(np.require(source, requirements=["C", "W"]))
        self._transform = transform
        self.shape = len(source), self._scale_rows(self.source[:1]).shape[1]

    def read(self, ids: Tensor | slice) -> Tensor:
        selected = self.source[ids] if isinstance(ids, slice) else ids
        out = allocate_array((len(selected), self.shape[1]), np.float32)
        for rows in split_range(len(out), self.source.shape[1]):
            chunk = selected[rows] if isinstance(ids, slice) else self._gather_rows(ids[rows])
            out[rows] = self._scale_rows(chunk)
        return torch.from_numpy(out)

    def aggregate(self, weights: Csr) -> Tensor:
        """Return weights @ self, which reads only the rows that `weights` refers to."""
        kernels, (num_rows, _), width = backend(self.device), weights.shape, self.shape[1]
        out = torch.from_numpy(allocate_array((num_rows, width), np.float32))
        sizes = weights.indptr[1:] + torch.arange(num_rows)  # Cumulative entries and rows.
        chunk_indices = sizes // max(limit_chunk_size(_MAX_GATHERED_ELEMENTS) // width, 1)
        start = 0
        for stop in chunk_indices.unique_consecutive(return_counts=True)[1].cumsum(0).tolist():
            rows = torch.arange(start, stop)
            ids, local = kernels.relabel_columns(kernels.take_rows(weights, rows), rows[:0])
            out[start:stop] = kernels.aggregate(local, self.read(ids))
            start = stop
        return out

    def select_rows(self, ids: Tensor) -> "LazyMatrix":
        """Return a copy of the rows `ids`, still unscaled and in their stored precision."""
        return LazyMatrix(take_rows(self.source.numpy(), ids.numpy()), self._transform)

    def to_dense(self) -> Tensor:
        return self.read(slice(None))

    def _gather_rows(self, ids: Tensor) -> Tensor:
        if self.source[0].nbytes % 4:
            return self.source.index_select(0, ids)
        # The kernel prefetches rows. It only copies, so pairs of float16 can pass as float32.
        rows = backend(self.device).gather_rows(self.source.view(torch.float32), ids)
        return rows.view(self.source.dtype)

    def _scale_rows(self, rows: Tensor) -> np.ndarray:
        return self._transform(rows.float().numpy())
