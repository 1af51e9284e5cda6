"""Blocks and batches: all that a method hands to the harness."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import scipy.sparse
import torch
from torch import Tensor

from harness.data.deferred_checks import check_tensor
from harness.data.graph import (
    Graph,
    Ids,
    are_ids_equal,
    find_repeated_id,
    locate_ids,
    validate_distinct_ids,
    validate_ids,
)
from harness.errors import PluginError
from harness.kernels import Csr, Matrix, backend, compute_indptr

REST: Literal["rest"] = "rest"
# The bit patterns of the positive normal float32 values, which every kernel copies unchanged.
_MIN_NORMAL_BITS, _INFINITY_BITS = 0x00800000, 0x7F800000


class Block:
    """A weighted sparse matrix whose rows and columns are global node ids.

    One layer computes `weights @ h + stale @ history`. `weights` is a SciPy sparse matrix with
    one row for each of `rows` and one column for each node of the graph. `stale` is another, or
    REST for "the operator minus `weights`", or None. Repeated entries add up.

    Attributes:
        learned_values: The weights with their autograd history, if they have any. `weights`, which
            the kernels read, never has.
    """

    learned_values: Tensor | None = None

    def __init__(self, rows: Ids, weights: Any, stale: Any = None) -> None:
        if not _is_sparse(weights):
            kind = type(weights).__name__
            raise PluginError(f"a block's weights must be a SciPy sparse matrix, not {kind}")
        self.num_nodes: int = weights.shape[-1]
        # The rows of a Csr were validated when it was made. A GPU would synchronise to repeat that.
        is_valid = isinstance(weights, Csr) and isinstance(rows, Tensor) and not rows.is_cpu
        self.rows: Tensor = rows if is_valid else validate_ids(rows, self.num_nodes)  # type: ignore[assignment]
        self._weights = weights = self._validate_matrix(weights)
        if weights.values.requires_grad:
            self.learned_values = weights.values
            self._weights = weights.with_values(weights.values.detach())
        if isinstance(stale, str) and stale == REST:
            stale = REST  # Unpickling copies the string, and the loader compares by identity.
        elif stale is not None:
            stale = self._validate_matrix(stale)
        self.stale: Csr | Literal["rest"] | None = stale
        # Whether a plugin can reach the weights, so that nothing derived from them may be reused.
        self.may_be_modified = False
        self._relabelled: dict[bool, tuple[Tensor, Csr]] = {}

    @classmethod
    def from_table(cls, rows: Ids, columns: Tensor, weights: Tensor, num_nodes: int) -> "Block":
        """Build a block from two tensors of shape (rows, k). A weight of zero makes no entry."""
        ids = validate_ids(rows, num_nodes)
        if columns.ndim != 2 or columns.shape != weights.shape or len(columns) != len(ids):
            raise PluginError(f"columns and weights must both have shape ({len(ids)}, k)")
        used = weights != 0
        indices = validate_ids(columns[used], num_nodes).int()
        values = weights[used].float()
        return cls(ids, Csr(compute_indptr(used.sum(1)), indices, values, num_nodes))

    @classmethod
    def diagonal(cls, rows: Tensor, num_nodes: int) -> "Block":
        """Build the block in which each row has weight 1 on its own node."""
        return cls.from_table(rows, rows[:, None], torch.ones_like(rows)[:, None], num_nodes)

    @property
    def weights(self) -> Csr:
        return self._weights

    @property
    def is_rescalable(self) -> bool:
        """Whether new weights can stand in for those of the graph without some of its edges."""
        return self.learned_values is None

    @property
    def lengths(self) -> Tensor:
        """The number of entries in each row."""
        return self.weights.indptr.diff()

    @property
    def columns(self) -> Tensor:
        """The column of each entry."""
        return self.weights.indices.long()

    @property
    def values(self) -> Tensor:
        """The weight of each entry."""
        self.may_be_modified = True
        return self._get_differentiable_weights().values

    def per_entry(self, per_row: Tensor) -> Tensor:
        """Repeat each row's value for each entry of that row."""
        return per_row.index_select(0, self.weights.entry_rows().to(per_row.device))

    def column_norms(self) -> tuple[Tensor, Tensor]:
        """Return the columns in use, ascending, and the sum of squared weights in each."""
        nodes, local = self.relabel(rows_first=False)
        squares = local.values.new_zeros(len(nodes)).index_add_(0, local.indices, local.values**2)
        nodes, order = nodes.sort()
        return nodes, squares[order]

    def entries_within(self, nodes: Ids) -> Tensor:
        """Return the indices of the entries whose row and column are both among `nodes`."""
        ids = validate_ids(nodes, self.num_nodes, self.rows.device)
        row_indices, numbered = self._lookup_tables
        ids = _sort_distinct(ids)
        rows = _sort_distinct(row_indices.index_select(0, ids))
        kept = backend(ids.device).restrict_columns(numbered, rows[rows >= 0], ids)
        return kept.values.view(torch.int32).long().sub_(_MIN_NORMAL_BITS)

    def with_values(self, values: Tensor) -> "Block":
        """Return the same entries with new weights."""
        self._check_entry_count(values, "weights")
        weights = self.weights.with_values(values.to(self.weights.values).contiguous())
        block = Block(self.rows, weights, self.stale)
        block.may_be_modified = True
        return block

    def row_normalised(self) -> "Block":
        """Return the block with each row divided by its sum."""
        values = self._get_differentiable_weights().values
        sums = values.new_zeros(len(self.rows)).index_add_(0, self.weights.entry_rows(), values)
        return Block(self.rows, self.weights.with_values(values / self.per_entry(sums)), self.stale)

    def where(self, keep: Tensor) -> "Block":
        """Return only the entries for which `keep` is true."""
        self._check_entry_count(keep, "flags")
        keep, weights = keep.to(self.rows.device, torch.bool), self._get_differentiable_weights()
        indptr, kept = compute_indptr(keep.long())[weights.indptr], keep.nonzero().squeeze(1)
        filtered = Csr(indptr, weights.indices[kept], weights.values[kept], self.num_nodes)
        return Block(self.rows, filtered, self.stale)

    def restrict(self, columns: Ids, scale: Tensor | None = None) -> "Block":
        """Return only the distinct `columns`, each multiplied by its `scale`."""
        row_indices = torch.arange(len(self.rows), device=self.rows.device)
        kept, local = restrict_matrix(self.weights, row_indices, columns, scale)
        if self.learned_values is not None:  # The kernel passes no gradient to the weights.
            _, indices = locate_ids(self.columns, kept, self.num_nodes)
            block = self.where(is_kept := indices < len(kept))
            factors = 1 if scale is None else scale.to(indices.device)[indices[is_kept]]
            return block.with_values(block.values * factors)
        return Block(self.rows, globalise_columns(local, kept, self.num_nodes), self.stale)

    def with_history(self) -> "Block":
        """Return this block with history standing in for the rest of the operator."""
        block = Block(self.rows, self._get_differentiable_weights(), REST)
        block.may_be_modified = True  # It shares its weights with this block.
        return block

    def __add__(self, other: "Block") -> "Block":
        if not torch.equal(self.rows, other.rows) or other.num_nodes != self.num_nodes:
            raise PluginError("only blocks with the same rows can be added")
        if other.stale is not None:
            raise PluginError("of two blocks that are added, only the first may have a stale part")
        total = self._get_differentiable_weights().plus(other._get_differentiable_weights())
        return Block(self.rows, total, self.stale)

    def select_rows(self, rows: Tensor, num_optional: int = 0) -> "Block":
        """Return the given rows, in order. Of the first `num_optional`, absent ones are empty."""
        if are_ids_equal(rows, self.rows):
            return self
        indices = self.find_rows(rows, num_optional)

        def take(matrix: Csr) -> Csr:
            if num_optional:
                indptr = torch.cat([matrix.indptr, matrix.indptr[-1:].expand(num_optional)])
                matrix = replace(matrix, indptr=indptr)
            return backend(rows.device).take_rows(matrix, indices)

        stale = take(self.stale) if isinstance(self.stale, Csr) else self.stale
        taken = take(self.weights)
        if self.learned_values is not None:
            shifts = self.weights.indptr[indices.clamp(max=len(self.rows))] - taken.indptr[:-1]
            entries = torch.arange(taken.num_entries, device=rows.device)
            taken = taken.with_values(self.learned_values[entries + shifts[taken.entry_rows()]])
        return Block(rows, taken, stale)

    def find_rows(self, rows: Tensor, num_optional: int = 0) -> Tensor:
        """Return the index of each of `rows`. An absent optional row gets one past the last row."""
        num_rows, known = len(self.rows), torch.cat([self.rows, rows[:num_optional]])
        union, indices = locate_ids(torch.cat([known, rows]), rows[:0], self.num_nodes)
        if num_rows:
            check_tensor(
                indices[num_rows - 1] == num_rows - 1,
                lambda: f"a block has several rows for node {find_repeated_id(self.rows)}",
            )
        num_known = int(indices[: len(known)].max()) + 1 if num_optional else num_rows
        if len(union) > num_known:
            raise PluginError(
                f"a block has no row for node {int(union[num_known])}: the first block must "
                "cover the targets, and each later one the nodes that the block before it reads"
            )
        return indices[len(known) :]

    def relabel(self, rows_first: bool) -> tuple[Tensor, Csr]:
        """Return the source nodes, led by the rows if `rows_first`, and the weights over them."""
        if rows_first not in self._relabelled:
            first = self.rows if rows_first else self.rows[:0]
            self._relabelled[rows_first] = backend(first.device).relabel_columns(
                self.weights, first
            )
        return self._relabelled[rows_first]

    def to(self, device: torch.device) -> "Block":
        if self.rows.device == device:
            return self
        stale = self.stale.to(device) if isinstance(self.stale, Csr) else self.stale
        return Block(self.rows.to(device), self._get_differentiable_weights().to(device), stale)

    def _get_differentiable_weights(self) -> Csr:
        values = self.learned_values
        return self.weights if values is None else self.weights.with_values(values)

    @cached_property
    def _lookup_tables(self) -> tuple[Tensor, Csr]:
        """Each node's row index or -1, and the pattern whose values' bits count the entries."""
        rows = validate_distinct_ids(self.rows, self.num_nodes)
        indices = rows.new_full([self.num_nodes], -1)
        indices.index_copy_(0, rows, torch.arange(len(rows), device=rows.device))
        stop = _MIN_NORMAL_BITS + self.weights.num_entries
        if stop > _INFINITY_BITS:
            raise PluginError(f"entries_within() cannot index {self.weights.num_entries} entries")
        bits = torch.arange(_MIN_NORMAL_BITS, stop, dtype=torch.int32, device=rows.device)
        return indices, self.weights.with_values(bits.view(torch.float32))

    def _validate_matrix(self, matrix: Any) -> Csr:
        if not _is_sparse(matrix) or matrix.shape != (len(self.rows), self.num_nodes):
            raise PluginError(
                f"a block of {len(self.rows)} rows needs sparse matrices of shape "
                f"{(len(self.rows), self.num_nodes)}, not {getattr(matrix, 'shape', matrix)}"
            )
        return matrix if isinstance(matrix, Csr) else validate_csr(matrix, self.rows.device)

    def _check_entry_count(self, tensor: Tensor, description: str) -> None:
        if tensor.shape != (nnz := self.weights.num_entries,):
            raise PluginError(
                f"a block of {nnz} entries needs as many {description}, "
                f"not shape {tuple(tensor.shape)}"
            )


