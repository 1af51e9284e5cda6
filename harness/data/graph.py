"""The graph as methods see it."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from harness.data.deferred_checks import check_tensor, is_deferred
from harness.errors import PluginError
from harness.kernels import Csr, Scaled, backend

Ids = Tensor | np.ndarray | Sequence[int]


@dataclass(frozen=True, eq=False)
class Graph:
    """An undirected graph without loops or repeated edges, on the run's device."""

    indptr: Tensor
    indices: Tensor
    # False for the harness's own graphs, where the check would only synchronise with the device.
    validate: InitVar[bool] = True
    # See `keys`. It is a function because few methods need them.
    compute_keys: Callable[[], Tensor] | None = None

    def __post_init__(self, validate: bool) -> None:
        if not validate:
            return
        # A plugin may build a graph of its own, and the kernels check neither types nor bounds.
        indptr, indices = torch.as_tensor(self.indptr), torch.as_tensor(self.indices)
        if indptr.ndim != 1 or len(indptr) == 0 or indptr.is_floating_point():
            raise PluginError("a graph's indptr must be a non-empty vector of integers")
        indices = validate_ids(indices, len(indptr) - 1, indptr.device)
        if indptr[[0, -1]].tolist() != [0, len(indices)] or (indptr.diff() < 0).any():
            raise PluginError(f"a graph's indptr must rise from 0 to len(indices), {len(indices)}")
        object.__setattr__(self, "indptr", indptr.long().contiguous())
        object.__setattr__(self, "indices", indices.int())

    @property
    def num_nodes(self) -> int:
        return self.indptr.shape[0] - 1

    @property
    def num_entries(self) -> int:
        """Entries of the adjacency matrix: each edge counts twice."""
        return self.indices.shape[0]

    @property
    def device(self) -> torch.device:
        return self.indptr.device

    @cached_property
    def nodes(self) -> Tensor:
        return torch.arange(self.num_nodes, device=self.device)

    @cached_property
    def keys(self) -> Tensor:
        """One integer per node that does not depend on the order of an imported table's rows."""
        return self.compute_keys().to(self.device) if self.compute_keys else self.nodes

    @cached_property
    def degrees(self) -> Tensor:
        return self.indptr.diff()

    @cached_property
    def adjacency(self) -> Scaled:
        ones = torch.ones(self.num_nodes, device=self.device)
        return Scaled(self.indptr, self.indices, ones, ones, 0.0)

    def subgraph(self, nodes: Ids) -> "Graph":
        """The graph induced by distinct `nodes`, in which node i is nodes[i]."""
        ids = validate_distinct_ids(nodes, self.num_nodes, self.device)
        induced = backend(self.device).restrict_columns(self.adjacency, ids, ids)
        return Graph(induced.indptr, induced.indices, False, lambda: self.keys[ids])

    def to(self, device: torch.device) -> "Graph":
        return Graph(self.indptr.to(device), self.indices.to(device), False, self.compute_keys)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy of the adjacency matrix on the host."""
        ones = torch.ones(self.num_entries)
        return Csr(self.indptr, self.indices, ones, self.num_nodes).to_scipy()


def validate_ids(ids: Ids, num_nodes: int, device: torch.device | None = None) -> Tensor:
    """Return `ids` as the kernels need them. Every id that a plugin supplies is checked here."""
    tensor = torch.as_tensor(ids.copy() if isinstance(ids, np.ndarray) else ids, device=device)
    if tensor.ndim != 1:
        raise PluginError(f"node ids must be a flat list, not of shape {tuple(tensor.shape)}")
    if tensor.shape[0] == 0:
        return tensor.long()
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise PluginError(f"node ids must be integers, not {tensor.dtype}")
    tensor = tensor.long().contiguous()
    low, high = tensor.aminmax()

    def describe_failure() -> str:
        node = int(low if low < 0 else high)
        return f"node id {node} is outside the graph's 0 to {num_nodes - 1}"

    if is_deferred(tensor):
        check_tensor((low >= 0) & (high < num_nodes), describe_failure)
        # Until the error is raised, no kernel may read out of bounds. Valid ids do not change, and
        # `data` hides the write from autograd, which may have saved them.
        tensor.data.clamp_(0, num_nodes - 1)
    elif int(low) < 0 or int(high) >= num_nodes:
        raise PluginError(describe_failure())
    return tensor


def validate_distinct_ids(ids: Ids, num_nodes: int, device: torch.device | None = None) -> Tensor:
    tensor = validate_ids(ids, num_nodes, device)

    def describe_failure() -> str:
        return f"nodes must be distinct, but {find_repeated_id(tensor)} is repeated"

    if is_deferred(tensor):
        check_tensor(tensor.sort().values.diff().all(), describe_failure)
    elif locate_ids(tensor, tensor[:0], num_nodes)[0].shape != tensor.shape:
        raise PluginError(describe_failure())
    return tensor


def find_repeated_id(ids: Tensor) -> int:
    nodes, counts = ids.unique(return_counts=True)
    return int(nodes[counts.argmax()])


def locate_ids(ids: Tensor, known_ids: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """Return `known_ids` followed by the ids that it lacks, and each id's index in that union."""
    indptr = torch.arange(2, device=ids.device) * ids.shape[0]
    single_row = Csr(indptr, ids.int(), ids.new_empty(0), num_nodes)
    union, relabelled = backend(ids.device).relabel_columns(single_row, known_ids)
    return union, relabelled.indices.long()


def find_first_occurrences(indices: Tensor, count: int) -> Tensor:
    """Return where each of 0 to count - 1 first occurs in `indices`, or len(indices) if nowhere."""
    positions = torch.arange(len(indices), device=indices.device)
    return indices.new_full([count], len(indices)).scatter_reduce_(0, indices, positions, "amin")


def are_ids_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.shape == second.shape and torch.equal(first, second))
