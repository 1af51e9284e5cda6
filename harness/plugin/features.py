"""Node features, held dense or sparse as suits them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from harness.data.device_transfer import Transfer
from harness.data.disk import is_disk_enabled, limit_chunk_size, split_range
from harness.data.feature_store import FeatureStore, allocate_matrix
from harness.data.lazy_matrix import LazyMatrix
from harness.errors import PluginError
from harness.kernels import Aggregation, Csr, Rows, backend
from harness.kernels.dense import affine
from harness.plugin.block import validate_csr
from harness.plugin.operator import CHUNK_ENTRIES, Operator, get_chunk_scale

# Above this fraction of non-zeros a dense product is the faster one.
SPARSE_UP_TO = 0.15
_COLUMNS_PER_PASS = 256
# Under the disk placement, a propagation's chunk has at most this many entries and elements.
_MAX_CHUNK_ELEMENTS = 2**22


class Features:
    """One row a node. It can also be built from a NumPy array or a SciPy sparse matrix."""

    def __init__(self, matrix: Any, device: torch.device | str | None = None) -> None:
        if scipy.sparse.issparse(matrix):
            matrix = validate_csr(matrix, torch.device(device or "cpu"), copy=False)
        elif not isinstance(matrix, Csr | LazyMatrix):
            matrix = torch.as_tensor(matrix, dtype=torch.float32, device=device).contiguous()
        if len(matrix.shape) != 2:
            raise PluginError(f"features must be a matrix, not of shape {tuple(matrix.shape)}")
        self.num_nodes, self.width = matrix.shape
        if isinstance(matrix, Csr) and matrix.num_entries > SPARSE_UP_TO * self._numel:
            matrix = _concatenate_dense([matrix])
        self.matrix: Rows | LazyMatrix = matrix

    def propagate(self, operator: Operator, hops: int = 1) -> "Features":
        """operator @ features, `hops` times over."""
        if operator.num_nodes != self.num_nodes:
            raise PluginError(
                f"an operator on {operator.num_nodes} nodes met features of {self.num_nodes}"
            )
        if hops < 0:
            raise PluginError(f"features cannot be propagated {hops} hops")
        if hops == 0:
            return self
        operator = operator.to(self.matrix.device)
        kernels = backend(operator.device)
        if isinstance(self.matrix, Csr):
            max_nnz = float(operator.lengths.float().mean()) * self.matrix.num_entries
            if max_nnz <= 2 * SPARSE_UP_TO * self._numel:
                once = Features(kernels.multiply_csr(operator.rows().weights, self.matrix))
                return once.propagate(operator, hops - 1)
        x = self.matrix if isinstance(self.matrix, Tensor) else _concatenate_dense([self.matrix])
        scale = get_chunk_scale(operator.device)
        strip_width = _COLUMNS_PER_PASS * scale
        # The kernel is fastest on large chunks. These take a sixth of the memory of x.
        entries = max(self._numel // 24, CHUNK_ENTRIES // 8 * scale**2)
        num_whole_hops = hops if self.width <= strip_width else 1
        for _ in range(num_whole_hops):
            x = _multiply_into(operator, x, allocate_matrix(len(x), self.width, x.device), entries)
        # Columns are independent, so further hops need a copy of only some at a time.
        for strip in x.split(strip_width, dim=1):
            for _ in range(hops - num_whole_hops):
                copy = allocate_matrix(len(x), strip.shape[1], x.device).copy_(strip)
                _multiply_into(operator, copy, strip, entries)
                del copy
            kernels.release_buffers()
        return Features(x)

    def concat(self, *others: "Features") -> "Features":
        """These features and the others, side by side."""
        parts = [part.to(self.matrix.device).matrix for part in (self, *others)]
        sparse = [part.to_scipy() for part in parts if isinstance(part, Csr)]
        if len(sparse) == len(parts):
            return Features(scipy.sparse.hstack(sparse, format="csr"), self.matrix.device)
        return Features(_concatenate_dense(parts))

    def to(self, device: torch.device) -> "Features":
        if self.matrix.device == device:
            return self
        matrix = self.matrix.to_dense() if isinstance(self.matrix, LazyMatrix) else self.matrix
        return Features(matrix.to(device))

    def to_numpy(self) -> np.ndarray:
        """A dense copy on the host."""
        return densify(self.matrix).cpu().numpy().copy()

    @property
    def _numel(self) -> int:
        return self.num_nodes * self.width


def _multiply_into(operator: Operator, x: Tensor, out: Tensor, entries: int) -> Tensor:
    """Compute out = operator @ x, in chunks of about `entries` entries."""
    blocks = operator.chunks(entries=entries)
    if is_disk_enabled():
        size = limit_chunk_size(_MAX_CHUNK_ELEMENTS)
        ranges = torch.arange(len(x)).split(max(size // x.shape[1], 1))
        blocks = (block for rows in ranges for block in operator.chunks(rows, size))
    start = 0
    for block in blocks:
        out[start : start + len(block.rows)] = backend(x.device).aggregate(block.weights, x)
        start += len(block.rows)
        del block  # Free it before the next is built.
    return out


def _concatenate_dense(parts: Sequence[Rows | LazyMatrix]) -> Tensor:
    """Return the matrices side by side, in one matrix from `allocate_matrix`."""
    num_rows, widths = parts[0].shape[0], [part.shape[1] for part in parts]
    out = allocate_matrix(num_rows, sum(widths), parts[0].device)
    stores = [FeatureStore(part, Transfer()) for part in parts]
    for rows in split_range(num_rows, max(widths)) if out.is_cpu else [slice(0, num_rows)]:
        for store, columns in zip(stores, out[rows].split(widths, dim=1), strict=True):
            columns.copy_(densify(store.read_range(rows.start, rows.stop)))
    return out


def densify(h: Rows | LazyMatrix) -> Tensor:
    return h if isinstance(h, Tensor) else h.to_dense()


def multiply_rows(h: Rows, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return h W + b for dense or sparse h."""
    return affine(h, weight, bias) if isinstance(h, Tensor) else Aggregation(h)(weight, bias)