class SubgraphBlock(Block):
    """A block whose columns are among its distinct rows. `local` has them in row indices."""

    def __init__(self, nodes: Tensor, local: Csr, num_nodes: int) -> None:
        super().__init__(nodes, replace(local, num_columns=num_nodes))
        self.local = local

    @cached_property
    def weights(self) -> Csr:
        # Lazy, because a step on the whole subgraph needs only the local indices.
        return globalise_columns(self.local, self.rows, self.num_nodes)


@dataclass(frozen=True, eq=False)
class Batch:
    """One step: the training nodes that it scores, and one block per hop, from them outward.

    The loss is the targets' mean, or with `loss_weights` their weighted sum.
    """

    targets: Ids
    blocks: Sequence[Block] = ()
    loss_weights: Any = None


def validate_block(block: object, graph: Graph) -> Block:
    """Return a plugin's block on the graph's device."""
    if not isinstance(block, Block):
        raise PluginError(f"a batch's blocks must be Blocks, not {type(block).__name__}")
    if block.num_nodes != graph.num_nodes:
        raise PluginError(
            f"a block's columns are global ids, so it needs {graph.num_nodes} of them, "
            f"not {block.num_nodes}"
        )
    return block.to(graph.device)


def validate_csr(matrix: Any, device: torch.device, copy: bool = True) -> Csr:
    """Convert a plugin's SciPy matrix into one that is safe for the kernels."""
    try:
        csr = scipy.sparse.csr_array(matrix, copy=copy)
        csr.check_format(full_check=True)
    except ValueError as error:
        raise PluginError(f"a sparse matrix is malformed: {error}") from error
    converted = Csr.from_scipy(csr, device)
    if not converted.values.isfinite().all():
        raise PluginError("a sparse matrix has a weight that is not finite")
    return converted


def restrict_matrix(
    matrix: Matrix, rows: Tensor, columns: Ids, scale: Tensor | None
) -> tuple[Tensor, Csr]:
    """Return the validated columns, and matrix[rows][:, columns] with each column scaled."""
    kept = validate_distinct_ids(columns, matrix.num_columns, rows.device)
    if scale is not None and scale.shape != kept.shape:
        raise PluginError(f"{len(kept)} columns need as many scales, not {tuple(scale.shape)}")
    local = backend(rows.device).restrict_columns(matrix, rows, kept)
    if scale is not None:
        factors = scale.to(local.values).index_select(0, local.indices)
        local = local.with_values(local.values * factors)
    return kept, local


def globalise_columns(local: Csr, columns: Tensor, num_nodes: int) -> Csr:
    return Csr(local.indptr, columns.int().index_select(0, local.indices), local.values, num_nodes)


def _sort_distinct(ids: Tensor) -> Tensor:
    return ids if (ids.diff() > 0).all() else ids.unique()


def _is_sparse(matrix: Any) -> bool:
    return isinstance(matrix, Csr) or scipy.sparse.issparse(matrix)
